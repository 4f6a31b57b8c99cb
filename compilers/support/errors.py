"""The ways in which a block call ends up uncompiled."""

import re

#: What reading plain data raises when that data is not as it should be.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)
# Interpreters, compilers and allocators wrap and rename their errors, so only the text tells of a shortage.
NO_MEMORY = re.compile(
    r"out ?of ?memory|MemoryError|can(no|')t allocate memory|not enough memory|Allocation on device|bad_alloc"
    r"|ALLOC_FAILED|paging file is too small|out of heap space",
    re.IGNORECASE,
)
SHORTAGE = re.compile(f"{NO_MEMORY.pattern}|Killed signal|No space left|not enough space|quota exceeded", re.IGNORECASE)


class Fallback(Exception):
    """The block must run eagerly. The message tells the user why."""


class Untraceable(Fallback):
    """The block can't become one graph, though its parts still may."""


class BuildError(Fallback):
    """A backend could not build or load a package."""


class TransientBuildError(BuildError):
    """The worker died, or ran out of memory or space. That need not be the job's fault, so it isn't remembered."""

    #: The worker ended by a fault of its own, and was not killed.
    is_crash = False


class NoGraph(Exception):
    """The call must run without a graph. The message tells the user why."""


class UserError(Exception):
    """Something that the user asked for can't be done. The message says why, and what to do."""


def is_out_of_memory(error: BaseException) -> bool:
    return not isinstance(error, Fallback) and bool(NO_MEMORY.search(f"{type(error).__name__}: {error}"))


def summary(error: BaseException | str, limit: int = 300) -> str:
    """Shorten an error to one line, keeping a compiler's first complaint if there is one."""
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    complaints = [line for line in lines[1:] if "error" in line.lower() and len(line) < 2 * limit]
    return " ".join(lines[:1] + complaints[:1])[:limit]
