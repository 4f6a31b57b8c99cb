"""Temporary folders that don't pile up when their process is killed."""

import atexit
import contextlib
import functools
import getpass
import glob
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

_PREFIX = "quickstep-scratch-"
_redirection = threading.Lock()
_GRACE_SECONDS = 5  # between a folder's creation and its owner taking the lock


class Scratch:
    """A private folder, locked for as long as its owner lives."""

    def __init__(self) -> None:
        parent = scratch_parent()
        _sweep(parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._lock = filelock.FileLock(self.path / "owner", thread_local=False)
        self._lock.acquire()

    def remove(self) -> None:
        """Release the lock, and delete the folder with those that it has adopted."""
        self._lock.release()
        remove_folder(self.path)


@functools.cache
def own_folder() -> Path:
    """Return this process's one temporary folder, which is made on first use and deleted at exit."""
    scratch = Scratch()
    atexit.register(scratch.remove)
    return scratch.path


@contextlib.contextmanager
def adopting(member: str) -> Iterator[None]:
    """Have the temporary folder into which torch unpacks `member` within this context removed along with our own.

    It holds a lock that this user's other processes wait for. On Windows it redirects the whole process's temporary
    folder instead.
    """

    def unpacked() -> set[str]:
        """Return the paths of all copies of the file in temporary folders that are named as torch's are."""
        names = ("??????", "aotinductor_*")
        tops = [os.path.join(glob.escape(parent), name) for parent in _parents() for name in names]
        patterns = [os.path.join(top, *inner, member) for top in tops for inner in ([], ["*"])]
        return {path for pattern in patterns for path in glob.glob(pattern)}

    folder = own_folder()
    if sys.platform == "win32":  # there torch unpacks into the temporary folder itself, and later empties all of it
        with _temporary_folder_at(tempfile.mkdtemp(dir=folder)):
            yield
        return
    with filelock.FileLock(folder.with_name(f"quickstep-{_owner(folder)}.lock")):  # or we might adopt another process's
        before = unpacked()
        try:
            yield
        finally:
            for path in map(Path, filter(_may_be_ours, unpacked() - before)):
                top = next(parent for parent in path.parents if str(parent.parent) in _parents())
                (folder / f"{top.name}.adopted").write_text(str(top), encoding="utf-8")


@contextlib.contextmanager
def readable_temporary_folder() -> Iterator[None]:
    """On Windows, use our own temporary folder within this context, if the usual path or user name is not plain.

    Triton builds its launchers as a package loads, with a compiler that on Windows can't open every folder.
    """
    if sys.platform != "win32" or _is_plain(tempfile.gettempdir() + getpass.getuser()):
        yield
        return
    with _temporary_folder_at(str(own_folder()), "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        yield


@contextlib.contextmanager
def _temporary_folder_at(folder: str, *more_variables: str) -> Iterator[None]:
    """Point `tempfile`, TMP, TEMP and these other environment variables at a folder within this context.

    That holds for all threads. A second such context waits for the first, so they can't be nested.
    """
    with _redirection:
        before = {name: os.environ.get(name) for name in ("TMP", "TEMP", *more_variables)}
        usual = tempfile.tempdir
        os.environ.update(dict.fromkeys(before, folder))
        tempfile.tempdir = folder
        try:
            yield
        finally:
            tempfile.tempdir = usual
            for name, value in before.items():
                del os.environ[name]
                if value is not None:
                    os.environ[name] = value


def _is_plain(path: str) -> bool:
    """Say whether a path is safe unquoted on a command line: ASCII, with no spaces or special characters."""
    return bool(re.fullmatch(r"[\w\-./:\\~]+", path, re.ASCII))


def _may_be_ours(library: str) -> bool:
    """Say whether this process may have loaded the library at this path.

    Another program may have unpacked the same package at the same moment. Only Linux tells which file we have loaded.
    Elsewhere the answer is always yes.
    """
    return sys.platform != "linux" or os.fsencode(os.path.realpath(library)) in Path("/proc/self/maps").read_bytes()


def _parents() -> set[str]:
    """Return the folders in which torch may make its temporary folders."""
    return {tempfile.gettempdir(), os.path.abspath("/tmp")}


def _owner(path: Path) -> int:
    """Return the id of the user who owns a path."""
    return path.stat().st_uid


def remove_folder(folder: Path) -> None:
    """Delete a scratch folder, and the folders of torch's that it has adopted. Errors are ignored."""
    for note in [*folder.glob("*.adopted"), *folder.glob(f"{_PREFIX}*/*.adopted")]:  # a worker's lies within
        with contextlib.suppress(OSError):
            adopted = Path(note.read_text(encoding="utf-8"))
            if _owner(adopted) == _owner(note) and str(adopted.parent) in _parents():
                shutil.rmtree(adopted)
    shutil.rmtree(folder, ignore_errors=True)


def scratch_parent() -> Path:
    """Return the folder in which to make scratch folders: one with a plain path, if any is writable.

    Inductor puts its paths on the compiler's command line unquoted, so avoid spaces and non-ASCII letters. Failing
    that, it is the usual temporary folder.
    """
    usual = tempfile.gettempdir()
    for folder in (usual, os.environ.get("PROGRAMDATA", "/tmp"), "/var/tmp"):
        if _is_plain(folder) and os.access(folder, os.W_OK):
            return Path(folder)
    return Path(usual)


def free_space() -> int:
    """Return the free bytes on the disk that holds the scratch folders."""
    return shutil.disk_usage(scratch_parent()).free


def _sweep(parent: Path) -> None:
    """Delete the scratch folders in `parent` whose owners have died, except those changed in the last few seconds."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, filelock.Timeout):
            if not folder.is_symlink() and time.time() - folder.stat().st_mtime > _GRACE_SECONDS:
                with filelock.FileLock(folder / "owner", timeout=0):
                    pass
                remove_folder(folder)
