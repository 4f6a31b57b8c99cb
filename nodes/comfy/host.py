"""Whose code may be traced in ComfyUI, and how its user hears from a run and cancels it."""

import functools
import inspect
import os
import site
import sys
from collections.abc import Sequence
from pathlib import Path

import comfy.model_management

from ...compilers.blocks.host import HostBlocks, HostUser
from ..routes import write_on_node
from .adapters import adapter_for


class ComfyBlocks(HostBlocks):
    adapter = staticmethod(adapter_for)

    def may_trace(self, filename: str, classes: Sequence[type]) -> bool:
        """Code of a node pack that didn't define the block got there as a patch, and may read anything."""
        if Path(filename).name == "malloc_graph.py":  # ComfyUI's own recording of a step can't run within ours
            return False
        folders = _library_folders() + tuple(_package_folder(kind.__module__) for kind in classes)
        return filename.startswith("<") or os.path.abspath(filename).startswith(folders)


class ComfyUser(HostUser):
    def __init__(self, node_ids: Sequence[str] = ()) -> None:
        self._node_ids = node_ids

    def poll(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()

    def progress(self, text: str) -> None:
        write_on_node(text, self._node_ids)

    def must_propagate(self, error: Exception) -> bool:
        return isinstance(error, comfy.model_management.InterruptProcessingException) or super().must_propagate(error)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [Path(inspect.getfile(comfy.model_management)).parent, Path(__file__).parents[1]]
    folders += map(Path, [*site.getsitepackages(), site.getusersitepackages()])
    return tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)


def _package_folder(module: str) -> str:
    """Return the folder of a module's top package, or the file of a module that stands alone."""
    top = sys.modules.get(module.partition(".")[0])
    if folders := list(getattr(top, "__path__", ())):
        return os.path.join(os.path.abspath(folders[0]), "")
    return os.path.abspath(getattr(top, "__file__", None) or os.devnull)
