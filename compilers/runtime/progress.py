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
#: A fetch that ends sooner is not worth a message.
_QUIET_FETCH_SECONDS = 0.1


class Progress:
    """Follows one run's builds and chores, and shows a percentage and the time left.

    The share that it shows never falls, even when more work turns up.
    """

    def __init__(self, blocks: Iterable[nn.Module], user: HostUser, report: Report, is_waited_for: bool) -> None:
        self._user = user
        self._report = report
        self._is_waited_for = is_waited_for
        self._blocks = weakref.WeakSet(blocks if is_waited_for else ())
        self._met: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._kinds: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()
        self._builds: list[Task[Any]] = []
        self._chores: list[Future[None]] = []
        self._lock = threading.RLock()
        self._is_working = False
        self._started: float | None = None
        self._percent = 0
        self._expected_end = 0.0
        #: The units, done and in all, from which that end was estimated.
        self._estimated_at: tuple[float, float] | None = None

    @property
    def is_building(self) -> bool:
        """Whether any of the followed builds is unfinished."""
        return not all(task.done() for task in self._builds)

    def meet(self, module: nn.Module) -> None:
        """Note that the run has reached this block."""
        with self._lock:
            self._met.add(module)

    def begin_work(self) -> None:
        """Note that the run's own thread is about to trace, build or load."""
        with self._lock:
            self._is_working = True
            self._show()

    def follow(self, work: Future[Any]) -> None:
        """Count a worker's build or a chore of the backlog, until it is done.

        A Task counts as a build, and any other future as a chore. Only builds are waited for or cancelled.
        """
        with self._lock:
            followed: list[Any] = self._builds if isinstance(work, Task) else self._chores
            if work not in followed:
                followed.append(work)
                work.add_done_callback(lambda _: self._show())
                self._show()

    @contextmanager
    def fetching(self, name: str, poll: Poll) -> Iterator[Poll]:
        """Yield a poll that also tells the user which repository they are waiting for.

        It tells them only in a run that is waited for, and after a tenth of a second.
        """
        since = time.monotonic()

        def telling() -> None:
            poll()
            if self._is_waited_for and time.monotonic() > since + _QUIET_FETCH_SECONDS:
                self._say(f"Fetching from {name}")

        try:
            yield telling
        finally:
            self._show()

    def wait(self) -> None:
        """Wait for all followed builds, while showing the progress and checking for Cancel."""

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
        """Stop the followed builds, and forget them."""
        with self._lock:
            builds, self._builds = self._builds, []
        for task in builds:
            task.stop()

    def _show(self) -> None:
        """Update the report's `is_preparing` and the progress text, which is empty when no work is left."""
        with self._lock:
            self._report.is_preparing = self.is_building or not all(chore.done() for chore in self._chores)
            if not (self._report.is_preparing or self._is_working):
                self._say("")
                return
            done, total = self._units()
            percent = min(99, int(100 * done / max(1.0, total)))
            self._percent = max(self._percent, percent)
            left = f", about {duration_in_words(self._seconds_left(done, total))} left" if self._is_waited_for else ""
            self._say(f"Preparing: {self._percent}%{left}")

    def _units(self) -> tuple[float, float]:
        """Return the work that is done, and all of it. Kinds not yet met are taken to need builds as often.

        Tracing one kind of block, or a chore, is 1 unit, and a build is 10.
        """
        met = set(map(self._kind, self._met)) if self._is_waited_for else set()
        unmet = len(set(map(self._kind, self._blocks)) - met)
        builds = len(self._builds) * (1 + unmet / max(1, len(met)))
        done = max(0, len(met) - 1) + sum(chore.done() for chore in self._chores)
        done += _BUILD_UNITS * sum(task.done() for task in self._builds)
        return done, len(met) + unmet + len(self._chores) + _BUILD_UNITS * builds

    def _seconds_left(self, done: float, total: float) -> float:
        """Return the seconds left: estimated anew when the work has moved on, and counted down in between.

        An overdue estimate is negative.
        """
        now = time.monotonic()
        self._started = self._started or now
        if (done, total) != self._estimated_at:
            seconds_per_unit = (now - self._started + _GUESSED_UNITS) / (done + _GUESSED_UNITS)
            self._estimated_at = (done, total)
            self._expected_end = now + seconds_per_unit * (total - done)
        return self._expected_end - now

    def _kind(self, module: nn.Module) -> object:
        """Return a rough key for blocks that share a build: the class and the parameters' shapes."""
        if module not in self._kinds:
            self._kinds[module] = (type(module), *[parameter.shape for parameter in module.parameters()])
        return self._kinds[module]

    def _say(self, text: str) -> None:
        """Pass a progress text to the report and the user, if it has changed."""
        if text != self._report.progress:
            self._report.progress = text
            if text and self._is_waited_for:
                log.info("Quickstep: %s", text)
            self._user.progress(text)


class WaitingPace(Pace):
    """The pace of a run that waits: it does all work at once, and shows its progress."""

    def __init__(self, progress: Progress, poll_cancel: Poll) -> None:
        self._progress, self._poll_cancel = progress, poll_cancel

    def work(self, seconds: float) -> AbstractContextManager[None]:
        """Show that work has begun, and allow it at once."""
        self._progress.begin_work()
        return nullcontext()

    def poll(self) -> None:
        """Raise if the user has cancelled."""
        self._poll_cancel()


def duration_in_words(seconds: float) -> str:
    """Return a rough duration, such as "20 s" or "3 min". Up to 90 seconds are rounded up to tens."""
    return f"{round(seconds / 60)} min" if seconds > 90 else f"{10 * max(1, math.ceil(seconds / 10))} s"
