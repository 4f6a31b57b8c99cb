"""Guards: the look-ups that a trace made in Python's state, each with a description of what it found.

Stage: checking. Fed by `read_log.py`, which records the look-ups with the same `Walk` that repeats them here.

A look-up starts from a root, or from what an earlier one found. So the list can be repeated on another block, and in
another process.
"""

import functools
import gc
import importlib
import re
import types
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..blocks.arguments import unflatten
from ..blocks.block import MACHINERY
from ..blocks.host import STANDS_FOR_EMPTY
from ..blocks.values import UNKNOWN, describe, is_constant, resolve
from ..blocks.watch import ABSENT, Getter, Listing, Watch, is_same
from ..support.digests import digest
from .allow_list import has_native_attributes, is_native_descriptor_type, native_base

#: The index of the look-up that found the owner, the kind of step, its key, and the description or None for any.
Lookup = tuple[int, str, Any, str | None]
#: By guards and kind of block: the attributes of one for which they held, and a watch on all else that they read.
SharedWatches = dict[Any, tuple[Listing, Watch]]
ROOT = -1
#: An attribute of each twin that says what its real weights are like. Code that asks about them is guarded on it.
STORED_AS = "__stored_as__"
_TABLES = ("_parameters", "_buffers", "_modules")
#: These make, list or export an object, and so have no part in what a block computes from one.
_NO_SPECIALS = re.compile(r"__(init.*|new|[gs]etstate|reduce.*|deepcopy|annotate_func|dir|dlpack.*)__")
_WITHOUT_OWN_ATTRIBUTES = (type, types.MethodType, types.BuiltinFunctionType, staticmethod, classmethod, property)


def class_attribute(bases: tuple[type, ...], name: str) -> Any:
    """Return the member of this name from the first of the classes that has one, unbound, or ABSENT."""
    for base in bases:
        members = base.__dict__
        if name in members:
            return members[name]
    return ABSENT


def own_attribute(owner: Any, name: str) -> Any:
    """Return the attribute that the owner itself holds, or ABSENT, without running any Python of its class.

    A class's own attributes include those of its bases. A module's include its parameters, buffers and submodules. Only
    where a class keeps its attributes out of sight, as `torch.ops` does, is `getattr` used. A name that the class
    covers with a property gives ABSENT. Native descriptors, such as slots, are read.
    """
    kind = type(owner)
    if issubclass(kind, type):
        found = class_attribute(owner.__mro__, name)
        if found is not ABSENT:
            return ABSENT if is_native_descriptor_type(type(class_attribute(kind.__mro__, name))) else found
    found = class_attribute(kind.__mro__, name)
    if is_native_descriptor_type(type(found)) or (not callable(found) and has_native_attributes(kind)):
        return getattr(owner, name, ABSENT)
    if hasattr(type(found), "__set__") or not kind.__dictoffset__ or issubclass(kind, type):
        return ABSENT
    members = object.__getattribute__(owner, "__dict__")
    if name not in members and found is ABSENT and issubclass(kind, nn.Module):
        members = next((members[key] for key in _TABLES if name in members.get(key, ())), members)
    return members.get(name, ABSENT)


def _attribute(owner: Any, name: str, default: Any) -> Any:
    """Return the owner's own attribute, or else its class's, or ABSENT.

    A class's member is not bound, so a property is not run. `default` is ignored.
    """
    found = own_attribute(owner, name)
    return class_attribute(type(owner).__mro__, name) if found is ABSENT else found


def _item(owner: Any, key: Any, default: Any) -> Any:
    """Return an item of a list, tuple or mapping, or ABSENT. A subclass's own methods don't run.

    `default` is ignored, and a defaultdict gains no entry.
    """
    base = native_base(type(owner))
    if base in (list, tuple):
        return base.__getitem__(owner, key) if -len(owner) <= key < len(owner) else ABSENT
    return base.get(owner, key, ABSENT)  # type: ignore[attr-defined]


