"""ComfyUI's management of the card's memory: uploads, dynamic VRAM's pages, and the room that is left."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from ...compilers.blocks.block import Block
from ...compilers.devices import device_for

_ALL_PAGES = 2**50
_SMALL_BYTES = 2**20
IS_ON_UPLOAD_STREAM = ContextVar("quickstep_is_on_upload_stream", default=False)


def has_room(size: int, device: torch.device) -> bool:
    """Weights of the running models that are not on the card yet come first. Idle models' pages can be had."""
    manager = comfy.model_management
    free, reserve = manager.get_free_memory(device), manager.minimum_inference_memory()
    if device.type == "cpu":
        return bool(free > size + 2 * reserve)
    for entry in manager.current_loaded_models:
        if entry.device == device and entry.model is not None:
            if entry.currently_used:
                free -= max(0, entry.model_offloaded_memory())
            else:
                free += sum(pages.loaded_size() for pages in _pages(entry))
    return bool(free > size + reserve)


def page_out(size: int, device: torch.device) -> None:
    """Have dynamic VRAM drop weights until `size` bytes are free, those of idle models first."""
    for entry in reversed(comfy.model_management.current_loaded_models):
        for pages in _pages(entry) if entry.device == device else ():
            if (lack := size - device_for(device).free_memory()) > 0:
                pages.free_memory(lack)
                pages.set_watermark(_ALL_PAGES)  # or they would stay out for the rest of the run


@contextmanager
def without_eviction() -> Iterator[None]:
    """Dynamic VRAM may evict weights within any allocation, and first waits for the card, which spoils a capture.

    With eviction forbidden, an allocation that doesn't fit fails in the ordinary way.
    """
    with ExitStack() as stack:
        for entry in comfy.model_management.current_loaded_models:
            for pages in _pages(entry):
                pages.set_watermark_limit(_ALL_PAGES)
                stack.callback(pages.set_watermark_limit, 0)
        yield


def _pages(entry: Any) -> list[Any]:
    return list(getattr(getattr(entry.model, "model", None), "dynamic_vbars", {}).values())


def pinned(layer: Any, device: torch.device, stack: ExitStack) -> list[Tensor | None] | None:
    """Return the weight and bias as they are stored, which stay put until the stack closes. None means paged out."""
    if not _is_paged(layer, device):
        return [layer.weight, layer.bias]
    pager = importlib.import_module("comfy_aimdo.model_vbar")
    if (signature := pager.vbar_fault(layer._v)) is None:
        return None
    stack.callback(pager.vbar_unpin, layer._v)
    return [layer._v_weight, layer._v_bias] if pager.vbar_signature_compare(signature, layer._v_signature) else None


def _is_paged(layer: Any, device: torch.device) -> bool:
    return hasattr(layer, "_v") and layer.weight.device != device


def uploading(block: Block, stack: ExitStack) -> AbstractContextManager[Any]:
    """Send a block's weights through one of ComfyUI's two upload streams, and the next block's through the other.

    A stream waits only for the block that used it last, so each upload runs beside the block before its own.
    """
    if block.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return nullcontext()
    if not any(_is_paged(part.module, block.device) for part in block.parts):
        return _on_upload_stream(block, stack)
    _prefetch(block, stack)
    return nullcontext()


def patches_in_place(module: torch.nn.Module) -> bool:
    """Say whether a model has prefetched weights to which each use adds their LoRA once more."""
    return any(
        getattr(layer, "_prefetch", {}).get("signature", True) is None
        and any(getattr(layer, f"{name}_lowvram_function", None) for name in ("weight", "bias"))
        for layer in module.modules()
    )


@contextmanager
def _on_upload_stream(block: Block, stack: ExitStack) -> Iterator[None]:
    if (stream := comfy.model_management.get_offload_stream(block.device)) is None:
        yield
        return
    computing = torch.cuda.current_stream(block.device)
    functions = [function for part in block.parts for function in getattr(part.module, "weight_function", ())]
    if any(type(function).__module__ != "comfy.model_patcher" for function in functions):
        stream.wait_stream(computing)  # unlike a LoRA, another pack's function may read what this step has computed
    stack.callback(stream.wait_stream, computing)  # the weights' memory goes back to this stream
    token = IS_ON_UPLOAD_STREAM.set(True)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        IS_ON_UPLOAD_STREAM.reset(token)
        computing.wait_stream(stream)


