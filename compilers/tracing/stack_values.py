"""What is known of one value on a running function's stack.

Stage: following the Python. Fed by `frame_stack.py` and `object_operations.py`, which exchange these values.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple


class StackValue(NamedTuple):
    """One slot of the shadow stack: a known object, or the objects that an unknown one may be or hold."""

    #: The value itself if that is known. Otherwise it is one of these, or a new object that may hold any of them.
    values: tuple[Any, ...]
    is_exact: bool


class StackHolder(list[Any]):
    """Stands for an object that is surely new, and holds these."""


ANYTHING_NEW = StackValue((), False)


def exactly(value: Any) -> StackValue:
    """Return a slot that is known to be this value."""
    return StackValue((value,), True)


def maybe(values: Iterable[Any]) -> StackValue:
    """Return a slot that is one of these values, or a new object that may hold any of them."""
    return StackValue(tuple(values), False)


def holding(slots: Iterable[StackValue]) -> StackValue:
    """Return a slot for a new object that holds whatever these slots may be."""
    return maybe([StackHolder(value for slot in slots for value in slot.values)])