def _members(owner: Any, part: str, default: Any) -> Listing:
    """List what a container's native method gives, where `part` is "__iter__" or "values".

    A set is sorted, since its order differs from process to process.
    """
    base = native_base(type(owner))
    members = Listing(getattr(base, part)(owner))
    return Listing(sorted(members, key=describe)) if base in (set, frozenset) else members


def _names(owner: Any, key: str, default: Any) -> Listing:
    """List the names of the owner's attributes, except those that start with `__` and those of `nn.Module`.

    For a plain dict, its keys are listed.
    """
    names = owner if type(owner) is dict else dir(owner)  # a watch has a twin's attributes in its place
    return Listing(name for name in names if not name.startswith("__") and not hasattr(nn.Module, name))


def special_names(kind: type) -> list[str]:
    """Return the names of a class's non-native methods that Python calls by itself, such as `__mul__`.

    They are sorted, and leave out those that make, list or export an object, such as `__init__`.
    """
    members = [item for base in kind.__mro__ if native_base(base) is not base for item in base.__dict__.items()]
    return sorted({n for n, member in members if n[:2] == "__" and callable(member) and not _NO_SPECIALS.fullmatch(n)})


def _call(function: Any, args: Any, default: Any) -> Any:
    """Return the result of a call, or ABSENT if it raises."""
    try:
        return function(*args)
    except Exception:
        return ABSENT


def _description(owner: Any, key: None, default: Any) -> str:
    """Describe the owner itself. This is `describe` in the form of a `Getter`."""
    return describe(owner)


def _import(roots: Any, name: str, default: Any) -> Any:
    """Import and return a module, or ABSENT if that fails."""
    return _call(importlib.import_module, [name], default)


#: The kinds of look-up. Each takes an owner, a key and a default.
_STEPS: dict[str, Getter] = {
    "root": lambda roots, name, _: roots[name],
    "named": lambda roots, name, _: resolve(name),
    "import": _import,
    "attribute": _attribute,
    "inherited": lambda kind, key, _: class_attribute(kind.__mro__[key[0] :], key[1]),
    "specials": lambda kind, *_: Listing(class_attribute(kind.__mro__, name) for name in special_names(kind)),
    "names": _names,
    "item": _item,
    "members": _members,
    "call": _call,
    "truth": lambda options, *_: bool(options) and STANDS_FOR_EMPTY not in options,
    "number": lambda tensor, *_: tensor.item(),
    "context": lambda variable, _, default: _call(variable.get, (), default),
}


class Roots(NamedTuple):
    """The objects from which look-ups start, and what is known about their tensors and real modules."""

    #: A block's modules by path, or those of its twin.
    named: Mapping[str, Any]
    #: The ids of the tensors that are inputs, and so need no guard.
    weights: Collection[int] = ()
    #: The ids of the modules that a twin stands for. Code that reached one could tell the two apart.
    originals: Collection[int] = ()
    #: The attributes of those modules, by the ids of their twins and of the twins' attributes.
    attributes: Mapping[int, dict[str, Any]] = types.MappingProxyType({})
    #: For each tensor that stands for a weight, by its id: the twin that holds it, and the weight as it is stored.
    stored: Mapping[int, tuple[nn.Module, Tensor]] = types.MappingProxyType({})


