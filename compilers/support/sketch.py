"""Compare large tensors without keeping them.

A sketch adds a tensor's values, each with a random sign, into a fixed number of buckets. Every value counts, and the
L2 distance between two sketches is that between their tensors: to about 1% where many values differ, and
roughly where a few do.
"""

import torch
from torch import Tensor

_BUCKETS = 2**16
_CHUNK = 16 * _BUCKETS
#: Masks hold infinities, or the most negative number, which would swamp a sum. Only their places are kept.
_HUGE = 1e15


class Sketch:
    """A small summary of a tensor, from which its distance to another can be estimated.

    A tensor of integers or booleans is kept whole.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        #: Its elements are integers or booleans, and so are never rounded.
        self.is_exact = not (tensor.is_floating_point() or tensor.is_complex())
        if not self.is_exact:
            real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            self._values, self._huge = _fold(real.detach().reshape(-1))
        else:
            self._values = tensor.clone()

    @property
    def norm(self) -> float:
        """The estimated L2 norm of a floating-point tensor, without its huge values."""
        return float(torch.linalg.vector_norm(self._values))

    @property
    def has_nan(self) -> bool:
        """Whether the tensor holds a NaN."""
        return bool(self._values.isnan().any())

    def distance(self, other: "Sketch") -> float:
        """Estimate the L2 distance between the two tensors. It is infinite if their huge values differ.

        Tensors whose elements are not floating-point are either equal or infinitely far apart.
        """
        if self.is_exact or other.is_exact:
            return 0.0 if self.dtype == other.dtype and torch.equal(self._values, other._values) else torch.inf
        if not torch.equal(self._huge, other._huge):
            return torch.inf
        return float(torch.linalg.vector_norm(self._values - other._values))


def _fold(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the buckets of the ordinary values, and those of the huge ones' signs.

    Values that fit into the buckets are kept one by one, without random signs. Both results are float32, on the values'
    device.
    """
    if len(values) <= _BUCKETS:
        ordinary, huge = _apart(values)
        return ordinary, huge
    has_huge = not all(bound.float().abs() <= _HUGE for bound in _bounds(values))
    chunks = values.split(_CHUNK)
    signs = _signs(len(chunks[0]) + len(chunks), values.device)
    buckets = signs.new_zeros(2, _BUCKETS)
    for shift, chunk in enumerate(chunks):
        rows = _apart(chunk) if has_huge else chunk.float()[None]
        signed = rows * signs[shift : shift + len(chunk)]
        if rest := -len(chunk) % _BUCKETS:
            signed = torch.nn.functional.pad(signed, (0, rest))
        buckets[: len(rows)] += signed.view(len(rows), -1, _BUCKETS).sum(1)
    return buckets[0], buckets[1]


def _bounds(values: Tensor) -> tuple[Tensor, ...]:
    """Return the least and the greatest value. 8-bit floats have no such reduction, and are read as float16."""
    return tuple(torch.aminmax(values if values.itemsize > 1 else values.half()))


def _signs(count: int, device: torch.device) -> Tensor:
    """Return `count` values of 1 or -1, which look random and are the same at each call."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randint(2, [count], generator=generator, device=device, dtype=torch.float32).mul_(2).sub_(1)


def _apart(values: Tensor) -> Tensor:
    """Return one row of the ordinary values, and one with the signs of the huge ones.

    Each is float32, and has 0 in the places of the other's values.
    """
    values = values.float()
    is_huge = values.abs() > _HUGE
    return torch.stack([values.masked_fill(is_huge, 0), values.sign().masked_fill_(~is_huge, 0)])
