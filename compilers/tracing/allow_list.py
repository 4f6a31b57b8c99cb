"""The allow-list: code that a trace may run without being followed, since its result depends on its arguments alone.

Stage: following the Python. Fed by `python_monitor.py`, `object_operations.py` and `read_log.py`, with the code and
classes that they meet. `guards.py` asks about classes too.
"""

import builtins
import collections
import enum
import functools
import re
import sys
import threading
import types
from typing import Any

import torch

from ..blocks.values import is_named_by_repr

_OURS = __name__.removesuffix("tracing.allow_list")
_IS_IMMUTABLE = 1 << 8  # set on classes that are written in C
#: Their Python is not followed. A function of theirs that a block loads is still guarded.
_LIBRARIES = frozenset("torch einops numpy typing typing_extensions re inspect abc".split())
_FOLLOWED = ("torch.nn.modules.", "torch.nn.functional")
_MODULE_CALLS = ("_wrapped_call_impl", "_call_impl", "__getattr__", "__setattr__")
#: Nothing that these run has a part in a result.
_BYSTANDERS = re.compile(r"(logging|(_py_|_)?warnings|(_frozen_)?importlib\w*|sympy|torch\.(fx|_subclasses))(\..*)?")

_PURE_MODULES = re.compile(
    r"(c?math|itertools|_?functools|_?collections|_?abc|typing.*|re|einops.*|numpy(?!\.random|\.lib\._?npyio).*|torch"
    r"|torch\._C(\._(nn|fft|linalg|special))?|torch\.(functional|_tensor|_ops|_VF|_compile|overrides|_jit_internal|_library.*"
    r"|nn\.(modules|attention|parameter).*|amp.*|cuda\.amp.*|autograd\.(function|grad_mode|profiler)|utils\.(checkpoint|_contextlib"
    r"|_pytree)))"
)
_PURE_FUNCTIONS = ("inspect.signature", "types.SimpleNamespace", "gc.collect", "sys.exc_info", "sys.exception")
_PURE_BUILTINS = frozenset(
    "abs all any bin bool bytes callable chr complex dict divmod enumerate filter float format frozenset hex int "
    "isinstance issubclass iter len list map max min next object ord pow range repr reversed round set slice sorted "
    "str sum tuple type zip".split()
)
#: The functions of `operator`, except those that write, as `iadd` and `setitem` do, or that look up or call anything.
_PURE_OPERATORS = re.compile(r"(?!i(?!s_|n[dv])|set|del|attr|method|call).*")
_SETTERS = re.compile(r"_?(set|use|manual|enable|disable|register)_.*|seed|load|save|compile|from_file|_count_elements")
#: torch's questions about its own settings. A guard asks them again.
_QUERIES = re.compile(r"_?(is|get|has|current|are)_.*|.*_(enabled|available|allowed|count)|version")
_READING = frozenset(
    "get keys values items copy index count union intersection difference issubset issuperset isdisjoint "
    "__getitem__ __contains__ __len__ __iter__ __reversed__ __eq__".split()
)
_LOCKING = ("__enter__", "__exit__")

MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType)
CONTAINERS = (*MAPPINGS, list, tuple, set, frozenset, collections.deque)
#: Native objects that hold nothing but what their attributes or their description show.
_TRANSPARENT = (
    *(object, types.ModuleType, types.FunctionType, types.SimpleNamespace, types.GenericAlias, types.UnionType),
    *(int, str, float, re.Pattern, threading.local, type(threading.Lock()), type(threading.RLock())),
)


class CodeKind(enum.Enum):
    """How closely the monitor follows a function's code."""

    FOLLOWED = enum.auto()
    #: It is not followed, but what it calls back is.
    LIBRARY = enum.auto()
    #: Nothing is followed until it returns.
    OPAQUE = enum.auto()


@functools.lru_cache(maxsize=8192)
def kind_of_code(module: str, function: str = "") -> CodeKind:
    """Return how closely to follow the function of this name in this module.

    Our own code, bystanders such as `logging`, and any `__del__` are OPAQUE. An unknown module is FOLLOWED.
    """
    package = module.partition(".")[0]
    if module.startswith(_OURS) or _BYSTANDERS.fullmatch(module) or function == "__del__":
        return CodeKind.OPAQUE
    if module.startswith(_FOLLOWED) and not (module.endswith(".module") and function in _MODULE_CALLS):
        return CodeKind.FOLLOWED
    return CodeKind.LIBRARY if package in _LIBRARIES else CodeKind.FOLLOWED


def is_followed(kind: type) -> bool:
    """Say whether a class comes from a module whose Python is followed."""
    return kind_of_code(kind.__module__) is CodeKind.FOLLOWED


def keeps_settings(kind: type) -> bool:
    """Say whether a library's code may read the attributes of such an object unseen, as in a layer of einops."""
    modules = [base.__module__ for base in kind.__mro__ if not is_standard(base.__module__)]
    is_plain = native_base(kind) is object and kind.__dictoffset__ and not is_named_by_repr(kind)
    return bool(is_plain) and not issubclass(kind, torch.Tensor) and CodeKind.LIBRARY in map(kind_of_code, modules)


