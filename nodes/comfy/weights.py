"""Get a block's weights to the GPU, in the layout that its package takes."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ...compilers.blocks.block import is_own_method
from ...compilers.blocks.host import HostWeights
from ...compilers.blocks.parts import Part, Weight
from . import packed, patched_weights
from .layers import METHODS, has_foreign_functions, read_layer
from .substitutions import CAST, is_known, is_stock, looking_once
from .vram import IS_ON_UPLOAD_STREAM, EvictionRecovery, is_paged, pinned

_UNET = "comfy.ldm.modules.diffusionmodules.openaimodel"
_BYPASS = "comfy.weight_adapter.bypass"
_BOOKKEEPING = frozenset(
    "comfy_patched_weights prev_comfy_cast_weights seed_key weight_comfy_model_dtype bias_comfy_model_dtype "
    "comfy_need_lazy_init_bias weight_lowvram_function bias_lowvram_function _prefetch _pins _pin_state _v "
    "_v_weight _v_bias _v_signature _v_block _v_block_faulted".split()
)


class ComfyWeights(HostWeights):
    """The weights of ComfyUI's layers during one run, however they are offloaded, cast or patched."""

    layer, reading = staticmethod(read_layer), staticmethod(looking_once)
    layer_modules = ("torch.", "comfy.ops", "comfy_kitchen", packed.__name__)

    def __init__(self) -> None:
        #: The layers whose weights we have made channels-last, with their devices.
        self._turned: dict[Any, torch.device] = {}
        self._readmission = EvictionRecovery()
        #: Another's CUDA graph goes on reading a weight in the layout that it had when it was captured.
        self.may_rearrange: Callable[[], bool] = lambda: True

    def ignores(self, attribute: str) -> bool:
        """Say whether an attribute is ComfyUI's bookkeeping for loading and patching a layer."""
        return attribute in _BOOKKEEPING

    def is_self_contained(self, layer: torch.nn.Module) -> bool:
        """Say whether a layer runs only ComfyUI's or torch's code, which includes ComfyUI's bypass LoRAs around it."""
        forward: Any = vars(layer).get("forward")
        while type(hook := getattr(forward, "__self__", None)).__module__ == _BYPASS and is_stock(forward):
            if not type(hook.adapter).__module__.startswith("comfy."):  # type: ignore[union-attr]
                return False
            forward = hook.original_forward  # type: ignore[union-attr]
        kind = type(layer)
        is_own = forward is None or (is_own_method(layer, forward) and forward.__func__ is kind.forward)
        methods = [getattr(kind, name) for name in METHODS if hasattr(kind, name)]
        return is_own and all(map(is_stock, methods)) and is_known(CAST) and not has_foreign_functions(layer)

    def uploading(
        self, block: torch.nn.Module, parts: Sequence[Part], device: torch.device, stack: ExitStack
    ) -> AbstractContextManager[Any]:
        """Send a block's weights through one of ComfyUI's two upload streams, and the next block's through the other.

        A stream waits only for the block that used it last, so each upload runs beside the block before its own. Fetch
        the weights within the returned context. Paged layers are uploaded by this call itself, and held until `stack`
        closes. Off CUDA, or during a capture, nothing is done.
        """
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return nullcontext()
        if not any(is_paged(part.module, device) for part in parts):
            return _on_upload_stream(device, stack)
        _prefetch(block, parts, device, stack)
        return nullcontext()

    def step(self, model: torch.nn.Module, options: dict[str, Any]) -> AbstractContextManager[Any]:
        """Return the context for one step, which lets evicted weights back in.

        Also keep a model from prefetching its own blocks where it would upload the originals of kept weights. That
        writes into `options`.
        """
        if options.get("prefetch_dynamic_vbars") and patched_weights.has_paged(model):
            options["prefetch_dynamic_vbars"] = False  # ComfyUI has made these options for this call alone
        return self._readmission.step()

    def rewind_point(self, module: torch.nn.Module) -> Callable[[], bool]:
        """Return a function that undoes dynamic VRAM's record of this module's uses from now on.

        Dynamic VRAM gives a layer's first use its LoRA unrounded, and keeps the rounded weight for later ones.

        It knows a first use by the layer's signature, so the earlier signature is put back. Weights that the model has
        prefetched are dropped: each use would add their LoRA once more, and other uploads reuse their buffer.
        """
        layers: list[Any] = [layer for layer in module.modules() if "_v" in vars(layer)]
        signatures = {layer: layer._v_signature for layer in layers if _has_paged_lora(layer)}
        if signatures:
            self._readmission.note_extra_call()

        def rewind() -> bool:
            """Put the signatures back and drop the prefetched weights. Say whether there was anything to undo."""
            changed = [layer for layer, signature in signatures.items() if layer._v_signature is not signature]
            prefetched = [layer for layer in layers if hasattr(layer, "_prefetch")]
            if not changed and not prefetched:
                return False
            torch.cuda.synchronize()  # the next upload overwrites what the GPU may still be reading
            if prefetched:
                sys.modules["comfy.model_prefetch"].cleanup_prefetched_modules(module, prefetched)
            for layer in changed:
                layer._v_signature = signatures[layer]
            return True

        return rewind

    def channels_last(self, block: torch.nn.Module, weight: Weight, current: Tensor) -> Tensor:
        """Make a UNet's stored weight channels-last where it lies, and return it. Return any other as it is.

        Code that runs uncompiled gets these weights too, and only the UNet's is known to take either layout. `current`
        is the tensor that the block is about to get. It stays as it is if it is only a copy of the stored one, or if
        another's CUDA graph reads the weights.
        """
        if type(block).__module__ != _UNET or not self.may_rearrange():
            return current
        layer: Any = weight.owner
        stored = getattr(layer, "_v_weight", None) if is_paged(layer, current.device) else layer.weight
        if type(stored) not in (Tensor, torch.nn.Parameter) or stored is None or not stored.is_set_to(current):
            return current  # it was made for this call alone
        self._turned[layer] = current.device
        return _rearrange(stored, torch.channels_last)

    def restore_layouts(self) -> None:
        """Make the weights that were turned channels-last contiguous again, unless another's CUDA graph reads them.

        One that is paged out, or for whose copy the GPU has no room, is silently skipped and forgotten.
        """
        while self._turned and self.may_rearrange():
            layer, device = self._turned.popitem()
            with ExitStack() as stack, suppress(torch.OutOfMemoryError):  # the values are right in either layout
                weight, _ = pinned(layer, device, stack) or (None, None)
                if weight is not None and not weight.is_contiguous():
                    _rearrange(weight, torch.contiguous_format)


