"""Watch some Python run, through the hook that debuggers use. It sees only its own thread."""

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

_EVERYDAY = (LookupError, AttributeError, NameError, ImportError, StopIteration, GeneratorExit)


class _Collector(threading.local):
    """Finalisers, and others' callbacks on the collector, can run at any moment and are no part of a block."""

    is_running = False

    def _first(self, phase: str, details: object) -> None:
        self.is_running = True

    def _last(self, phase: str, details: object) -> None:
        self.is_running = phase == "start"

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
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
        self._reads, self._access, self._host = reads, ObjectOperations(reads, host.unfollowed), host
        self._has_called_a_patch = has_called_a_patch
        #: The followed calls that are under way, the innermost last.
        self._running: list[tuple[types.FrameType, Frame]] = []
        self._frames: dict[int, Frame] = {}
        self._is_blind, self._last_event = False, ""
        self._refusal: str | None = None
        self._caught: str | None = None
        self._resumer: object = None
        self._subscribe: instruction_hooks.Subscribe = _ignore

    def run(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the `forward` of the module's class."""
        self._access.attribute(exactly(self._reads.class_of(module)), "forward")
        previous, context = sys.gettrace(), contextvars.copy_context()
        with ONE_WATCHER, _collector.watched(), instruction_hooks.reporting_to(self._on_event) as self._subscribe:
            self._reads.on_option, self._reads.on_data = self._on_option, self._on_data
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
                self._resumer, self._subscribe = None, _ignore
        if self._refusal or self._caught:
            raise NeedsPython(self._refusal or f"catches an error ({self._caught})")
        if any(self._reads.is_outside(each) and each.get(ABSENT) is not value for each, value in context.items()):
            raise NeedsPython("keeps state in a context variable")
        if self._reads.may_rest_on_id():
            raise NeedsPython("looks something up by its id()")
        self._reads.within([result])
        return result

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> Any:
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
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        is_direct = not self._running or frame.f_back is self._running[-1][0]
        if is_direct and id(code) in SIZE_METHODS:
            self._reads.tensor_uses.size_method(code.co_name, frame.f_locals["self"])
        kind = allow_list.kind_of_code(module, code.co_name)
        if kind is CodeKind.OPAQUE or (module, code.co_name) in self._host.unfollowed:
            self._is_blind, frame.f_trace_lines = True, False
            return self._on_blind_event
        if kind is CodeKind.LIBRARY or (not is_direct and allow_list.is_standard(module)):
            for function in self._reads.functions(code):
                self._access.enter(function, is_followed=False)
            return None
        return self._follow(frame, not is_direct)

    def _follow(self, frame: types.FrameType, is_called_back: bool) -> Any:
        code, access = frame.f_code, self._access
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
        frame.f_trace, frame.f_trace_lines = self._on_event, False
        self._subscribe(frame)
        return self._on_event

    def _on_blind_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        self._is_blind = event != "return"
        if event == "return" and self._running and frame.f_back is self._running[-1][0]:
            self._reads.tensor_uses.note_test(argument)

    def _on_step(self, frame: types.FrameType, event: str, argument: Any) -> None:
        shadow = self._running[-1][1]
        previous, self._last_event = self._last_event, event
        if event == "opcode":
            self._reads.tensor_uses.is_layer_code = _module_of(frame).startswith(self._host.weights.layer_modules)
            shadow.step(frame)
        elif event == "exception":
            shadow.unwind()
            if not issubclass(argument[0], _EVERYDAY):  # it may come from tracing, where a real call would succeed
                self._caught = self._caught or argument[0].__name__
        elif event == "return":
            self._running.pop()
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:
                del self._frames[id(frame)]
                if previous not in ("opcode", "exception"):  # as a later Python, or another tool, might cause
                    raise NeedsPython("runs where Python doesn't show its instructions")
            if self._running:
                is_making = frame.f_code.co_name == "__init__" and frame.f_code.co_argcount
                self._running[-1][1].returned.append(
                    frame.f_locals[frame.f_code.co_varnames[0]] if is_making else argument
                )

    def _on_option(self, key: Any) -> None:
        if not self._host.options.may_read(key, _module_of(self._running[-1][0])):
            raise NeedsPython("looks through the options")

    def _on_data(self, label: str) -> None:
        """A patch may have changed what other packs' code reads after it. Guards are tested only before the call."""
        if self._last_event != "opcode" or not self._running or not self._has_called_a_patch():
            return
        if not _module_of(self._running[-1][0]).startswith(self._host.options.own_modules):
            raise NeedsPython(f"reads {label} after an attention override has run")

    def _refuse(self, frame: types.FrameType, refusal: NeedsPython) -> None:
        """Python switches off a hook that raises, and then drops the frame's own. That is our cue to switch it on
        again, so that what the code does in `except` and `finally` can't leave anything behind either."""

        def resume(_: object) -> None:
            sys.settrace(self._on_event)
            frame.f_trace = self._on_event

        self._refusal = self._refusal or str(refusal)
        frame.f_trace = functools.partial(self._on_event)
        self._resumer = weakref.ref(frame.f_trace, resume)
        raise refusal


def _module_of(frame: types.FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _ignore(frame: types.FrameType) -> None:
    pass


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Spare a long stretch of our own code the cost of the hook."""
    previous: Callable[..., Any] | None = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(previous)
