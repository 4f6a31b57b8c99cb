"""What is known of one value on a running function's stack."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Slot(NamedTuple):
    #: The value itself if that is known. Otherwise it is one of these, or a new object that may hold any of them.
    values: tuple[Any, ...]
    is_exact: bool


class Holder(list[Any]):
    """Stands for an object that is surely new, and holds these."""


ANYTHING_NEW = Slot((), False)


def exactly(value: Any) -> Slot:
    return Slot((value,), True)


def maybe(values: Iterable[Any]) -> Slot:
    return Slot(tuple(values), False)


def holding(slots: Iterable[Slot]) -> Slot:
    return maybe([Holder(value for slot in slots for value in slot.values)])
