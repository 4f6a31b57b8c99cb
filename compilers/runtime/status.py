"""Counters for the whole process, and the list of blocks that run uncompiled."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..support.reporter import Reporter, log

_MOST_ENTRIES = 1000


class Status(Reporter):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter(builds=0, compiled_calls=0, eager_calls=0, captures=0, replays=0)
        self._counts.update(timed_kernels=0, comparisons=0)
        self._seconds = dict.fromkeys(("export", "build", "load", "prepack", "compare"), 0.0)
        self._fallbacks: dict[tuple[str, str], None] = {}
        self._timings: dict[str, dict[str, Any]] = {}
        self._attention: dict[tuple[str, str], dict[str, Any]] = {}
        self._packages: dict[str, None] = {}
        #: When each was last said.
        self._notes: dict[str, float] = {}

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[name] += amount

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add_seconds(name, time.perf_counter() - started)

    def add_seconds(self, name: str, seconds: float) -> None:
        with self._lock:
            self._seconds[name] += seconds

    def fall_back(self, block: str, reason: str) -> None:
        """List the block. The console hears each reason once, however many blocks share it."""
        with self._lock:
            if (block, reason) in self._fallbacks:
                return
            if all(reason != known for _, known in self._fallbacks):
                log.warning("Quickstep is not compiling %s: %s.", block, reason)
            _add(self._fallbacks, (block, reason))

    def time_block(self, kind: str, eager: float, compiled: float) -> None:
        with self._lock:
            _add(self._timings, kind, {"block": kind, "eager_seconds": eager, "compiled_seconds": compiled})

    def use_package(self, name: str) -> None:
        with self._lock:
            _add(self._packages, name)

    def show_kernels(self, model: str, call: str, kernels: list[dict[str, Any]]) -> None:
        with self._lock:
            _add(self._attention, (model, call), {"model": model, "call": call, "kernels": kernels})

    def note(self, text: str) -> None:
        """Tell the user something that is not about one block. The console hears it once."""
        with self._lock:
            if text not in self._notes:
                super().note(text)
            _add(self._notes, text, time.time())

    def note_for_good(self, text: str) -> None:
        """Tell them something that holds until a restart."""
        self.note(text)
        self._notes[text] = math.inf

    def notes_since(self, moment: float) -> list[str]:
        with self._lock:
            return [text for text, said in self._notes.items() if said > moment]

    def report(self) -> dict[str, Any]:
        with self._lock:
            fallbacks = [{"block": block, "reason": reason} for block, reason in self._fallbacks]
            lists = {"fallbacks": fallbacks, "notes": list(self._notes), "timings": list(self._timings.values())}
            return {
                **self._counts,
                **lists,
                "attention": list(self._attention.values()),
                "packages": list(self._packages),
                "seconds": dict(self._seconds),
            }


def _add(entries: dict[Any, Any], key: Any, value: Any = None) -> None:
    entries[key] = value
    if len(entries) > _MOST_ENTRIES:
        del entries[next(iter(entries))]


STATUS = Status()
