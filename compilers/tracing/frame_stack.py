"""Follow one call of a Python function, instruction by instruction.

Stage: following the Python. Fed by `python_monitor.py`, just before each instruction runs. It passes the operands on to
`object_operations.py`.

Python doesn't show a running function's value stack, so a shadow of it is kept. It need only tell which outside
objects each instruction may work on.
"""

import importlib.util
import types
from typing import Any

from ..blocks.values import NeedsPython, refuse_sealed
from ..blocks.watch import ABSENT
from .bytecode import Instruction, instructions
from .object_operations import ObjectOperations
from .stack_values import ANYTHING_NEW, StackValue, exactly, holding, maybe

_NULL = StackValue((), True)


class Frame:
    """The shadow of one running call's value stack.

    Each action in `bytecode.py` is a method here, with `_` before its name. A method need not pop what the instruction
    drops, since `step` first trims the stack to its known height.
    """

    def __init__(self, access: ObjectOperations, code: types.CodeType) -> None:
        self._access = access
        self._reads = access.reads
        self._instructions = instructions(code)
        self._stack: list[StackValue] = []
        self._last: Instruction | None = None
        #: What the functions that the last instruction called have returned.
        self.returned: list[Any] = []
        #: The result of the last instruction is just what the last of those functions returned.
        self._takes_returned = False

    def step(self, frame: types.FrameType) -> None:
        """Account for the instruction that is about to run. Raise NeedsPython if it must not, or is not known."""
        instruction = self._instructions[frame.f_lasti]
        stack = self._stack
        if instruction is self._last and frame.f_lasti == instruction.offset and instruction.action != "skip":
            return  # its prefix has announced it
        self._settle(frame)
        self._last = instruction
        stack[instruction.before :] = []
        stack += [ANYTHING_NEW] * (instruction.before - len(stack))
        if instruction.action is None:
            raise NeedsPython(f"uses a statement that can't be followed ({instruction.name})")
        getattr(self, "_" + instruction.action)(instruction, frame)

    def unwind(self) -> None:
        """Mark all values on the stack as uncertain, after an exception.

        An exception puts values on the stack that no instruction accounts for.
        """
        self._stack[:] = [maybe(slot.values) for slot in self._stack]
        self._takes_returned = False

    def _settle(self, frame: types.FrameType) -> None:
        """Put in what is known only now that the last instruction has run.

        That is a variable that it stored and loaded, or what its calls returned. `returned` is emptied.
        """
        stack = self._stack
        last = self._last
        if last is not None and last.action == "store_then_local":
            stack[-1] = exactly(frame.f_locals.get(last.argument[1]))
        elif self.returned and last is not None and 0 < last.after == len(stack) and last.action not in _NO_RESULT:
            position = -2 if stack[-1] is _NULL else -1
            if self._takes_returned:
                stack[position] = exactly(self.returned[-1])
            else:
                stack[position] = maybe([*stack[position].values, *self._reads.within(self.returned)])
        self.returned.clear()
        self._takes_returned = False

    def _take(self, instruction: Instruction) -> list[StackValue]:
        """Pop and return the operands of an instruction that has one operand or one result."""
        start = max(0, min(instruction.before, instruction.after) - 1)
        operands = self._stack[start:]
        del self._stack[start:]
        return operands

    def _give(self, instruction: Instruction, result: StackValue, rest: StackValue = _NULL) -> None:
        """Push an instruction's result, then `rest` until the stack has the height that the instruction leaves."""
        self._stack.append(result)
        self._stack += [rest] * (instruction.after - len(self._stack))

    def _skip(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Do nothing, for an instruction that reads no outside object."""

    _store_then_local = _skip

    def _constant(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Push a constant."""
        self._stack.append(exactly(instruction.argument))

    def _null(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Push the empty slot that Python puts beside a function before a call."""
        self._stack.append(_NULL)

    def _local(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Push one or two variables, and report the read of a captured one."""
        names = instruction.argument  # one name, or a tuple of two
        values = frame.f_locals
        self._stack += [exactly(values.get(name)) for name in (names if type(names) is tuple else [names])]
        if names in frame.f_code.co_freevars:
            self._access.load_cell(names, values.get(names))

    def _load_global(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Guard and push a global, or else the built-in of that name."""
        name = instruction.argument
        value = self._reads.item(frame.f_globals, name, name)
        if value is ABSENT:
            value = self._reads.item(frame.f_builtins, name, name)
        self._stack += [_NULL] * (instruction.after - instruction.before - 1) + [exactly(value)]

    def _attribute(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Replace the top of the stack with its attribute."""
        self._give(instruction, self._access.attribute(self._stack.pop(), instruction.argument))

    def _inherited(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Replace `super` and its two arguments with the inherited attribute."""
        _, *args = self._stack[-3:]
        del self._stack[-3:]
        self._give(instruction, self._access.attribute(self._access.superclass(args, frame), instruction.argument))

    def _import_module(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Guard an import, and push the module that the statement gives.

        The import really runs here, ahead of the statement.
        """
        level, names = [slot.values[0] for slot in self._take(instruction)]
        name = importlib.util.resolve_name("." * level + instruction.argument, frame.f_globals.get("__package__"))
        module = self._reads.imported(name, names)
        self._give(instruction, exactly(module if names else self._reads.imported(name.partition(".")[0])))

    def _import_from(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Push an attribute of the module on top of the stack, for `from module import name`."""
        self._stack.append(self._access.attribute(self._stack[-1], instruction.argument))

    def _item(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Replace a container and a key with `container[key]`."""
        container, key = self._take(instruction)
        self._give(instruction, self._access.item(container, key))

    def _contains(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Account for `key in container`."""
        self._access.contains(*reversed(self._take(instruction)))
        self._give(instruction, ANYTHING_NEW)

    def _call(self, instruction: Instruction, frame: types.FrameType, is_plain: bool = True) -> None:
        """Replace a function and its arguments with the call's result. A plain call has no keywords or stars."""
        function, *args = [slot for slot in self._take(instruction) if slot is not _NULL]
        if instruction.action == "call_with_stars":
            args = [maybe(self._access.members(each, with_values=True)) for each in args]
        result, self._takes_returned = self._access.call(function, args, is_plain, frame)
        self._give(instruction, result)

    def _call_with_keywords(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Account for a call whose arguments can't be told by their positions."""
        self._call(instruction, frame, is_plain=False)

    _call_with_stars = _call_with_keywords

    def _store_global(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Raise NeedsPython, since a write to a global would outlast the call.

        The guard on a number there is first loosened to accept any value.
        """
        self._reads.forget_number(frame.f_globals, instruction.argument)
        raise NeedsPython(f"keeps state in {instruction.argument}")

    def _store_cell(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Raise NeedsPython if the variable that is written was captured by an outside function.

        Captured variables are matched by name alone.
        """
        if instruction.argument in frame.f_code.co_freevars:
            self._access.store_cell(instruction.argument)

    def _store_attribute(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Account for setting or deleting an attribute."""
        value = self._stack[-2] if instruction.name == "STORE_ATTR" else ANYTHING_NEW
        self._access.store_attribute(self._stack[-1], exactly(instruction.argument), value)

    def _store_item(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Account for setting or deleting an item or a slice."""
        operands = self._stack[instruction.after :]
        if instruction.name == "STORE_SUBSCR":
            self._access.store_item(target=operands[1], key=operands[2], value=operands[0])
        elif instruction.name == "STORE_SLICE":
            self._access.change(operands[1])  # the value lies below the container
        else:
            self._access.change(operands[0])

    def _copy(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Push again one or two values that are on the stack."""
        count = instruction.after - instruction.before
        self._stack += self._stack[-instruction.argument :][:count]

    def _swap(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Swap the top of the stack with a deeper value."""
        stack = self._stack
        other = -instruction.argument
        stack[-1], stack[other] = stack[other], stack[-1]

    def _rotate(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Move the top of the stack further down."""
        self._stack.insert(instruction.before - instruction.argument, self._stack.pop())

    def _build(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Replace the operands with a new object that holds them, such as a tuple or a function."""
        is_empty = instruction.name.startswith("BUILD") and instruction.after > instruction.before
        packed = holding([] if is_empty else self._take(instruction))
        self._give(instruction, packed, packed)

    def _add(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Record that a container which is being built, deeper in the stack, now holds the operands too."""
        target = instruction.after - instruction.argument
        self._stack[target] = holding([self._stack[target], *self._stack[instruction.after :]])

    def _extend(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Add the members of the top of the stack to a container that is being built."""
        self._stack[-1] = maybe(self._access.members(self._stack[-1], with_values=True))
        self._add(instruction, frame)

    def _identity(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Account for `is`. Raise NeedsPython if a stand-in could give another answer than the real object.

        A comparison with None is always allowed.
        """
        operands = self._take(instruction)
        if not any(slot.is_exact and slot.values[0] is None for slot in operands):
            values = [value for slot in operands for value in slot.values]
            refuse_sealed(values)
            self._reads.refuse_copies(values)
            self._reads.tensor_uses.identity_test(values)
        self._give(instruction, ANYTHING_NEW)

    def _test(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Account for a truth test of the top of the stack.

        A jump leaves the value there. Any other test replaces it with a new one.
        """
        self._access.test(self._stack[-1])
        if "JUMP" not in instruction.name:
            self._stack[-1] = ANYTHING_NEW

    def _iterate(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Replace an iterable with an iterator over its members, or with the unpacked members."""
        members = maybe(self._access.members(self._stack.pop()))
        if instruction.name == "GET_ITER":
            members = holding([members])
        self._give(instruction, members, members)

    def _next(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Push what the iterator on top of the stack may yield."""
        self._give(instruction, maybe(self._access.members(self._stack[-1])))

    def _compute(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Replace the operands with the result of native code that may look into all of them."""
        result = self._access.compute(self._take(instruction))
        self._give(instruction, result, result)

    def _update(self, instruction: Instruction, frame: types.FrameType) -> None:
        """Account for an in-place operation, such as `+=`, which may change its left operand."""
        self._access.change(self._stack[-2])
        self._compute(instruction, frame)


#: The actions after which the top of the stack is not what a called function returned.
_NO_RESULT = ("skip", "test", "contains", "store_attribute", "store_item", "add", "extend")
