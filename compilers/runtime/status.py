"""The sum of all runs' reports, and the messages that belong to no run."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..support.reasons import Code, Reason
from ..support.reporter import Reporter, log

COUNTERS = ("builds", "compiled_calls", "eager_calls", "captures", "replays", "timed_kernels", "comparisons")
_MAX_ENTRIES = 1000


class _Note(NamedTuple):
    """When a note was last said, by `time.time`, and its code if it has one."""

    said: float
    code: Code | None


class Status(Reporter):
    """The process's totals and latest messages, which all threads share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = Counter(dict.fromkeys(COUNTERS, 0))
        self._seconds = dict.fromkeys(("export", "build", "load", "prepack", "compare", "race"), 0.0)
        self._fallbacks: dict[tuple[str, Reason], None] = {}
        self._timings: dict[str, dict[str, Any]] = {}
        self._attention: dict[tuple[str, str], dict[str, Any]] = {}
        self._packages: dict[str, None] = {}
        self._notes: dict[str, _Note] = {}
        #: When each was last made, by `time.monotonic`.
        self._remarks: dict[Reason, float] = {}
        self._runs = 0
        self._seconds_saved = 0.0
        self._codes = Counter[Code]()

    def count(self, name: str, amount: int = 1) -> None:
        """Add to one of the counters."""
        with self._lock:
            self._counts[name] += amount

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Add the time within this context to the total of this name."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add_seconds(name, time.perf_counter() - started)

    def add_seconds(self, name: str, seconds: float) -> None:
        """Add to the time spent on one kind of work, such as "build". A name that `__init__` lacks raises KeyError."""
        with self._lock:
            self._seconds[name] += seconds

    def add_codes(self, codes: Iterable[Code]) -> None:
        """Count one occurrence of each of these reason codes."""
        with self._lock:
            self._codes.update(codes)

    def add_run(self, gain: tuple[float, float] | None) -> None:
        """Count a finished run, and add the seconds that it saved. None means that its gain is unknown.

        `gain` is a ratio, which is ignored, and the seconds saved.
        """
        with self._lock:
            self._runs += 1
            if gain:
                _, seconds_saved = gain
                self._seconds_saved += seconds_saved

    def fall_back(self, block: str, reason: Reason) -> None:
        """List a block, unless it only waits for its build. The console hears each reason once."""
        with self._lock:
            if reason.code is Code.PREPARING or (block, reason) in self._fallbacks:
                return
            if all(reason != known for _, known in self._fallbacks):
                log.warning("Quickstep is not compiling %s: %s.", block, reason.details)
            _add(self._fallbacks, (block, reason))

    def show_timing(self, kind: str, eager: float, compiled: float) -> None:
        """Record the eager and compiled seconds of one kind of block, in the place of any earlier ones."""
        with self._lock:
            _add(self._timings, kind, {"block": kind, "eager_seconds": eager, "compiled_seconds": compiled})

    def use_package(self, name: str) -> None:
        """List a package as used."""
        with self._lock:
            _add(self._packages, name)

    def show_kernels(self, model: str, call: str, kernels: list[dict[str, Any]]) -> None:
        """List the attention kernels' results for one kind of a model's calls."""
        with self._lock:
            _add(self._attention, (model, call), {"model": model, "call": call, "kernels": kernels})

    def note(self, text: str, code: Code | None = None) -> None:
        """Tell the user something that is not about one block. The console hears it once."""
        with self._lock:
            if text not in self._notes:
                super().note(text)
            _add(self._notes, text, _Note(time.time(), code))

    def remark(self, reason: Reason) -> None:
        """Tell the user something that belongs to no run, and is kept with the job in which it happens."""
        self.note(reason.details, reason.code)
        with self._lock:
            _add(self._remarks, reason, time.monotonic())
            self._codes[reason.code] += 1

    def remarks_since(self, moment: float) -> list[Reason]:
        """Return the remarks made from this moment of `time.monotonic` on.

        Each comes once, however often it was made.
        """
        with self._lock:
            return [reason for reason, said in self._remarks.items() if said >= moment]

    def note_for_good(self, text: str) -> None:
        """Tell the user something that holds until a restart, so that `notes_since` always includes it."""
        self.note(text)
        self._notes[text] = _Note(math.inf, None)

    def notes_since(self, moment: float) -> dict[str, Code | None]:
        """Return the notes said after this moment of `time.time`, each with its code or None."""
        with self._lock:
            return {text: note.code for text, note in self._notes.items() if note.said > moment}

    def report(self) -> dict[str, Any]:
        """Return the totals and lists as a dict that can be sent as JSON.

        Each list holds at most the 1000 entries that were added last.
        """
        with self._lock:
            fallbacks = [
                {"block": block, "reason": reason.details, "code": reason.code.value}
                for block, reason in self._fallbacks
            ]
            return {
                **self._counts,
                "fallbacks": fallbacks,
                "notes": list(self._notes),
                "timings": list(self._timings.values()),
                "attention": list(self._attention.values()),
                "packages": list(self._packages),
                "seconds": dict(self._seconds),
                "runs": self._runs,
                "codes": {code.value: count for code, count in self._codes.items()},
                "estimated_seconds_saved": self._seconds_saved,
            }


def _add(entries: dict[Any, Any], key: Any, value: Any = None) -> None:
    """Set an entry, and drop the oldest beyond 1000. Setting a key again does not make it younger."""
    entries[key] = value
    if len(entries) > _MAX_ENTRIES:
        del entries[next(iter(entries))]


STATUS = Status()
