"""Measure the cache, and keep it within its limit."""

import contextlib
import math
import shutil
import time
from pathlib import Path
from typing import Any

from .environment import variable
from .status import STATUS
from .store import KINDS, Store

_DEFAULT_GB = 5.0
_ABANDONED_SECONDS = 600


def limit() -> int:
    if not (text := variable("QUICKSTEP_CACHE_GB")):
        return int(_DEFAULT_GB * 1e9)
    with contextlib.suppress(ValueError):
        if math.isfinite(size := float(text.upper().removesuffix("GB"))) and size > 0:
            return int(size * 1e9)
    STATUS.note(f"QUICKSTEP_CACHE_GB is {text!r}, not a number such as 2.5, so the limit stays {_DEFAULT_GB:g} GB.")
    return int(_DEFAULT_GB * 1e9)


def survey(store: Store) -> dict[str, Any]:
    packages = [
        {"block": m["block"], "backend": m["backend"], "torch": m["machine"]["torch"], "bytes": _measure(file)[1]}
        for key in store.keys("packages")
        for m in store.documents("packages", key)
        if (file := store.root / "packages" / key / m["file"]).exists()
    ]
    return {"folder": str(store.root.parent), "bytes": _measure(store.root)[1], "limit": limit(), "packages": packages}


def prune(store: Store, size: int | None = None, keep: str = "") -> None:
    """Remove what was used longest ago until the rest fits, sparing the key `keep`, and what killed writers left."""
    for partial in [file for kind in KINDS for file in (store.root / kind).glob("*/*.partial")]:
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()
    entries = sorted((*_measure(folder), folder) for kind in KINDS for folder in (store.root / kind).glob("*"))
    excess = sum(size for _, size, _ in entries) - (limit() if size is None else size)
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
    for member in [path, *path.rglob("*")]:
        with contextlib.suppress(OSError):
            used, size = max(used, member.stat().st_mtime), size + member.stat().st_size * member.is_file()
    return used, size
