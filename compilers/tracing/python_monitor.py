"""Follow some Python as it runs, through the hook that debuggers use. It sees only its own thread.

Stage: following the Python. Fed by `trace.py` or `step.py` with the call to run, and by `sys.settrace` and
`instruction_hooks.py` with its events. It passes each instruction on to `frame_stack.py`.
"""

import contextlib
import contextvars
import functools
import gc
import inspect
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..blocks.host import Host
from ..blocks.routing import CompiledMethod
from ..blocks.values import NeedsPython
from ..blocks.watch import ABSENT
from ..support.errors import summary
from ..support.watching import ONE_WATCHER
from . import allow_list, instruction_hooks
from .allow_list import CodeKind
from .frame_stack import Frame
from .guards import special_names
from .object_operations import ObjectOperations
from .read_log import ReadLog
from .stack_values import exactly
from .tensor_uses import SIZE_METHODS

#: The errors that followed code may catch without stopping the trace.
_EVERYDAY = (LookupError, AttributeError, NameError, ImportError, StopIteration, GeneratorExit)


class _Collector(threading.local):
    """Knows whether the garbage collector is running in this thread.

    Finalisers, and others' callbacks on the collector, can run at any moment and are no part of a block.
    """

    is_running = False

    def _first(self, phase: str, details: object) -> None:
        """Note that the collector is at work, before any other callback runs."""
        self.is_running = True

    def _last(self, phase: str, details: object) -> None:
        """Note whether the collector goes on working, after all other callbacks have run."""
        self.is_running = phase == "start"

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Keep `is_running` up to date within this context."""
        gc.callbacks[:] = [self._first, *gc.callbacks, self._last]
        self.is_running = False
        try:
            yield
        finally:
            gc.callbacks.remove(self._first)
            gc.callbacks.remove(self._last)


_collector = _Collector()


class PythonMonitor:
    """Runs a function, and records in `reads` all that it reads. It raises NeedsPython at anything else."""

    def __init__(self, reads: ReadLog, host: Host, has_called_a_patch: Callable[[], bool] = bool) -> None:
        self._reads = reads
        self._access = ObjectOperations(reads, host.unfollowed)
        self._host = host
        self._has_called_a_patch = has_called_a_patch
        #: The followed calls that are under way, the innermost last. Each is Python's frame and its shadow.
        self._running: list[tuple[types.FrameType, Frame]] = []
        #: The shadows by the ids of their frames, including those of suspended generators.
        self._frames: dict[int, Frame] = {}
        #: An opaque call is under way.
        self._is_blind = False
        self._last_event = ""
        self._refusal: str | None = None
        self._caught: str | None = None
        #: Keeps alive the weak reference whose callback switches the hook on again. See `_refuse`.
        self._resumer: object = None
        self._subscribe: instruction_hooks.Subscribe = _ignore

    def run(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the `forward` of the module's class under the hook, and return its result.

        Raise NeedsPython if it does something that no guard can cover, even where its own code catches that error. The
        module's own hooks and any `forward` on the instance are passed by. It runs in a copy of the context, holds
        `ONE_WATCHER`, and replaces the thread's trace hook meanwhile. The call's other errors propagate.
        """
        self._access.attribute(exactly(self._reads.class_of(module)), "forward")
        previous = sys.gettrace()
        context = contextvars.copy_context()
        with ONE_WATCHER, _collector.watched(), instruction_hooks.reporting_to(self._on_event) as self._subscribe:
            self._reads.on_option = self._on_option
            self._reads.on_data = self._on_data
            sys.settrace(self._on_event)
            try:
                result = context.run(type(module).forward, module, *args, **kwargs)
            except Exception:
                if self._refusal is None:
                    raise
            finally:
                sys.settrace(previous)
                # A cycle would keep the model alive.
                self._reads.on_option = self._reads.on_data = bool
                self._reads.tensor_uses.close()
                self._resumer = None
                self._subscribe = _ignore
        if self._refusal or self._caught:
            raise NeedsPython(self._refusal or f"catches an error ({self._caught})")
        if any(self._reads.is_outside(each) and each.get(ABSENT) is not value for each, value in context.items()):
            raise NeedsPython("keeps state in a context variable")
        if self._reads.may_rest_on_id():
            raise NeedsPython("looks something up by its id()")
        self._reads.within([result])
        return result

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        """Handle one event of `sys.settrace`, and turn any error into a refusal.

        For a "call" event, return the new frame's hook, or None for no hook.
        """
        try:
            if event == "call":
                return None if self._is_blind or _collector.is_running else self._on_call(frame)
            if self._running and self._running[-1][0] is frame:
                self._on_step(frame, event, argument)
        except NeedsPython as refusal:
            self._refuse(frame, refusal)
        except Exception as error:
            self._refuse(frame, NeedsPython(f"does something that can't be followed ({summary(error)})"))

    def _on_call(self, frame: types.FrameType) -> Any:
        """Decide how closely to follow a frame that starts, and return its hook, or None for no hook.

        An opaque call blinds the monitor until it returns. A library's function only has its closure guarded.
        """
        code = frame.f_code
        module = frame.f_globals.get("__name__") or ""
        is_direct = not self._running or frame.f_back is self._running[-1][0]
        if is_direct and id(code) in SIZE_METHODS:
            self._reads.tensor_uses.size_method(code.co_name, frame.f_locals["self"])
        kind = allow_list.kind_of_code(module, code.co_name)
        if kind is CodeKind.OPAQUE or (module, code.co_name) in self._host.unfollowed:
            self._is_blind = True
            frame.f_trace_lines = False
            return self._on_blind_event
        if kind is CodeKind.LIBRARY or (not is_direct and allow_list.is_standard(module)):
            for function in self._reads.functions(code):
                self._access.enter(function, is_followed=False)
            return None
        return self._follow(frame, not is_direct)

    def _follow(self, frame: types.FrameType, is_called_back: bool) -> Any:
        """Start or resume the shadow of a frame, and return its hook, or None if it need not be followed.

        `is_called_back` says that its caller is not followed. Raise NeedsPython if no guard leads to its function.
        """
        code = frame.f_code
        access = self._access
        if not self._reads.functions(code) and id(code) not in access.inner_code:
            # Python has called a method by itself, such as `__getitem__`.
            owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if issubclass(type(owner), CompiledMethod) or (is_called_back and code.co_filename.startswith("<")):
                return None  # that of a library's own dataclass
            access.reach_methods(owner, [code.co_name, *special_names(type(owner))])
            if not self._reads.functions(code):
                raise NeedsPython(f"runs {code.co_name}() of {frame.f_globals.get('__name__')}")
        for function in self._reads.functions(code):
            access.enter(function, is_followed=True)
        access.inner_code.update(id(inner) for inner in code.co_consts if type(inner) is types.CodeType)
        if frame.f_trace is None or id(frame) not in self._frames:  # else a generator goes on
            self._frames[id(frame)] = Frame(access, code)
        self._last_event = "call"
        self._running.append((frame, self._frames[id(frame)]))
        frame.f_trace = self._on_event
        frame.f_trace_lines = False
        self._subscribe(frame)
        return self._on_event

    def _on_blind_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        """Wait for an opaque call to return, and note a comparison of sizes that it gives to followed code."""
        self._is_blind = event != "return"
        if event == "return" and self._running and frame.f_back is self._running[-1][0]:
            self._reads.tensor_uses.note_test(argument)

    def _on_step(self, frame: types.FrameType, event: str, argument: Any) -> None:
        """Account for an instruction, an exception or a return in the innermost followed frame.

        An exception outside `_EVERYDAY` is remembered, so that `run` refuses if the code catches it.
        """
        _, shadow = self._running[-1]
        previous = self._last_event
        self._last_event = event
        if event == "opcode":
            self._reads.tensor_uses.is_layer_code = _module_of(frame).startswith(self._host.weights.layer_modules)
            shadow.step(frame)
        elif event == "exception":
            shadow.unwind()
            error_class = argument[0]
            if not issubclass(error_class, _EVERYDAY):  # it may come from tracing, where a real call would succeed
                self._caught = self._caught or error_class.__name__
        elif event == "return":
            self._running.pop()
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:
                del self._frames[id(frame)]
                if previous not in ("opcode", "exception"):  # as a later Python, or another tool, might cause
                    raise NeedsPython("runs where Python doesn't show its instructions")
            if self._running:
                _, caller = self._running[-1]
                # The caller of a class gets the instance, and not the None that `__init__` returns.
                is_making = frame.f_code.co_name == "__init__" and frame.f_code.co_argcount
                caller.returned.append(frame.f_locals[frame.f_code.co_varnames[0]] if is_making else argument)

    def _on_option(self, key: Any) -> None:
        """Raise NeedsPython unless the host lets the running code read this option."""
        frame, _ = self._running[-1]
        if not self._host.options.may_read(key, _module_of(frame)):
            raise NeedsPython("looks through the options")

    def _on_data(self, label: str) -> None:
        """Raise NeedsPython if code that is not the host's own reads a value after a patch has run.

        A patch may have changed what other packs' code reads after it. Guards are tested only before the call.
        """
        if self._last_event != "opcode" or not self._running or not self._has_called_a_patch():
            return
        frame, _ = self._running[-1]
        if not _module_of(frame).startswith(self._host.options.own_modules):
            raise NeedsPython(f"reads {label} after an attention override has run")

    def _refuse(self, frame: types.FrameType, refusal: NeedsPython) -> None:
        """Remember and raise the refusal, and arrange for the hook to stay on afterwards.

        Python switches off a hook that raises, and then drops the frame's own. That is our cue to switch it on again,
        so that what the code does in `except` and `finally` can't leave anything behind either. `run` reports only the
        first refusal.
        """

        def resume(_: object) -> None:
            sys.settrace(self._on_event)
            frame.f_trace = self._on_event

        self._refusal = self._refusal or str(refusal)
        frame.f_trace = functools.partial(self._on_event)
        self._resumer = weakref.ref(frame.f_trace, resume)
        raise refusal


def _module_of(frame: types.FrameType) -> str:
    """Return the name of the module whose code a frame runs, or "" if it has none."""
    return frame.f_globals.get("__name__") or ""


def _ignore(frame: types.FrameType) -> None:
    """Do nothing, in the place of `Subscribe` while no call is being followed."""


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Switch the thread's trace hook off, to spare a long stretch of our own code its cost."""
    previous: Callable[..., Any] | None = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(previous)
