"""Whether slow work, such as tracing a block, is done now or left for later."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

#: Rough times of the kinds of slow work, in seconds.
TRACE_SECONDS = 2.0
LOAD_SECONDS = 0.5
TRIAL_SECONDS = 15.0
BUILD_SECONDS = 60.0


class Postponed(BaseException):
    """The work is left for later. This can arise within a block's own code, so no `except Exception` may catch it."""

    def __init__(self, is_over: Callable[[], bool]) -> None:
        #: Says whether asking again could get further.
        self.is_over = is_over


class Pace:
    """Does all work at once, and waits for it. `runtime/backlog.py` has the paces that postpone."""

    def work(self, seconds: float) -> AbstractContextManager[None]:
        """Return a context for work that takes this thread about so long, or raise Postponed.

        This one never raises.
        """
        return nullcontext()

    def poll(self) -> None:
        """Raise to stop waiting for another thread or process. This one never does."""

    def checkpoint(self) -> None:
        """Raise Postponed to break off work that has begun. This one never does."""
