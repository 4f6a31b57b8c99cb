"""Dimensions that the user names: `{"x": 1, "batch.mask": [0, -1], "tokens": {1: (1, 512)}}`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..compilers.support.errors import UserError

Range = tuple[int, int]
Named = Mapping[str, int | Sequence[int] | Mapping[int, Range | None]]


class Dimensions:
    """The axes of a function's arguments whose sizes may vary, each with its range or None for any size."""

    def __init__(self, named: Named) -> None:
        self._axes: dict[str, dict[int, Range | None]] = {}
        for name, axes in named.items():
            listed = [axes] if isinstance(axes, int) else axes
            ranges = dict(listed) if isinstance(listed, Mapping) else dict.fromkeys(listed)
            for axis, limits in ranges.items():
                if type(axis) is not int or not (limits is None or _is_range(limits)):
                    raise UserError(f"dynamic[{name!r}] must be an axis, a list of axes, or {{axis: (least, most)}}.")
            self._axes[name.strip()] = ranges

    def require_known(self, functions: Sequence[Callable[..., Any]]) -> None:
        """Raise UserError if a name starts with something that none of these functions has as a parameter."""
        known = {name: None for function in functions for name in _parameters(function)}
        for name in self._axes:
            if name.partition(".")[0] not in known:
                raise UserError(f"dynamic names {name!r}, but the arguments are {', '.join(known)}.")

    def concern(self, function: Callable[..., Any]) -> bool:
        """Say whether any name starts with one of this function's parameters."""
        return any(name.partition(".")[0] in _parameters(function) for name in self._axes)

    def find(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[tuple[Tensor, int, Range | None]]:
        """Yield the tensor, the non-negative axis and the range of each named dimension of a call.

        An argument that is absent or None has none. Raise UserError if a name leads to no tensor with that axis.
        """
        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
        for name, ranges in self._axes.items():
            head, *path = name.split(".")
            value = arguments.get(head)
            if value is None:
                continue
            try:
                for key in path:
                    value = _member(value, key)
            except (LookupError, AttributeError, TypeError):
                raise UserError(f"dynamic names {name!r}, but {head} holds no such thing.") from None
            if value is None:
                continue
            for axis, limits in ranges.items():
                if not isinstance(value, Tensor) or not -value.ndim <= axis < value.ndim:
                    raise UserError(f"dynamic names axis {axis} of {name!r}, which is not a tensor with that axis.")
                yield value, axis % value.ndim, limits


def range_violation(size: int, limits: Range | None) -> str | None:
    """Return the reason for which a call of this size runs eagerly, or None if the size is within the limits."""
    if limits is None or limits[0] <= size <= limits[1]:
        return None
    return f"a size is outside its range of {limits[0]} to {limits[1]}"


def _is_range(limits: Any) -> bool:
    """Say whether this is a pair of integers with 0 <= least <= most."""
    return isinstance(limits, tuple | list) and list(map(type, limits)) == [int, int] and 0 <= limits[0] <= limits[1]


def _parameters(function: Callable[..., Any]) -> list[str]:
    """Return the names of a function's parameters, without `self`."""
    return [name for name in inspect.signature(function).parameters if name != "self"]


def _member(value: Any, key: str) -> Any:
    """Follow one part of a dotted name: a mapping's key, a sequence's index or an attribute."""
    if isinstance(value, Mapping):
        return value[key]
    return value[int(key)] if key.lstrip("-").isdecimal() else getattr(value, key)
