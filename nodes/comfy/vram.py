"""ComfyUI's management of the GPU's memory: dynamic VRAM's pages, and the room that is left."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from ...compilers.blocks.host import HostMemory
from ...compilers.devices import device_for
from . import recorder

#: A watermark beyond any model's last page.
_ALL_PAGES = 2**50
_SMALL_BYTES = 2**20
#: Set while a block's weights are fetched on one of ComfyUI's upload streams.
IS_ON_UPLOAD_STREAM = ContextVar("quickstep_is_on_upload_stream", default=False)


class ComfyMemory(HostMemory):
    """The compiler's view of the memory that ComfyUI manages."""

    def has_room(self, size: int, device: torch.device) -> bool:
        """Say whether `size` more bytes may stay on the device, beside ComfyUI's reserve for inference.

        Weights of the running models that are not on the GPU yet come first. Idle models' pages can be had. On a CPU,
        this asks only for host RAM beside twice the reserve.
        """
        manager = comfy.model_management
        free = manager.get_free_memory(device)
        reserve = manager.minimum_inference_memory()
        if device.type == "cpu":
            return bool(free > size + 2 * reserve)
        for entry in manager.current_loaded_models:
            if entry.device == device and entry.model is not None:
                if entry.currently_used:
                    free -= max(0, entry.model_offloaded_memory())
                else:
                    free += sum(pages.loaded_size() for pages in _pages(entry))
        return bool(free > size + reserve)

    def make_room(self, size: int, device: torch.device) -> None:
        """Have dynamic VRAM drop weights until `size` bytes are free, those of idle models first.

        If there are too few to drop, it returns with less free, and does not say so.
        """
        super().make_room(size, device)
        for entry in reversed(comfy.model_management.current_loaded_models):
            if entry.device != device:
                continue
            for pages in _pages(entry):
                lack = size - device_for(device).free_memory()
                if lack > 0:
                    pages.free_memory(lack)
                    pages.set_watermark(_ALL_PAGES)  # or they would stay out for the rest of the run

    @contextmanager
    def without_eviction(self) -> Iterator[None]:
        """Forbid dynamic VRAM to evict weights within this context.

        Dynamic VRAM may evict weights within any allocation, and first waits for the GPU, which spoils a capture.

        With eviction forbidden, an allocation that doesn't fit fails in the ordinary way.
        """
        with ExitStack() as stack:
            for entry in comfy.model_management.current_loaded_models:
                for pages in _pages(entry):
                    pages.set_watermark_limit(_ALL_PAGES)
                    stack.callback(pages.set_watermark_limit, 0)
            yield

    def lasting_allocations(self) -> AbstractContextManager[Any]:
        """Return a context whose allocations stay out of ComfyUI's recording of the step."""
        return recorder.paused()

    @contextmanager
    def extra_work(self, device: torch.device) -> Iterator[None]:
        """Pause ComfyUI's recording of allocations within this context, and then empty torch's cache if it records.

        Recorded allocations can't draw on torch's pool, so what this work leaves there is given back.
        """
        with recorder.paused():
            try:
                yield
            finally:
                if recorder.may_record(device):
                    device_for(device).empty_cache()


@contextmanager
def waiting_for_stolen_pins() -> Iterator[None]:
    """Wait for the GPU whenever a pin changes its owner in this context, lest it be refilled during an upload.

    Short of memory, ComfyUI gives one layer's pinned copy to another. We queue uploads further ahead than it does.
    """
    pins: Any = sys.modules.get("comfy.pinned_memory")
    if (steal := getattr(pins, "_steal_pin", None)) is None:
        yield
        return

    def steal_and_wait(*args: Any, **kwargs: Any) -> Any:
        if is_stolen := steal(*args, **kwargs):
            torch.cuda.synchronize()
        return is_stolen

    pins._steal_pin = steal_and_wait
    try:
        yield
    finally:
        if pins._steal_pin is steal_and_wait:
            pins._steal_pin = steal