def _has_paged_lora(layer: Any) -> bool:
    """Say whether dynamic VRAM adds a LoRA to this layer's weight or bias as it uploads them."""
    return any(getattr(layer, f"{name}_lowvram_function", None) for name in ("weight", "bias"))


@torch.inference_mode()
def _rearrange(weight: Tensor, layout: torch.memory_format) -> Tensor:
    """Give a weight another memory format in place, and return it.

    The address stays, so a graph that was captured in one run serves the next. For a moment it needs room for a second
    copy.
    """
    turned = weight.clone(memory_format=layout)
    weight.as_strided_(weight.shape, turned.stride()).copy_(turned)
    return weight


@contextmanager
def _on_upload_stream(device: torch.device, stack: ExitStack) -> Iterator[None]:
    """Launch this context's work on ComfyUI's next upload stream, if it has any. Later work waits for it."""
    if (stream := comfy.model_management.get_offload_stream(device)) is None:
        yield
        return
    computing = torch.cuda.current_stream(device)
    stack.callback(stream.wait_stream, computing)  # the weights' memory goes back to this stream
    token = IS_ON_UPLOAD_STREAM.set(True)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        IS_ON_UPLOAD_STREAM.reset(token)
        computing.wait_stream(stream)


def _prefetch(block: torch.nn.Module, parts: Sequence[Part], device: torch.device, stack: ExitStack) -> None:
    """Upload a block's paged layers, and hold them on the GPU until the stack closes.

    This uses the queue through which ComfyUI's newest models fetch their own blocks. Nothing is done if this ComfyUI
    has none, or if any paged layer is prefetched already or is called out.
    """
    queues = sys.modules.get("comfy.model_prefetch")
    paged = [part for part in parts if hasattr(part.module, "_v")]
    # A layer that is called out may run twice, and would then add its LoRA to the same upload twice.
    if queues is None or any(hasattr(part.module, "_prefetch") or part.called_out for part in paged):
        return
    layers = list(dict.fromkeys(part.module for part in paged))
    kept = patched_weights.to_upload(layers, device)
    others = [layer for layer in layers if layer not in kept]
    queue: list[Any] = [None, others if kept else block, None]
    stack.callback(_end_prefetch, queues, queue, block, device)
    queues.prefetch_queue_pop(queue, device, block)
    head = queue[0]  # now the upload's stream, and what ComfyUI has prefetched
    stream = head[0]
    if kept:
        stream = stream or comfy.model_management.get_offload_stream(device)
        queue[0] = (stream, head[1])
        patched_weights.upload(kept, others, stream, device, stack)
    # Lest an attention patch upload something of its own over these weights, their buffer is ours until the block ends.
    buffers = comfy.model_management.STREAM_AIMDO_CAST_BUFFERS
    if stream in buffers:
        stack.callback(_return_buffer, buffers, stream, buffers.pop(stream))


def _return_buffer(buffers: dict[Any, Any], stream: Any, buffer: Any) -> None:
    """Give an upload stream's buffer back to ComfyUI."""
    if stream in buffers:  # a patch has made another, which is about to be unmapped
        torch.cuda.synchronize(stream.device)
    buffers[stream] = buffer


def _end_prefetch(queues: Any, queue: list[Any], block: torch.nn.Module, device: torch.device) -> None:
    """Have the upload stream wait for the block's work, and release the block's prefetched weights."""
    head = queue[0]
    stream = head[0] if isinstance(head, tuple) else None
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream(device))
    queues.cleanup_prefetched_modules(block, list(block.modules()))
