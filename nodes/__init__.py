"""Everything that knows ComfyUI. Importing this registers the routes; the compiler loads on first use."""

from . import neighbours, routes
from .apply import ApplyStableFastUnet
from .load import LoadAOTIBlocks

NODE_CLASS_MAPPINGS = {"ApplyStableFastUnet": ApplyStableFastUnet, "LoadAOTIBlocks": LoadAOTIBlocks}
NODE_DISPLAY_NAME_MAPPINGS = {"ApplyStableFastUnet": "Apply Stable Fast UNet", "LoadAOTIBlocks": "Load AOTI Blocks"}
WEB_DIRECTORY = routes.web_directory()

neighbours.note_shared_id(ApplyStableFastUnet, is_loading=True)
routes.register(before_prompt=lambda: neighbours.note_shared_id(ApplyStableFastUnet, is_loading=False))
