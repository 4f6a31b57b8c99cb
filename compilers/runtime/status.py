"""The sum of all runs' reports, and the messages that belong to no run."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..support.reasons import Code, Reason
from ..support.reporter import Reporter, log

COUNTERS = ("builds", "compiled_calls", "eager_calls", "captures", "replays", "timed_kernels", "comparisons")
_MAX_ENTRIES = 1000


class Status(Reporter):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = Counter(dict.fromkeys(COUNTERS, 0))
        self._seconds = dict.fromkeys(("export", "build", "load", "prepack", "compare", "race"), 0.0)
        self._fallbacks: dict[tuple[str, Reason], None] = {}
        self._timings: dict[str, dict[str, Any]] = {}
        self._attention: dict[tuple[str, str], dict[str, Any]] = {}
        self._packages: dict[str, None] = {}
        #: When each was last said, and its code if it has one.
        self._notes: dict[str, tuple[float, Code | None]] = {}
        self._remarks: dict[Reason, float] = {}
        self._runs, self._seconds_saved, self._codes = 0, 0.0, Counter[Code]()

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

    def add_codes(self, codes: Iterable[Code]) -> None:
        with self._lock:
            self._codes.update(codes)

    def add_run(self, gain: tuple[float, float] | None) -> None:
        with self._lock:
            self._runs += 1
            self._seconds_saved += gain[1] if gain else 0.0

    def fall_back(self, block: str, reason: Reason) -> None:
        """List a block, unless it only waits for its build. The console hears each reason once."""
        with self._lock:
            if reason.code is Code.PREPARING or (block, reason) in self._fallbacks:
                return
            if all(reason != known for _, known in self._fallbacks):
                log.warning("Quickstep is not compiling %s: %s.", block, reason.details)
            _add(self._fallbacks, (block, reason))

    def show_timing(self, kind: str, eager: float, compiled: float) -> None:
        with self._lock:
            _add(self._timings, kind, {"block": kind, "eager_seconds": eager, "compiled_seconds": compiled})

    def use_package(self, name: str) -> None:
        with self._lock:
            _add(self._packages, name)

    def show_kernels(self, model: str, call: str, kernels: list[dict[str, Any]]) -> None:
        with self._lock:
            _add(self._attention, (model, call), {"model": model, "call": call, "kernels": kernels})

    def note(self, text: str, code: Code | None = None) -> None:
        """Tell the user something that is not about one block. The console hears it once."""
        with self._lock:
            if text not in self._notes:
                super().note(text)
            _add(self._notes, text, (time.time(), code))

    def remark(self, reason: Reason) -> None:
        """Tell the user something that belongs to no run, and is kept with the job in which it happens."""
        self.note(reason.details, reason.code)
        with self._lock:
            _add(self._remarks, reason, time.monotonic())
            self._codes[reason.code] += 1

    def remarks_since(self, moment: float) -> list[Reason]:
        """Return those made from this moment of `time.monotonic` on."""
        with self._lock:
            return [reason for reason, said in self._remarks.items() if said >= moment]

    def note_for_good(self, text: str) -> None:
        """Tell them something that holds until a restart."""
        self.note(text)
        self._notes[text] = math.inf, None

    def notes_since(self, moment: float) -> dict[str, Code | None]:
        with self._lock:
            return {text: code for text, (said, code) in self._notes.items() if said > moment}

    def report(self) -> dict[str, Any]:
        with self._lock:
            fallbacks = [
                {"block": block, "reason": reason.details, "code": reason.code.value}
                for block, reason in self._fallbacks
            ]
            lists = {"fallbacks": fallbacks, "notes": list(self._notes), "timings": list(self._timings.values())}
            return {
                **self._counts,
                **lists,
                "attention": list(self._attention.values()),
                "packages": list(self._packages),
                "seconds": dict(self._seconds),
                "runs": self._runs,
                "codes": {code.value: count for code, count in self._codes.items()},
                "estimated_seconds_saved": self._seconds_saved,
            }


def _add(entries: dict[Any, Any], key: Any, value: Any = None) -> None:
    entries[key] = value
    if len(entries) > _MAX_ENTRIES:
        del entries[next(iter(entries))]


STATUS = Status()
