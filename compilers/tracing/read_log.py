"""The objects that a trace has reached, and what it has read of each.

Stage: following the Python. Fed by `object_operations.py` and `frame_stack.py`, with each read. Its look-ups become the
`Guards` of `guards.py`.

An object is *outside* if it was there before the call. Traced code can only get hold of one through a look-up that is
recorded here, so any other object was made by the call itself, and needs no guard.
"""

import collections
import contextlib
import contextvars
import copy
import functools
import gc
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..blocks.arguments import flatten, is_complete, literal
from ..blocks.routing import CompiledMethod
from ..blocks.values import NeedsPython, Sealed, is_constant, qualified_name
from ..blocks.watch import ABSENT
from . import allow_list
from .allow_list import CONTAINERS, MAPPINGS, native_base
from .guards import ROOT, Guards, Lookup, Roots, Walk
from .stack_values import StackHolder
from .tensor_uses import TensorUses

_MAX_MEMBERS = 1024
#: The index of the look-up that finds the options themselves, in their own record.
_OPTIONS_ROOT = 0
#: What these hold is read as soon as they are met, since Python calls it without a look-up that we could see.
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    CompiledMethod: ("function",),
}
_WRAPPER_TYPES = tuple(_WRAPPERS)
#: Either they hold no state, or the code that reaches what they hold is followed.
_LEAVES = (Tensor, Sealed, type, types.ModuleType, types.FunctionType, types.GeneratorType, types.TracebackType)


