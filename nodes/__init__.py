"""Everything that knows ComfyUI. Importing this registers the routes; the compiler loads on first use."""

from . import routes
from .apply import ApplyStableFastUnet

NODE_CLASS_MAPPINGS = {"ApplyStableFastUnet": ApplyStableFastUnet}
NODE_DISPLAY_NAME_MAPPINGS = {"ApplyStableFastUnet": "Apply Stable Fast UNet"}

routes.register()
