"""Take apart the arguments that are no containers and yet hold tensors, and make copies of them around others."""

import contextlib
import functools
import sys
import types
from typing import Any

from torch import nn

from .values import Sealed, describe, qualified_name, resolve

_IS_IMMUTABLE = 1 << 8  # set on classes that are written in C
#: The code and globals of each function that has been taken apart, by its description.
_functions: dict[str, tuple[types.CodeType, Any]] = {}
_MARK = "quickstep_is_copy"


def taken_apart(value: Any) -> tuple[str, str, dict[str, Any]] | None:
    """Return a value's kind, name and members, for `put_together`. None means that a copy might act otherwise.

    The kind is "function", "partial", "method" or "object". A function's code and globals are kept for good in
    `_functions`, where `put_together` finds them.
    """
    kind: Any = type(value)
    if kind is types.FunctionType:
        home = getattr(sys.modules.get(value.__globals__.get("__name__")), "__dict__", None)
        if home is not value.__globals__ or vars(value).keys() - {_MARK}:
            return None
        name = describe(value)
        _functions[name] = value.__code__, value.__globals__
        with contextlib.suppress(ValueError):  # a variable has yet to be set
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return "function", name, {"cells": cells, "defaults": value.__defaults__, "keywords": value.__kwdefaults__}
    if kind is functools.partial:
        return "partial", "", {"function": value.func, "args": value.args, "keywords": value.keywords}
    if kind is types.MethodType:
        return "method", "", {"function": value.__func__, "owner": value.__self__}
    slots = _slots(kind)
    if slots is None or not _has_its_name(kind):
        return None
    members = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    return (
        "object",
        qualified_name(kind),
        members | {name: getattr(value, name) for name in slots if hasattr(value, name)},
    )


def put_together(kind: str, name: str, members: dict[str, Any]) -> Any:
    """Return a copy of the value that `taken_apart` gave this kind and name, with these members.

    No `__init__` of an object runs. A function gets new cells, and must have been taken apart in this process.
    """
    if kind == "partial":
        return functools.partial(members["function"], *members["args"], **members["keywords"])
    if kind == "method":
        return types.MethodType(members["function"], members["owner"])
    if kind == "function":
        cells = tuple(map(types.CellType, members["cells"]))
        code, module_globals = _functions[name]
        function = types.FunctionType(code, module_globals, None, members["defaults"], cells)
        function.__kwdefaults__ = members["keywords"]
        vars(function)[_MARK] = True
        return function
    cls = resolve(name)
    made = cls() if cls is types.SimpleNamespace else object.__new__(cls)
    for attribute, value in members.items():
        object.__setattr__(made, attribute, value)
    return made


def _has_its_name(kind: type) -> bool:
    """Say whether a class's qualified name still leads to that class.

    A pack may have put another class in its place.
    """
    try:
        return resolve(qualified_name(kind)) is kind
    except (ImportError, LookupError, AttributeError):
        return False


def is_copy(function: types.FunctionType) -> bool:
    """Say whether `put_together` made this function."""
    return _MARK in vars(function)


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str] | None:
    """Name the slots of a class. None means that its instances may be more than their attributes."""
    bases = kind.__mro__[:-1]
    is_native = kind is not types.SimpleNamespace and any(base.__flags__ & _IS_IMMUTABLE for base in bases)
    has_behaviour = any(name in vars(base) for base in bases for name in ("__del__", "__enter__", "__members__"))
    if is_native or has_behaviour or not bases:
        return None
    if "<locals>" in kind.__qualname__ or issubclass(kind, nn.Module | Sealed):
        return None
    members = [(name, member) for base in bases for name, member in vars(base).items() if not name.startswith("__")]
    return [name for name, member in members if type(member) is types.MemberDescriptorType]
