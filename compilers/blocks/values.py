"""Describe Python values for keys, and seal the ones that can't be described."""

import enum
import functools
import types
from typing import Any, NoReturn

import torch

UNKNOWN = "<?>"
_MOST_ITEMS = 256
_MODULE_MACHINERY = frozenset(vars(torch.nn.Module()))
_MODULE_STATE = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_HEAP_TYPE = 1 << 9  # set on classes that are written in Python
SCALARS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
SEQUENCES = frozenset({list, tuple, torch.Size})


class NeedsPython(BaseException):
    """A sealed value was used, or a stranger's code was called. No `except Exception` in a block can swallow this."""


class Sealed:
    """Stands in for a value that the key doesn't cover: a trace may pass it on, but not use it."""

    def __init__(self, label: str) -> None:
        self.__dict__["_sealed_label"] = label

    def _touch(self, *args: object, **kwargs: object) -> NoReturn:
        raise NeedsPython(self.__dict__["_sealed_label"])

    __getattr__ = __setattr__ = __call__ = __bool__ = __iter__ = __getitem__ = __len__ = _touch
    __eq__ = __hash__ = __str__ = __float__ = __index__ = __contains__ = _touch
    __class__ = property(_touch)  # isinstance() reads this


class _AllNames:
    def __contains__(self, name: object) -> bool:
        return True


ALL_NAMES = _AllNames()


def qualified_name(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}:{getattr(thing, '__qualname__', '')}"


def describe_data(value: Any) -> str:
    """Spell out plain data. Every other leaf reads as UNKNOWN, just where `seal` would seal it."""
    return describe(value, depth=0)


def describe(value: Any, depth: int = 4) -> str:
    """Spell out a value, following functions and objects for `depth` levels."""
    kind = type(value)
    if kind in SCALARS:
        return repr(value)
    if depth and kind in (list, dict) and len(value) > _MOST_ITEMS:
        return UNKNOWN
    if kind in SEQUENCES:
        return f"{kind.__name__}({','.join([describe(item, depth) for item in value])})"
    if kind is dict:
        pairs = [f"{describe(key, depth)}={describe(item, depth)}" for key, item in value.items()]
        return f"dict({','.join(pairs)})"
    if depth == 0 or kind is Sealed:
        return UNKNOWN
    return _describe_object(value, depth - 1)


def _describe_object(value: Any, depth: int) -> str:
    if isinstance(value, enum.Enum):
        return f"{qualified_name(type(value))}.{value.name}"
    if isinstance(value, set | frozenset):
        return f"set({sorted(describe(item, depth) for item in value)})"
    if isinstance(value, type | types.BuiltinFunctionType):
        return qualified_name(value)
    if isinstance(value, types.FunctionType):
        # The code's own position tells apart lambdas, and wrappers that borrow a name.
        code = value.__code__
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return f"{qualified_name(value)}@{code.co_name}:{code.co_firstlineno}{describe(captured, depth)}"
    if isinstance(value, functools.partial):
        return f"partial{describe((value.func, value.args, value.keywords), depth)}"
    if isinstance(value, torch.nn.Module) and _is_stateless(value):
        # A function in a module's form. As with any method, what its decorators hold doesn't count.
        own = {name: item for name, item in vars(value).items() if name not in _MODULE_MACHINERY}
        return describe(type(value).forward).replace(UNKNOWN, "") + describe(own, depth)
    if isinstance(value, torch.Tensor | torch.nn.Module | types.ModuleType | types.MethodType):
        return UNKNOWN
    if type(value).__base__ is object and hasattr(value, "__dict__"):
        return f"{qualified_name(type(value))}{describe(vars(value), depth)}"
    return UNKNOWN


def _is_stateless(module: torch.nn.Module) -> bool:
    return not any(vars(module)[name] for name in _MODULE_STATE)


def seal(value: Any, label: str) -> Any:
    """Copy plain data, with every other leaf sealed under the name of its nearest text key."""
    kind = type(value)
    if kind in SCALARS or kind is Sealed:
        return value
    if kind in SEQUENCES:
        return kind([seal(item, label) for item in value])
    if kind is dict:
        return {key: seal(item, key if isinstance(key, str) else label) for key, item in value.items()}
    return Sealed(label)


def is_record(value: Any) -> bool:
    """Say whether all of an object's state is in its attributes, as with a model's configuration."""
    return _is_plain_class(type(value)) and type(getattr(value, "__dict__", None)) is dict  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_plain_class(kind: type) -> bool:
    is_python = all(base.__flags__ & _HEAP_TYPE and not getattr(base, "__slots__", ()) for base in kind.__mro__[:-1])
    is_special = issubclass(kind, torch.Tensor | torch.nn.Module | enum.Enum | functools.partial | Sealed)
    return is_python and not is_special


def sealed_record(value: Any, label: str) -> Any:
    """Copy a record, sealing each attribute that can't be described."""
    copy = object.__new__(type(value))
    for name, item in vars(value).items():
        vars(copy)[name] = Sealed(f"{label}.{name}") if UNKNOWN in describe(item) else item
    return copy
