"""Notice, in microseconds, that some Python state has changed."""

from collections.abc import Callable, Iterable, Sized
from typing import Any

from .values import is_constant

#: What a look-up gives when there is nothing to find.
ABSENT = object()
#: Takes an owner, a key and a default, as `getattr` and `dict.get` do.
Getter = Callable[[Any, Any, Any], Any]


class Watch:
    """Remembers what look-ups gave, and containers' lengths. Most are in dictionaries, which get quicker loops."""

    def __init__(self, base: "Watch | None" = None) -> None:
        self._base = base
        # These hold plain tuples, which unpack faster than named ones. `unchanged` names their fields.
        self._lookups: list[tuple[Getter, Any, Any, Any]] = []
        self._present: list[tuple[dict[Any, Any], Any, Any]] = []
        self._absent: list[tuple[dict[Any, Any], Any]] = []
        self._containers: list[Sized] = []
        self._lengths: list[int] = []

    def lookup(self, getter: Getter, owner: Any, key: Any) -> None:
        """Watch what `getter(owner, key, ABSENT)` gives.

        It is called now, and again by `unchanged`. Results are compared by `is_same`, so a change within one is missed.
        """
        self._lookups.append((getter, owner, key, getter(owner, key, ABSENT)))

    def entries(self, owner: dict[Any, Any], keys: Iterable[Any]) -> None:
        """Watch the values of some keys of a dict. A key that is absent must stay so.

        Values are compared by `is_same`, so a change within one is missed.
        """
        for key in keys:
            if key in owner:
                self._present.append((owner, key, owner[key]))
            else:
                self._absent.append((owner, key))

    def length(self, container: Sized) -> None:
        """Watch a container's length."""
        self._containers.append(container)
        self._lengths.append(len(container))

    def unchanged(self) -> bool:
        """Say whether all that is watched, here and in the base watch, is still as it was."""
        if list(map(len, self._containers)) != self._lengths:
            return False
        for owner, key in self._absent:
            if key in owner:
                return False
        try:
            for owner, key, value in self._present:
                if owner[key] is not value and not is_same(owner[key], value):
                    return False
        except KeyError:
            return False
        for getter, owner, key, value in self._lookups:
            now = getter(owner, key, ABSENT)
            if now is not value and not is_same(now, value):
                return False
        return self._base is None or self._base.unchanged()


class Listing(list[Any]):
    """A container's members, as they were at one moment."""


def is_same(a: Any, b: Any) -> bool:
    """Say whether two values are one object, equal constants, or listings whose members are the same in turn.

    Constants are compared by `repr`: 1 differs from 1.0 and True, and NaN equals NaN.
    """
    if type(a) is type(b) is Listing:
        return len(a) == len(b) and all(map(is_same, a, b))
    return a is b or (is_constant(a) and is_constant(b) and repr(a) == repr(b))