def may_page(device: torch.device) -> bool:
    """Say whether this ComfyUI has dynamic VRAM for a device, whatever it now calls the parts."""
    return device.type == "cuda" and "comfy_aimdo" in sys.modules


def _pages(entry: Any) -> list[Any]:
    """Return dynamic VRAM's paged address ranges for one of ComfyUI's loaded models. A static one has none."""
    return list(getattr(getattr(entry.model, "model", None), "dynamic_vbars", {}).values())


class EvictionRecovery:
    """Lets weights back onto the GPU that applying a LoRA has pushed off it. They would stay out for the whole run.

    That takes several times a weight's size, and we do it only in a step that prepares or compares a block. The next
    step first takes the memory that it needs, or it would evict them again.
    """

    def __init__(self) -> None:
        self._has_extra_calls = False
        self._evicted: list[Any] = []

    def note_extra_call(self) -> None:
        """Note that this step calls a block with a paged LoRA more often than later steps will."""
        self._has_extra_calls = True

    @contextmanager
    def step(self) -> Iterator[None]:
        """Note what a step with extra calls evicts, and let that back in after the next step that has none."""
        running = [entry for entry in comfy.model_management.current_loaded_models if entry.currently_used]
        before = [(pages, entry.device, pages.get_watermark()) for entry in running for pages in _pages(entry)]
        self._has_extra_calls = False
        yield
        if not self._has_extra_calls:
            while self._evicted:
                self._evicted.pop().set_watermark(_ALL_PAGES)
            return
        for pages, device, watermark in before:
            if pages.get_watermark() < watermark or pages in self._evicted:
                device_for(device).empty_cache()
                self._evicted.append(pages)


def pinned(layer: Any, device: torch.device, stack: ExitStack) -> list[Tensor | None] | None:
    """Return the weight and bias as they are stored, which stay put until the stack closes. None means paged out.

    A paged layer's are those in its pages on the device. Any other's are returned wherever they lie, even on the CPU.
    """
    if not is_paged(layer, device):
        return [layer.weight, layer.bias]
    pager = importlib.import_module("comfy_aimdo.model_vbar")
    if (signature := pager.vbar_fault(layer._v)) is None:
        return None
    stack.callback(pager.vbar_unpin, layer._v)
    return [layer._v_weight, layer._v_bias] if pager.vbar_signature_compare(signature, layer._v_signature) else None


def is_paged(layer: Any, device: torch.device) -> bool:
    """Say whether dynamic VRAM pages this layer's weights onto the device."""
    return hasattr(layer, "_v") and layer.weight.device != device


def move_small_weights(patcher: Any, places: dict[Any, Tensor]) -> None:
    """Move a model's small weights into the lasting buffers in `places`, and add any buffer that is missing.

    Dynamic VRAM uploads small weights anew for each run. Copied to where they were, they need no new CUDA graph.

    Only the network's weights that ComfyUI has a backup of are moved, since it drops those before it loads again. A
    module that a node swaps in, such as the noise schedule, may keep them, and would get another module's values.

    Small means a plain tensor of at most 1 MiB. Those under one of the patcher's object patches stay where they are.
    """
    network = "diffusion_model." if hasattr(patcher.model, "diffusion_model") else ""
    for name in [*patcher.backup, *patcher.backup_buffers]:
        if not name.startswith(network) or name.startswith(tuple(patcher.object_patches)):
            continue
        weight = comfy.utils.get_attr(patcher.model, name)
        if type(weight) in (Tensor, torch.nn.Parameter) and weight.nbytes <= _SMALL_BYTES:
            key = (name, weight.shape, weight.dtype, weight.device)
            if key not in places:
                with torch.inference_mode(False):  # so that any later mode can write it
                    places[key] = torch.empty_like(weight)
            moved = places[key].copy_(weight.detach())
            moved = moved if type(weight) is Tensor else torch.nn.Parameter(moved, requires_grad=False)
            comfy.utils.set_attr(patcher.model, name, moved)
