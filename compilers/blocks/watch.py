"""Notice, in microseconds, that some Python state has changed."""

from collections.abc import Callable, Iterable, Sized
from itertools import repeat
from operator import is_
from typing import Any

from .values import is_constant

#: What a look-up gives when there is nothing to find.
ABSENT = object()
#: Takes an owner, a key and a default, as `getattr` and `dict.get` do.
Getter = Callable[[Any, Any, Any], Any]


class Watch:
    """Remembers what look-ups gave, and containers' lengths. Look-ups of one kind are repeated in native code."""

    def __init__(self, base: "Watch | None" = None) -> None:
        self._base = base
        self._lookups: dict[Getter, tuple[list[Any], list[Any], list[Any]]] = {}
        self._containers: list[Sized] = []
        self._lengths: list[int] = []

    def lookups(self, getter: Getter, owner: Any, keys: Iterable[Any]) -> None:
        owners, known, values = self._lookups.setdefault(getter, ([], [], []))
        keys = list(keys)
        owners += [owner] * len(keys)
        known += keys
        values += map(getter, repeat(owner), keys, repeat(ABSENT))

    def entries(self, owner: dict[Any, Any], keys: Iterable[Any]) -> None:
        self.lookups(dict.get, owner, keys)

    def length(self, container: Sized) -> None:
        self._containers.append(container)
        self._lengths.append(len(container))

    def unchanged(self) -> bool:
        if list(map(len, self._containers)) != self._lengths:
            return False
        for getter, (owners, keys, values) in self._lookups.items():
            if not all(map(is_, map(getter, owners, keys, repeat(ABSENT)), values)):
                now = list(map(getter, owners, keys, repeat(ABSENT)))
                if not all(map(is_same, now, values)):
                    return False
                values[:] = now
        return self._base is None or self._base.unchanged()


class Listing(list[Any]):
    """A container's members, as they were at one moment."""


def is_same(a: Any, b: Any) -> bool:
    if type(a) is type(b) is Listing:
        return len(a) == len(b) and all(map(is_same, a, b))
    return a is b or (is_constant(a) and is_constant(b) and repr(a) == repr(b))
