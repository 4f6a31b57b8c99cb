"""What is known of one value on a running function's stack."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class StackValue(NamedTuple):
    #: The value itself if that is known. Otherwise it is one of these, or a new object that may hold any of them.
    values: tuple[Any, ...]
    is_exact: bool


class StackHolder(list[Any]):
    """Stands for an object that is surely new, and holds these."""


ANYTHING_NEW = StackValue((), False)


def exactly(value: Any) -> StackValue:
    return StackValue((value,), True)


def maybe(values: Iterable[Any]) -> StackValue:
    return StackValue(tuple(values), False)


def holding(slots: Iterable[StackValue]) -> StackValue:
    return maybe([StackHolder(value for slot in slots for value in slot.values)])
