"""Keep the weights of offloaded layers with their LoRAs applied, so that ComfyUI need not apply them at every step.

What is kept is what ComfyUI's own cast has just given, and only where that is no larger than the stored weight. Under
dynamic VRAM it lies in ComfyUI's pinned memory (`pins.py`). Otherwise it is a copy of ours, which ends with its patch.
"""

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import comfy.model_management
import psutil
import torch
from torch import Tensor, nn

from ...compilers.devices.cuda import is_capturing
from ..boundary.names import Feature, has
from . import packed
from .vram import is_paged

Pair = tuple[Tensor, Tensor | None]

_NAMES = ("weight", "bias")
#: Tells apart the model's sets of LoRAs during a call. None means that nothing may be kept or used.
_patches_id: ContextVar[Hashable | None] = ContextVar("quickstep_patches_id", default=None)


class Kept:
    """One layer's patched weight and bias."""

    def __init__(self) -> None:
        #: All that the values depend on: the layer's patches, and the arguments of ComfyUI's cast.
        self.patches: Hashable = None
        self.cast: Hashable = None
        #: The tensors themselves, or under dynamic VRAM their shapes and types.
        self.tensors: Sequence[Any] = ()
        #: Where they lie on the GPU while their block runs.
        self.uploaded: Sequence[Any] | None = None
        #: The bytes that it takes beyond what ComfyUI had.
        self.extra_bytes = 0


_paged: weakref.WeakKeyDictionary[nn.Module, Kept] = weakref.WeakKeyDictionary()
#: By ComfyUI's patch function, which it drops when the layer is loaded or its LoRAs change.
_static: weakref.WeakKeyDictionary[Any, Kept] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def patched_by(patcher: Any) -> Iterator[None]:
    """Keep and use weights for the patcher's LoRAs within this context.

    Nothing is kept or used beside a scheduled LoRA, which writes into the stored weights. If memory is short, our own
    copies are dropped first. That means host RAM, and all models' copies.
    """
    group = getattr(patcher, "current_hooks", None)
    has_hooks = bool(getattr(group, "hooks", None) or getattr(patcher, "hook_backup", None))
    token = _patches_id.set(None if has_hooks else getattr(patcher, "patches_uuid", None))
    if _static and not _has_room_for(0):
        _static.clear()
    try:
        yield
    finally:
        _patches_id.reset(token)


def take(layer: Any, device: torch.device, cast: Hashable) -> Pair | None:
    """Return the layer's kept weight and bias on the device, or None if ComfyUI must produce them.

    `cast` holds the arguments of ComfyUI's cast, and must be as at `keep`. A paged layer's are there only after
    `upload`.
    """
    kept = _paged.get(layer)
    if kept is not None and kept.uploaded is not None:
        return (kept.uploaded[0], kept.uploaded[1]) if kept.cast == cast else None
    if not _static:
        return None
    functions = _static_functions(layer)
    if not functions:
        return None
    kept = _static.get(functions[0])
    if kept is None or (kept.patches, kept.cast) != (_describe(layer, functions), cast):
        return None
    non_blocking = comfy.model_management.device_supports_non_blocking(device)
    weight, bias = (None if each is None else each.to(device, non_blocking=non_blocking) for each in kept.tensors)
    assert weight is not None
    return weight, bias


def keep(layer: Any, weight: Tensor, bias: Tensor | None, cast: Hashable) -> None:
    """Keep what ComfyUI's cast has just given, if it would do the same work again at the next step.

    The copy is in host RAM, and `cast` holds the cast's arguments. Nothing is kept outside `patched_by`, during a
    capture, for a pack's patches, for a weight that is larger than the stored one, or if RAM is short.
    """
    if is_capturing():
        return
    if is_paged(layer, weight.device):
        is_streamed = getattr(layer, "_prefetch", {}).get("signature", "none") is None
        patches = _describe(layer, _paged_functions(layer)) if is_streamed else None
        if patches and has(Feature.PINS):
            _keep_paged(layer, (weight, bias), patches, cast)
    elif functions := _static_functions(layer):
        patches = _describe(layer, functions)
        if patches:
            _keep_static(layer, functions[0], (weight, bias), patches, cast)


def has_paged(network: nn.Module) -> bool:
    """Say whether any layer of a network has kept weights under dynamic VRAM."""
    return bool(_paged) and any(layer in _paged for layer in network.modules())


def to_upload(layers: Sequence[Any], device: torch.device) -> list[Any]:
    """Return the paged layers whose kept weights serve now. The memory of outdated ones goes back to ComfyUI.

    A layer for which dynamic VRAM has room is left out. Its kept weights may be copied into its pages here.
    """
    serving = []
    for layer in [layer for layer in layers if layer in _paged]:
        from . import pins

        kept = _paged[layer]
        patches = _describe(layer, _paged_functions(layer))
        if patches is None or kept.patches != patches or pins.pin_of(kept) is None:
            kept.patches = None
            if pins.give_back(kept, layer):
                del _paged[layer]
        elif not pins.move_to_gpu_if_room(kept, layer, device):
            serving.append(layer)
    return serving