class _Record(Walk):
    """A walk that keeps its look-ups, so that they can become guards."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.lookups: list[Lookup] = []
        #: The index of each look-up, by its parent, its step, the class of its key, and its key.
        self.known: dict[Any, int] = {}


class ReadLog:
    """Makes and records the look-ups of one call, and knows which objects are outside.

    `copies` are the objects that stand for the call's arguments. `is_symbolic` says that some sizes may vary.
    """

    def __init__(
        self, roots: Roots, options: Any = None, copies: Iterable[Any] = (), is_symbolic: bool = False
    ) -> None:
        self.tensor_uses = TensorUses(self.attribute, roots, is_symbolic)
        #: Is told of each value that a patch could change, as it is read, and may refuse.
        self.on_data: Callable[[str], object] = bool
        #: The code runs on the real modules, and not on a twin.
        self.is_real = not roots.originals
        self._copies = set(map(id, copies))
        self._state = _Record(roots)
        self._options = _Record(Roots({"options": options}), is_data=True)
        self.options = options
        #: The options that the code has set.
        self.written: dict[Any, None] = {}
        #: Those of them that it has set since its last call-out.
        self.newly_written: dict[Any, None] = {}
        #: Is told of each option before it is read, and may refuse.
        self.on_option: Callable[[Any], object] = lambda key: None
        self._labels: dict[int, str] = {}
        self._has_taken_id = False
        self._functions: dict[int, list[types.FunctionType]] = {}
        #: The weights and other tensors that were there before the call.
        self.tensors: list[Tensor] = []
        self._step(self._options, ROOT, "root", "options", "the options")
        # A guard sees them as they are before the call writes any.
        self._options.values[_OPTIONS_ROOT] = copy.copy(options)
        for path in roots.named:
            self._step(self._state, ROOT, "root", path, f"self.{path}" if path else "self")
        self.named(Tensor)
        self.read(Tensor, "specials", "")

    def guards(self) -> Guards:
        """Return the look-ups so far as guards. These share the log's lists, and so grow with them."""
        return Guards(self._state.lookups, self._options.lookups)

    def is_outside(self, value: Any) -> bool:
        """Say whether a recorded look-up has found this object. Constants and weights don't count."""
        return id(value) in self._labels

    def is_part(self, value: Any) -> bool:
        """Say whether an object is one of the block's own modules.

        In a trace those are the twin's modules, and not the real ones.
        """
        return self._state.numbers.get(id(value), sys.maxsize) < len(self._state.roots.named)

    def refuse_copies(self, values: Iterable[Any]) -> None:
        """Raise NeedsPython if one of the values is a copy of an argument.

        A copy of an argument acts as the real one does, except that it is not the same object.
        """
        if any(id(value) in self._copies for value in values):
            raise NeedsPython("compares an argument with another object, or hands it to native code")

    def take_id(self, value: Any) -> bool:
        """Note that code asks for an object's id, and say whether it may have it.

        A stand-in's id would not be the real one. A copy of an argument raises NeedsPython. False for tensors, sealed
        values, the block's modules and their attribute dicts, and data in the options.
        """
        self.refuse_copies([value])
        self._has_taken_id |= self.is_outside(value)
        is_copy = self.is_part(value) or id(value) in self._options.numbers or id(value) in self._state.roots.attributes
        return not is_copy and not issubclass(type(value), Tensor | Sealed)

    def may_rest_on_id(self) -> bool:
        """Say whether the code took an outside object's id, and also read an integer long enough to be one.

        Guards don't know an object by its id. That does no harm unless the code has also read one from outside. Any run
        of seven or more digits in the guards counts as such an integer.
        """
        return self._has_taken_id and bool(re.search(r"(?<![\w.])\d{7,}(?![\w.])", repr(self.guards())))

    def label(self, value: Any) -> str:
        """Return what to call an object in a message for the user."""
        return self._labels.get(id(value)) or getattr(value, "__qualname__", type(value).__name__)

    def functions(self, code: types.CodeType) -> list[types.FunctionType]:
        """Return the outside functions that have this code.

        Only those that a look-up has found so far are known. Closures of one function share their code.
        """
        return self._functions.get(id(code), [])

    def read(self, owner: Any, step: str, key: Any, label: str = "") -> Any:
        """Make and record one look-up in an outside object, and return what it finds, or ABSENT.

        `step` is a key of `_STEPS` in `guards.py`. `label` names the result in messages. A repeated look-up gives its
        first result. Data is reported to `on_data`, which may raise NeedsPython.
        """
        record = self._options if id(owner) in self._options.numbers else self._state
        parent = record.numbers[id(owner)]
        label = label or self.label(owner)
        value = self._step(record, parent, step, key, label)
        if _is_data(owner, step, key, value):
            self.on_data(label)
        return value

    def truth_of_options(self) -> None:
        """Guard whether the options are empty. A trace's own may have entries that the real ones lack.

        Raise NeedsPython if the two differ in that. Do nothing once the call has set an option.
        """
        if not self.written and self.read(self.options, "truth", "") != bool(self.options):
            raise NeedsPython("finds that the options are empty")

    def attribute(self, owner: Any, name: str) -> Any:
        """Guard and return an outside object's attribute, unbound, or ABSENT.

        A property or other Python descriptor is returned itself, and not run.
        """
        return self.read(owner, "attribute", name, f"{self.label(owner)}.{name}")

    def item(self, owner: Any, key: Any, label: str = "") -> Any:
        """Guard and return an outside container's item, or ABSENT. An option that the call set needs no guard.

        `on_option` and `on_data` may refuse the read with NeedsPython.
        """
        if owner is self.options:
            if key in self.written:
                self.on_data(f"the option {key!r}")
                return owner[key]
            self.on_option(key)
        return self.read(owner, "item", key, label or f"{self.label(owner)}[{key!r:.40}]")

    def named(self, thing: Any) -> None:
        """Guard by its name a class or function that the call was handed. Raise NeedsPython if that finds nothing.

        Do nothing for one that is already outside. The guard is on whatever the name finds, even another object.
        """
        if not self.is_outside(thing):
            try:
                self._step(self._state, ROOT, "named", qualified_name(thing), thing.__qualname__)
            except (LookupError, AttributeError):
                raise NeedsPython(f"uses {thing.__qualname__}") from None

    def imported(self, name: str, members: Any = ()) -> Any:
        """Import a module with these members, then guard and return it. Return ABSENT if it can't be imported.

        `members` is the statement's `from` list.
        """
        with _disable_current_modes(), contextlib.suppress(Exception):  # the statement itself will raise it again
            __import__(name, fromlist=members)
        return self._step(self._state, ROOT, "import", name, name)

    def asked(self, function: Any, args: tuple[Any, ...]) -> Any:
        """Call a query, such as one for a setting of torch's, then guard and return its answer, or ABSENT.

        ABSENT means that it raised. A repeat with the same arguments gives the first answer, without a call.
        """
        with _disable_current_modes():  # neither a memo nor a module may be left with a fake tensor
            return self.read(function, "call", args, f"the result of {self.label(function)}()")

    def class_of(self, value: Any) -> type:
        """Return an object's class, and guard it unless the object is plain data in the options.

        Raise NeedsPython if the class is not yet outside, and can't be found by its name.
        """
        if id(value) in self._options.numbers:
            return type(value)
        if self.is_outside(value):
            self.attribute(value, "__class__")
        self.named(type(value))
        return type(value)

    def forget_number(self, owner: Any, key: Any) -> None:
        """Let the guard on an attribute or item accept any value, if it found an int or a float.

        A refusal to count must hold at every count. Any other value may be a sign of work that is done once.
        """
        parent = self._state.numbers.get(id(owner))
        for step in ("attribute", "item"):
            index = self._state.known.get((parent, step, type(key), key))
            if index is not None and type(self._state.values[index]) in (int, float):
                found_in, _, stored_key, _ = self._state.lookups[index]
                self._state.lookups[index] = (found_in, step, stored_key, None)

    def write_option(self, key: Any) -> None:
        """Record that the call sets an option. Raise NeedsPython if it has read the earlier value.

        A call that is compared, or that falls back, runs twice. So it must not depend on what it writes.
        """
        if key not in self.written and (_OPTIONS_ROOT, "item", type(key), key) in self._options.known:
            raise NeedsPython(f"keeps state in the option {key!r}")
        self.written[key] = self.newly_written[key] = None

    def within(self, values: Iterable[Any]) -> list[Any]:
        """Find the outside objects among these, and in whatever the call has packed them into.

        It guards nothing. It doesn't look into outside objects, `_LEAVES`, or instances of classes that are not
        followed.
        """
        found = []
        seen: set[int] = set()
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if self.is_outside(value):
                found.append(value)
            elif type(value) is StackHolder:
                waiting += value
            else:
                kind = type(value)
                if not issubclass(kind, _LEAVES) and allow_list.is_followed(kind):
                    waiting += [kind, *gc.get_referents(value)]
        return found

    def walked_by(self, iterator: Any) -> list[Any]:
        """Find the outside containers that a new iterator takes its members from.

        The list is empty for an outside iterator, and for anything that is no iterator.
        """
        is_iterator = hasattr(type(iterator), "__next__") and not self.is_outside(iterator)
        return list(filter(self.is_outside, gc.get_referents(iterator))) if is_iterator else []

    def values(self, mapping: Any) -> list[Any]:
        """Guard the values of an outside mapping, and return those that have state.

        Raise NeedsPython if it has over `_MAX_MEMBERS` entries.
        """
        return self._members(mapping, "values")

    def use(self, values: Iterable[Any], is_deep: bool = True) -> list[Any]:
        """Guard what native code can see of these outside objects. Return them, with the outside objects in them.

        A use that is not deep sees which members a container has, as a loop or `len` does, but not what they hold.
        Raise NeedsPython at an opaque object or a huge container, and in a deep use at an impure function.
        """
        found = {id(value): value for value in values}
        waiting = list(found.values())
        while waiting:
            for member in self._use(waiting.pop(), is_deep):
                if self.is_outside(member) and id(member) not in found:
                    found[id(member)] = member
                    if is_deep:
                        waiting.append(member)
        return list(found.values())

    def require_pure(self, function: Any) -> None:
        """Raise NeedsPython at native code that may read or change more than its arguments.

        A native method that is bound to an object which is not outside is always allowed.
        """
        owner = getattr(function, "__self__", None)
        if type(function) in (types.BuiltinFunctionType, types.MethodWrapperType) and allow_list.is_instance(owner):
            if self.is_outside(owner) and not allow_list.may_call_method(owner, function.__name__):
                verb = "changes" if native_base(type(owner)) in CONTAINERS else "uses"
                raise NeedsPython(f"{verb} {self.label(owner)}")
        elif not allow_list.is_pure(function):
            raise NeedsPython(f"calls {self.label(function)}()")

    def _use(self, value: Any, is_deep: bool) -> list[Any]:
        """Guard what native code can see of one object, and return the members through which it could see more.

        Raise NeedsPython where no guard can see as much, as in a defaultdict or an opaque native object.
        """
        kind = type(value)
        base = native_base(kind)
        if base is not kind and not issubclass(kind, type):
            self.read(self.class_of(value), "specials", "")
        if base in CONTAINERS and base is not collections.defaultdict:  # a mere look-up can change that
            parts = ("__iter__", "values") if base in MAPPINGS and is_deep else ("__iter__",)
            return [member for part in parts for member in self._members(value, part)]
        if issubclass(kind, _WRAPPER_TYPES):
            return self._wrapped(value)
        if base is contextvars.ContextVar:
            return [self.read(value, "context", "")]
        if base is types.SimpleNamespace or allow_list.keeps_settings(kind):
            return [self.attribute(value, "__dict__")]
        if allow_list.is_unfollowed(value):
            if is_deep:
                self.require_pure(value)
        elif not allow_list.is_transparent(kind) and not issubclass(kind, Tensor):
            raise NeedsPython(f"uses {self.label(value)}")
        return []

    def _members(self, container: Any, part: str) -> list[Any]:
        """Guard a container's members, and return those that have state. `part` is "__iter__" or "values".

        Raise NeedsPython if there are over `_MAX_MEMBERS`, or if `on_option` refuses a key of the options.
        """
        if len(container) > _MAX_MEMBERS:
            raise NeedsPython(f"looks through {self.label(container)}, with its {len(container)} entries")
        if container is self.options:
            for key in container:
                self.on_option(key)
        record = self._options if id(container) in self._options.numbers else self._state
        parent = record.numbers[id(container)]
        label = f"an entry of {self.label(container)}"
        members = self._step(record, parent, "members", part, label)
        listing = record.known[parent, "members", str, part]
        return [
            self._step(record, listing, "item", index, label)
            for index, member in enumerate(members)
            if record.has_state(member)
        ]

    def _wrapped(self, wrapper: Any) -> list[Any]:
        """Guard and return what a wrapper holds, such as a bound method's function and instance."""
        names = next(names for kind, names in _WRAPPERS.items() if issubclass(type(wrapper), kind))
        return [self.read(wrapper, "attribute", name) for name in names]

    def _step(self, record: _Record, parent: int, step: str, key: Any, label: str) -> Any:
        """Return what a look-up finds. Only the first time is it made and recorded.

        `parent` is the index of the owner's look-up, or ROOT. A tensor is added to `tensors`, and a new object goes to
        `_meet`, which may raise NeedsPython.
        """
        name = (parent, step, type(key), key)
        index = record.known.get(name)
        if index is not None:
            return record.values[index]
        stored = key if type(key) is str else flatten(key, [], literal)
        description = record.take(parent, step, stored)
        index = record.known[name] = len(record.lookups)
        record.lookups.append((parent, step, stored, description))
        value = record.values[index]
        if issubclass(type(value), Tensor):
            self.tensors.append(value)
        if record.numbers.get(id(value)) == index:
            self._meet(value, label)
        return value

    def _meet(self, value: Any, label: str) -> None:
        """Register a newly found outside object, and read what it wraps.

        Raise NeedsPython if it is a real module that the twin stands for.
        """
        kind = type(value)
        if id(value) in self._state.roots.originals:
            raise NeedsPython(f"finds a part of itself in {label}")
        self._labels[id(value)] = value.__name__ if issubclass(kind, type | types.ModuleType) else label
        if kind is types.FunctionType:
            self._functions.setdefault(id(value.__code__), []).append(value)
        elif issubclass(kind, _WRAPPER_TYPES):
            self._wrapped(value)
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType) and allow_list.is_instance(value.__self__):
            self.read(value, "attribute", "__self__")


def is_code(value: Any) -> bool:
    """Say whether a value is callable, a Python module or a dtype, and so doesn't count as data."""
    return callable(value) or issubclass(type(value), types.ModuleType | torch.dtype)


def _is_data(owner: Any, step: str, key: Any, value: Any) -> bool:
    """Say whether a look-up asked for a value, as opposed to code or the machinery that leads to it.

    Finding nothing counts too, except among a module's globals. So does finding a sealed value.
    """
    if step not in ("attribute", "item", "members", "context") or (issubclass(type(owner), type) and owner is Tensor):
        return False
    is_machinery = step == "attribute" and key.startswith("__") and key != "__dict__"
    is_builtin = value is ABSENT and type(owner) is dict and "__builtins__" in owner
    return not (is_machinery or is_builtin or (type(value) is not Sealed and is_code(value)))


def is_key(value: Any) -> bool:
    """Say whether a guard can store this value, to look it up again."""
    return value is not ABSENT and is_constant(value) and is_complete(flatten(value, [], literal))