def is_standard(module: str) -> bool:
    """Say whether a module belongs to Python's standard library."""
    return module.partition(".")[0] in sys.stdlib_module_names


def native_base(kind: type) -> type:
    """Return the nearest base that is written in C.

    That may be the class itself. Every kind of tuple gives `tuple`.
    """
    for base in kind.__mro__:
        if base.__flags__ & _IS_IMMUTABLE:
            return tuple if issubclass(base, tuple) else base  # such as `sys.version_info`
    return object


def is_transparent(kind: type) -> bool:
    """Say whether instances of a class hold nothing but what their attributes or their description show."""
    is_listed = native_base(kind) in _TRANSPARENT or issubclass(kind, type)
    return is_listed or hasattr(kind, "__members__") or is_native_descriptor_type(kind)


def has_native_attributes(kind: type) -> bool:
    """Say whether attributes that a class lacks are found where a guard can't look, as in `torch.ops`."""
    is_library = kind_of_code(kind.__module__) is CodeKind.LIBRARY and not issubclass(kind, torch.nn.Module)
    return issubclass(kind, threading.local) or (is_library and hasattr(kind, "__getattr__"))


def is_native_descriptor_type(kind: type) -> bool:
    """Say whether such a member of a class gives each instance's value through code that is not followed."""
    is_unseen = native_base(kind) is kind or kind.__module__.startswith("torch.backends")
    return hasattr(kind, "__set__") and kind is not property and is_unseen


def place_of(function: Any) -> tuple[str, str]:
    """Return the module and the name of something that can be called.

    A Python function gives those of its code, whatever it wraps. A callable instance gives those of its class.
    """
    if type(function) is types.FunctionType:
        return function.__globals__.get("__name__") or "", function.__code__.co_name
    if not issubclass(type(function), type) and type(function).__module__ != "builtins":
        return type(function).__module__, type(function).__name__
    owner = getattr(function, "__objclass__", None) or type(getattr(function, "__self__", None))
    return getattr(function, "__module__", None) or owner.__module__, getattr(function, "__name__", "")


def is_query(function: Any) -> bool:
    """Say whether a function asks for a setting of torch's, or is memoised. A guard calls such a function again.

    torch's are told by their names alone, such as `is_*`, `get_*` and `*_enabled`.
    """
    module, name = place_of(function)
    return (module.partition(".")[0] == "torch" and bool(_QUERIES.fullmatch(name))) or name == "_lru_cache_wrapper"


def is_pure(function: Any) -> bool:
    """Say whether a function that is not followed is on the allow-list, and so may be called.

    Exception classes, torch's queries, opaque code and `set_grad_enabled` count. A memoised function doesn't.
    """
    module, name = place_of(function)
    if issubclass(type(function), type) and issubclass(function, BaseException):
        return True
    if owner := getattr(function, "__objclass__", None):
        if owner in CONTAINERS:
            return name in _READING
        return issubclass(torch.Tensor, owner) or owner in (str, int, float)
    if module == "builtins":
        return name == "__new__" or name == "fromkeys" or (name in _PURE_BUILTINS and function is vars(builtins)[name])
    if module in ("operator", "_operator"):
        return bool(_PURE_OPERATORS.fullmatch(name))
    if name == "_lru_cache_wrapper" or "importlib" in module or _SETTERS.fullmatch(name):
        return name == "set_grad_enabled"
    is_listed = f"{module}.{name}" in _PURE_FUNCTIONS or bool(_PURE_MODULES.fullmatch(module))
    return is_listed or is_query(function) or kind_of_code(module) is CodeKind.OPAQUE


def is_unfollowed(value: Any) -> bool:
    """Say whether this can be called, and the call would start in native code or in a library.

    False for any `nn.Module`.
    """
    kind = type(value)
    if kind is types.MethodType:
        return is_unfollowed(value.__func__)
    if not callable(value) or issubclass(kind, torch.nn.Module):
        return False
    maker = value if issubclass(kind, type) else kind
    is_native = kind is not types.FunctionType and native_base(maker) is maker
    return is_native or kind_of_code(*place_of(value)) is not CodeKind.FOLLOWED


def may_call_method(owner: Any, name: str) -> bool:
    """Say whether a native method leaves an outside object as it is, and shows nothing that a guard can't see.

    `__enter__` and `__exit__` are allowed too, for locks, except on containers.
    """
    base = native_base(type(owner))
    if base in CONTAINERS:
        return name in _READING
    return base in (str, int, float, re.Pattern) or name in _LOCKING


def is_instance(owner: Any) -> bool:
    """Say whether a native callable's `__self__` is an instance, which makes the callable a method.

    Native functions are bound to their module, their class or a capsule, and native methods to an instance.
    """
    kind = type(owner)
    is_holder = kind.__name__ == "PyCapsule" or kind.__module__.startswith("pybind11")
    return not (owner is None or is_holder or issubclass(kind, type | types.ModuleType))
