"""Settings that belong to the machine, and never to a workflow."""

import difflib
import os
from pathlib import Path

VERSION = "0.1.0"
_VARIABLES = """CACHE CACHE_GB CONFIG EVERYWHERE ATTENTION BACKEND BUILD_IN_BACKGROUND REPOSITORIES LOCKED TRUST PUBLISH
WORKERS DEBUG EMULATED""".split()


def unquoted(text: str) -> str:
    """Take off spaces, and the quotes that survive in a Windows batch file or in Docker's list of variables."""
    text = text.strip().strip('"').strip()
    return text[1:-1].strip() if text[:1] + text[-1:] in ("''", "“”", "‘’") else text


def variable(name: str) -> str:
    """Return an environment variable without spaces and quotes around it, or "" if it is not set."""
    return unquoted(os.environ.get(name, ""))


def split_at_commas(text: str) -> list[str]:
    """Split a list of repositories and folders. The path of a folder that exists may hold commas itself.

    The entries are not stripped, and may be empty.
    """
    pieces = text.split(",")
    entries = []
    while pieces:
        ends = range(len(pieces), 1, -1)
        count = next((end for end in ends if os.path.isdir(as_path(",".join(pieces[:end])))), 1)
        entries.append(",".join(pieces[:count]))
        del pieces[:count]
    return entries


def as_path(text: str) -> str:
    """Return a typed path without spaces and quotes around it, and with `~` expanded."""
    return os.path.expanduser(text.strip(" \t\"'"))


def misspelt_variables() -> list[str]:
    """Return a message for each environment variable that starts with QUICKSTEP_ and is nearly one of ours."""
    messages = []
    for name in os.environ:
        prefix, _, rest = name.strip().upper().partition("_")
        if prefix != "QUICKSTEP":
            continue
        if close := difflib.get_close_matches(rest, _VARIABLES, n=1, cutoff=0.75):
            meant = f"QUICKSTEP_{close[0]}"
            if name != meant:
                messages.append(f"The variable {name!r} is passed over. Did you mean {meant}?")
    return messages


def cache_folder() -> Path:
    """Return the cache's folder: QUICKSTEP_CACHE, or else the platform's usual place."""
    import platformdirs  # only now, so that the nodes load without it

    return _folder("QUICKSTEP_CACHE") or platformdirs.user_cache_path("quickstep", appauthor=False)


def config_folder() -> Path:
    """Return the folder of the saved settings: QUICKSTEP_CONFIG, or else the platform's usual place."""
    import platformdirs

    return _folder("QUICKSTEP_CONFIG") or platformdirs.user_config_path("quickstep", appauthor=False, roaming=True)


def _folder(name: str) -> Path | None:
    """Return the absolute path in an environment variable, or None if that is empty or not set."""
    chosen = variable(name)
    return Path(chosen).expanduser().absolute() if chosen else None
