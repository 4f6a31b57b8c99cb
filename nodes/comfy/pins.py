"""Hold patched weights in dynamic VRAM's pinned memory, where ComfyUI frees them as it would its own.

ComfyUI uploads a streamed layer from a pinned copy, its *pin*. Any object can own one. Where the patched weights have
the same size, their owner takes the layer's pin over, and so needs no more memory.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.pinned_memory
import torch
from torch import Tensor

from .packed import is_wrapper

_SUBSET = "weights"
#: Where ComfyUI's state for a subset has its stack of pins, and where an entry of that stack has the pin's owner.
_STACK, _OWNER = 1, 0


def size_of(tensors: Sequence[Any]) -> int:
    """Return the bytes that these tensors take side by side, with ComfyUI's alignment."""
    return int(comfy.memory_management.vram_aligned_size(list(tensors)))


def pin_of(owner: Any) -> Tensor | None:
    """Return an owner's pin, or None if it has none, as when ComfyUI has freed it or given it to another."""
    return vars(owner).get("_pins", {}).get(_SUBSET, {}).get("pin")  # type: ignore[no-any-return]


def take_over(owner: Any, layer: Any, size: int) -> bool:
    """Give the layer's pin to `owner`, if it has `size` bytes and is not writable. Say whether that was done."""
    pin = pin_of(layer)
    if pin is None or pin.nbytes != size or layer._pin_state.get("writable"):
        return False
    _move(layer, owner)
    return True


def give_back(owner: Any, layer: Any) -> bool:
    """Fill an owner's pin with the layer's own weights, and return it to the layer. Say whether the owner has none.

    The owner keeps its pin if the layer has one already, or the sizes differ. A return first waits for the GPU.
    """
    originals = [layer.weight, layer.bias]
    pin = pin_of(owner)
    if pin is not None and pin_of(layer) is None and pin.nbytes == size_of(originals):
        torch.cuda.synchronize()  # an upload may still be reading it
        comfy.model_management.cast_to_gathered(originals, pin)
        _move(owner, layer)
    return pin_of(owner) is None


def allocate(owner: Any, layer: Any, size: int) -> bool:
    """Ask ComfyUI for a new pin of `size` bytes for `owner`, which it may refuse. Say whether the owner has a pin.

    Nothing is asked for if the layer's pins are writable.
    """
    if not layer._pin_state.get("writable"):
        owner._pin_state = layer._pin_state
        comfy.pinned_memory.pin_memory(owner, _SUBSET, size)
    return pin_of(owner) is not None


def fill(owner: Any, tensors: Sequence[Any]) -> list[Any] | None:
    """Copy tensors from the GPU into an owner's pin, and return meta tensors of their shapes and dtypes.

    None means that the owner has no pin of exactly their size. Otherwise this waits for the GPU first.
    """
    pin = pin_of(owner)
    if pin is None or pin.nbytes != size_of(tensors):
        return None
    torch.cuda.synchronize()  # an upload may still be reading it
    for target, source in zip(_views(tensors, pin), tensors, strict=True):
        for place, values in zip(_plain_parts(target), _plain_parts(source), strict=True):
            place.copy_(values)
    return _views(tensors, torch.empty(pin.nbytes, dtype=torch.uint8, device="meta"))


def move_to_gpu_if_room(owner: Any, layer: Any, device: torch.device) -> bool:
    """Say whether dynamic VRAM has room to keep the layer on the GPU. If so, put the owner's tensors in its place.

    Where they have other types than ComfyUI keeps there, it fills the place itself.
    """
    pager = importlib.import_module("comfy_aimdo.model_vbar")
    if (signature := pager.vbar_fault(layer._v)) is None:
        return False
    try:
        geometries = comfy.memory_management.tensors_to_geometries([layer.weight, layer.bias])
        is_alike = list(map(_types, geometries)) == list(map(_types, owner.tensors))
        if is_alike and not pager.vbar_signature_compare(signature, layer._v_signature):
            place = importlib.import_module("comfy_aimdo.torch").aimdo_to_tensor(layer._v, device)
            comfy.model_management.cast_to_gathered([pin_of(owner)], place)
            layer._v_weight, layer._v_bias = _views(owner.tensors, place)
            layer._v_signature = signature
    finally:
        pager.vbar_unpin(layer._v)
    return True


