"""Split nested arguments into a list of tensors and a hashable, JSON-ready spec, and join them again."""

import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir.sizes import evaluate
from ..support.errors import Fallback
from ..support.torch_state import torch_state
from .objects import put_together, taken_apart
from .values import Sealed, qualified_name, resolve

Spec = Any
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "Size": torch.Size}
_PLAIN = (Tensor, torch.nn.Parameter)
#: How many tensors one opened object may add to a call.
_MAX_HELD = 64
#: The integers that can be passed as sizes. A trace specialises 0 and 1, and a seed can be too large for a size.
_MIN_SIZE = 2
_SIZE_LIMIT = 2**62
#: How deep the objects among a block's arguments are opened up.
DEPTH = 3


class _Options:
    """Marks the place of the host's options among the arguments."""


OPTIONS = _Options()


def flatten(
    value: Any,
    tensors: list[Tensor],
    number: Callable[[Any], Spec] | None = None,
    depth: int = 0,
    options: Any = OPTIONS,
) -> Spec:
    """Append the value's new tensors to `tensors`, and return its spec.

    `number` encodes integers. Without it they become the sizes of empty tensors, and can vary like any other size.
    Objects and functions are opened up, `depth` of them within one another. `options` are the host's. A tensor that is
    already there, by identity, keeps its index. Without `number`, such empty tensors are appended too, though an
    integer below 2, a huge one, or one before any tensor stays a literal. What can't be taken apart, such as a set or a
    dict with keys that are no strings, is sealed without an error: see `is_complete`.
    """
    kind: Any = type(value)
    if issubclass(kind, Tensor):
        for index, known in enumerate(tensors):
            if known is value:
                return ("tensor", index)
        tensors.append(value)
        return ("tensor", len(tensors) - 1)
    if value is None or kind in (bool, float, str):
        return (kind.__name__, value)
    if kind is torch.Size and number is None and tensors:  # whole, so that its batch varies with the others
        tensors.append(_carrier((*value, 0), tensors[0].device))
        return ("Size", *[("size", ("dim", len(tensors) - 1, axis)) for axis in range(len(value))])
    if kind in (int, torch.SymInt):
        return _lift(value, tensors) if number is None else number(value)
    if value is OPTIONS or value is options:
        return ("options",)
    if kind in (tuple, list, torch.Size):
        return (kind.__name__, *[flatten(item, tensors, number, depth, options) for item in value])
    if kind is dict and all(type(key) is str for key in value):
        return ("dict", *[(key, flatten(item, tensors, number, depth, options)) for key, item in value.items()])
    if kind is bytes:
        return ("bytes", value.hex())
    if kind is torch.dtype:
        return ("dtype", dtype_name(value))
    if kind is torch.device:
        return ("device", str(value))
    fields = _fields(kind)
    if fields and getattr(value, "__dict__", {}).keys() <= {*fields}:
        members = {field: getattr(value, field) for field in fields}
        return ("record", qualified_name(kind), flatten(members, tensors, number, depth, options))
    opened = _opened(value, tensors, number, depth - 1, options) if depth else None
    return opened or ("sealed", kind.__name__)


def _opened(value: Any, tensors: list[Tensor], *how: Any) -> Spec | None:
    """Flatten the members of an object or function, and return its spec. None means that it stays sealed.

    What a block only passes on must not keep it from compiling, so an object that would do that stays sealed. `how`
    holds the remaining arguments of `flatten`. An object stays sealed if it adds over `_MAX_HELD` tensors, mixes
    devices or tensor subclasses, or is an instance without a tensor. `tensors` grows only on success.
    """
    if (parts := taken_apart(value)) is None:
        return None
    kind, name, members = parts
    held = list(tensors)
    try:
        spec = flatten(members, held, *how)
    except RecursionError:
        return None
    is_plain = all(type(t) is type(held[0]) or type(t) in _PLAIN for t in held) and len({t.device for t in held}) < 2
    if not is_plain or len(held) > len(tensors) + _MAX_HELD or (kind == "object" and not _has("tensor", spec)):
        return None
    tensors[:] = held
    return ("opened", kind, name, spec)


