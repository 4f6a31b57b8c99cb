"""The questions about tensors and sizes to which a trace's fakes could give another answer than the real ones.

Stage: following the Python. Fed by `object_operations.py` with attributes and class tests, by `frame_stack.py` with
`is`, and by `python_monitor.py` with tests of sizes. `trace.py` turns the notes into conditions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..blocks.values import NeedsPython
from .guards import STORED_AS, Roots
from .stack_values import ANYTHING_NEW, StackHolder, StackValue, exactly

SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool)
#: The code through which Python tests a symbolic size, or turns it into text.
SIZE_METHODS = frozenset(id(getattr(kind, name).__code__) for kind in SIZES for name in ("__bool__", "__repr__"))
#: A weight's fake has answers of its own for these.
_ABOUT_STORAGE = ("dtype", "requires_grad", "is_inference")
_ABOUT_STRIDES = ("stride", "is_contiguous", "storage_offset", "dim_order", "_base", "_is_view", "is_set_to")


class TensorUses:
    """Notes what each answer depends on, or else raises NeedsPython.

    A refused block is traced once more with fixed sizes.
    """

    def __init__(self, guard_attribute: Callable[[Any, str], Any], roots: Roots, is_symbolic: bool) -> None:
        self._guard_attribute: Callable[[Any, str], Any] | None = guard_attribute
        self._stored = roots.stored
        self._is_symbolic = is_symbolic
        self._is_twin = bool(roots.originals)
        #: The tests of sizes that the code has made.
        self.branches: list[torch.SymBool] = []
        self.reads_strides = False
        #: The tensors on which it has called `contiguous`, with None for one that is not known.
        self.made_contiguous: list[Tensor | None] = []
        #: The running code is a layer's own, for which the host has prepared the weights.
        self.is_layer_code = False

    def close(self) -> None:
        """Let go of the read log, once the call has ended."""
        self._guard_attribute = None  # a cycle would keep the model alive

    def size_method(self, name: str, size: Any) -> None:
        """Account for a symbolic size's `__bool__`, or raise NeedsPython at its `__repr__`."""
        if name == "__repr__":
            raise NeedsPython("turns a size or a whole number into text")
        self.note_test(size if type(size) is torch.SymBool else size != 0)

    def note_test(self, outcome: Any) -> None:
        """Take note of a comparison of sizes, whatever the code goes on to do with it.

        Anything but a `SymBool` is ignored.
        """
        if type(outcome) is torch.SymBool:
            self.branches.append(outcome)

    def attribute(self, owner: Any, name: str) -> None:
        """Account for reading an attribute of a tensor or a size. None stands for an object that may be one.

        Questions about strides and uses of `contiguous` are noted. Raise NeedsPython where a fake could mislead, as
        about `__class__` or the dtype in which a weight is stored.
        """
        if name in _ABOUT_STRIDES and not self.is_layer_code:
            self.reads_strides = True
        elif name == "contiguous":
            self.made_contiguous.append(owner)
        elif name == "__class__":
            self.class_test(ANYTHING_NEW if owner is None else exactly(owner), None)
        elif name in _ABOUT_STORAGE:
            stored = self._stored_weight(owner)
            if stored is None:
                return
            real_answer = getattr(stored, name)
            fake_answer = getattr(owner, name)
            if callable(real_answer) or real_answer != fake_answer:
                raise NeedsPython(f"asks for the {name} of a weight as it is stored")

    def class_test(self, subject: StackValue, classes: StackValue | None) -> None:
        """Account for `isinstance`, or with no classes for `type`. Raise NeedsPython if a fake may mislead it.

        Do nothing in a layer's own code, or on the real modules.
        """
        if self.is_layer_code or not self._is_twin:
            return
        tensors = [value for value in subject.values if issubclass(type(value), Tensor)]
        may_be_a_size = not subject.values or any(type(value) in SIZES for value in subject.values)
        if classes is None:
            if tensors or may_be_a_size:
                raise NeedsPython("asks for the class of a tensor or a size")
            return
        kinds = tuple(_classes_in(classes.values))
        tells_sizes_apart = any(issubclass(real, kinds) for real in (bool, float)) and not issubclass(SIZES[0], kinds)
        if self._is_symbolic and may_be_a_size and tells_sizes_apart:
            raise NeedsPython("asks for the class of a size")
        if not any(issubclass(kind, Tensor) for kind in kinds):
            return
        for tensor in tensors:
            stored = self._stored_weight(tensor)
            if stored is not None and isinstance(stored, kinds) != isinstance(tensor, kinds):
                raise NeedsPython("asks for the class of a tensor")

    def identity_test(self, values: Sequence[Any]) -> None:
        """Raise NeedsPython if `is` may compare a weight with another tensor.

        Each weight has a fake of its own, even where it is tied to another or is also an input.
        """
        tensors = {id(value) for value in values if issubclass(type(value), Tensor)}
        if len(tensors) > 1 and any(each in self._stored for each in tensors):
            raise NeedsPython("asks whether a weight is the same tensor as another")

    def _stored_weight(self, tensor: Tensor) -> Tensor | None:
        """Return the real weight that a tensor stands for, and guard what that is like.

        Return None for any other tensor, in a layer's own code, and after `close`.
        """
        if self.is_layer_code or id(tensor) not in self._stored or self._guard_attribute is None:
            return None
        twin, stored = self._stored[id(tensor)]
        self._guard_attribute(twin, STORED_AS)
        return stored


def _classes_in(values: Sequence[Any]) -> list[type]:
    """List the classes in the second argument of `isinstance`.

    `values` are what that argument may be. Tuples and unions are opened at any depth.
    """
    nested = [_classes_in(getattr(value, "__args__", value)) for value in values if _is_group(value)]
    return [value for value in values if isinstance(value, type)] + [kind for kinds in nested for kind in kinds]


def _is_group(value: Any) -> bool:
    """Say whether a value is a tuple or a union, in which `isinstance` looks for classes."""
    return type(value) in (StackHolder, tuple) or type(value).__name__ in ("UnionType", "Union")
