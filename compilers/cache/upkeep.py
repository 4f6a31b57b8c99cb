"""Measure the cache, and keep it within its limit."""

import contextlib
import math
import os
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..support import headers
from ..support.environment import variable
from ..support.reporter import Reporter
from ..support.scratch import scratch_parent
from .store import KINDS, Store

_DEFAULT_GB = 5.0
#: A partial file that has not been written for this long has lost its writer.
_ABANDONED_SECONDS = 5
#: The usual file systems give out room in such blocks, and a folder takes one too.
_BLOCK_BYTES = 4096


class _Usage(NamedTuple):
    """When a file or an entry was last used, and how many bytes it takes on the disk. The oldest sorts first."""

    last_used: float
    size: int


def limit(reporter: Reporter) -> int:
    """Return the cache's limit in bytes, from QUICKSTEP_CACHE_GB. A bad value gets a note, and the default."""
    text = variable("QUICKSTEP_CACHE_GB") or str(_DEFAULT_GB)
    with contextlib.suppress(ValueError):
        gigabytes = float(text.upper().removesuffix("GB"))
        if math.isfinite(gigabytes) and gigabytes > 0:
            return int(gigabytes * 1e9)
    reporter.note(f"QUICKSTEP_CACHE_GB is {text!r}, not a number such as 2.5, so the limit stays {_DEFAULT_GB:g} GB.")
    return int(_DEFAULT_GB * 1e9)


def survey(store: Store) -> dict[str, Any]:
    """Return the cache's folder, size, limit and list of packages, as JSON data.

    "bytes" is the room taken on the disk, and includes "header_bytes", although the precompiled headers lie elsewhere.
    Packages whose files are missing are left out.
    """

    def row(key: str, manifest: Any) -> dict[str, Any]:
        """Return a package's block, backend, torch version and size, which is 0 if its file is missing."""
        names = {"block": manifest["block"], "backend": manifest["backend"], "torch": manifest["machine"]["torch"]}
        size = 0
        with contextlib.suppress(OSError):
            size = (store.root / "packages" / key / Path(manifest["file"]).name).stat().st_size
        return {field: str(name) for field, name in names.items()} | {"bytes": size}

    rows = [each for key in store.keys("packages") for each in store.documents("packages", key, partial(row, key))]
    packages = [package for package in rows if package["bytes"]]
    header_bytes = sum(_measure(file).size for _, file in _headers())
    entry_bytes = sum(_measure(folder).size for kind in (*KINDS, "listings") for folder in _entries(store, kind))
    sizes = {"bytes": header_bytes + entry_bytes, "header_bytes": header_bytes, "limit": limit(store.reporter)}
    return {"folder": str(store.root.parent), **sizes, "packages": packages}


def _remove_partial_files(store: Store) -> None:
    """Remove what killed writers left: the partial files that have not changed for `_ABANDONED_SECONDS`."""
    for kind in (*KINDS, "listings"):
        with contextlib.suppress(OSError):
            for file in list((store.root / kind).glob("*/*.partial")):
                if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                    file.unlink()


def prune(store: Store, size: int | None = None, keep: str = "") -> None:
    """Remove entries until the rest fits in `size` bytes, sparing the key `keep`. None means the cache's limit.

    Headers go first: one takes the room of a hundred packages, and the time of one. Then go the least recently used.
    Listings neither count nor go. Abandoned partial files always go.
    """
    _remove_partial_files(store)
    entries = sorted((_measure(folder), folder) for kind in KINDS for folder in _entries(store, kind))
    precompiled = [(_measure(file), folder, file) for folder, file in reversed(_headers())]
    excess = sum(usage.size for usage, _ in entries) + sum(usage.size for usage, _, _ in precompiled)
    excess -= limit(store.reporter) if size is None else size
    for usage, parent, file in precompiled:
        if excess > 0:
            excess -= usage.size  # even if it is being written, since that is no reason to remove packages
            with contextlib.suppress(OSError), headers.locked(parent, file):
                file.unlink()
    for usage, folder in entries:
        if excess > 0 and folder.name != keep:
            shutil.rmtree(folder, ignore_errors=True)
            excess -= usage.size


def recently_used(store: Store, kind: str) -> list[str]:
    """Return all keys of one kind, the most recently used first. The spare folder is not looked at."""
    return [folder.name for folder in sorted(_entries(store, kind), key=_measure, reverse=True)]


def clear(store: Store) -> None:
    """Remove the precompiled headers, and all entries but the listings.

    Only our own format's entries go: the folder is the user's choice, and may hold anything else.
    """
    prune(store, -1)


def _entries(store: Store, kind: str) -> list[Path]:
    """Return the folder of each key of one kind."""
    return list((store.root / kind).glob("*"))


def _headers() -> list[tuple[Path, Path]]:
    """Return the shared folder and the file of each precompiled header, the newest first."""
    folder = headers.folder_in(scratch_parent())
    return [] if folder is None else [(folder, file) for file in headers.newest_first(folder)]


def _measure(path: Path) -> _Usage:
    """Return the time of the last use of a file or of an entry's folder, and the room that it takes on the disk.

    The time is in seconds since the epoch, and the room in bytes, as whole blocks. A missing path gives zeros.
    """
    found: list[os.stat_result] = []
    with contextlib.suppress(OSError):  # it is a file, or another process is pruning it
        found.append(path.stat())
        with os.scandir(path) as members:
            found.extend(member.stat() for member in members)
    blocks = sum(max(1, math.ceil(each.st_size / _BLOCK_BYTES)) for each in found)
    last_used = max((each.st_mtime for each in found), default=0.0)
    return _Usage(last_used, blocks * _BLOCK_BYTES)