def upload(layers: Sequence[Any], others: Sequence[Any], stream: Any, device: torch.device, stack: ExitStack) -> None:
    """Send these layers' kept weights to the GPU, behind what ComfyUI has prefetched of the `others`.

    `layers` come from `to_upload`. `take` finds their weights until the stack closes.
    """
    from . import pins

    for kept, tensors in pins.upload([_paged[layer] for layer in layers], others, stream, device):
        kept.uploaded = tensors
        stack.callback(setattr, kept, "uploaded", None)


def free_duplicates(patcher: Any) -> None:
    """Free the pinned originals of kept layers, which a comparison with the eager block has made.

    Only the newest pins can be freed, so this stops at the first that is no duplicate. `patcher` may be None.
    """
    if _paged and patcher is not None and hasattr(patcher.model, "dynamic_pins"):
        from . import pins

        pins.free_newest(patcher, lambda owner: owner in _paged and pins.pin_of(_paged[owner]) is not None)


def _extra_bytes() -> int:
    """Count the bytes of host RAM that all models' kept weights take beyond what ComfyUI had."""
    return sum(kept.extra_bytes for kept in [*_static.values(), *_paged.values()])


def _keep_paged(layer: Any, pair: Pair, patches: Hashable, cast: Hashable) -> None:
    """Keep a paged layer's patched weight and bias in a pin, in the place of any kept before. This waits for the GPU.

    The layer's own pin is taken from it if the size is the same, and otherwise a new one is allocated.
    Nothing is kept if the weight is larger than the stored one, or there is no pin to be had.
    """
    from . import pins

    if pins.size_of([pair[0]]) > pins.size_of([layer.weight]):
        return
    kept = _paged.get(layer) or Kept()
    size = pins.size_of(pair)
    kept.patches = None
    if pins.pin_of(kept) is None:
        kept.extra_bytes = 0
        if not pins.take_over(kept, layer, size) and _has_room_for(size) and pins.allocate(kept, layer, size):
            kept.extra_bytes = size
    if (tensors := pins.fill(kept, pair)) is not None:
        kept.patches, kept.cast, kept.tensors = patches, cast, tensors
        _paged[layer] = kept


def _keep_static(layer: Any, function: Any, pair: Pair, patches: Hashable, cast: Hashable) -> None:
    """Copy a patched weight and bias to the CPU, for as long as ComfyUI holds the patch `function`.

    Nothing is kept if the weight is quantised or larger than the stored one, or memory is short.
    """
    _static.pop(function, None)
    if packed.is_wrapper(layer.weight) or packed.is_wrapper(pair[0]) or pair[0].nbytes > layer.weight.nbytes:
        return
    size = sum(each.nbytes for each in pair if each is not None)
    if _has_room_for(size):
        kept = Kept()
        kept.tensors = [None if each is None else each.to("cpu", copy=True) for each in pair]
        kept.patches, kept.cast, kept.extra_bytes = patches, cast, size
        if pair[0].is_cuda and comfy.model_management.pin_memory(kept.tensors[0]):
            weakref.finalize(kept, comfy.model_management.unpin_memory, kept.tensors[0]).atexit = False
        _static[function] = kept


def _has_room_for(size: int) -> bool:
    """Say whether our copies, with `size` more bytes, would take at most half of the host RAM free without them."""
    return bool(_extra_bytes() + 2 * size <= psutil.virtual_memory().available)


def _paged_functions(layer: Any) -> list[Any]:
    """Return the layer's patches under dynamic VRAM, or none if another function runs after them."""
    if layer.weight_function or layer.bias_function:
        return []
    functions = [getattr(layer, f"{name}_lowvram_function", None) for name in _NAMES]
    return [each for each in functions if each is not None]


def _static_functions(layer: Any) -> list[Any]:
    """Return the functions that ComfyUI applies to the layer's weight and bias at each call."""
    return [*layer.weight_function, *layer.bias_function]


def _describe(layer: Any, functions: Sequence[Any]) -> Hashable | None:
    """Return a key that tells these patches from any others.

    None means that nothing may be kept: there are no patches, or they may give other values at each call. It is also
    None outside `patched_by`, or beside a scheduled LoRA. Weights and patches go in by `id`, not by value.
    """
    patches_id = _patches_id.get()
    if patches_id is None or not functions:
        return None
    described = []
    for function in functions:
        if (type(function).__module__, type(function).__name__) != ("comfy.model_patcher", "LowVramPatch"):
            return None
        for strength, patch, model_strength, offset, transform in function.patches[function.key]:
            is_comfyuis = type(patch) is tuple or type(patch).__module__.startswith("comfy.weight_adapter")
            if transform is not None or not is_comfyuis or {type(strength), type(model_strength)} - {int, float}:
                return None
            described.append((function.key, strength, id(patch), model_strength, repr(offset)))
    return patches_id, id(layer.weight), id(layer.bias), *described
