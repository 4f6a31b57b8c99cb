"""Slow work on a thread of its own, which a caller may wait for, cancel or leave running."""

import threading
from collections.abc import Callable
from typing import TypeVar

from .errors import Fallback

T = TypeVar("T")
#: Called often by slow work, and raises to cancel it.
Poll = Callable[[], None]


class Cancelled(Exception):
    pass


class Task:
    def __init__(self, work: Callable[[Poll], object]) -> None:
        self.error: Exception | None = None
        self.done = threading.Event()
        self._cancelled = threading.Event()
        self._lock = threading.Lock()
        self._listeners: list[Callable[[], None]] = []
        threading.Thread(target=self._run, args=(work,), daemon=True, name="quickstep").start()

    def cancel(self) -> None:
        self._cancelled.set()

    def wait(self, poll: Poll) -> None:
        while not self.done.wait(0.1):
            poll()

    def then(self, listener: Callable[[], None]) -> None:
        with self._lock:
            if not self.done.is_set():
                self._listeners.append(listener)

    def _poll(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled

    def _run(self, work: Callable[[Poll], object]) -> None:
        try:
            work(self._poll)
        except Cancelled:
            pass
        except Exception as error:
            self.error = error.with_traceback(None)
        finally:
            with self._lock:
                self.done.set()
        while self._listeners:
            self._listeners.pop()()


def in_task(work: Callable[[], T], poll: Poll) -> T:
    """Wait for work that can't be interrupted, in a way that can."""
    results: list[T] = []
    task = Task(lambda _: results.append(work()))
    task.wait(poll)
    if task.error is not None:
        raise task.error
    return results[0]


class Pending(Fallback):
    """The package is on its way. Ask again when the task is done."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.task = task
