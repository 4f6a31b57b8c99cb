"""The folder of precompiled C++ headers, which all of one user's workers share.

It is not within the cache's folder, because Inductor can't take every path. It counts towards the cache's limit.
"""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

import filelock


def folder_in(parent: Path, may_create: bool = False) -> Path | None:
    """Return the headers' folder in `parent`, or None if there is none that is this user's alone.

    Its headers go into code that we run. On Windows it is always None.
    """
    if sys.platform == "win32":  # Inductor precompiles nothing there
        return None
    folder = parent / f"quickstep-headers-{os.getuid()}"
    with contextlib.suppress(OSError):
        if may_create:
            folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_uid == os.getuid() and found.st_mode == stat.S_IFDIR | 0o700:
            return folder
    return None


def newest_first(folder: Path) -> list[Path]:
    """Return the precompiled headers in a folder, the newest first, or none if one vanishes meanwhile."""
    with contextlib.suppress(FileNotFoundError):  # another process is removing one
        return sorted(folder.rglob("*.[gp]ch"), key=os.path.getmtime, reverse=True)
    return []


@contextlib.contextmanager
def locked(folder: Path, file: Path) -> Iterator[None]:
    """Hold Inductor's lock on a header. While a compiler is writing that, raise OSError at once."""
    with filelock.FileLock(folder / "locks" / f"{file.name.partition('.')[0]}.lock", timeout=0):
        yield
