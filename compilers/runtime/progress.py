"""Tell the user how far one run's tracing, building and downloading have come."""

import math
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from ..blocks.host import HostUser
from ..support.pace import Pace
from ..support.reporter import log
from ..support.tasks import Poll, Task
from .report import Report

#: The work of a build in a worker, where tracing and loading one kind of block is 1. That takes about a second.
_BUILD_UNITS = 10
#: How many units must be done before the measured speed counts as much as that guess.
_GUESSED_UNITS = 5


class Progress:
    """The share that it shows never falls, even when more work turns up."""

    def __init__(self, blocks: Iterable[nn.Module], user: HostUser, report: Report, is_waited_for: bool) -> None:
        self._user, self._report, self._is_waited_for = user, report, is_waited_for
        self._blocks = weakref.WeakSet(blocks if is_waited_for else ())
        self._met: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._kinds: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()
        self._builds: list[Task[Any]] = []
        self._chores: list[Future[None]] = []
        self._lock = threading.RLock()
        self._is_working = False
        self._started: float | None = None
        self._percent, self._expected_end = 0, 0.0
        self._estimated_at: tuple[float, float] | None = None

    @property
    def is_building(self) -> bool:
        return not all(task.done() for task in self._builds)

    def meet(self, module: nn.Module) -> None:
        with self._lock:
            self._met.add(module)

    def begin_work(self) -> None:
        """Note that the run's own thread is about to trace, build or load."""
        with self._lock:
            self._is_working = True
            self._show()

    def follow(self, work: Future[Any]) -> None:
        """Count a worker's build or a chore of the backlog, until it is done."""
        with self._lock:
            followed: list[Any] = self._builds if isinstance(work, Task) else self._chores
            if work not in followed:
                followed.append(work)
                work.add_done_callback(lambda _: self._show())
                self._show()

    @contextmanager
    def fetching(self, name: str, poll: Poll) -> Iterator[Poll]:
        """Yield a poll that also tells the user what they are waiting for."""
        since = time.monotonic()

        def telling() -> None:
            poll()
            if self._is_waited_for and time.monotonic() > since + 0.1:
                self._say(f"Fetching from {name}")

        try:
            yield telling
        finally:
            self._show()

    def wait(self) -> None:
        def poll() -> None:
            self._user.poll()
            self._show()

        for task in list(self._builds):
            task.wait(poll)

    def expect_no_more(self) -> None:
        """Note that a pass through the model has ended, so the blocks that it did not call need nothing."""
        if self._blocks or self._is_working:
            with self._lock:
                self._blocks.clear()
                self._is_working = False
                self._show()

    def cancel(self) -> None:
        with self._lock:
            builds, self._builds = self._builds, []
        for task in builds:
            task.stop()

    def _show(self) -> None:
        with self._lock:
            self._report.is_preparing = self.is_building or not all(chore.done() for chore in self._chores)
            if not (self._report.is_preparing or self._is_working):
                self._say("")
                return
            done, total = self._units()
            self._percent = max(self._percent, min(99, int(100 * done / max(1.0, total))))
            left = f", about {duration_in_words(self._seconds_left(done, total))} left" if self._is_waited_for else ""
            self._say(f"Preparing: {self._percent}%{left}")

    def _units(self) -> tuple[float, float]:
        """Return the work that is done, and all of it. Kinds not yet met are taken to need builds as often."""
        met = set(map(self._kind, self._met)) if self._is_waited_for else set()
        unmet = len(set(map(self._kind, self._blocks)) - met)
        builds = len(self._builds) * (1 + unmet / max(1, len(met)))
        done = max(0, len(met) - 1) + sum(chore.done() for chore in self._chores)
        done += _BUILD_UNITS * sum(task.done() for task in self._builds)
        return done, len(met) + unmet + len(self._chores) + _BUILD_UNITS * builds

    def _seconds_left(self, done: float, total: float) -> float:
        """Estimate anew when the work has moved on, and count down in between."""
        now = time.monotonic()
        self._started = self._started or now
        if (done, total) != self._estimated_at:
            seconds_per_unit = (now - self._started + _GUESSED_UNITS) / (done + _GUESSED_UNITS)
            self._estimated_at, self._expected_end = (done, total), now + seconds_per_unit * (total - done)
        return self._expected_end - now

    def _kind(self, module: nn.Module) -> object:
        if module not in self._kinds:
            self._kinds[module] = (type(module), *[parameter.shape for parameter in module.parameters()])
        return self._kinds[module]

    def _say(self, text: str) -> None:
        if text != self._report.progress:
            self._report.progress = text
            if text and self._is_waited_for:
                log.info("Quickstep: %s", text)
            self._user.progress(text)


class WaitingPace(Pace):
    """Does all work at once, and shows its progress."""

    def __init__(self, progress: Progress, poll_cancel: Poll) -> None:
        self._progress, self._poll_cancel = progress, poll_cancel

    def work(self, seconds: float) -> AbstractContextManager[None]:
        self._progress.begin_work()
        return nullcontext()

    def poll(self) -> None:
        self._poll_cancel()


def duration_in_words(seconds: float) -> str:
    return f"{round(seconds / 60)} min" if seconds > 90 else f"{10 * max(1, math.ceil(seconds / 10))} s"
