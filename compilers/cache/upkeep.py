"""Measure the cache, and keep it within its limit."""

import contextlib
import math
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

from ..support.environment import variable
from ..support.reporter import Reporter
from .store import KINDS, Store

_DEFAULT_GB = 5.0
_ABANDONED_SECONDS = 5


def limit(reporter: Reporter) -> int:
    text = variable("QUICKSTEP_CACHE_GB") or str(_DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if math.isfinite(size := float(text.upper().removesuffix("GB"))) and size > 0:
            return int(size * 1e9)
    reporter.note(f"QUICKSTEP_CACHE_GB is {text!r}, not a number such as 2.5, so the limit stays {_DEFAULT_GB:g} GB.")
    return int(_DEFAULT_GB * 1e9)


def survey(store: Store) -> dict[str, Any]:
    def row(key: str, manifest: Any) -> dict[str, Any]:
        names = {"block": manifest["block"], "backend": manifest["backend"], "torch": manifest["machine"]["torch"]}
        size = _measure(store.root / "packages" / key / Path(manifest["file"]).name)[1]
        return {field: str(name) for field, name in names.items()} | {"bytes": size}

    rows = [each for key in store.keys("packages") for each in store.documents("packages", key, partial(row, key))]
    packages = [package for package in rows if package["bytes"]]
    size, most = _measure(store.root)[1], limit(store.reporter)
    return {"folder": str(store.root.parent), "bytes": size, "limit": most, "packages": packages}


def _remove_partial_files(store: Store) -> None:
    """Remove what killed writers left."""
    for kind in (*KINDS, "listings"):
        with contextlib.suppress(OSError):
            for file in list((store.root / kind).glob("*/*.partial")):
                if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                    file.unlink()


def prune(store: Store, size: int | None = None, keep: str = "") -> None:
    """Remove what was used longest ago until the rest fits, sparing the key `keep`."""
    _remove_partial_files(store)
    entries = sorted((*_measure(folder), folder) for kind in KINDS for folder in (store.root / kind).glob("*"))
    excess = sum(size for _, size, _ in entries) - (limit(store.reporter) if size is None else size)
    for _, freed, folder in entries:
        if excess > 0 and folder.name != keep:
            shutil.rmtree(folder, ignore_errors=True)
            excess -= freed


def clear(store: Store) -> None:
    """Only our own format's entries go: the folder is the user's choice, and may hold anything else."""
    prune(store, -1)


def _measure(path: Path) -> tuple[float, int]:
    """Return the time of the last use, and the size."""
    used, size = 0.0, 0
    with contextlib.suppress(OSError):  # another process may be pruning it
        for member in [path, *path.rglob("*")]:
            with contextlib.suppress(OSError):
                used = max(used, member.stat().st_mtime)
                size += member.stat().st_size if member.is_file() else 0
    return used, size
