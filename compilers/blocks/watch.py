"""Notice, in microseconds, that some Python state has changed."""

from collections.abc import Iterable, Sized
from operator import is_
from typing import Any

_MOST_ITEMS = 256


class Watch:
    """Remembers dictionary entries by identity, and containers by length."""

    def __init__(self, empty_is_same: bool = False) -> None:
        """With `empty_is_same`, an entry may go from one empty dictionary to another, as a cleared table does."""
        self._same = _same_or_empty if empty_is_same else _same
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._containers: list[Sized] = []
        self._lengths: list[int] = []
        self._attributes: dict[tuple[int, str], tuple[object, Any]] = {}
        self._lists: list[tuple[list[Any], list[Any]]] = []

    def entries(self, owner: dict[Any, Any], keys: Iterable[Any]) -> None:
        keys = list(keys)
        self._dicts += [owner] * len(keys)
        self._keys += keys
        self._values += map(owner.get, keys)

    def length(self, container: Sized) -> None:
        self._containers.append(container)
        self._lengths.append(len(container))

    def attributes(self, owner: object, values: dict[str, Any]) -> None:
        self._attributes |= {(id(owner), name): (owner, value) for name, value in values.items()}

    def contents(self, value: object) -> None:
        """Also notice an item being replaced within a small list or dictionary."""
        if type(value) is dict and len(value) <= _MOST_ITEMS:
            self.length(value)
            self.entries(value, value)
        elif type(value) is list and 0 < len(value) <= _MOST_ITEMS:
            self._lists.append((value, list(value)))

    def unchanged(self) -> bool:
        if list(map(len, self._containers)) != self._lengths:
            return False
        if not all(map(is_, map(dict.get, self._dicts, self._keys), self._values)):
            now = list(map(dict.get, self._dicts, self._keys))
            if not all(map(self._same, now, self._values)):
                return False
            self._values = now
        for (_, name), (owner, value) in self._attributes.items():
            if (present := getattr(owner, name, None)) is not value and not _same(present, value):
                return False
        return all(all(map(_same, items, seen)) for items, seen in self._lists)


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)


def _same_or_empty(a: object, b: object) -> bool:
    return _same(a, b) or (type(a) is type(b) is dict and not a and not b)