class Walk:
    """Takes look-ups one after another, the same way while they are recorded and when they are repeated."""

    def __init__(self, roots: Roots, is_data: bool = False) -> None:
        """Start a walk from the roots. With `is_data`, all but plain data is sealed."""
        self.roots = roots
        self._is_data = is_data
        #: What each look-up found, in order.
        self.values: list[Any] = []
        #: For each object, the first look-up that found it.
        self.numbers: dict[int, int] = {}

    def take(self, parent: int, step: str, key: Any) -> str:
        """Make one look-up, keep what it finds in `values`, and return its description.

        `parent` is the index of the look-up that found the owner, or ROOT. An object that is met again is described by
        where it was first.
        """
        owner = self.roots.named if parent == ROOT else self.values[parent]
        value = _STEPS[step](owner, key if type(key) is str else unflatten(key, []), ABSENT)
        self.values.append(value)
        if type(value) is Listing:
            return ",".join(map(self._describe, value))
        if self.has_state(value):
            index = len(self.values) - 1
            first = self.numbers.setdefault(id(value), index)
            if first != index and not self._is_data:  # a trace gets copies of such data, which share nothing
                return f"#{first}"
        return self._describe(value)

    def has_state(self, value: Any) -> bool:
        """Say whether later look-ups may start from a value. They never do from a constant or a weight.

        Nor do they from ABSENT or, with `is_data`, from anything but a plain dict, list or tuple.
        """
        if value is ABSENT or is_constant(value) or id(value) in self.roots.weights:
            return False
        return not self._is_data or type(value) in (dict, list, tuple)

    def repeat(self, lookups: list[Lookup]) -> bool:
        """Make recorded look-ups again, and say whether each finds what it found then.

        It stops at the first that differs or whose owner is gone. An expected None accepts anything. Use a new walk,
        since what is found is appended to `values`. Imports and queries really run.
        """
        try:
            for parent, step, key, expected in lookups:
                if self.take(parent, step, key) != expected and expected is not None:
                    return False
        except (LookupError, AttributeError, TypeError, ValueError):  # a module or a variable is gone
            return False
        return True

    def _describe(self, value: Any) -> str:
        """Return the text that a guard stores for a value.

        Some values get placeholders, and so look alike: "absent" for ABSENT, "itself" for a module that a twin stands
        for, and UNKNOWN for any weight or, with `is_data`, for all but plain data.
        """
        if is_constant(value) or self.has_state(value):
            return "itself" if id(value) in self.roots.originals else describe(value)
        return "absent" if value is ABSENT else UNKNOWN


