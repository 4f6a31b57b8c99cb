"""The backends, in the order in which `auto` tries them."""

from .aoti import Aoti
from .base import Backend
from .inductor import Inductor
from .torchscript import TorchScript

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (Aoti(), Inductor(), TorchScript())}
