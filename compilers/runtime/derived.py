"""Prepacked copies of one model's weights on a CPU, kept from run to run."""

import functools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..blocks.block import Weight
from ..blocks.host import HostMemory
from ..passes.recipes import Recipe
from ..support.machine import return_free_pages
from .status import STATUS

# The layout that oneDNN chose for each convolution and input size, so that a new size repacks only what it must.
_layouts: dict[str, bytes] = {}
_MOST_LAYOUTS = 10_000
# Weights that are rewritten more often than this in one run, as by a LoRA on one prompt only, are not worth copying.
_MOST_REWRITES = 3


class WeightSample:
    """A few values of some weights, which are nearly free to compare on every call."""

    def __init__(self, weights: Sequence[Tensor | None]) -> None:
        self._views = [_spread(weight) for weight in weights if weight is not None]
        self._versioned = [view for view in self._views if not view.is_inference()]
        self.values = self._look()

    def is_same(self) -> bool:
        return self._look() == self.values

    def _look(self) -> list[int]:
        return torch.cat(self._views).tolist() + [view._version for view in self._versioned] if self._views else []


def _spread(weight: Tensor) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    step = span // 8 | 1
    return weight.detach().as_strided([(span - 1) // step + 1], [step]).view(torch.int32)


@dataclass
class _Copy:
    tensor: Tensor
    layout: bytes
    fingerprint: Tensor
    #: The generation, and the source's address and a sample of it, when the copy was last found current.
    seen: object


class DerivedWeights:
    """Holds at most one copy of each weight."""

    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[nn.Module, dict[str, _Copy]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        #: A result of `get` is good while this number stays the same.
        self.generation = 0
        self._rewrites = 0
        self._has_left_gaps = False

    def __bool__(self) -> bool:
        return any(self._copies.values())

    def verify_again(self, mid_run: bool = False) -> None:
        """Compare each copy with its source before its next use. Tensors give no sign of being written."""
        self._rewrites = self._rewrites + 1 if mid_run else 0
        self.generation += 1

    def reset_rewrite_count(self) -> None:
        """A new run starts, with no reason to doubt the copies."""
        self._rewrites = 0

    def release(self) -> None:
        self._copies.clear()
        self.generation += 1

    def tidy(self) -> None:
        """Give back the memory that making copies has freed. Over many runs it would reach several times their size."""
        if self._has_left_gaps:
            self._has_left_gaps = False
            return_free_pages()

    def get(self, weight: Weight, recipe: Recipe, size: Sequence[int], memory: HostMemory) -> Tensor | None:
        """Return the weight's fast form, or None where the caller must use the recipe's stand-in."""
        source = weight.resident
        if source is None:
            return None
        if recipe.takes_as_it_is(source):
            return source
        with self._lock:
            copies = self._copies.setdefault(weight.owner, {})
            held = copies.get(weight.name)
            use = repr((weight.shape, recipe.geometry, recipe.is_folded, recipe.is_adaptive, size))
            seen = (self.generation, source.data_ptr(), WeightSample([source]).values)
            if held is not None and held.seen == seen:
                # Two sizes alternate in this run. Repacking for each would cost more than it gains.
                layout = _layouts[use] if use in _layouts else _prepare(use, recipe, source, size)[1]
                return held.tensor if layout == held.layout else None
            fingerprint = _fingerprint(source)
            if held is not None and held.layout == _layouts.get(use) and torch.equal(held.fingerprint, fingerprint):
                held.seen = seen
                return held.tensor
            has_room = copies.pop(weight.name, None) is not None or memory.has_room(source.nbytes, source.device)
            if not has_room or self._rewrites > _MOST_REWRITES:
                return None
            made = copies[weight.name] = _Copy(*_prepare(use, recipe, source, size), fingerprint, seen)
            self._has_left_gaps = True
            return made.tensor


def _prepare(use: str, recipe: Recipe, source: Tensor, size: Sequence[int]) -> tuple[Tensor, bytes]:
    if len(_layouts) > _MOST_LAYOUTS:
        _layouts.clear()
    with STATUS.timing("prepack"):
        tensor, _layouts[use] = recipe.prepare(source, size)
    return tensor, _layouts[use]


def _fingerprint(weight: Tensor) -> Tensor:
    """Reduce each row to a number that any change moves, in one pass over the memory."""
    if weight.ndim == 4 and not weight.is_contiguous():
        weight = weight.permute(0, 2, 3, 1)
    rows = weight.reshape(weight.shape[0], -1)
    return rows @ _probe(rows.shape[1])


@functools.lru_cache(maxsize=64)
def _probe(length: int) -> Tensor:
    return torch.randn(length, generator=torch.Generator().manual_seed(0))
