"""Everything that knows ComfyUI. Importing this registers the routes; the compiler loads on first use."""

from . import routes, serving
from .apply import ApplyStableFastControlNet, ApplyStableFastUnet, ApplyStableFastVAE
from .comfy import neighbours
from .load import LoadAOTIBlocks

_NODES = {
    ApplyStableFastUnet: "Apply Stable Fast UNet",
    ApplyStableFastControlNet: "Apply Stable Fast ControlNet",
    ApplyStableFastVAE: "Apply Stable Fast VAE",
    LoadAOTIBlocks: "Load AOTI Blocks",
}
WEB_DIRECTORY = None
if neighbours.yields_to_another_copy():
    _NODES.clear()
else:
    WEB_DIRECTORY = serving.serve_files()
    neighbours.note_shared_id(ApplyStableFastUnet, is_loading=True)
    routes.register(before_prompt=lambda: neighbours.note_shared_id(ApplyStableFastUnet, is_loading=False))
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: name for node, name in _NODES.items()}