def literal(number: Any) -> Spec:
    """Return the spec that keeps an integer as it is. Pass this to `flatten` as `number`."""
    return ("int", int(number))


def unflatten(spec: Spec, tensors: Sequence[Tensor], options: Any = None, copies: list[Any] | None = None) -> Any:
    """Return the value that a spec describes, around these tensors and options.

    The copies of opened objects and functions are also added to `copies`. What was sealed comes back as a `Sealed`,
    which raises NeedsPython when it is used.
    """
    kind = spec[0]
    if copies is None:
        copies = []
    if kind == "tensor":
        return tensors[spec[1]]
    if kind in _CONTAINERS:
        return _CONTAINERS[kind]([unflatten(item, tensors, options, copies) for item in spec[1:]])
    if kind == "dict":
        return {key: unflatten(item, tensors, options, copies) for key, item in spec[1:]}
    if kind == "size":
        return evaluate(spec[1], [tensor.shape for tensor in tensors])
    if kind == "bytes":
        return bytes.fromhex(spec[1])
    if kind == "options":
        return options
    if kind == "dtype":
        return getattr(torch, spec[1])
    if kind == "device":
        return torch.device(spec[1])
    if kind == "record":
        return resolve(spec[1])(**unflatten(spec[2], tensors, options, copies))
    if kind == "opened":
        copies.append(put_together(spec[1], spec[2], unflatten(spec[3], tensors, options, copies)))
        return copies[-1]
    if kind == "sealed":
        return Sealed(f"an argument of type {spec[1]}")
    return spec[1]


def is_complete(spec: Spec) -> bool:
    """Say whether `unflatten` can give the whole value back."""
    return not _has("sealed", spec)


def _has(kind: str, spec: Spec) -> bool:
    """Say whether a spec, or any spec within it, is of this kind."""
    if not isinstance(spec, tuple):
        return False
    parts = [member for _, member in spec[1:]] if spec[0] == "dict" else spec[1:]  # a key is no kind
    return spec[0] == kind or any(_has(kind, part) for part in parts)


def without_values(spec: Spec) -> Spec:
    """Return the spec without the values of its floats and strings, which may change from step to step."""
    if spec[:1] in (("float",), ("str",)):
        return spec[:1]
    if spec[:1] == ("dict",):
        return ("dict", *[(key, without_values(member)) for key, member in spec[1:]])
    return tuple(without_values(part) if isinstance(part, tuple) else part for part in spec)


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name within `torch`, such as "float16"."""
    return str(dtype).removeprefix("torch.")


@functools.cache
def _fields(kind: type) -> tuple[str, ...]:
    """Name the fields from which a dataclass or named tuple can be made again. Any other class has none.

    Nor has a local class, or a dataclass with `__post_init__` that is no dict.
    """
    if "<locals>" in kind.__qualname__:
        return ()
    # It is made again from its fields. Only a model's output, which is a dictionary too, is known to bear that.
    if dataclasses.is_dataclass(kind) and (issubclass(kind, dict) or not hasattr(kind, "__post_init__")):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", ()) if issubclass(kind, tuple) else ()


@functools.cache
def _position(function: Any, name: str) -> int | None:
    """Return the index of a method's parameter, not counting `self`, or None if it has no such parameter.

    A keyword-only parameter gets an index that no call's positional arguments reach.
    """
    parameters = inspect.signature(function).parameters
    if name not in parameters:
        return None
    is_keyword_only = parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
    return sys.maxsize if is_keyword_only else list(parameters).index(name) - 1


@functools.cache
def _autocast_kind(device: torch.device) -> str | None:
    """Return the device's type, or None if autocast doesn't support it."""
    return device.type if torch.amp.is_autocast_available(device.type) else None


@functools.lru_cache(maxsize=256)
def _carrier(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return a tensor without elements, whose shape carries integers into a program. The shape must hold a 0.

    It is cached, so equal shapes share one tensor.
    """
    return torch.empty(shape, device=device)


