"""The ways in which a block call ends up uncompiled."""


class Fallback(Exception):
    """The block must run eagerly. The message tells the user why."""


class Untraceable(Fallback):
    """The block can't become one graph, though its parts still may."""


class BuildError(Fallback):
    """A backend could not build or load a package."""


class UserError(Exception):
    """Something that the user asked for can't be done. The message says why, and what to do."""


def summary(error: BaseException | str, limit: int = 300) -> str:
    """Shorten an error to one line, keeping a compiler's first complaint if there is one."""
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    complaints = [line for line in lines[1:] if "error" in line.lower() and len(line) < 2 * limit]
    return " ".join(lines[:1] + complaints[:1])[:limit]
