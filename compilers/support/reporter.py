"""Work that outlasts its caller, as a background build does, can't return what happened. It is given a reporter."""

import logging
from contextlib import AbstractContextManager, nullcontext

from .reasons import Reason

log = logging.getLogger("quickstep")


class Reporter:
    """This one only logs. The user sees those of `runtime/report.py` and `runtime/status.py`."""

    def note(self, text: str) -> None:
        log.warning("Quickstep: %s", text)

    def remark(self, reason: Reason) -> None:
        """Tell something about a run that programs may need to know too."""
        self.note(reason.details)

    def count(self, name: str, amount: int = 1) -> None:
        pass

    def timing(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()


def counted(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"
