"""Have workers share their precompiled C++ headers. Making them takes longer than a block's build."""

import contextlib
import importlib
from pathlib import Path

from ..support.headers import folder_in, locked, newest_first

_MAX_KEPT = 8
#: How a finished header starts, for g++ and for Clang. g++ writes this last of all.
_FINISHED = (b"gpch", b"CPCH")


def share(parent: Path) -> None:
    """Have Inductor keep its headers in `parent`, and not in the worker's own temporary folder.

    They go in a subfolder, which is created and tidied. This changes Inductor for the whole process, and does nothing
    if that subfolder can't be used.
    """
    if (folder := folder_in(parent, may_create=True)) is not None:
        tidy(folder)
        codecache = importlib.import_module("torch._inductor.codecache")
        vars(codecache).update(_HEADER_DIR=str(folder), _HEADER_LOCK_DIR=str(folder / "locks"))


def tidy(folder: Path) -> None:
    """Remove the oldest headers, and any that a killed compiler left half made, which Inductor would take as done.

    At most `_MAX_KEPT` stay, apart from those that can't be locked or removed.
    """
    for age, file in enumerate(newest_first(folder)):
        with contextlib.suppress(OSError), locked(folder, file), file.open("rb") as content:
            if age >= _MAX_KEPT or content.read(4) not in _FINISHED:
                file.unlink()
