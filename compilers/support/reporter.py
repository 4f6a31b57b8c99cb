"""Work that outlasts its caller, as a background build does, can't return what happened. It is given a reporter."""

import logging
from contextlib import AbstractContextManager, nullcontext

log = logging.getLogger("quickstep")


class Reporter:
    """This one only logs. `runtime/status.py` has the one that the user sees."""

    def note(self, text: str) -> None:
        log.warning("Quickstep: %s", text)

    def count(self, name: str, amount: int = 1) -> None:
        pass

    def timing(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()


def counted(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"
