"""The cache folder.

Every file is `v<FORMAT>/<kind>/<key>/<hash of its content>.<suffix>`. Files are never edited, so
processes can share the folder, and damage shows as a name that no longer matches.
"""

import contextlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from .digests import digest_bytes, encode

#: Raise this when a stored document or a program changes its meaning.
FORMAT = 1
#: What pruning may remove. Listings stay: they are small, and without them nothing loads offline.
KINDS = ("traces", "packages", "verdicts", "probes", "trials", "imports")

log = logging.getLogger("quickstep")


def write_whole(path: Path, content: bytes) -> None:
    """No reader ever sees a part of the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Store:
    def __init__(self, folder: Path) -> None:
        self.root = folder / f"v{FORMAT}"

    def keys(self, kind: str) -> list[str]:
        return sorted(folder.name for folder in (self.root / kind).glob("*"))

    def documents(self, kind: str, key: str) -> list[Any]:
        contents = map(self._read, sorted((self.root / kind / key).glob("*.json")))
        return [json.loads(content) for content in contents if content is not None]

    def add_document(self, kind: str, key: str, document: Any) -> None:
        """Store a document if the folder allows it. Documents only save work, so losing one is no failure."""
        try:
            self.add_file(kind, key, encode(document), ".json")
        except OSError as error:
            log.debug("Quickstep could not write to its cache: %s", error)

    def file(self, kind: str, key: str, name: str) -> Path | None:
        """Return the path of a file that is present and whole."""
        path = self.root / kind / key / name
        return None if self._read(path) is None else path

    def add_file(self, kind: str, key: str, content: bytes, suffix: str) -> str:
        path = self.root / kind / key / (digest_bytes(content) + suffix)
        write_whole(path, content)
        return path.name

    def forget(self, kind: str, key: str) -> None:
        shutil.rmtree(self.root / kind / key, ignore_errors=True)

    @contextlib.contextmanager
    def exclusively(self, key: str, poll: Callable[[], None]) -> Iterator[None]:
        """Hold a lock against other processes. The system releases it if this one dies."""
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.root / "locks" / key)
        while not lock.is_locked:
            poll()
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=0.2)
        try:
            yield
        finally:
            lock.release()

    @staticmethod
    def _read(path: Path) -> bytes | None:
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            if digest_bytes(content) == path.stem:
                if path.parent.parent.name != "packages" or path.suffix != ".json":  # listing a package is no use of it
                    with contextlib.suppress(OSError):
                        os.utime(path)  # pruning goes by this
                return content
            log.warning("Quickstep found a damaged file in its cache and will make it again: %s", path)
            path.unlink()
        return None
