"""The ways in which a block call ends up uncompiled."""

import re

from .reasons import Code, Reason

#: What reading plain data raises when that data is not as it should be.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)
_SHORTAGES = {
    Code.NO_MEMORY: (
        r"out ?of ?memory|MemoryError|can(no|')t allocate memory|not enough memory|Allocation on device|bad_alloc"
        r"|ALLOC_FAILED|paging file is too small|out of heap space"
    ),
    Code.DISK_FULL: "No space left|not enough space|quota exceeded",
    Code.BUILD_DIED: "Killed signal",
}


class Fallback(Exception):
    """The block must run eagerly."""

    code = Code.UNSUPPORTED_CALL

    def __init__(self, details: str, code: Code | None = None) -> None:
        super().__init__(details)
        self.code = code or self.code

    @property
    def reason(self) -> Reason:
        """The error's code and message, as a reason to report."""
        return Reason(self.code, str(self))


class Untraceable(Fallback):
    """The block can't become one graph, though its parts still may."""

    code = Code.NEEDS_PYTHON


class BuildError(Fallback):
    """A backend could not build or load a package."""

    code = Code.BUILD_FAILED
    #: What a worker said of its failure, if one failed.
    complaint = ""

    @classmethod
    def of(cls, reason: Reason) -> "BuildError":
        """Return an error of this class with a reason's details and code."""
        return cls(reason.details, reason.code)


class TransientBuildError(BuildError):
    """The worker died, or ran out of memory or space. That need not be the job's fault, so it isn't remembered."""

    code = Code.BUILD_DIED
    #: The worker ended by a fault of its own, and was not killed.
    is_crash = False


class NoGraph(Exception):
    """The call must run without a graph. The message tells the user why."""


class UserError(Exception):
    """Something that the user asked for can't be done. The message says why, and what to do."""


def shortage_in(output: str) -> Code | None:
    """Return the code for the shortage that another program's error or output tells of, if any.

    Compilers and torch's CPU allocator have no other way to report one. Our own errors carry a code instead.
    """
    return next((code for code, pattern in _SHORTAGES.items() if re.search(pattern, output, re.IGNORECASE)), None)


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an error that is not one of ours tells of a lack of memory, on any device."""
    is_ours = isinstance(error, Fallback | NoGraph | UserError)
    return not is_ours and shortage_in(f"{type(error).__name__}: {error}") is Code.NO_MEMORY


def summary(error: BaseException | str, limit: int = 300) -> str:
    """Shorten an error to one line of at most `limit` characters.

    That is its first line, after its type unless it is a string, and then the first short later one that says "error",
    as a compiler's complaint does.
    """
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    complaints = [line for line in lines[1:] if "error" in line.lower() and len(line) < 2 * limit]
    return " ".join(lines[:1] + complaints[:1])[:limit]
