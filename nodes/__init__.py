"""Everything that knows ComfyUI. Importing this registers the routes; the compiler loads on first use."""

from . import neighbours, routes
from .apply import ApplyStableFastUnet

NODE_CLASS_MAPPINGS = {"ApplyStableFastUnet": ApplyStableFastUnet}
NODE_DISPLAY_NAME_MAPPINGS = {"ApplyStableFastUnet": "Apply Stable Fast UNet"}

neighbours.note_shared_id(ApplyStableFastUnet, is_loading=True)
routes.register(before_prompt=lambda: neighbours.note_shared_id(ApplyStableFastUnet, is_loading=False))
