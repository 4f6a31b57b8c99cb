"""Report each instruction that some frames run, in this thread alone.

Stage: following the Python. Fed by the interpreter, for the frames that `python_monitor.py` subscribes to.

`frame.f_trace_opcodes` does that up to Python 3.11. Later releases keep the request with the code and not the frame, so
another thread that runs the same function can cancel it or crash on it. There `sys.monitoring` is used.
"""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator

from ..blocks.values import NeedsPython

Hook = Callable[[types.FrameType, str, None], object]
#: Asks for the instructions of a frame that has the hook as its `f_trace`.
Subscribe = Callable[[types.FrameType], None]

if sys.version_info < (3, 12):

    @contextlib.contextmanager
    def reporting_to(hook: Hook) -> Iterator[Subscribe]:
        """Yield a function that asks for a frame's instructions.

        The hook gets them as "opcode" events, whenever it is the thread's `sys.settrace` hook.
        """
        yield lambda frame: setattr(frame, "f_trace_opcodes", True)

else:
    #: The ids that no debugger, profiler or coverage tool has a claim to come first.
    _TOOL_IDS = (4, 3, 5, 2, 1, 0)
    #: The uses that are under way, the outermost first. `ONE_WATCHER` keeps them to one thread.
    _uses: list[tuple[Hook, Subscribe]] = []

    @contextlib.contextmanager
    def reporting_to(hook: Hook) -> Iterator[Subscribe]:
        """Yield a function that asks for a frame's instructions.

        The hook gets them as "opcode" events, whenever it is the thread's `sys.settrace` hook.
        """
        with contextlib.ExitStack() as stack:
            # A second tool on the same code would silence the first, so a trace within a look-ahead shares its tool.
            if _uses:
                _, subscribe = _uses[0]
            else:
                subscribe = stack.enter_context(_monitoring())
            _uses.append((hook, subscribe))
            stack.callback(_uses.pop)
            yield subscribe

    @contextlib.contextmanager
    def _monitoring() -> Iterator[Subscribe]:
        """Hold a tool id of `sys.monitoring`, and yield a function that subscribes to the code of a frame.

        Raise NeedsPython if no id is free.
        """
        monitoring = sys.monitoring
        thread = threading.get_ident()
        codes: dict[int, types.CodeType] = {}
        tool = next((each for each in _TOOL_IDS if monitoring.get_tool(each) is None), None)
        if tool is None:
            raise NeedsPython("runs where other tools take all of Python's monitoring")

        def on_instruction(code: types.CodeType, offset: int) -> None:
            """Pass an instruction of this thread to the innermost hook, unless that is switched off."""
            if threading.get_ident() == thread and _uses:
                hook, _ = _uses[-1]
                if sys.gettrace() == hook:
                    hook(sys._getframe(1), "opcode", None)  # our caller is the frame that runs the instruction

        def subscribe(frame: types.FrameType) -> None:
            codes[id(frame.f_code)] = frame.f_code
            monitoring.set_local_events(tool, frame.f_code, monitoring.events.INSTRUCTION)

        monitoring.use_tool_id(tool, "Quickstep")
        try:
            monitoring.register_callback(tool, monitoring.events.INSTRUCTION, on_instruction)
            yield subscribe
        finally:
            for code in codes.values():
                monitoring.set_local_events(tool, code, 0)
            monitoring.register_callback(tool, monitoring.events.INSTRUCTION, None)
            monitoring.free_tool_id(tool)
