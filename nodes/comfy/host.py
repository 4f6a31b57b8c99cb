"""ComfyUI's answers to the compiler's questions."""

import functools
import inspect
import os
import site
import sys
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn

from ...compilers.blocks.block import Block, Weight
from ...compilers.blocks.callouts import CallOut
from ...compilers.blocks.host import Adapter, Host, Layer
from ..routes import write_on_node
from . import attention, layers, vram
from .adapters import adapter_for
from .options import replayable_options, traced_options, visible_options

_UNET = "comfy.ldm.modules.diffusionmodules.openaimodel"


class ComfyHost(Host):
    options_name = "transformer_options"
    memory_functions = ("cast_modules_with_vbar", "extra_ram_release")

    def __init__(self, node_ids: Sequence[str] = ()) -> None:
        self._node_ids = node_ids
        self.layouts = vram.Layouts()

    def poll(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()

    def progress(self, text: str) -> None:
        write_on_node(text, self._node_ids)

    def must_propagate(self, error: Exception) -> bool:
        return isinstance(error, comfy.model_management.InterruptProcessingException) or super().must_propagate(error)

    def may_trace(self, filename: str, classes: Sequence[type]) -> bool:
        """Code of a node pack that didn't define the block got there as a patch, and may read anything."""
        if Path(filename).name == "malloc_graph.py":  # ComfyUI's own recording of a step can't run within ours
            return False
        folders = _library_folders() + tuple(_package_folder(kind.__module__) for kind in classes)
        return filename.startswith("<") or os.path.abspath(filename).startswith(folders)

    def ignores(self, attribute: str) -> bool:
        return layers.is_bookkeeping(attribute)

    def layer(self, module: nn.Module, dtype: torch.dtype, device: torch.device) -> Layer:
        return layers.read_layer(module, dtype, device)

    def visible_options(self, module: nn.Module, options: dict[str, Any], names: Container[str]) -> dict[str, Any]:
        return visible_options(module, options, names)

    def traced_options(self, module: nn.Module, visible: dict[str, Any], call_out: CallOut) -> dict[str, Any]:
        return traced_options(module, visible, call_out)

    def replayable_options(self, options: dict[str, Any]) -> dict[str, Any] | None:
        return replayable_options(options)

    def adapter(self, module: nn.Module, path: str) -> Adapter | None:
        return adapter_for(module, path)

    def may_capture(self, kernel: str) -> bool:
        """Some releases of SageAttention launch on the default stream."""
        return kernel.endswith((":attention_pytorch", ":attention_xformers", ":attention_flash"))

    def overrides_are_pure(self, options: dict[str, Any]) -> bool:
        """ComfyUI's own override only picks a kernel."""
        return getattr(options.get(attention.OVERRIDE), "__module__", None) == "comfy.model_patcher"

    def uploading(self, block: Block, stack: ExitStack) -> AbstractContextManager[Any]:
        return vram.uploading(block, stack)

    def may_run_twice(self, module: nn.Module) -> bool:
        return not vram.patches_in_place(module)

    def channels_last(self, block: Block, weight: Weight, current: Tensor) -> Tensor:
        """Code that runs uncompiled gets these weights too, and only the UNet's is known to take either layout."""
        return self.layouts.channels_last(weight.owner, current) if type(block.module).__module__ == _UNET else current

    def without_eviction(self) -> AbstractContextManager[Any]:
        return vram.without_eviction()

    def lasting_allocations(self) -> AbstractContextManager[Any]:
        """ComfyUI after 0.33 records a step's allocations and replays them."""
        return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", nullcontext)()

    def has_room(self, size: int, device: torch.device) -> bool:
        return vram.has_room(size, device)

    def make_room(self, size: int, device: torch.device) -> None:
        super().make_room(size, device)
        vram.page_out(size, device)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [Path(inspect.getfile(comfy.model_management)).parent, Path(__file__).parents[1]]
    return tuple(
        os.path.join(os.path.abspath(str(f)), "")
        for f in [*folders, *site.getsitepackages(), site.getusersitepackages()]
    )


def _package_folder(module: str) -> str:
    """Return the folder of a module's top package, or the file of a module that stands alone."""
    top = sys.modules.get(module.partition(".")[0])
    if folders := list(getattr(top, "__path__", ())):
        return os.path.join(os.path.abspath(folders[0]), "")
    return os.path.abspath(getattr(top, "__file__", None) or os.devnull)
