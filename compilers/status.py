"""Counters for the whole process, and the list of blocks that run uncompiled."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger("quickstep")
_MOST_FALLBACKS = 1000


class Status:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter(builds=0, compiled_calls=0, eager_calls=0)
        self._seconds = dict.fromkeys(("trace", "build", "load", "prepack"), 0.0)
        self._fallbacks: dict[tuple[str, str], None] = {}
        self._said: set[str] = set()

    def count(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            with self._lock:
                self._seconds[name] += time.perf_counter() - started

    def fall_back(self, block: str, reason: str) -> None:
        """List the block. The console hears each reason once, however many blocks share it."""
        with self._lock:
            self._fallbacks[block, reason] = None
            if len(self._fallbacks) > _MOST_FALLBACKS:
                del self._fallbacks[next(iter(self._fallbacks))]
        self.warn_once(f"Quickstep is not compiling {block}: {reason}.", reason)

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            log.warning("%s", message)

    def report(self) -> dict[str, Any]:
        with self._lock:
            fallbacks = [{"block": block, "reason": reason} for block, reason in self._fallbacks]
            return {**self._counts, "fallbacks": fallbacks, "seconds": dict(self._seconds)}


STATUS = Status()
