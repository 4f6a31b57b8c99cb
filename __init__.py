"""Quickstep: the same picture, sooner.

Names are resolved on first use, so this package also imports where ComfyUI is absent.
"""

from importlib import import_module
from typing import Any

WEB_DIRECTORY = "web"


def __getattr__(name: str) -> Any:
    if name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"):
        return getattr(import_module(".nodes", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
