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
_NAP_SECONDS = 0.05
#: How soon a job asks again for something that another thread is fetching.
_RETRY_SECONDS = 1.0
_MAX_CHORES_OF_AN_OWNER = 1000
#: A chore is dropped when no job has asked for it for so long.
_MAX_AGE_SECONDS = 3600


class Chore(Future[None]):
    def __init__(self) -> None:
        super().__init__()
        #: It may hold a model's blocks, so it is dropped as soon as the chore ends.
        self.work: Callable[[Pace], None] | None = None
        self.asked_at = 0.0
        self.is_ready: Callable[[], bool] = lambda: True

    def end(self) -> None:
        self.work = None
        self.cancel()


class Backlog:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.RLock()
        self._chores: weakref.WeakKeyDictionary[object, dict[Hashable, Chore]] = weakref.WeakKeyDictionary()
        self._thread: threading.Thread | None = None
        self._jobs, self._changed, self._idle_since = 0, clock(), -_IDLE_SECONDS
        #: The seconds that jobs have saved up, and the most that some work is waiting for.
        self._saved = self._wanted = 0.0

    @property
    def size(self) -> int:
        return len(self._pending())

    @property
    def is_idle(self) -> bool:
        return not self._jobs and self._clock() >= self._idle_since + _IDLE_SECONDS

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Within this context the host is at work, and chores stand back."""
        self._count_job(1)
        try:
            yield
        finally:
            self._count_job(-1)

    def add(self, owner: object, key: Hashable, work: Callable[[Pace], None]) -> Chore:
        """Leave work for an idle moment, in the chore that has this key. It is dropped when `owner` is freed.

        Work that raises Postponed is started again later, so it must keep what it has done.
        """
        with self._lock:
            if (chores := self._chores.get(owner)) is None:
                chores = self._chores[owner] = {}
                weakref.finalize(owner, _end_all, chores).atexit = False
            if (chore := chores.pop(key, None)) is None or chore.done():
                chore = Chore()
            oldest = chores.pop(next(iter(chores))) if len(chores) >= _MAX_CHORES_OF_AN_OWNER else None
            chores[key], chore.work, chore.asked_at = chore, work, self._clock()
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
        """Say whether jobs have saved up so much time. If they have not, they start to."""
        with self._lock:
            self._save_up()
            is_enough = self._saved >= seconds
            self._wanted = self._wanted if is_enough else max(self._wanted, seconds)
            return is_enough

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Take the time within this context from what jobs have saved up."""
        started = self._clock()
        try:
            yield
        finally:
            with self._lock:
                self._saved -= self._clock() - started
                self._changed, self._wanted = self._clock(), 0.0

    def forget_savings(self) -> None:
        """Idle time has done the work that was saved for, and the next model's first job must not spend it."""
        with self._lock:
            self._saved = self._wanted = 0.0

    def stop(self) -> None:
        """End all chores. A thread that is within torch when Python exits would abort the process."""
        with self.busy():
            for chore in self._pending():
                chore.end()
            if (thread := self._thread) is not None:
                thread.join(timeout=10)

    def _count_job(self, change: int) -> None:
        with self._lock:
            self._save_up()
            self._jobs += change
            self._idle_since = self._clock()

    def _save_up(self) -> None:
        now = self._clock()
        if self._jobs and self._saved < self._wanted:
            self._saved = min(self._wanted, self._saved + _SHARE * (now - self._changed))
        self._changed = now

    def _pending(self) -> list[Chore]:
        with self._lock:
            return [chore for chores in list(self._chores.values()) for chore in chores.values() if not chore.done()]

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not (pending := self._pending()):
                    self._thread = None
                    return
            for chore in pending:
                if self.is_idle and chore.is_ready():
                    self._attempt(chore)
                elif self._jobs and self._clock() > chore.asked_at + _MAX_AGE_SECONDS:
                    chore.end()
            time.sleep(_NAP_SECONDS if self.is_idle else _IDLE_SECONDS)

    def _attempt(self, chore: Chore) -> None:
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
    for chore in list(chores.values()):
        chore.end()


class _IdlePace(Pace):
    """Works only while the host is idle, and breaks off when a job starts."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog

    @contextmanager
    def work(self, seconds: float) -> Iterator[None]:
        self.checkpoint()
        yield
        self._backlog.forget_savings()

    def checkpoint(self) -> None:
        if not self._backlog.is_idle:
            raise Postponed(lambda: True)

    poll = checkpoint


class JobPace(Pace):
    """Waits for nothing, and works only for as long as jobs have saved up."""

    def __init__(self, backlog: Backlog, poll_cancel: Poll) -> None:
        self._backlog, self._poll_cancel = backlog, poll_cancel

    @contextmanager
    def work(self, seconds: float) -> Iterator[None]:
        backlog = self._backlog
        if not backlog.allows(seconds):
            raise Postponed(lambda: backlog.allows(seconds))
        with backlog.spending():
            yield

    def poll(self) -> None:
        self._poll_cancel()
        later = time.monotonic() + _RETRY_SECONDS
        raise Postponed(lambda: time.monotonic() > later)


BACKLOG = Backlog()
atexit.register(BACKLOG.stop)
