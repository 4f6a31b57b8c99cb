"""Choose which of the cache's packages `quickstep publish` sends."""

from collections.abc import Sequence
from typing import Any

from ..compilers.cache.store import Store
from ..compilers.hub.publish import CachedPackage, cached_packages
from ..compilers.support.errors import UserError
from .warm import warm

_ID_LETTERS = 8


def choose(
    store: Store, blocks: Sequence[str], workflows: Sequence[str], is_all: bool, comfyui: str, flags: Sequence[str]
) -> list[CachedPackage]:
    """Return the cache's AOTI packages of these blocks and those that these workflows run on, or all with `is_all`.

    Each workflow is run once to find out. Raise UserError if a block is unknown, or nothing is chosen. Each of `blocks`
    holds class names or short ids in any case, with commas between them.
    """
    used: set[str] = set()
    for file in workflows:
        used.update(warm(file, comfyui, flags, only_check=False)["packages"])
    cached = cached_packages(store)
    if not cached:
        raise UserError(
            f"{store.root.parent} has no AOTI packages to publish. Run a workflow with the backend aoti first."
        )
    if not (blocks or workflows or is_all):
        how = "Choose with --workflow FILE, --block NAME or --all, and add --dry-run to see the choice first"
        raise UserError(f"Nothing was sent. {how}. The cache holds:\n{listing(cached)}")
    if workflows and not any(package.file.name in used for package in cached):
        raise UserError("The workflow ran on none of the cache's AOTI packages. Set its nodes' backend to aoti.")
    names = [word.strip() for block in blocks for word in block.split(",")]
    for name in filter(None, names):
        named = [package for package in cached if name.lower() in (package.manifest.block.lower(), _id(package))]
        if not named:
            raise UserError(f"The cache has no block {name[:80]!r}, so nothing was sent. It holds:\n{listing(cached)}")
        used.update(package.file.name for package in named)
    chosen = [package for package in cached if is_all or package.file.name in used]
    if not chosen:
        raise UserError("--block needs a block's name or id.")
    return chosen


def describe(package: CachedPackage) -> dict[str, Any]:
    """Return a package's id, block, torch version, device and size in bytes, as JSON data."""
    machine = package.manifest.machine
    where = {"torch": machine.get("torch"), "device": machine.get("gpu") or machine.get("device")}
    return {"id": _id(package), "block": package.manifest.block, **where, "bytes": package.file.stat().st_size}


def listing(packages: Sequence[CachedPackage]) -> str:
    """Return a line of text for each package, sorted by block."""
    rows = sorted(map(describe, packages), key=lambda row: row["block"])
    return "\n".join(
        f"  {row['id']}  {row['bytes'] / 1e6:5.1f} MB  torch {row['torch']}  {row['device']}  {row['block']}"
        for row in rows
    )


def _id(package: CachedPackage) -> str:
    """Return the short id by which `--block` can name a package: the start of its file's name."""
    return package.file.name[:_ID_LETTERS]
