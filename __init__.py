"""Quickstep: the same image, sooner.

Names are resolved on first use, so this package imports without ComfyUI, and without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import UserError, build, capture, compile, load, load_or_build, save, status, uncompile

__all__ = ["UserError", "build", "capture", "compile", "load", "load_or_build", "save", "status", "uncompile"]


def __getattr__(name: str) -> Any:
    if name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"):
        return getattr(import_module(".nodes", __name__), name)
    if name in __all__:
        if reason := import_module(".compilers.support.machine", __name__).unsupported():
            raise ImportError(f"Quickstep can't run here: {reason}.")
        return getattr(import_module(".api", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
