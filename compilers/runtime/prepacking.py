"""Prepacked copies of one model's weights on a CPU, kept from run to run."""

import functools
import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..blocks.host import HostMemory
from ..blocks.parts import Weight
from ..passes.recipes import Recipe
from ..support.machine import return_free_pages
from ..support.writes import unmark, write_stamp
from .status import STATUS

# The layout that oneDNN chose for each convolution and input size, so that a new size repacks only what it must.
_layouts: dict[str, bytes] = {}
_MAX_LAYOUTS = 10_000
# Weights that are rewritten more often than this in one run, as by a LoRA on one prompt only, are not worth copying.
_MAX_REWRITES = 3


@dataclass
class PrepackedCopy:
    """One weight in oneDNN's layout, with what shows whether its source has changed since."""

    tensor: Tensor
    layout: bytes
    #: The generation in which it was last handed out.
    generation: int
    fingerprint: Tensor
    stamp: Hashable | None
    #: The source's, which the stamp has marked.
    storage: weakref.ref[torch.UntypedStorage]

    def is_of(self, source: Tensor) -> bool:
        """Say whether it has the source's present values. They are read only if they may have been written.

        They are compared by fingerprint. Asking also marks the source's storage copy-on-write, and updates the stamp.
        """
        stamp = write_stamp(source)
        if stamp is not None and stamp == self.stamp:
            return True
        if self.storage() is not source.untyped_storage():
            self.unmark()
            self.storage = weakref.ref(source.untyped_storage())
        is_same = torch.equal(self.fingerprint, _fingerprint(source))
        self.stamp = stamp if is_same else None
        return is_same

    def unmark(self) -> None:
        """Take the copy-on-write mark off the source's storage, if that is still alive."""
        if (storage := self.storage()) is not None:
            unmark(storage)


class PrepackedWeightCache:
    """One model's prepacked weights, with at most one copy of each. It is true while it holds any."""

    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[nn.Module, dict[str, PrepackedCopy]] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        #: A result of `get` is good while this number stays the same.
        self.generation = 0
        self._rewrites = 0
        self._has_left_gaps = False
        #: Memory for each weight's transformed form. New memory for each would cost more in page faults than the work.
        self._scratch = torch.UntypedStorage(0, device="cpu")

    def __bool__(self) -> bool:
        return any(self._copies.values())

    def verify_again(self, mid_run: bool = False) -> None:
        """Have each plan ask for its copies again, as the weights or the sizes may have changed.

        With `mid_run`, this counts as a rewrite of the weights. Otherwise that count starts again. After more than
        three rewrites, `get` makes no copies.
        """
        self._rewrites = self._rewrites + 1 if mid_run else 0
        self.generation += 1

    def reset_rewrite_count(self) -> None:
        """Forget the rewrites so far, for a new run that has no reason to doubt the copies."""
        self._rewrites = 0

    def unmark(self) -> None:
        """Take the copy-on-write marks off all weights. Each is then read again before its copy's next use."""
        with self._lock:
            for copy in [copy for copies in list(self._copies.values()) for copy in copies.values()]:
                copy.unmark()

    def release(self) -> None:
        """Unmark the weights, and free all copies."""
        self.unmark()
        self._copies.clear()
        self.generation += 1

    def tidy(self) -> None:
        """Give back the RAM that making copies has freed. Over many runs it would reach several times their size."""
        if self._has_left_gaps:
            self._has_left_gaps = False
            self._scratch = torch.UntypedStorage(0, device="cpu")
            return_free_pages()

    def get(self, weight: Weight, recipe: Recipe, size: Sequence[int], memory: HostMemory) -> PrepackedCopy | None:
        """Return a resident weight's prepacked copy, made if need be. None means: use the recipe's stand-in.

        `size` is that of the convolution's input. None comes when RAM is short, the weights keep being rewritten, or
        another size in this generation holds the copy in another layout. The source is marked copy-on-write.
        """
        source = weight.resident
        assert source is not None
        with self._lock:
            copies = self._copies.setdefault(weight.owner, {})
            use = repr((weight.shape, recipe.geometry, recipe.is_folded, recipe.is_adaptive, size))
            held = copies.get(weight.name)
            if held is not None and held.is_of(source):
                if held.generation == self.generation:
                    # Two sizes alternate in this run. Repacking for each would cost more than it gains.
                    if use in _layouts:
                        layout = _layouts[use]
                    else:
                        _, layout = self._prepare(use, recipe, source, size)
                    return held if layout == held.layout else None
                if held.layout == _layouts.get(use):
                    held.generation = self.generation
                    return held
            if held is not None:
                held.unmark()
            needed = recipe.prepared_bytes(source, size)
            has_room = copies.pop(weight.name, None) is not None or memory.has_room(needed, source.device)
            if not has_room or self._rewrites > _MAX_REWRITES:
                return None
            tensor, layout = self._prepare(use, recipe, source, size)
            copies[weight.name] = PrepackedCopy(
                tensor,
                layout,
                generation=self.generation,
                fingerprint=_fingerprint(source),
                stamp=write_stamp(source),
                storage=weakref.ref(source.untyped_storage()),
            )
            return copies[weight.name]

    def _prepare(self, use: str, recipe: Recipe, source: Tensor, size: Sequence[int]) -> tuple[Tensor, bytes]:
        """Prepack a weight, and remember the layout that oneDNN chose for this `use`. Return the copy and layout."""
        if len(_layouts) > _MAX_LAYOUTS:
            _layouts.clear()
        self._has_left_gaps = True
        with STATUS.timing("prepack"):
            tensor, _layouts[use] = recipe.prepare(source, size, self._scratch)
        return tensor, _layouts[use]


def _fingerprint(weight: Tensor) -> Tensor:
    """Reduce each row to one number, in one pass over the memory, and return the numbers' bits as int32.

    A change moves the number unless it is lost in rounding, or the row holds a NaN or an infinity.
    """
    if weight.ndim == 4 and not weight.is_contiguous():
        weight = weight.permute(0, 2, 3, 1)
    rows = weight.reshape(weight.shape[0], -1)
    return (rows.detach() @ _probe(rows.shape[1])).view(torch.int32)  # so that NaN equals itself


@functools.lru_cache(maxsize=64)
def _probe(length: int) -> Tensor:
    """Return a fixed random CPU vector of this length, without touching the global generator. Callers share it."""
    return torch.randn(length, generator=torch.Generator().manual_seed(0), device="cpu")
