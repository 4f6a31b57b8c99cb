"""Slow work on a thread of its own, which a caller may wait for, stop or leave running."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")
#: Called often by slow work, and raises to cancel it.
Poll = Callable[[], None]


class Task(futures.Future[T]):
    """A future whose work starts at once on a daemon thread, and is given a poll through which it can be stopped.

    An executor's future can't be stopped once it runs, and its thread would keep the process from ending.
    """

    def __init__(self, work: Callable[[Poll], T]) -> None:
        super().__init__()
        self._is_stopped = False
        threading.Thread(target=self._run, args=(work,), daemon=True, name="quickstep").start()

    def stop(self) -> None:
        """Have the work's next poll raise CancelledError."""
        self._is_stopped = True

    def wait(self, poll: Poll) -> "Task[T]":
        """Wait until the work has ended, and return this task. `poll` may raise meanwhile to end the wait.

        The work's own error is raised only by `result`.
        """
        while not self.done():
            poll()
            futures.wait([self], 0.1)
        return self

    def _poll(self) -> None:
        """Raise CancelledError if `stop` has been called."""
        if self._is_stopped:
            raise futures.CancelledError

    def _run(self, work: Callable[[Poll], T]) -> None:
        """Do the work, and keep its result, or its error without the traceback."""
        try:
            self.set_result(work(self._poll))
        except BaseException as error:
            self.set_exception(error.with_traceback(None))


def in_task(work: Callable[[], T], poll: Poll) -> T:
    """Run work that can't be interrupted on another thread, and return its result.

    `poll` raises to end the wait, and the work then goes on by itself.
    """
    return Task(lambda _: work()).wait(poll).result()
