"""The logger, and the base class of the objects that are told what happened.

Work that outlasts its caller, as a background build does, can't return what happened. It is given a reporter.
"""

import logging
from contextlib import AbstractContextManager, nullcontext

from .reasons import Reason

log = logging.getLogger("quickstep")


class Reporter:
    """Takes messages, counts and timings. This one only logs the messages.

    The user sees those of `runtime/report.py` and `runtime/status.py`.
    """

    def note(self, text: str) -> None:
        """Tell the user something, in whole sentences."""
        log.warning("Quickstep: %s", text)

    def remark(self, reason: Reason) -> None:
        """Tell something about a run that programs may need to know too."""
        self.note(reason.details)

    def count(self, name: str, amount: int = 1) -> None:
        """Add to the counter of this name. Here there are none."""
        pass

    def timing(self, name: str) -> AbstractContextManager[None]:
        """Return a context whose time counts towards the phase of this name. Here nothing is timed."""
        return nullcontext()


def counted(number: int, thing: str) -> str:
    """Return a count with its noun, such as "1 build" or "2 builds"."""
    ending = "" if number == 1 else "s"
    return f"{number} {thing}{ending}"
