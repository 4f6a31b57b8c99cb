"""Give a foreign package a block's current weights. Its weights are constants, bound by name."""

import re
import threading
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...backends.aoti import open_loader
from ...blocks.arguments import dtype_name
from ...support.errors import BuildError
from .blueprint import Blueprint, PackageInput

# How torch names the tensors inside a tensor-subclass weight.
_INNER = re.compile(r"(.+)\.parametrizations\.(\w+)\.original(\d+)")
#: Inductor's kernels assume that a tensor's address is a multiple of this.
_ALIGNMENT_BYTES = 16
#: Keeps a row of zeros from being divided by zero.
_MIN_SCALE = 1e-12


def is_quantised(blueprint: Blueprint) -> bool:
    """Say whether the package has tensor-subclass weights, as torchao's quantised ones are."""
    return any(map(_INNER.fullmatch, blueprint.constants))


def source_of(constant: str) -> str:
    """Return the name of the weight that a constant is, or is a part of."""
    return _INNER.sub(r"\1.\2", constant)


def make_constants(blueprint: Blueprint, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a package's constants by name, quantised and laid out as it needs.

    Raise BuildError if the weights don't fit the package. One that needs no change is the weight itself, and no copy.
    """
    constants: dict[str, Tensor] = {}
    groups: dict[str, dict[str, PackageInput]] = {}
    for name, slot in blueprint.constants.items():
        if _INNER.fullmatch(name):
            groups.setdefault(source_of(name), {})[name] = slot
        elif not name.startswith("_tensor_constant"):
            constants[name] = _weight(weights, name)
    for name, slots in groups.items():
        constants |= _quantise(_weight(weights, name), slots)
    for name, slot in blueprint.constants.items():
        needed = f"{slot.dtype} {list(slot.sizes.values())}"
        found = f"{dtype_name(constants[name].dtype)} {list(constants[name].shape)}" if name in constants else "none"
        if needed != found:
            raise BuildError(f"the package is for another model: its {name} is {needed}, and this model's is {found}")
    return {name: laid_out(tensor, blueprint.constants[name]) for name, tensor in constants.items()}


def laid_out(tensor: Tensor, slot: PackageInput) -> Tensor:
    """Return the tensor with the strides that the package needs, or contiguous if it doesn't fix them all.

    It is copied only if need be. A required stride of 0 gives a contiguous tensor too.
    """
    if len(slot.strides) != tensor.ndim or 0 in slot.strides.values():
        return tensor.contiguous()
    strides = tuple(slot.strides[axis] for axis in range(tensor.ndim))
    if tensor.stride() == strides and tensor.data_ptr() % _ALIGNMENT_BYTES == 0:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _weight(weights: dict[str, Tensor], name: str) -> Tensor:
    """Return the named weight. Raise BuildError if the model lacks it."""
    if name not in weights:
        raise BuildError(f"the package is for another model: it needs {name}, which this model lacks")
    return weights[name]


def _quantise(weight: Tensor, slots: dict[str, PackageInput]) -> dict[str, Tensor]:
    """Return a weight's quantised parts, by their names in `slots`. Raise BuildError for an unknown scheme.

    The values are symmetric and 8-bit, with a scale for each row or for the whole weight, as torchao stores them. Any
    other part is zeros.
    """
    (data_name, data), *others = sorted(slots.items())
    dtype = getattr(torch, data.dtype)
    scale_names = [name for name, slot in others if slot.dtype in ("float32", "float16", "bfloat16")]
    sizes = list(slots[scale_names[0]].sizes.values()) if len(scale_names) == 1 else [0]  # [0] is refused below
    if dtype.itemsize != 1 or torch.Size(sizes).numel() not in (1, len(weight)):
        raise BuildError("the package's weights are quantised in a way that Quickstep can't reproduce")
    scale_name = scale_names[0]
    scale_dtype = getattr(torch, slots[scale_name].dtype)
    largest = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(torch.int8).max
    rows = weight.float().reshape(torch.Size(sizes).numel(), -1)
    scale = (rows.abs().amax(1, keepdim=True) / largest).clamp(min=_MIN_SCALE).to(scale_dtype)
    values = (rows / scale).clamp(-largest, largest).reshape(weight.shape)
    zeros = {name: weight.new_zeros([*slot.sizes.values()], dtype=getattr(torch, slot.dtype)) for name, slot in others}
    values = (values if dtype.is_floating_point else values.round()).to(dtype)
    return zeros | {data_name: values, scale_name: scale.reshape(sizes)}


class Loaded:
    """A loaded foreign package, which takes its constants anew in each call.

    The loader never lets go of a constant, so it is given empty shells that borrow the weights for each call.
    """

    def __init__(self, file: Path, device: torch.device) -> None:
        self._loader = open_loader(file, device)
        self._shells: dict[str, Tensor] = {}
        self._lock = threading.Lock()

    def run(self, constants: dict[str, Tensor], inputs: list[Tensor]) -> Sequence[Tensor]:
        """Run the package on these constants and inputs. It holds no constant's memory afterwards."""
        with self._lock, torch.no_grad():
            try:
                for name, tensor in constants.items():
                    if name not in self._shells:
                        with torch.inference_mode(False):
                            self._shells[name] = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                    shell = self._shells[name]
                    shell.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
                self._loader.load_constants(self._shells, False, True, True)
                return self._loader.run(inputs)  # type: ignore[no-any-return]
            finally:
                for shell in self._shells.values():
                    shell.set_(torch.UntypedStorage(0, device=shell.device), 0, [0], [1])
