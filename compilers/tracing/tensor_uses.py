"""The questions about tensors and sizes to which a trace's fakes could give another answer than the real ones."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..blocks.values import NeedsPython
from .guards import STORED_AS, Roots
from .slots import Holder, Slot

if TYPE_CHECKING:
    from .reads import Reads

_SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool)
#: The code through which Python tests a symbolic size, or turns it into text.
SIZE_METHODS = frozenset(id(getattr(kind, name).__code__) for kind in _SIZES for name in ("__bool__", "__repr__"))
_ABOUT_STRIDES = ("stride", "is_contiguous", "storage_offset", "dim_order", "_base", "_is_view", "is_set_to")


class TensorUses:
    """Notes what the answer depends on, or else refuses. A refused block is traced once more with fixed sizes."""

    def __init__(self, reads: "Reads", roots: Roots, is_symbolic: bool) -> None:
        self._reads: Reads | None = reads
        self._stored, self._is_symbolic, self._is_twin = roots.stored, is_symbolic, bool(roots.originals)
        #: The tests of sizes that the code has made.
        self.branches: list[torch.SymBool] = []
        self.reads_strides = False
        #: The tensors on which it has called `contiguous`, with None for one that is not known.
        self.made_contiguous: list[Tensor | None] = []
        #: The running code is a layer's own, for which the host has prepared the weights.
        self.is_layer_code = False

    def close(self) -> None:
        self._reads = None  # a cycle would keep the model alive

    def size_method(self, name: str, size: Any) -> None:
        if name == "__repr__":
            raise NeedsPython("turns a size or a whole number into text")
        if isinstance(test := size if isinstance(size, torch.SymBool) else size != 0, torch.SymBool):
            self.branches.append(test)

    def attribute(self, tensor: Tensor | None, name: str) -> None:
        """Account for reading an attribute of a tensor, or of an unknown object that may be one."""
        if name in _ABOUT_STRIDES and not self.is_layer_code:
            self.reads_strides = True
        elif name == "contiguous":
            self.made_contiguous.append(tensor)
        elif tensor is not None and name == "__class__":
            self.class_test(Slot((tensor,), True), None)
        elif tensor is not None and name == "dtype":
            stored = self._stored_weight(tensor)
            if stored is not None and stored.dtype != tensor.dtype:
                raise NeedsPython("asks for the type in which a weight is stored")

    def class_test(self, subject: Slot, classes: Slot | None) -> None:
        """Account for `isinstance`, or with no classes for `type`."""
        if self.is_layer_code or not self._is_twin:
            return
        kinds = _classes_in(classes.values) if classes else []
        asks_for_numbers = classes is None or (any(kind in (int, float) for kind in kinds) and _SIZES[0] not in kinds)
        may_be_a_size = any(type(value) in _SIZES for value in subject.values) or (kinds and not subject.values)
        if self._is_symbolic and asks_for_numbers and may_be_a_size:
            raise NeedsPython("asks for the class of a size")
        for tensor in [value for value in subject.values if issubclass(type(value), Tensor)]:
            stored = self._stored_weight(tensor) if any(issubclass(kind, Tensor) for kind in kinds) else None
            differs = stored is not None and any(isinstance(stored, kind) != isinstance(tensor, kind) for kind in kinds)
            if classes is None or differs:
                raise NeedsPython("asks for the class of a tensor")

    def identity_test(self, values: Sequence[Any]) -> None:
        """Each weight has a fake of its own, even where it is tied to another or is also an input."""
        tensors = {id(value) for value in values if issubclass(type(value), Tensor)}
        if len(tensors) > 1 and any(each in self._stored for each in tensors):
            raise NeedsPython("asks whether a weight is the same tensor as another")

    def _stored_weight(self, tensor: Tensor) -> Tensor | None:
        """Return the real weight that a tensor stands for, if it does, and guard what that is like."""
        if self.is_layer_code or id(tensor) not in self._stored or self._reads is None:
            return None
        twin, stored = self._stored[id(tensor)]
        self._reads.attribute(twin, STORED_AS)
        return stored


def _classes_in(values: Sequence[Any]) -> list[type]:
    """List the classes in the second argument of `isinstance`."""
    nested = [_classes_in(getattr(value, "__args__", value)) for value in values if _is_group(value)]
    return [value for value in values if isinstance(value, type)] + [kind for kinds in nested for kind in kinds]


def _is_group(value: Any) -> bool:
    return type(value) in (Holder, tuple) or type(value).__name__ in ("UnionType", "Union")
