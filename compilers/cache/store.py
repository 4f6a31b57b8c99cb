"""The cache folder.

Every file is `v<FORMAT>/<kind>/<key>/<hash of its content>.<suffix>`. Files are never edited, so
processes can share the folder, and damage shows as a name that no longer matches.
"""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ..support.digests import digest, digest_bytes, encode
from ..support.errors import MALFORMED
from ..support.reporter import Reporter, log
from ..support.scratch import own_folder
from ..support.tasks import Poll

#: Raise this when a stored document or a program changes its meaning.
FORMAT = 1
#: What pruning may remove. Listings stay: they are small, and without them nothing loads offline.
KINDS = ("traces", "packages", "verdicts", "probes", "trials")


def write_whole(path: Path, content: bytes) -> None:
    """Write a file atomically, so that no reader ever sees a part of it. Missing folders are created."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Store:
    """Reads and writes the cache's files and JSON documents, by kind and key.

    What the folder can't take, being read-only or full, goes to a spare one that lasts as long as the process.
    """

    def __init__(self, folder: Path, reporter: Reporter | None = None) -> None:
        self.root = folder / f"v{FORMAT}"
        self.reporter = reporter or Reporter()
        self._spare: list[Path] = []

    def keys(self, kind: str) -> list[str]:
        """Return the keys of one kind, sorted."""
        return sorted({folder.name for folder in self._glob(kind, "*")})

    def documents(self, kind: str, key: str, read: Callable[[Any], Any] = lambda document: document) -> list[Any]:
        """Return what `read` makes of each document, passing over any that it can't understand.

        They are not in order of age. Reading removes damaged files, and marks the others as used, manifests apart.
        """
        results = []
        for content in filter(None, map(self._read, self._glob(f"{kind}/{key}", "*.json"))):
            with contextlib.suppress(*MALFORMED):
                results.append(read(json.loads(content)))
        return results

    def add_document(self, kind: str, key: str, document: Any) -> None:
        """Store a JSON document beside the key's others, and only log a failure to write it.

        Documents only save work, so losing one is no failure. Equal documents are stored once.
        """
        try:
            self.add_file(kind, key, encode(document), ".json")
        except OSError as error:
            log.debug("Quickstep could not write to its cache: %s", error)

    def replace_documents(self, kind: str, key: str, document: Any) -> None:
        """Add a document, and once it is safely in the folder, remove the others that have the same fields."""
        self.add_document(kind, key, document)
        copies = [root / kind / key / f"{digest(document)}.json" for root in (self.root, *self._spare)]
        with contextlib.suppress(OSError):
            kept = next(filter(Path.exists, copies), None)
            if kept is None:
                return
            for other in set(kept.parent.glob("*.json")) - {kept}:
                with contextlib.suppress(*MALFORMED):  # a later release's document stays
                    if json.loads(other.read_bytes()).keys() == document.keys():
                        other.unlink()

    def file(self, kind: str, key: str, name: str) -> Path | None:
        """Return the path of a file, or None if it is missing or damaged.

        This reads and hashes the whole file. A damaged one is removed, and a good one is marked as used.
        """
        paths = [root / kind / key / name for root in (self.root, *self._spare)]
        return next((path for path in paths if self._read(path) is not None), None)

    def add_file(self, kind: str, key: str, content: bytes, suffix: str) -> str:
        """Store a file and return its name. Raise OSError if the spare folder can't take it either.

        The name is the content's hash and `suffix`, which includes its dot. If the cache can't be written, the user is
        told.
        """
        name = digest_bytes(content) + suffix
        if self.file(kind, key, name) is None:  # Windows refuses to replace a file that another process has open
            try:
                write_whole(self.root / kind / key / name, content)
            except OSError as error:
                self.reporter.note(
                    f"The cache {self.root.parent} can't be written ({error.strerror}), so new builds last only "
                    "until a restart. Free some space, or set QUICKSTEP_CACHE to another folder."
                )
                self._spare = [own_folder() / digest(str(self.root))]
                write_whole(self._spare[0] / kind / key / name, content)
        return name

    def forget(self, kind: str, key: str) -> None:
        """Remove all the files of a key."""
        for root in (self.root, *self._spare):
            shutil.rmtree(root / kind / key, ignore_errors=True)

    @contextlib.contextmanager
    def exclusively(self, key: str, poll: Poll) -> Iterator[None]:
        """Hold a lock against other processes, if the folder allows one. The system releases it if this one dies.

        It waits without a time limit, and calls `poll`, which may raise to give up. If the folder allows no lock, the
        block runs without one.
        """
        lock = filelock.FileLock(self.root / "locks" / key)
        with contextlib.suppress(OSError, NotImplementedError):
            (self.root / "locks").mkdir(parents=True, exist_ok=True)
            # Test that the folder can be written. To a lock on Windows, a refusal means "wait".
            trial = self.root / "locks" / uuid.uuid4().hex
            trial.touch()
            trial.unlink()
            while not lock.is_locked:
                poll()
                with contextlib.suppress(filelock.Timeout):
                    lock.acquire(timeout=0.2)
        try:
            yield
        finally:
            lock.release()

    def _glob(self, folder: str, pattern: str) -> list[Path]:
        """Return the paths that match a pattern in one subfolder, of the cache and then of the spare folder."""
        paths: list[Path] = []
        for root in (self.root, *self._spare):
            with contextlib.suppress(OSError):  # another process may be pruning it
                paths += sorted((root / folder).glob(pattern))
        return paths

    @staticmethod
    def _read(path: Path) -> bytes | None:
        """Return a file's content and mark it as used. Return None if it is unreadable, or damaged and so removed."""
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            if digest_bytes(content) == path.stem:
                is_manifest = path.parent.parent.name == "packages" and path.suffix == ".json"
                if not is_manifest:  # listing a package is no use of it
                    with contextlib.suppress(OSError):
                        os.utime(path)  # pruning goes by this
                return content
            log.warning("Quickstep found a damaged file in its cache and will make it again: %s", path)
            path.unlink()
        return None
