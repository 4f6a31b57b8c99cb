"""Slow work that no job should wait for. It is done while the host is idle, or else in a small share of its time."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from ..support.pace import Pace, Postponed
from ..support.reporter import log
from ..support.tasks import Poll

#: While work is waiting, jobs save up this share of their time for it.
_SHARE = 0.05
#: The host counts as idle after so long without work. A queue's next job starts sooner.
_IDLE_SECONDS = 0.3
#: The thread's pause between two passes over the chores, while the host is idle.
_NAP_SECONDS = 0.05
#: How soon a job asks again for something that another thread is fetching.
_RETRY_SECONDS = 1.0
_MAX_CHORES_OF_AN_OWNER = 1000
#: A chore is dropped when no job has asked for it for so long.
_MAX_AGE_SECONDS = 3600
#: How long Python's exit waits for the thread to leave its chore.
_STOP_SECONDS = 10


class Chore(Future[None]):
    """One piece of postponed work. As a future, it is done once it has ended, whatever the result."""

    def __init__(self) -> None:
        super().__init__()
        #: It may hold a model's blocks, so it is dropped as soon as the chore ends.
        self.work: Callable[[Pace], None] | None = None
        self.asked_at = 0.0
        self.is_ready: Callable[[], bool] = lambda: True

    def end(self) -> None:
        """Drop the work and mark the chore as done, whether or not it has run."""
        self.work = None
        self.cancel()


class Backlog:
    """The process's chores, the thread that does them while the host is idle, and the time saved up for them."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._chores: weakref.WeakKeyDictionary[object, dict[Hashable, Chore]] = weakref.WeakKeyDictionary()
        self._thread: threading.Thread | None = None
        #: How many jobs are running now.
        self._jobs = 0
        #: When the savings were last brought up to date.
        self._changed = clock()
        self._idle_since = -_IDLE_SECONDS
        #: The seconds that jobs have saved up, and the most that some work is waiting for.
        self._saved = self._wanted = 0.0

    @property
    def size(self) -> int:
        """The number of chores that have not ended."""
        return len(self._pending())

    @property
    def is_idle(self) -> bool:
        """Whether no job is running, and none has run for a moment."""
        return not self._jobs and self._clock() >= self._idle_since + _IDLE_SECONDS

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Count the host as busy within this context, so that chores stand back."""
        self._count_job(1)
        try:
            yield
        finally:
            self._count_job(-1)

    def add(self, owner: object, key: Hashable, work: Callable[[Pace], None]) -> Chore:
        """Leave work for an idle moment, in the chore that has this key. It is dropped when `owner` is freed.

        Work that raises Postponed is started again later, so it must keep what it has done. Newer work replaces that of
        an unfinished chore with the key. An owner's 1001st chore ends its oldest, and one that is not added again for
        an hour may end unrun.
        """
        with self._lock:
            if (chores := self._chores.get(owner)) is None:
                chores = self._chores[owner] = {}
                weakref.finalize(owner, _end_all, chores).atexit = False
            chore = chores.pop(key, None)
            if chore is None or chore.done():
                chore = Chore()
            oldest = None
            if len(chores) >= _MAX_CHORES_OF_AN_OWNER:
                oldest = chores.pop(next(iter(chores)))
            chores[key] = chore
            chore.work = work
            chore.asked_at = self._clock()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, daemon=True, name="quickstep-backlog")
                self._thread.start()
        if oldest is not None:
            oldest.end()
        return chore

    def drop(self, owner: object, key: Hashable) -> None:
        """End a chore whose work a job has done."""
        with self._lock:
            chore = self._chores.get(owner, {}).pop(key, None)
        if chore is not None:
            chore.end()

    def allows(self, seconds: float) -> bool:
        """Say whether jobs have saved up this many seconds. If they have not, they start to.

        Nothing is spent: `spending` does that.
        """
        with self._lock:
            self._save_up()
            is_enough = self._saved >= seconds
            if not is_enough:
                self._wanted = max(self._wanted, seconds)
            return is_enough

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Take the time within this context from what jobs have saved up.

        They may go below zero. Saving then stops until `allows` next refuses.
        """
        started = self._clock()
        try:
            yield
        finally:
            with self._lock:
                self._saved -= self._clock() - started
                self._changed = self._clock()
                self._wanted = 0.0

    def forget_savings(self) -> None:
        """Reset the saved time to zero.

        Idle time has done the work that was saved for, and the next model's first job must not spend it.
        """
        with self._lock:
            self._saved = self._wanted = 0.0

    def stop(self) -> None:
        """End all chores, and wait up to ten seconds for the thread.

        A thread that is within torch when Python exits would abort the process.
        """
        with self.busy():
            for chore in self._pending():
                chore.end()
            if (thread := self._thread) is not None:
                thread.join(timeout=_STOP_SECONDS)

    def _count_job(self, change: int) -> None:
        """Record that a job has started (1) or ended (-1)."""
        with self._lock:
            self._save_up()
            self._jobs += change
            self._idle_since = self._clock()

    def _save_up(self) -> None:
        """Add a share of the busy time since the last update to the savings, up to what is wanted."""
        now = self._clock()
        if self._jobs and self._saved < self._wanted:
            self._saved = min(self._wanted, self._saved + _SHARE * (now - self._changed))
        self._changed = now

    def _pending(self) -> list[Chore]:
        """Return the chores that have not ended."""
        with self._lock:
            return [chore for chores in list(self._chores.values()) for chore in chores.values() if not chore.done()]

    def _serve(self) -> None:
        """Attempt the ready chores whenever the host is idle, until none is left. This is the thread's loop.

        While a job runs, it ends the chores that nobody has asked for in an hour.
        """
        while True:
            with self._lock:
                pending = self._pending()
                if not pending:
                    self._thread = None
                    return
            for chore in pending:
                if self.is_idle and chore.is_ready():
                    self._attempt(chore)
                elif self._jobs and self._clock() > chore.asked_at + _MAX_AGE_SECONDS:
                    chore.end()
            time.sleep(_NAP_SECONDS if self.is_idle else _IDLE_SECONDS)

    def _attempt(self, chore: Chore) -> None:
        """Run a chore's work, and end the chore unless the work is postponed. Errors are only logged."""
        try:
            if (work := chore.work) is not None:
                work(_IdlePace(self))
        except Postponed as postponed:
            chore.is_ready = postponed.is_over
            return
        except BaseException as error:
            log.error("Quickstep could not prepare something in the background.", exc_info=error)
        chore.end()


