"""Describe Python values for keys and guards, and seal the ones that a trace must not use."""

import functools
import numbers
import sys
import types
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from ..support.digests import digest
from ..support.reasons import Code, Reason

UNKNOWN = "<?>"
#: ComfyUI names our package after its folder's full path. Traces have a fixed name for it, and so hold after a move.
_PACKAGE = __name__.removesuffix("compilers.blocks.values")
_STORED_PACKAGE = "quickstep."
SCALARS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, types.EllipsisType, types.NotImplementedType}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
SEQUENCES = frozenset({list, tuple, torch.Size})


class NeedsPython(BaseException):
    """Code did something that no guard can cover. The message says what, and no `except Exception` can swallow it."""

    @property
    def reason(self) -> Reason:
        """The reason to show the user."""
        return Reason(Code.NEEDS_PYTHON, f"it {self}, which must run as Python")


class Sealed:
    """Stands in for a value that no guard covers: a trace may pass it on, but not use it."""

    def __init__(self, label: str) -> None:
        self.__dict__["_sealed_label"] = label

    def _touch(self, *args: object, **kwargs: object) -> NoReturn:
        """Raise NeedsPython, naming the sealed value."""
        raise NeedsPython(f"uses {self.__dict__['_sealed_label']}")

    __getattr__ = __setattr__ = __call__ = __bool__ = __iter__ = __getitem__ = __len__ = _touch
    __eq__ = __hash__ = __str__ = __float__ = __index__ = __contains__ = _touch
    __class__ = property(_touch)  # isinstance() reads this


def refuse_sealed(values: Iterable[Any]) -> None:
    """Raise NeedsPython if any of the values is sealed.

    This is for the uses that an object can't notice by itself, such as `is` and `type`.
    """
    for value in values:
        if type(value) is Sealed:
            value._touch()


def qualified_name(thing: Any) -> str:
    """Return the "module:qualname" of a class or function, which `resolve` takes.

    A missing part is left empty. Our own package is always named `quickstep`.
    """
    return f"{_stored_name(getattr(thing, '__module__', ''))}:{getattr(thing, '__qualname__', '')}"


def resolve(name: str) -> Any:
    """Find a class or function by its `qualified_name`, among the modules already imported.

    Raise KeyError if the module is not imported, and AttributeError if it lacks the name.
    """
    module, _, path = name.rpartition(":")
    if module.startswith(_STORED_PACKAGE):
        module = _PACKAGE + module.removeprefix(_STORED_PACKAGE)
    return functools.reduce(getattr, path.split("."), sys.modules[module])


def _stored_name(module: object) -> str:
    """Return a module's name, with the fixed name of our package in place of the one that it was imported under."""
    name = str(module)
    return _STORED_PACKAGE + name.removeprefix(_PACKAGE) if name.startswith(_PACKAGE) else name


def is_constant(value: Any) -> bool:
    """Say whether a value can't change, and is told in full by its `repr`.

    These are `SCALARS`, numpy's numbers, and tuples, sizes and slices of constants. Subclasses, enumerations and
    frozensets don't count.
    """
    kind = type(value)
    if kind in SCALARS:
        return True
    if kind in (tuple, torch.Size):
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    return kind.__module__ == "numpy" and issubclass(kind, numbers.Number)


def is_fixed(value: Any) -> bool:
    """Say whether a value is constant or sealed, so that no trace can see a change within it."""
    return type(value) is Sealed or is_constant(value)


def describe(value: Any) -> str:
    """Return a guard's text for a value, which says what it is, but mostly not what it holds.

    A constant is spelled out, or hashed if it holds a string. A function gives its module and code, but not its closure
    or defaults. Containers and most other instances give only their class, and so look alike. The text is the same in
    another process, except that a tensor's has its address.
    """
    kind = type(value)
    if is_constant(value):
        return _without_text(repr(value))
    if kind is types.FunctionType:
        return f"{_stored_name(value.__globals__.get('__name__'))}:{_fingerprint(value.__code__)}"
    if kind is types.ModuleType:
        return f"module {_stored_name(value.__name__)}"
    if issubclass(kind, type):
        return " ".join(map(qualified_name, value.__mro__[:-1]))
    if issubclass(kind, torch.Tensor):  # a CUDA graph reads it by its address
        return f"{value.dtype} {tuple(value.shape)} {value.device} {value.data_ptr()}"
    if is_named_by_repr(kind):
        return repr(value)
    if base := next((base for base in (int, float, str) if issubclass(kind, base)), None):
        return f"{qualified_name(kind)} {digest(base.__repr__(value))}"
    if kind.__module__ in ("builtins", "numpy") and callable(value):
        return f"{qualified_name(value)} {getattr(value, '__name__', '')}"
    return f"a {qualified_name(kind)}"


@functools.lru_cache(maxsize=1024)
def _without_text(constant: str) -> str:
    """Return a constant's `repr`, or its hash if it holds a string.

    A description is stored, and a string may be a secret.
    """
    return digest(constant) if "'" in constant or '"' in constant else constant


def is_named_by_repr(kind: type) -> bool:
    """Say whether this is an enumeration, a pattern, a union of types or one of torch's operators.

    Any class of `re` or `typing` counts.
    """
    is_listed = kind.__module__ in ("re", "typing", "torch._ops", "torch._library.custom_ops")
    return is_listed or hasattr(kind, "__members__") or kind is types.UnionType


@functools.lru_cache(maxsize=4096)
def _fingerprint(code: types.CodeType) -> str:
    """Return a hash of a code object's names, signature, bytecode and constants, but not of its file or lines."""

    def spelled(constant: Any) -> Any:
        if type(constant) is frozenset:
            return sorted(map(repr, constant))
        return _fingerprint(constant) if type(constant) is types.CodeType else repr(constant)

    names = [code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars]
    signature = [code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags]
    body = [code.co_code.hex(), getattr(code, "co_exceptiontable", b"").hex(), *map(spelled, code.co_consts)]
    return digest([names, signature, body])


def describe_data(value: Any) -> str:
    """Spell out plain data. Every other leaf reads as UNKNOWN, just where `seal` would seal it.

    Plain data is constants in plain lists, tuples and dicts. Unlike in `describe`, strings are not hashed.
    """
    kind = type(value)
    if kind in SEQUENCES:
        return f"{kind.__name__}({','.join(map(describe_data, value))})"
    if kind is dict:
        return f"dict({','.join([f'{describe_data(key)}={describe_data(item)}' for key, item in value.items()])})"
    return repr(value) if is_constant(value) else UNKNOWN


def seal(value: Any, label: str) -> Any:
    """Copy plain data, with every other leaf sealed under the name of its nearest text key.

    `label` names the leaves that are under no such key. Keys are kept as they are. Tensors are sealed too.
    """
    kind = type(value)
    if is_constant(value) or kind is Sealed:
        return value
    if kind in SEQUENCES:
        return kind([seal(item, label) for item in value])
    if kind is dict:
        return {key: seal(item, key if isinstance(key, str) else label) for key, item in value.items()}
    return Sealed(label)