@dataclass(frozen=True)
class Guards:
    """What a trace depends on beyond its key and its sizes."""

    state: list[Lookup]
    #: The options are another dictionary in each call, so no watch can cover them.
    options: list[Lookup]

    def options_hold(self, options: dict[str, Any]) -> bool:
        """Say whether a call's options give the same answers as those that were traced."""
        # The first look-up only finds the options themselves.
        return len(self.options) < 2 or Walk(Roots({"options": options}), is_data=True).repeat(self.options)

    def watch(self, roots: Roots, shared: SharedWatches) -> Watch | None:
        """Return a watch on all that was read, or None if some of it differs.

        Repeating the look-ups takes milliseconds. A block that looks like an earlier one shares its result instead. The
        options are not covered. A result that other blocks can use is stored in `shared`.
        """
        parts = [(part, self._own_names.get(path, [])) for path, part in roots.named.items()]
        look = Listing(vars(part).get(name, ABSENT) for part, names in parts for name in names)
        layout = [(path, type(part), *map(_entries, _tables_of(part))) for path, part in roots.named.items()]
        key = (self.state_digest, *layout)
        earlier, base = shared.get(key, (None, None))
        if base is None or not is_same(look, earlier) or not base.unchanged():
            walk = Walk(roots)
            if not walk.repeat(self.state):
                return None
            base = self._watch_beyond_parts(walk)
            held = [walk.values[index] for index in walk.numbers.values() if index >= len(parts)]
            is_particular = any(issubclass(type(v), Tensor | nn.Module) or id(v) in roots.attributes for v in held)
            if not is_particular and all(step != "names" for _, step, *_ in self.state):
                shared[key] = look, base
        watch = Watch(base)
        for part, names in parts:
            watch.entries(roots.attributes[id(part)], names)
        return watch

    @functools.cached_property
    def state_digest(self) -> str:
        """The hash of the look-ups in `state`."""
        return digest(self.state)

    @functools.cached_property
    def _own_names(self) -> dict[str, list[str]]:
        """The names of the attributes that were read straight from each of the block's modules, by its path.

        `MACHINERY` and `__class__` are left out.
        """
        names: dict[str, list[str]] = {}
        for parent, step, key, _ in self.state:
            if step != "attribute":
                continue
            _, parent_step, path, _ = self.state[parent]
            if parent_step == "root" and key not in (*MACHINERY, "__class__"):
                names.setdefault(path, []).append(key)
        return names

    def _watch_beyond_parts(self, walk: Walk) -> Watch:
        """Return a watch on all that a finished walk read, except the attributes of the block's own modules."""
        watch = Watch()
        classes: dict[type, set[str]] = {}
        roots = walk.roots
        covered = {id(each) for part in roots.named.values() for each in _tables_of(part)}  # by the block's reading
        for parent, step, key, _ in self.state:
            if parent == ROOT:
                continue
            owner = walk.values[parent]
            if type(owner) in (Listing, tuple):  # these can't change
                continue
            key = key if type(key) is str else unflatten(key, [])
            if step == "specials":
                classes.setdefault(owner, set()).update(special_names(owner))
            elif step == "inherited":
                classes.setdefault(owner, set()).add(key[1])
            elif step == "attribute":
                classes.setdefault(owner if issubclass(type(owner), type) else type(owner), set()).add(key)
                if id(owner) not in roots.attributes:
                    _watch_attribute(watch, owner, key)
            elif id(owner) not in covered:
                owner = roots.attributes.get(id(owner), owner)
                if type(owner) is dict and step == "item":
                    watch.entries(owner, [key])
                else:
                    watch.lookup(_STEPS[step], owner, key)
        for index in walk.numbers.values():
            value = walk.values[index]
            if type(value) is types.FunctionType:
                watch.lookup(getattr, value, "__code__")
            elif issubclass(type(value), Tensor):
                watch.lookup(_description, value, None)
        _watch_classes(watch, classes)
        return watch


def _tables_of(part: nn.Module) -> list[dict[str, Any]]:
    """Return a module's dicts of parameters, buffers and submodules."""
    return [vars(part)[name] for name in _TABLES]


def _entries(table: dict[str, Any]) -> tuple[Any, ...]:
    """Return a dict's keys, followed by the classes of its values."""
    return (*table, *map(type, table.values()))


def _watch_attribute(watch: Watch, owner: Any, name: str) -> None:
    """Add an attribute of one object to the watch, in the quickest way that suits the object's class.

    Nothing is added for an owner without attributes of its own, such as a list or a bound method, or for a class.
    """
    kind = type(owner)
    is_native = has_native_attributes(kind) and not callable(class_attribute(kind.__mro__, name))
    if kind is types.ModuleType and not hasattr(kind, name):
        watch.entries(vars(owner), [name])
    elif kind in (types.FunctionType, types.CellType, types.ModuleType) or is_native:
        if name not in ("__globals__", "__builtins__", "__closure__"):  # these can't be assigned
            watch.lookup(getattr, owner, name)
    elif kind not in (dict, list, set) and not issubclass(kind, _WITHOUT_OWN_ATTRIBUTES):
        watch.lookup(_attribute, owner, name)
        watch.lookup(getattr, owner, "__class__")


def _watch_classes(watch: Watch, classes: dict[type, set[str]]) -> None:
    """Add these names to the watch, in each class and in those of its bases that can change.

    A name that is added to a class shows in the length of its dict.
    """
    bases: dict[type, set[str]] = {}
    for kind, names in classes.items():
        for base in kind.__mro__:
            if base is Tensor or native_base(base) is not base:
                bases.setdefault(base, set()).update(names)
    for base, names in bases.items():
        (members,) = gc.get_referents(base.__dict__)  # the dictionary behind the proxy is three times as quick
        watch.length(members)
        watch.entries(members, names & members.keys())
