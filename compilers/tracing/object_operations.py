"""Python's operations on objects: what each one reads, what it may give, and whether it would change an outside object.

Stage: following the Python. Fed by `frame_stack.py` with each instruction's operands, and by `python_monitor.py` with
each function that starts. It records the reads in `read_log.py`.

Each method runs just before the operation does, so a write is stopped before it has happened.
"""

import functools
import inspect
import types
from collections import defaultdict, deque
from collections.abc import Container
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.objects import is_copy
from ..blocks.routing import CompiledMethod
from ..blocks.values import NeedsPython, Sealed, is_constant, refuse_sealed
from ..blocks.watch import ABSENT, is_same
from . import allow_list
from .allow_list import CONTAINERS, MAPPINGS, native_base
from .guards import class_attribute, own_attribute
from .read_log import ReadLog, is_code, is_key
from .stack_values import ANYTHING_NEW, StackHolder, StackValue, exactly, holding, maybe
from .tensor_uses import SIZES

#: These reach a tensor's elements without an operator, which the tracer would see.
_RAW_ACCESS = ("tolist", "numpy", "data_ptr", "untyped_storage", "storage", "_version")
#: These look at which members a container has, and not into them.
_SHALLOW = (len, bool, iter, next, enumerate, reversed, list, tuple)
#: These have no attributes but those that a guard can find.
_CLOSED = (*CONTAINERS, ContextVar, functools.partial)
_NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)