def _prefetch(block: Block, stack: ExitStack) -> None:
    """Use the queue through which ComfyUI's newest models fetch their own blocks."""
    queues, paged = sys.modules.get("comfy.model_prefetch"), [p for p in block.parts if hasattr(p.module, "_v")]
    # A hooked layer may run twice, and would then add its LoRA to the same upload twice.
    if queues is None or any(hasattr(p.module, "_prefetch") or (p.called_out and not p.is_pure) for p in paged):
        return
    queue: list[Any] = [None, block.module, None]
    stack.callback(_end_prefetch, queues, queue, block)
    queues.prefetch_queue_pop(queue, block.device, block.module)
    # Lest an attention patch upload something of its own over these weights, their buffer is ours until the block ends.
    buffers, stream = comfy.model_management.STREAM_AIMDO_CAST_BUFFERS, queue[0][0]
    if stream in buffers:
        stack.callback(_return_buffer, buffers, stream, buffers.pop(stream))


def _return_buffer(buffers: dict[Any, Any], stream: Any, buffer: Any) -> None:
    if stream in buffers:  # a patch has made another, which is about to be unmapped
        torch.cuda.synchronize(stream.device)
    buffers[stream] = buffer


def _end_prefetch(queues: Any, queue: list[Any], block: Block) -> None:
    if isinstance(queue[0], tuple) and queue[0][0] is not None:
        queue[0][0].wait_stream(torch.cuda.current_stream(block.device))
    queues.cleanup_prefetched_modules(block.module, list(block.module.modules()))


def move_small_weights(patcher: Any, places: dict[Any, Tensor]) -> None:
    """Dynamic VRAM uploads small weights anew for each run. Copied to where they were, they need no new CUDA graph.

    Only weights that ComfyUI has a backup of are moved, since it drops those before it loads or unloads the model.
    """
    for name in [*patcher.backup, *patcher.backup_buffers]:
        weight = comfy.utils.get_attr(patcher.model, name)
        if type(weight) in (Tensor, torch.nn.Parameter) and weight.nbytes <= _SMALL_BYTES:
            if (key := (name, weight.shape, weight.dtype, weight.device)) not in places:
                with torch.inference_mode(False):  # so that any later mode can write it
                    places[key] = torch.empty_like(weight)
            moved = places[key].copy_(weight.detach())
            comfy.utils.set_attr(
                patcher.model, name, moved if type(weight) is Tensor else torch.nn.Parameter(moved, False)
            )


class Layouts:
    """Turns convolutions' weights channels-last where they lie on the card, and back when the run ends."""

    def __init__(self) -> None:
        self._turned: dict[Any, torch.device] = {}

    def channels_last(self, layer: Any, current: Tensor) -> Tensor:
        stored = getattr(layer, "_v_weight", None) if _is_paged(layer, current.device) else layer.weight
        if type(stored) not in (Tensor, torch.nn.Parameter) or stored is None or not stored.is_set_to(current):
            return current  # it was made for this call alone
        self._turned[layer] = current.device
        return _rearrange(stored, torch.channels_last)

    def restore(self) -> None:
        while self._turned:
            layer, device = self._turned.popitem()
            with ExitStack() as stack, suppress(torch.OutOfMemoryError):  # the values are right in either layout
                weight, _ = pinned(layer, device, stack) or (None, None)
                if weight is not None and not weight.is_contiguous():
                    _rearrange(weight, torch.contiguous_format)


@torch.inference_mode()
def _rearrange(weight: Tensor, layout: torch.memory_format) -> Tensor:
    """The address stays, so a graph that was captured in one run serves the next."""
    turned = weight.clone(memory_format=layout)
    weight.as_strided_(weight.shape, turned.stride()).copy_(turned)
    return weight
