"""Tell the user how far one run's builds and downloads have come."""

import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..blocks.host import HostUser
from ..support.reporter import counted, log
from ..support.tasks import Poll, Task


class Progress:
    def __init__(self, blocks: Iterable[nn.Module], user: HostUser) -> None:
        self._blocks, self._user = weakref.WeakSet(blocks), user
        self._met: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._tasks: list[Task[Any]] = []
        self._lock = threading.RLock()
        self._started = 0.0
        self._text = ""

    @property
    def is_building(self) -> bool:
        return not all(task.done() for task in self._tasks)

    def meet(self, module: nn.Module) -> None:
        with self._lock:
            self._met.add(module)

    def follow(self, task: Task[Any]) -> None:
        with self._lock:
            if task not in self._tasks:
                self._started = self._started or time.monotonic()
                self._tasks.append(task)
                task.add_done_callback(lambda _: self._show())
                self._show()

    @contextmanager
    def fetching(self, name: str) -> Iterator[Poll]:
        """Yield a poll that tells the user what they are waiting for."""

        def poll() -> None:
            self._user.progress(f"Fetching from {name}")
            self._user.poll()

        try:
            yield poll
        finally:
            self._user.progress(self._text)

    def wait(self) -> None:
        for task in list(self._tasks):
            task.wait(self._user.poll)

    def expect_no_more(self) -> None:
        with self._lock:
            self._blocks.clear()
            self._show()

    def cancel(self) -> None:
        with self._lock:
            tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.stop()

    def _show(self) -> None:
        """Each kind of block that has not been met yet is expected to need a build too."""
        with self._lock:
            if not self._tasks:
                return
            done = sum(task.done() for task in self._tasks)
            total = len(self._tasks) + len(set(map(_kind, self._blocks)) - set(map(_kind, self._met)))
            failed = sum(task.done() and task.exception() is not None for task in self._tasks)
            if self.is_building:
                text = f"Building {done + 1} of {total}" + f", {failed} failed" * bool(failed)
            elif failed:
                text = f"{failed} of {counted(done, 'build')} failed"
            else:
                text = f"Built {done} of {done}" if done == total else f"Built {done} so far"
            if done > 2 and self.is_building:  # the first builds also start the workers, so they are no guide
                left = (time.monotonic() - self._started) / (done + 2) * (total - done)
                text += f", about {max(1, round(left / 60))} min left"
            if text != self._text:
                self._text = text
                log.info("Quickstep: %s", text)
                self._user.progress(text)


def _kind(module: nn.Module) -> tuple[object, ...]:
    return (type(module), *[parameter.shape for parameter in module.parameters()])