def _lift(value: int, tensors: list[Tensor]) -> Spec:
    """Append a tensor that has the integer as a size, and return its spec.

    An integer below `_MIN_SIZE` or from `_SIZE_LIMIT` up stays a literal. So does any while `tensors` is empty.
    """
    if not _MIN_SIZE <= value < _SIZE_LIMIT or not tensors:
        return ("int", value)
    tensors.append(_carrier((0, value), tensors[0].device))
    return ("size", ("dim", len(tensors) - 1, 1))


class Call:
    """One call of a block, split into its tensors, the host's options, and a spec of the rest."""

    def __init__(
        self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any], options_name: str | None, depth: int = DEPTH
    ) -> None:
        """Flatten the arguments. Raise Fallback if they hold no tensor.

        `options_name` names the parameter that takes the host's options, if any. `depth` is that of `flatten`.
        """
        self.given = args, kwargs
        self.options: dict[str, Any] = {}
        if options_name is not None:
            args, kwargs = self._take_options(module, args, kwargs, options_name)
        self.tensors: list[Tensor] = []
        self.spec = flatten((args, kwargs), self.tensors, None, depth, self.options)
        self.has_objects = _has("opened", self.spec)
        if not self.tensors:
            raise Fallback("it was called without a tensor")
        self.device = self.tensors[0].device
        kind = _autocast_kind(self.device)
        self.is_autocast = kind is not None and torch.is_autocast_enabled(kind)
        self.torch_state = torch_state()
        self.signature = (
            self.spec,
            self.torch_state,
            self.is_autocast,
            torch.get_default_dtype(),
            *[(t.shape, t.dtype, t.device, type(t), t.is_contiguous()) for t in self.tensors],
        )

    @property
    def dtype(self) -> torch.dtype:
        """The precision in which the block computes: the dtype of the first floating-point tensor, or else float32."""
        return next((t.dtype for t in self.tensors if t.is_floating_point()), torch.float32)

    @property
    def numel(self) -> int:
        """The number of elements in all its tensors."""
        return sum(map(Tensor.numel, self.tensors))

    @property
    def positions(self) -> int:
        """The number of tokens or pixels in the first tensor. Beyond three axes, channels are taken to come second.

        The whole batch counts. A second axis of size 1 is not taken for channels; the last is, as with fewer axes.
        """
        shape = self.tensors[0].shape or (1,)
        channels = shape[1] if len(shape) > 3 and shape[1] > 1 else shape[-1]
        return self.tensors[0].numel() // max(1, channels)

    def without_data(self) -> "Call":
        """Return a copy that can be traced later, and keeps none of the call's tensors or options alive.

        Its tensors are on the meta device, while `device` and `signature` stay as they were.
        """
        call = copy.copy(self)
        call.tensors = [torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in self.tensors]
        call.given = (), {}
        call.options = {}
        return call

    def _take_options(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any], name: str) -> tuple[Any, Any]:
        """Keep the argument `name` as `self.options`, and return the arguments with `OPTIONS` in its place.

        If the argument is no dict, or the block takes none, they are returned as they are. Where the call leaves it to
        its default, `OPTIONS` is added as a keyword, and the options are empty.
        """
        position = _position(type(module).forward, name)
        if position is not None and position < len(args) and type(args[position]) is dict:
            self.options = args[position]
            return (*args[:position], OPTIONS, *args[position + 1 :]), kwargs
        is_default = position is not None and position >= len(args) and name not in kwargs
        if is_default or type(kwargs.get(name)) is dict:
            self.options = kwargs.get(name, {})
            return args, {**kwargs, name: OPTIONS}
        return args, kwargs
