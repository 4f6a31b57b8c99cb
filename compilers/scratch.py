"""Temporary folders that don't pile up when their process is killed."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

import filelock

_PREFIX = "quickstep-scratch-"
_GRACE_SECONDS = 5  # between a folder's creation and its owner taking the lock


class Scratch:
    """A private folder, locked for as long as its owner lives."""

    def __init__(self) -> None:
        parent = _plain_temporary_folder()
        _sweep(parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._lock = filelock.FileLock(self.path / "owner", thread_local=False)
        self._lock.acquire()

    def remove(self) -> None:
        self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)


def _plain_temporary_folder() -> Path:
    """Inductor puts its paths on the compiler's command line unquoted, so avoid spaces and non-ASCII letters."""
    usual = tempfile.gettempdir()
    for folder in (usual, os.environ.get("PROGRAMDATA", "/tmp"), "/var/tmp"):
        if re.fullmatch(r"[\w\-./:\\~]+", folder, re.ASCII) and os.access(folder, os.W_OK):
            return Path(folder)
    return Path(usual)


def _sweep(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, filelock.Timeout):
            if not folder.is_symlink() and time.time() - folder.stat().st_mtime > _GRACE_SECONDS:
                with filelock.FileLock(folder / "owner", timeout=0):
                    pass
                shutil.rmtree(folder)
