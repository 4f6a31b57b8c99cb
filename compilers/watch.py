"""Notice, in microseconds, that some Python state has changed."""

from collections.abc import Iterable, Sized
from operator import is_
from typing import Any


class Watch:
    """Remembers dictionary entries by identity, and containers by length."""

    def __init__(self) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._containers: list[Sized] = []
        self._lengths: list[int] = []

    def entries(self, owner: dict[Any, Any], keys: Iterable[Any]) -> None:
        for key in keys:
            self._dicts.append(owner)
            self._keys.append(key)
            self._values.append(owner.get(key))

    def length(self, container: Sized) -> None:
        self._containers.append(container)
        self._lengths.append(len(container))

    def unchanged(self) -> bool:
        return list(map(len, self._containers)) == self._lengths and all(
            map(is_, map(dict.get, self._dicts, self._keys), self._values)
        )
