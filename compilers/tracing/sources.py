"""Which Python a trace ran through, and whether that Python is still the same."""

import functools
import gc
import os
import sys
import threading
import types
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ..blocks.values import UNKNOWN, NeedsPython, describe
from ..blocks.watch import Watch
from ..support.digests import digest_bytes

# The key already covers these, through the versions of torch and of our format.
_COVERED = frozenset({"torch", "sympy", "mpmath", "typing_extensions", *sys.stdlib_module_names})
_COMPILER = __name__.removesuffix("tracing.sources")
#: What handles a log message or a warning has no part in any result.
_REPORTERS = ("callHandlers", "_showwarnmsg")
_ABSENT = "<absent>"


@dataclass(frozen=True)
class Sources:
    #: The hash of each module's file.
    files: dict[str, str]
    #: Each global that the code names, as its path from a module, followed by its description.
    variables: list[list[str]]
    #: Every identifier and string in the code: no other attribute or option can have been read.
    names: list[str]

    def watch(self) -> Watch | None:
        """Return a watch on the globals if all is as it was when recorded, else None."""
        if any(_file_digest(module) != expected for module, expected in self.files.items()):
            return None
        watch = Watch(empty_is_same=True)  # ComfyUI resets some tables for each run
        for module, *path, expected in self.variables:
            value: Any = sys.modules[module]
            for name in path:
                scope = getattr(value, "__dict__", {})
                watch.entries(scope, [name])
                value = scope.get(name, _ABSENT)
            if describe(value) != expected:
                return None
        return watch

    def match_their_files(self) -> bool:
        """A file that changed after the process started may not hold the code that ran."""
        started = psutil.Process().create_time() + 1  # some systems round this down to a second
        files = [getattr(sys.modules.get(module), "__file__", None) for module in self.files]
        return all(file and os.path.isfile(file) and os.path.getmtime(file) < started for file in files)


class _Collections(threading.local):
    """Finalisers, and others' callbacks on the collector, can run at any moment and are no part of a block."""

    is_running = False
    _lock, _watchers = threading.Lock(), list[object]()

    def _first(self, phase: str, details: object) -> None:
        self.is_running = True

    def _last(self, phase: str, details: object) -> None:
        self.is_running = phase == "start"

    @contextmanager
    def watched(self) -> Iterator[None]:
        with self._lock:
            if not self._watchers:
                gc.callbacks[:] = [self._first, *gc.callbacks, self._last]
            self._watchers.append(None)
            self.is_running = False
        try:
            yield
        finally:
            with self._lock:
                self._watchers.pop()
                if not self._watchers:
                    gc.callbacks.remove(self._first)
                    gc.callbacks.remove(self._last)


_collections = _Collections()


class Recorder:
    """Notes each function that is called. Code that `may_trace` rejects is stopped before it runs."""

    def __init__(self, may_trace: Callable[[str], bool], memory_functions: Collection[str] = ()) -> None:
        self._may_trace, self._unwatched = may_trace, {*_REPORTERS, *memory_functions}
        self._seen: dict[types.CodeType, dict[str, Any]] = {}

    def _on_event(self, frame: types.FrameType, event: str, argument: object) -> None:
        if event == "call" and (code := frame.f_code) not in self._seen and not _collections.is_running:
            is_covered = _is_covered(frame.f_globals.get("__name__", ""))
            if not is_covered and _is_within(frame, self._unwatched):
                return
            self._seen[code] = frame.f_globals
            if not is_covered and not self._may_trace(code.co_filename):
                raise NeedsPython(f"{code.co_name}() in {Path(code.co_filename).name}")

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _collections.watched(), profiled_by(self._on_event):
            yield

    def ran(self, package: str, names: Container[str]) -> bool:
        """Say whether a function with one of these names was called in a module whose name starts with `package`."""
        return any(c.co_name in names and s.get("__name__", "").startswith(package) for c, s in self._seen.items())

    def sources(self) -> Sources:
        files: dict[str, str] = {}
        variables: set[tuple[str, ...]] = set()
        names: set[str] = set()
        for code, scope in self._seen.items():
            module = scope.get("__name__", "")
            if _is_covered(module) and not module.startswith("torch.nn.modules."):
                continue
            arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            names.update(code.co_names, arguments, _strings(code.co_consts))
            if not _is_covered(module) and module in sys.modules:
                files[module] = _file_digest(module)
                variables.update(_variables((module,), scope, code.co_names))
        return Sources(dict(sorted(files.items())), sorted(map(list, variables)), sorted(names))


@contextmanager
def profiled_by(function: Any) -> Iterator[None]:
    previous = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(previous)


def _is_covered(module: str) -> bool:
    return module.partition(".")[0] in _COVERED or module.startswith(_COMPILER)


def _is_within(frame: types.FrameType | None, functions: Container[str]) -> bool:
    while frame is not None and frame.f_code.co_name not in functions:
        frame = frame.f_back
    return frame is not None


def _strings(constants: Any) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
        elif isinstance(constant, str) and len(constant) < 64:
            yield constant


def _variables(path: tuple[str, ...], scope: dict[str, Any], names: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Follow `a.b.c` through modules and objects, for every `a`, `b` and `c` among the names."""
    for name in names:
        if name not in scope or name in path[1:]:
            continue
        value = scope[name]
        if isinstance(value, types.ModuleType):
            if not _is_covered(value.__name__):
                yield from _variables((*path, name), vars(value), names)
        elif not callable(value) and type(getattr(value, "__dict__", None)) is dict:
            yield from _variables((*path, name), vars(value), names)
        elif not _is_cache(name, value) and (description := describe(value)) != UNKNOWN:
            yield (*path, name, description)


def _is_cache(name: str, value: Any) -> bool:
    """Private containers are how libraries memoise, so they differ from process to process."""
    return name.startswith("_") and isinstance(value, dict | list | set)


def _file_digest(module: str) -> str:
    if module not in sys.modules:
        return _ABSENT
    try:
        name = str(sys.modules[module].__file__)
        return _read_digest(name, os.stat(name).st_mtime_ns)
    except (AttributeError, OSError):  # it has no file
        return ""


@functools.cache
def _read_digest(name: str, modified: int) -> str:
    return digest_bytes(Path(name).read_bytes())
