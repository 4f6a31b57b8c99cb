"""One run's packages: order them, and wait for them or not."""

import contextlib
from collections.abc import Callable

from .builder import Mishap
from .errors import BuildError
from .host import Host
from .packages import Package, Packages, Request
from .progress import Progress
from .tasks import Pending


class Supply:
    def __init__(self, packages: Packages, host: Host, progress: Progress) -> None:
        self._packages, self._host, self._progress = packages, host, progress
        self._mishaps: dict[str, str] = {}

    def order(self, request: Request) -> None:
        with contextlib.suppress(BuildError, Pending):
            self._get(request)

    def get(self, request: Request, meanwhile: Callable[[], None]) -> Package:
        """Raises Pending only if builds run in the background."""
        while True:
            try:
                return self._get(request)
            except Pending as pending:
                if request.settings.background:
                    raise
                task = pending.task
            try:
                meanwhile()
                task.wait(self._host.poll)
            except BaseException:
                self._progress.cancel()
                raise

    def _get(self, request: Request) -> Package:
        """After a mishap, the next attempt is left to the next run."""
        if mishap := self._mishaps.get(request.program.digest):
            raise Mishap(mishap)
        try:
            return self._packages.get(request)
        except Pending as pending:
            self._progress.follow(pending.task)
            raise
        except Mishap as error:
            self._mishaps[request.program.digest] = str(error)
            raise
