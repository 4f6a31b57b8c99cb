"""Follow one call of a Python function, instruction by instruction.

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
    def __init__(self, access: ObjectOperations, code: types.CodeType) -> None:
        self._access, self._reads, self._instructions = access, access.reads, instructions(code)
        self._stack: list[StackValue] = []
        self._last: Instruction | None = None
        #: What the functions that the last instruction called have returned.
        self.returned: list[Any] = []
        self._takes_returned = False

    def step(self, frame: types.FrameType) -> None:
        """Account for the instruction that is about to run."""
        instruction, stack = self._instructions[frame.f_lasti], self._stack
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
        """An exception puts values on the stack that no instruction accounts for."""
        self._stack[:] = [maybe(slot.values) for slot in self._stack]
        self._takes_returned = False

    def _settle(self, frame: types.FrameType) -> None:
        """Put in what is known only now that the last instruction has run."""
        stack, last = self._stack, self._last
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
        """Remove the operands of an instruction that has one operand or one result."""
        start = max(0, min(instruction.before, instruction.after) - 1)
        operands, self._stack[start:] = self._stack[start:], []
        return operands

    def _give(self, instruction: Instruction, result: StackValue, rest: StackValue = _NULL) -> None:
        self._stack.append(result)
        self._stack += [rest] * (instruction.after - len(self._stack))

    def _skip(self, instruction: Instruction, frame: types.FrameType) -> None:
        pass

    _store_then_local = _skip

    def _constant(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._stack.append(exactly(instruction.argument))

    def _null(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._stack.append(_NULL)

    def _local(self, instruction: Instruction, frame: types.FrameType) -> None:
        names, values = instruction.argument, frame.f_locals
        self._stack += [exactly(values.get(name)) for name in (names if type(names) is tuple else [names])]
        if names in frame.f_code.co_freevars:
            self._access.load_cell(names, values.get(names))

    def _load_global(self, instruction: Instruction, frame: types.FrameType) -> None:
        name = instruction.argument
        if (value := self._reads.item(frame.f_globals, name, name)) is ABSENT:
            value = self._reads.item(frame.f_builtins, name, name)
        self._stack += [_NULL] * (instruction.after - instruction.before - 1) + [exactly(value)]

    def _attribute(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._give(instruction, self._access.attribute(self._stack.pop(), instruction.argument))

    def _inherited(self, instruction: Instruction, frame: types.FrameType) -> None:
        (_, *args), self._stack[-3:] = self._stack[-3:], []
        self._give(instruction, self._access.attribute(self._access.superclass(args, frame), instruction.argument))

    def _import_module(self, instruction: Instruction, frame: types.FrameType) -> None:
        level, names = [slot.values[0] for slot in self._take(instruction)]
        name = importlib.util.resolve_name("." * level + instruction.argument, frame.f_globals.get("__package__"))
        module = self._reads.imported(name, names)
        self._give(instruction, exactly(module if names else self._reads.imported(name.partition(".")[0])))

    def _import_from(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._stack.append(self._access.attribute(self._stack[-1], instruction.argument))

    def _item(self, instruction: Instruction, frame: types.FrameType) -> None:
        container, key = self._take(instruction)
        self._give(instruction, self._access.item(container, key))

    def _contains(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._access.contains(*reversed(self._take(instruction)))
        self._give(instruction, ANYTHING_NEW)

    def _call(self, instruction: Instruction, frame: types.FrameType, is_plain: bool = True) -> None:
        function, *args = [slot for slot in self._take(instruction) if slot is not _NULL]
        if instruction.action == "call_with_stars":
            args = [maybe(self._access.members(each, with_values=True)) for each in args]
        result, self._takes_returned = self._access.call(function, args, is_plain, frame)
        self._give(instruction, result)

    def _call_with_keywords(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._call(instruction, frame, is_plain=False)

    _call_with_stars = _call_with_keywords

    def _store_global(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._reads.forget_number(frame.f_globals, instruction.argument)
        raise NeedsPython(f"keeps state in {instruction.argument}")

    def _store_cell(self, instruction: Instruction, frame: types.FrameType) -> None:
        if instruction.argument in frame.f_code.co_freevars:
            self._access.store_cell(instruction.argument)

    def _store_attribute(self, instruction: Instruction, frame: types.FrameType) -> None:
        value = self._stack[-2] if instruction.name == "STORE_ATTR" else ANYTHING_NEW
        self._access.store_attribute(self._stack[-1], exactly(instruction.argument), value)

    def _store_item(self, instruction: Instruction, frame: types.FrameType) -> None:
        operands = self._stack[instruction.after :]
        if instruction.name == "STORE_SUBSCR":
            self._access.store_item(operands[1], operands[2], operands[0])
        else:
            self._access.change(operands[instruction.name == "STORE_SLICE"])

    def _copy(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._stack += self._stack[-instruction.argument :][: instruction.after - instruction.before]

    def _swap(self, instruction: Instruction, frame: types.FrameType) -> None:
        stack, other = self._stack, -instruction.argument
        stack[-1], stack[other] = stack[other], stack[-1]

    def _rotate(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._stack.insert(instruction.before - instruction.argument, self._stack.pop())

    def _build(self, instruction: Instruction, frame: types.FrameType) -> None:
        is_empty = instruction.name.startswith("BUILD") and instruction.after > instruction.before
        packed = holding([] if is_empty else self._take(instruction))
        self._give(instruction, packed, packed)

    def _add(self, instruction: Instruction, frame: types.FrameType) -> None:
        target = instruction.after - instruction.argument
        self._stack[target] = holding([self._stack[target], *self._stack[instruction.after :]])

    def _extend(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._stack[-1] = maybe(self._access.members(self._stack[-1], with_values=True))
        self._add(instruction, frame)

    def _identity(self, instruction: Instruction, frame: types.FrameType) -> None:
        operands = self._take(instruction)
        if not any(slot.is_exact and slot.values[0] is None for slot in operands):
            refuse_sealed(values := [value for slot in operands for value in slot.values])
            self._reads.refuse_copies(values)
            self._reads.tensor_uses.identity_test(values)
        self._give(instruction, ANYTHING_NEW)

    def _test(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._access.test(self._stack[-1])
        if "JUMP" not in instruction.name:
            self._stack[-1] = ANYTHING_NEW

    def _iterate(self, instruction: Instruction, frame: types.FrameType) -> None:
        members = maybe(self._access.members(self._stack.pop()))
        if instruction.name == "GET_ITER":
            members = holding([members])
        self._give(instruction, members, members)

    def _next(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._give(instruction, maybe(self._access.members(self._stack[-1])))

    def _compute(self, instruction: Instruction, frame: types.FrameType) -> None:
        result = self._access.compute(self._take(instruction))
        self._give(instruction, result, result)

    def _update(self, instruction: Instruction, frame: types.FrameType) -> None:
        self._access.change(self._stack[-2])
        self._compute(instruction, frame)


_NO_RESULT = ("skip", "test", "contains", "store_attribute", "store_item", "add", "extend")
