"""Everything that knows ComfyUI. Importing this registers the routes; the compiler loads on first use.

The nodes' classes and the boundary import nothing that could be missing, so a workflow that has our nodes always opens.
"""

from .apply import ApplyStableFastControlNet, ApplyStableFastUnet, ApplyStableFastVAE
from .boundary.net import contained
from .load import LoadAOTIBlocks

_NODES = {
    ApplyStableFastUnet: "Apply Stable Fast UNet",
    ApplyStableFastControlNet: "Apply Stable Fast ControlNet",
    ApplyStableFastVAE: "Apply Stable Fast VAE",
    LoadAOTIBlocks: "Load AOTI Blocks",
}
WEB_DIRECTORY = None
with contained("ComfyUI's start"):
    from .comfy import neighbours

    if neighbours.yields_to_another_copy():
        _NODES.clear()
    else:
        neighbours.note_shared_id(ApplyStableFastUnet, is_loading=True)
if _NODES:
    with contained("ComfyUI's start"):
        from . import startup

        startup.register(ApplyStableFastUnet)
    with contained("ComfyUI's page"):
        from . import routes, serving

        routes.register()
        WEB_DIRECTORY = serving.serve_files()
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: name for node, name in _NODES.items()}