def _end_all(chores: dict[Hashable, Chore]) -> None:
    """End the chores of an owner that has been freed."""
    for chore in list(chores.values()):
        chore.end()


class _IdlePace(Pace):
    """The pace of the backlog's thread: it works only while the host is idle, and breaks off when a job starts."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog

    @contextmanager
    def work(self, seconds: float) -> Iterator[None]:
        """Allow the work if the host is idle, or else raise Postponed. Finished work resets the savings.

        `seconds` is ignored.
        """
        self.checkpoint()
        yield
        self._backlog.forget_savings()

    def checkpoint(self) -> None:
        """Raise Postponed unless the host is idle."""
        if not self._backlog.is_idle:
            raise Postponed(lambda: True)

    poll = checkpoint


class JobPace(Pace):
    """The pace of a run that waits for nothing: it works only for as long as jobs have saved up."""

    def __init__(self, backlog: Backlog, poll_cancel: Poll) -> None:
        self._backlog, self._poll_cancel = backlog, poll_cancel

    @contextmanager
    def work(self, seconds: float) -> Iterator[None]:
        """Pay for the work from the saved time, or raise Postponed if there is too little.

        `seconds` is the guess that must have been saved. The time really taken is what is paid.
        """
        backlog = self._backlog
        if not backlog.allows(seconds):
            raise Postponed(lambda: backlog.allows(seconds))
        with backlog.spending():
            yield

    def poll(self) -> None:
        """Check for Cancel, and then raise Postponed instead of waiting."""
        self._poll_cancel()
        later = time.monotonic() + _RETRY_SECONDS
        raise Postponed(lambda: time.monotonic() > later)


BACKLOG = Backlog()
atexit.register(BACKLOG.stop)
