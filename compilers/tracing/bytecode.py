"""Decode Python's instructions into terms that are the same from 3.10 to 3.14.

Stage: following the Python. Fed by `frame_stack.py`, with the code of each function that is followed. The instructions
of each release are listed here.
"""

import dis
import functools
import types
from typing import Any, NamedTuple

# Each action is a method of `Frame`. An instruction that is not listed stops the trace.
_ACTIONS = {
    "skip": "NOP RESUME PRECALL KW_NAMES NOT_TAKEN JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_ABSOLUTE "
    "MAKE_CELL COPY_FREE_VARS GEN_START RETURN_GENERATOR POP_TOP POP_ITER END_FOR POP_BLOCK POP_EXCEPT SETUP_FINALLY "
    "STORE_FAST STORE_FAST_STORE_FAST DELETE_FAST RETURN_VALUE RETURN_CONST RAISE_VARARGS RERAISE LOAD_CLOSURE "
    "LOAD_ASSERTION_ERROR LOAD_COMMON_CONSTANT JUMP_IF_NOT_EXC_MATCH WITH_EXCEPT_START LOAD_FAST_AND_CLEAR "
    "POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE",
    "constant": "LOAD_CONST LOAD_SMALL_INT",
    "null": "PUSH_NULL",
    "local": "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_DEREF LOAD_FAST_LOAD_FAST "
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW",
    "store_then_local": "STORE_FAST_LOAD_FAST",
    "load_global": "LOAD_GLOBAL",
    "attribute": "LOAD_ATTR LOAD_METHOD",
    "inherited": "LOAD_SUPER_ATTR",
    "import_module": "IMPORT_NAME",
    "import_from": "IMPORT_FROM",
    "item": "BINARY_SUBSCR",
    "contains": "CONTAINS_OP",
    "call": "CALL CALL_FUNCTION CALL_METHOD",
    "call_with_keywords": "CALL_KW CALL_FUNCTION_KW",
    "call_with_stars": "CALL_FUNCTION_EX",
    "store_global": "STORE_GLOBAL DELETE_GLOBAL",
    "store_cell": "STORE_DEREF DELETE_DEREF",
    "store_attribute": "STORE_ATTR DELETE_ATTR",
    "store_item": "STORE_SUBSCR DELETE_SUBSCR STORE_SLICE",
    "copy": "COPY DUP_TOP DUP_TOP_TWO",
    "swap": "SWAP",
    "rotate": "ROT_TWO ROT_THREE ROT_FOUR ROT_N",
    "build": "BUILD_TUPLE BUILD_LIST BUILD_SET BUILD_MAP BUILD_CONST_KEY_MAP BUILD_SLICE BUILD_STRING LIST_TO_TUPLE "
    "MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE CALL_INTRINSIC_1 YIELD_VALUE YIELD_FROM END_SEND CHECK_EXC_MATCH "
    "PUSH_EXC_INFO SEND CLEANUP_THROW",
    "add": "LIST_APPEND SET_ADD MAP_ADD",
    "extend": "LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE",
    "identity": "IS_OP",
    "test": "POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP TO_BOOL UNARY_NOT",
    "iterate": "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX",
    "next": "FOR_ITER",
    "compute": "BINARY UNARY COMPARE_OP FORMAT CONVERT_VALUE SETUP_WITH BEFORE_WITH LOAD_SPECIAL",
    "update": "INPLACE",
}
_ACTION_OF = {name: action for action, names in _ACTIONS.items() for name in names.split()}
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
#: Changes to the height of the stack that are used in the place of those from `dis.stack_effect`.
_FIXED_EFFECTS = {"PRECALL": 0, "GEN_START": 0, "RETURN_GENERATOR": 1}
#: How many values these move or copy. They have no argument that says so.
_COUNTS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4, "DUP_TOP": 1, "DUP_TOP_TWO": 2}


class Instruction(NamedTuple):
    """One decoded instruction. `action` names the method of `Frame` that handles it, or is None if none does."""

    name: str
    action: str | None
    argument: Any
    #: The height of the value stack before it, and after it if it doesn't jump.
    before: int
    after: int
    offset: int


@functools.lru_cache(maxsize=4096)
def instructions(code: types.CodeType) -> dict[int, Instruction]:
    """Return the reachable instructions of some code by offset, each with the height of the stack around it.

    The offset of an EXTENDED_ARG prefix gives the instruction that it extends. The dict is cached, so don't change it.
    """
    listing = dis.Bytecode(code)
    listed = list(listing)
    position = {each.offset: index for index, each in enumerate(listed)}
    found: dict[int, Instruction] = {}
    # A handler starts with the exception on the stack, and with the offset that raised it if `lasti` is set.
    handlers = [(entry.target, entry.depth + entry.lasti + 1) for entry in getattr(listing, "exception_entries", ())]
    starts = [*handlers, (0, 0)]  # each is an offset, and the height of the stack there
    while starts:
        offset, height = starts.pop()
        has_keywords = False
        prefixes = []
        for each in listed[position[offset] :]:
            if each.offset in found:
                break
            prefixes.append(each.offset)
            if each.opname == "EXTENDED_ARG":
                continue
            has_keywords = each.opname == "KW_NAMES" or (has_keywords and each.opname in ("PRECALL", "CALL"))
            action = "call_with_keywords" if has_keywords and each.opname == "CALL" else _action(each)
            argument = _COUNTS.get(each.opname, each.argval)
            after = height + _effect(each, jump=False)
            found |= dict.fromkeys(prefixes, Instruction(each.opname, action, argument, height, after, each.offset))
            if each.opcode in dis.hasjrel + dis.hasjabs:
                starts.append((each.argval, height + _effect(each, jump=True)))
            if each.opname.startswith(_ENDS):
                break
            height = after
            prefixes = []
            has_keywords = has_keywords and each.opname != "CALL"
    return found


def _action(each: dis.Instruction) -> str | None:
    """Return the action that accounts for an instruction, or None if the instruction is not known."""
    name = each.opname.replace("_FORWARD_IF", "_IF").replace("_BACKWARD_IF", "_IF")
    if name == "BINARY_OP":
        if each.argrepr == "[]":
            return "item"
        return "update" if each.argrepr.endswith("=") else "compute"
    return _ACTION_OF.get(name) or _ACTION_OF.get(name.partition("_")[0])


def _effect(each: dis.Instruction, jump: bool) -> int:
    """Return by how much an instruction changes the height of the stack, when it jumps or when it doesn't."""
    if each.opname == "CALL":  # 3.11 counts the arguments at PRECALL, where they are still on the stack
        return -1 - int(each.argval)
    return _FIXED_EFFECTS.get(each.opname, dis.stack_effect(each.opcode, each.arg, jump=jump))
