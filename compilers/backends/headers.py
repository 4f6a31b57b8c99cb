"""Precompiled C++ headers, which all of one user's workers share. Making them takes longer than a block's build."""

import contextlib
import importlib
import os
import stat
import sys
from pathlib import Path

import filelock

_MOST_KEPT = 8
#: How a finished header starts, for g++ and for Clang. g++ writes this last of all.
_FINISHED = (b"gpch", b"CPCH")


def share(parent: Path) -> None:
    """Have Inductor keep its headers in `parent`, and not in the worker's own temporary folder."""
    if sys.platform == "win32":  # Inductor precompiles nothing there
        return
    folder = parent / f"quickstep-headers-{os.getuid()}"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        # They go into code that we run, so nobody else may write there.
        if (found := folder.lstat()).st_uid == os.getuid() and found.st_mode == stat.S_IFDIR | 0o700:
            tidy(folder)
            codecache = importlib.import_module("torch._inductor.codecache")
            vars(codecache).update(_HEADER_DIR=str(folder), _HEADER_LOCK_DIR=str(folder / "locks"))


def tidy(folder: Path) -> None:
    """Remove the oldest headers, and any that a killed compiler left half made, which Inductor would take as done."""
    with contextlib.suppress(FileNotFoundError):  # another worker is at it
        for age, file in enumerate(sorted(folder.rglob("*.[gp]ch"), key=os.path.getmtime, reverse=True)):
            lock = filelock.FileLock(folder / "locks" / f"{file.name.partition('.')[0]}.lock", timeout=0)
            with contextlib.suppress(filelock.Timeout), lock, file.open("rb") as content:
                if age >= _MOST_KEPT or content.read(4) not in _FINISHED:
                    file.unlink()