class ObjectOperations:
    """Guards what each operation is about to read, and predicts its result as a `StackValue`.

    A method raises NeedsPython where the operation would change an outside object, or read what no guard can see.
    """

    def __init__(self, reads: ReadLog, unfollowed: Container[tuple[str, str]]) -> None:
        self.reads = reads
        self._unfollowed = unfollowed
        #: The variables that outside functions have captured, by name.
        self._cells: dict[str, list[types.CellType]] = defaultdict(list)
        self._entered: set[int] = set()
        #: The values that the call may have put into context variables.
        self._context: list[Any] = []
        #: The code of functions that the call may define.
        self.inner_code: set[int] = set()

    def enter(self, function: types.FunctionType, is_followed: bool) -> None:
        """Guard, once, what a function brings with it: its closure and, if followed, its globals and defaults.

        Only the first call for a function counts, whatever `is_followed` is later.
        """
        if id(function) in self._entered:
            return
        self._entered.add(id(function))
        reads = self.reads
        cells = reads.attribute(function, "__closure__") or ()
        for index, name in enumerate(function.__code__.co_freevars):
            cells_of_name = self._cells[name]
            cell = reads.item(cells, index)
            cells_of_name.append(cell)
            reads.read(cell, "attribute", "cell_contents", name)
        if is_followed:
            reads.attribute(function, "__globals__")
            reads.attribute(function, "__builtins__")
            names = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
            defaults = [reads.attribute(function, name) for name in names]  # a call that needed none needs none later
            self.members(maybe(defaults), with_values=True)

    def reach_methods(self, owner: Any, names: list[str]) -> None:
        """Guard these methods of the owner's class, so that their functions are known when Python calls them.

        For any tensor, those of `Tensor` itself are guarded.
        """
        kind = Tensor if issubclass(type(owner), Tensor) else self.reads.class_of(owner)
        for name in names:
            self.reads.attribute(kind, name)

    def attribute(self, owner: StackValue, name: str) -> StackValue:
        """Account for `owner.name`, and return what it may give."""
        if owner.is_exact:
            return self._attribute_of(owner.values[0], name)
        self._of_tensors(name)
        if name != "__class__" or not owner.values:
            self.reads.tensor_uses.attribute(None, name)
        found = [self._attribute_of(each, name) for each in owner.values if type(each) is not StackHolder]
        return maybe([*self.reads.within(owner.values), *[value for slot in found for value in slot.values]])

    def superclass(self, args: list[StackValue], frame: types.FrameType) -> StackValue:
        """Return the `super` object for these arguments, or for the frame's own class if there are none.

        It comes as an exact slot. Raise NeedsPython if an argument is not known exactly.
        """
        names = ("__class__", *frame.f_code.co_varnames[:1])
        args = args or [exactly(frame.f_locals.get(name)) for name in names]
        if not all(arg.is_exact for arg in args):
            raise NeedsPython("calls super() on a computed value")
        return exactly(super(*[arg.values[0] for arg in args]))

    def item(self, container: StackValue, key: StackValue, may_lack: bool = False) -> StackValue:
        """Account for `container[key]`, and return what it may give.

        `may_lack` says that a missing key is not added to a defaultdict, as with `get` and `in`. Only a known key in a
        known container guards a single entry. Otherwise all members are guarded.
        """
        owner: Any = container.values[0] if container.is_exact else None
        index: Any = key.values[0] if key.is_exact else ABSENT
        base = native_base(type(owner))
        reads = self.reads
        if (base in MAPPINGS and is_key(index)) or (base in (list, tuple) and type(index) is int):
            if reads.is_outside(owner):
                value = reads.item(owner, index)
                if value is ABSENT and base is defaultdict and not may_lack:
                    self.change(container)
                if base is not type(owner):
                    reads.read(reads.class_of(owner), "specials", "")
                return ANYTHING_NEW if value is ABSENT else exactly(value)
            if (type(owner) is dict and index in owner) or (type(owner) in (list, tuple) and abs(index) < len(owner)):
                return exactly(owner[index])
        return maybe([*self.members(container, with_values=True), *self.compute([key]).values])

    def contains(self, container: StackValue, key: StackValue) -> None:
        """Account for `key in container`. A known key in a known mapping guards only that entry."""
        if not any(native_base(type(each)) in MAPPINGS for each in container.values) or not container.is_exact:
            self.compute([container, key])
        elif key.is_exact and is_key(key.values[0]):
            self.item(container, key, may_lack=True)
        else:
            self.members(container)
            self.compute([key])

    def test(self, slot: StackValue) -> None:
        """Guard what the truth of a value depends on."""
        for value in filter(self.reads.is_outside, slot.values):
            has_truth = hasattr(type(value), "__len__") or hasattr(type(value), "__bool__")
            if value is self.reads.options:
                self.reads.truth_of_options()
            elif has_truth:
                self.reads.use([value], is_deep=False)

    def members(self, container: StackValue, with_values: bool = False) -> list[Any]:
        """Return the outside objects that may come out of a container, which is read only if it is outside itself.

        The list is generous: it has outside containers themselves too. `with_values` adds a mapping's values to its
        keys.
        """
        reads = self.reads
        direct = [value for value in container.values if reads.is_outside(value)]
        direct += [value for each in container.values for value in reads.walked_by(each)]
        found = reads.use(direct, is_deep=False)
        if with_values:
            found += [value for each in direct if native_base(type(each)) in MAPPINGS for value in reads.values(each)]
        return found + reads.within(container.values)

    def compute(self, operands: list[StackValue]) -> StackValue:
        """Guard all that native code can see of the operands, and return what it may give.

        Raise NeedsPython if an operand is a copy of an argument, or holds what no guard can see.
        """
        self.reads.refuse_copies(value for slot in operands for value in slot.values)
        return maybe(self.reads.use(self.reads.within(value for slot in operands for value in slot.values)))

    def call(
        self, callee: StackValue, args: list[StackValue], is_plain: bool, frame: types.FrameType
    ) -> tuple[StackValue, bool]:
        """Account for a call. Return what it may give, and whether that is just what a followed function returns.

        A plain call has no keywords or stars, so `args` are its positional arguments.
        """
        if callee.is_exact:
            return self._call(callee.values[0], args, is_plain, frame)
        known = [value for value in callee.values if callable(value)]
        results = [self._call(value, args, False, frame)[0] for value in known]
        return maybe(value for slot in [*results, self.compute([callee, *args])] for value in slot.values), False

    def load_cell(self, name: str, value: Any) -> None:
        """Report the read of data from a variable that an outside function has captured.

        It goes to `on_data`, which may raise NeedsPython. Code and sealed values are not reported.
        """
        if name in self._cells and type(value) is not Sealed and not is_code(value):
            self.reads.on_data(name)

    def store_cell(self, name: str) -> None:
        """Raise NeedsPython if an outside function has captured a variable of this name."""
        if cells := self._cells.get(name):
            for cell in cells:
                self.reads.forget_number(cell, "cell_contents")
            raise NeedsPython(f"keeps state in {name}")

    def store_attribute(self, target: StackValue, name: StackValue, value: StackValue) -> None:
        """Raise NeedsPython if setting the attribute would change a tensor or an outside object.

        An outside object may be given the value that it already has.
        """
        for owner in target.values:
            if issubclass(type(owner), Tensor):
                raise NeedsPython("sets an attribute of a tensor")
            if self.reads.is_outside(owner):
                if not name.is_exact:
                    self.change(target)
                self.reads.attribute(owner, name.values[0])
                if not (value.is_exact and is_same(own_attribute(owner, name.values[0]), value.values[0])):
                    self.reads.forget_number(owner, name.values[0])
                    raise NeedsPython(f"keeps state in {self.reads.label(owner)}.{name.values[0]}")

    def store_item(self, target: StackValue, key: StackValue, value: StackValue) -> None:
        """Account for `target[key] = value`. The options are the only outside container that may be written.

        That takes a known constant key, of an option that the call has not read before setting it.
        """
        owner = target.values[0] if target.is_exact else ABSENT
        has_key = key.is_exact and is_key(key.values[0])
        if owner is self.reads.options and has_key:
            self.reads.write_option(key.values[0])
            return
        if has_key:
            self.reads.forget_number(owner, key.values[0])
        self.change(target)
        if type(owner) not in (dict, list):
            self.compute([key, value])

    def change(self, target: StackValue) -> None:
        """Raise NeedsPython if the target may be an outside container, or an opaque object, that can change.

        Any other object's code is followed, and a tensor's operators are seen.
        """
        for owner in filter(self.reads.is_outside, target.values):
            kind = type(owner)
            is_mutable = issubclass(kind, (*MAPPINGS, list, set, deque)) or not allow_list.is_transparent(kind)
            if is_mutable and not issubclass(kind, tuple | frozenset | Tensor) and not callable(owner):
                raise NeedsPython(f"changes {self.reads.label(owner)}")

    def _of_tensors(self, name: str) -> None:
        """Guard the attribute of the class `Tensor` that has this name, if there is one."""
        if hasattr(Tensor, name):
            self.reads.attribute(Tensor, name)

    def _attribute_of(self, owner: Any, name: str) -> StackValue:
        """Account for reading an attribute of one known object, and return what it may give.

        Raise NeedsPython at a tensor's attribute that `Tensor` lacks, or at raw access to an outside tensor's elements.
        """
        reads = self.reads
        kind = type(owner)
        if issubclass(kind, Tensor):
            self._of_tensors(name)
            if not hasattr(Tensor, name) or (name in _RAW_ACCESS and reads.is_outside(owner)):
                raise NeedsPython(f"uses a tensor's {name}")
            reads.tensor_uses.attribute(owner, name)
            return exactly(getattr(owner, name)) if name in ("device", "dtype") else ANYTHING_NEW
        if owner is Tensor or kind in SIZES:
            reads.tensor_uses.attribute(None if owner is Tensor else owner, name)
        if kind is torch.device and name in ("type", "index"):
            return exactly(getattr(owner, name))
        if kind is super:
            instance = owner.__self__
            start = instance if issubclass(type(instance), type) else reads.class_of(instance)
            member = reads.read(start, "inherited", (start.__mro__.index(owner.__thisclass__) + 1, name))
            if member is ABSENT:
                return self._missing(instance, name)
            return self._bound(member, None if start is instance else instance, start)
        if reads.is_outside(owner):
            found = reads.attribute(owner, name)
        elif is_constant(owner) or not allow_list.is_followed(kind):
            return maybe(reads.within([owner]))
        elif native_base(kind) is kind:
            found = class_attribute(kind.__mro__, name)
        else:
            found = reads.attribute(reads.class_of(owner), name)
        if found is ABSENT:
            return self._missing(owner, name)
        own = own_attribute(owner, name)
        if own is ABSENT:
            return self._bound(found, owner, kind)
        return self._bound(own, None, owner) if issubclass(kind, type) else exactly(own)

    def _missing(self, owner: Any, name: str) -> StackValue:
        """Return what an attribute may give that the ordinary look-up did not find.

        Native code may still find the attribute, as in a proxy or a dictionary with `__getattr__`. Raise NeedsPython if
        the owner is outside and opaque.
        """
        reads = self.reads
        kind = type(owner)
        if not reads.is_outside(owner):
            own = own_attribute(owner, name)
            return exactly(own) if own is not ABSENT else maybe(reads.within([owner]))
        if kind is types.ModuleType:
            reads.attribute(owner, "__getattr__")
        elif native_base(kind) in MAPPINGS and hasattr(kind, "__getattr__"):
            return maybe(self.item(exactly(owner), exactly(name), may_lack=True).values)
        elif kind is types.MethodType:
            return self._attribute_of(owner.__func__, name)
        elif not allow_list.is_transparent(kind) and native_base(kind) not in _CLOSED and not inspect.isroutine(owner):
            raise NeedsPython(f"uses {reads.label(owner)}")
        return ANYTHING_NEW

    def _bound(self, member: Any, instance: Any, kind: type) -> StackValue:
        """Return what a member of a class becomes when it is reached through an instance, or with None the class.

        A property or other descriptor is not run, and gives an inexact slot. Raise NeedsPython at a native method that
        may change an outside container, even before it is called.
        """
        if isinstance(member, (types.FunctionType, staticmethod, classmethod, CompiledMethod, *_NATIVE_METHODS)):
            bound = member.__get__(instance, kind)  # type: ignore[union-attr]
            is_container = self.reads.is_outside(instance) and native_base(type(instance)) in CONTAINERS
            if is_container and not inspect.ismethod(bound):
                self.reads.require_pure(bound)  # native code may be the one to call it
            return exactly(bound)
        return maybe([member]) if hasattr(type(member), "__get__") else exactly(member)

    def _call(
        self, function: Any, args: list[StackValue], is_plain: bool, frame: types.FrameType
    ) -> tuple[StackValue, bool]:
        """Do as `call` does, for one known callable. Methods, partials and other wrappers are unwrapped first."""
        reads = self.reads
        kind = type(function)
        refuse_sealed([function])
        if kind is types.MethodType:
            return self._call(function.__func__, [exactly(function.__self__), *args], is_plain, frame)
        if kind is functools.partial:
            held = self.members(maybe([function.args, function.keywords]), with_values=True)
            return self._call(function.func, [maybe(held), *args], False, frame)
        if issubclass(kind, CompiledMethod | staticmethod):
            return self._call(getattr(function, "function", None) or function.__func__, args, is_plain, frame)
        if issubclass(kind, nn.Module):
            return self._call_module(function, args, frame)
        if allow_list.is_unfollowed(function):
            return self._call_native(function, args, is_plain, frame), False
        if kind is types.FunctionType:
            if is_copy(function):  # it came as an argument, so its code is in the key and its cells are inputs
                self.inner_code.add(id(function.__code__))
                for module in (function.__globals__["__name__"], "builtins"):
                    reads.attribute(reads.imported(module), "__dict__")
            elif id(function.__code__) not in self.inner_code:
                reads.named(function)
            return holding(args), True
        names = ("__new__", "__init__") if issubclass(kind, type) else ("__call__",)
        methods = [value for name in names for value in self._attribute_of(function, name).values]
        if all(map(allow_list.is_unfollowed, methods)):
            return maybe([function, *self.compute(args).values]), False
        return maybe([function, *holding(args).values]), False

    def _call_module(
        self, module: nn.Module, args: list[StackValue], frame: types.FrameType
    ) -> tuple[StackValue, bool]:
        """Do as `call` does, for an `nn.Module`. One that is no part of the block has its hooks guarded too."""
        self._attribute_of(self.reads.class_of(module), "__call__")
        if self.reads.is_outside(module) and not self.reads.is_part(module):
            for name in ("_forward_hooks", "_forward_pre_hooks"):
                self.test(self._attribute_of(module, name))
        result, is_returned = self.call(self._attribute_of(module, "forward"), args, False, frame)
        return result, is_returned and self.reads.is_part(module) and not self.reads.is_real  # a twin has no hooks

    def _call_native(self, function: Any, args: list[StackValue], is_plain: bool, frame: types.FrameType) -> StackValue:
        """Account for a call of code that is not followed, and return what it may give.

        Raise NeedsPython unless it is allowed. A query with constant arguments is really called here, for its guard.
        """
        reads = self.reads
        name = getattr(function, "__name__", "")
        owner = getattr(function, "__self__", None)
        if is_plain:
            result = self._reflect(function, args, frame)
            if result is not None:
                return result
        if allow_list.place_of(function) in self._unfollowed:
            return ANYTHING_NEW
        values = tuple(arg.values[0] if arg.is_exact else ABSENT for arg in args)
        if allow_list.is_query(function) and reads.is_outside(function):
            if is_plain and is_key(values):
                return exactly(reads.asked(function, values))
            if "get_" in name or "current_" in name:
                raise NeedsPython(f"asks {name}() about a computed value")
        if type(owner) is ContextVar:  # the call runs in a copy of the context, so it may set one for a while
            self._context += [value for arg in args for value in arg.values]
            return maybe([*self.compute([exactly(owner)]).values, *self._context])
        reads.require_pure(function)
        if native_base(type(owner)) in CONTAINERS:
            return self._call_on_container(exactly(owner), name, args, is_plain)
        if any(function is each for each in _SHALLOW):
            found = maybe(value for arg in args for value in self.members(arg))
            return found if function is next else holding([found])
        if name == "apply":
            for kind in (owner, *values[:1]):
                if issubclass(type(kind), type):  # an autograd function
                    reads.named(kind)
                    reads.attribute(kind, "forward")
        return self.compute([exactly(owner), *args] if allow_list.is_instance(owner) else args)

    def _call_on_container(self, owner: StackValue, method: str, args: list[StackValue], is_plain: bool) -> StackValue:
        """Account for a call of a container's native method, and return what it may give."""
        if method in ("get", "pop", "__getitem__") and args and is_plain:
            found = self.item(owner, args[0], may_lack=method != "__getitem__")
            if found is ANYTHING_NEW and args[1:]:
                return args[1]  # the default
            return found if found.is_exact else maybe(value for slot in [found, *args] for value in slot.values)
        if method == "append":
            return ANYTHING_NEW
        if method in ("keys", "values", "items", "copy", "update", "extend"):
            return holding(maybe(self.members(slot, with_values=method != "keys")) for slot in [owner, *args])
        return self.compute([owner, *args])

    def _reflect(self, function: Any, args: list[StackValue], frame: types.FrameType) -> StackValue | None:
        """Account for a built-in that inspects objects or does what an instruction does, such as `getattr`.

        Return what it may give, or None if the call needs the ordinary treatment of native code.
        """
        if function is super:
            return self.superclass(args, frame)
        arity = 2 if function is isinstance else 1
        if any(function is each for each in (isinstance, callable, type)) and len(args) == arity:
            refuse_sealed(args[0].values)
            if function is not callable:
                self.reads.tensor_uses.class_test(args[0], args[1] if function is isinstance else None)
            kinds = [self.reads.class_of(value) for value in args[0].values if self.reads.is_outside(value)]
            if function is not type:
                self.members(args[-1] if function is isinstance else ANYTHING_NEW)
                return ANYTHING_NEW
            if args[0].is_exact:
                return exactly(type(args[0].values[0]))
            return maybe([*kinds, *self.reads.within(args[0].values)])
        if function is id and args and all(map(self.reads.take_id, args[0].values)):
            return ANYTHING_NEW
        if getattr(function, "__name__", "") == "__getattribute__":
            if hasattr(function, "__self__"):
                args = [exactly(function.__self__), *args]
            function = getattr
        if function is vars and args:
            return self.attribute(args[0], "__dict__")
        if (function is setattr or function is object.__setattr__) and len(args) == 3:
            self.store_attribute(*args)
            return ANYTHING_NEW
        if (function is not getattr and function is not hasattr) or len(args) < 2:
            return None
        owner, name, *default = args
        found = [self.attribute(owner, each) for each in (name.values if name.is_exact else self._names(owner))]
        if function is hasattr:
            return ANYTHING_NEW
        if name.is_exact and found[0].is_exact:
            return found[0]
        return maybe(value for slot in found + default for value in slot.values)

    def _names(self, owner: StackValue) -> list[str]:
        """Guard and return the names of all the owner's attributes, since a name that was computed may be any.

        Names that start with `__`, and those of `nn.Module`, are left out.
        """
        reads = self.reads
        return [name for each in reads.within(owner.values) for name in reads.read(each, "names", "")]