def upload(owners: Sequence[Any], others: Sequence[Any], stream: Any, device: torch.device) -> Iterator[Any]:
    """Yield each owner with its `tensors` on the GPU. They go into the stream's buffer, behind the `others`' part.

    An owner without a pin is skipped. With no stream, each gets new GPU memory. Run the iterator to its end: only then
    is the stream waited for.
    """
    offset = sum(_buffer_bytes(layer) for layer in others if not layer._prefetch["resident"])
    for owner in owners:
        # Registering a pin can make ComfyUI unregister others, but frees none.
        if (pin := comfy.pinned_memory.get_pin(owner, _SUBSET)) is None:
            continue
        if stream is None:
            target = torch.empty(pin.nbytes, dtype=torch.uint8, device=device)
        else:
            place = comfy.model_management.get_aimdo_cast_buffer(stream, device).get(pin.nbytes, offset)
            target = importlib.import_module("comfy_aimdo.torch").aimdo_to_tensor(place, device)
        offset += pin.nbytes
        comfy.model_management.cast_to_gathered([pin], target, non_blocking=True, stream=stream)
        yield owner, _views(owner.tensors, target)
    comfy.model_management.sync_stream(device, stream)


def free_newest(patcher: Any, is_spare: Callable[[Any], bool]) -> None:
    """Free the model's newest pins for as long as their owners can spare them. Pins are freed in that order only."""
    stack = patcher.model.dynamic_pins[patcher.load_device][_SUBSET][_STACK]
    while stack and is_spare(stack[-1][_OWNER]):
        torch.cuda.synchronize(patcher.load_device)
        patcher.partially_unload_ram(1, [_SUBSET])


def _plain_parts(tensor: Any) -> list[Tensor]:
    """Return the inner tensors of a quantised tensor, a plain tensor alone, or nothing for None."""
    if is_wrapper(tensor):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [] if tensor is None else [tensor]


def _types(tensor: Any) -> list[Any]:
    """Return a tensor's dtype, and the dtype and shape of each of its plain parts."""
    return [getattr(tensor, "dtype", None), *[(part.dtype, part.shape) for part in _plain_parts(tensor)]]


def _views(tensors: Sequence[Any], memory: Tensor) -> list[Any]:
    """Return views of a byte tensor that have the shapes and dtypes of `tensors`, in ComfyUI's arrangement."""
    return comfy.memory_management.interpret_gathered_like(list(tensors), memory)  # type: ignore[no-any-return]


def _buffer_bytes(layer: Any) -> int:
    """Return the most bytes that ComfyUI's upload of a layer takes of the stream's buffer."""
    functions = [getattr(layer, f"{name}_lowvram_function", None) for name in ("weight", "bias")]
    return size_of([layer.weight, layer.bias]) + sum(each.memory_required() for each in functions if each is not None)


def _move(owner: Any, successor: Any) -> None:
    """Hand an owner's pin to its successor, in each of ComfyUI's records of it."""
    entry = owner._pins.pop(_SUBSET)
    successor._pin_state = owner._pin_state
    # With a new priority, the old owner would take another's pin whenever memory is short.
    owner._pins[_SUBSET] = {"balancer_priority": entry["balancer_priority"]}
    vars(successor).setdefault("_pins", {})[_SUBSET] = entry
    stack = owner._pin_state[_SUBSET][_STACK]
    index = entry["stack_index"]
    stack[index] = (successor, stack[index][1])
    entry["balancer_entry"][-1] = successor
