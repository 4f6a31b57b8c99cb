"""Upload the cache's AOTI packages."""

import threading
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import filelock

from ..cache.manifest import Manifest
from ..cache.store import Store, write_whole
from ..support.digests import as_document, file_hash
from ..support.environment import variable
from ..support.errors import BuildError, UserError
from ..support.reporter import counted, log
from .address import Address, parse_address
from .index import IndexEntry, index_name, read_index, write_index
from .places import Hub, explained
from .repository import clean_variant

_CARD_MARK = "<!-- Quickstep rewrites this card. Remove this line to keep your own. -->"
_ATTEMPTS = 8
_publishing = threading.Lock()

Shelf = dict[str, tuple[IndexEntry, Path]]


def cached_packages(store: Store, programs: Container[str] | None = None) -> Shelf:
    """Return the whole AOTI packages in the cache, by their hashes."""
    shelf: Shelf = {}
    for key in store.keys("packages"):
        for manifest in store.documents("packages", key, Manifest.read):
            is_wanted = manifest.backend == "aoti" and (programs is None or manifest.program in programs)
            if is_wanted and (file := store.file("packages", key, manifest.file)):
                sha256 = file_hash(file)
                shelf[sha256] = IndexEntry.read(as_document(manifest) | {"sha256": sha256}), file
    return shelf


def publish(
    address: Address, store: Store, variant: str = "", private: bool = True, programs: Container[str] | None = None
) -> int:
    """Add what the repository or folder lacks, and return how many packages that was."""
    if not (shelf := cached_packages(store, programs)):
        raise UserError(
            f"{store.root.parent} has no AOTI packages to publish. Run a workflow with the backend aoti first."
        )
    name = index_name(clean_variant(variant))
    try:
        if address.is_folder:
            return _publish_to_folder(Path(address.name), name, shelf)
        with explained():
            return _publish_to_hub(Hub(address, store).api, address, name, shelf, private)
    except (BuildError, OSError) as error:
        raise UserError(f"Could not publish to {address.name}: {error}.") from error


def publish_if_asked(store: Store) -> None:
    """After a build, fill the repository that QUICKSTEP_PUBLISH names. Sampling doesn't wait for it."""

    def work(target: str) -> None:
        with _publishing:
            try:
                if count := publish(parse_address(target), store):
                    log.info("Quickstep: published %d packages to %s", count, target)
            except UserError as error:
                store.reporter.note(str(error))

    if target := variable("QUICKSTEP_PUBLISH"):
        threading.Thread(target=work, args=(target,), name="quickstep-publish", daemon=False).start()


def _additions(name: str, shelf: Shelf, fetch: Callable[[str], Path | None], repo: str) -> dict[str, Path | bytes]:
    """Two machines that built the same block make different bytes, so compare what the packages are for."""
    index, card = (None if file is None else file.read_bytes() for file in map(fetch, (name, "README.md")))
    entries = [] if index is None else read_index(index)
    new: list[IndexEntry] = []
    for entry, _ in shelf.values():
        if _purpose(entry) not in map(_purpose, entries + new):
            new.append(entry)
    files: dict[str, Path | bytes] = {entry.file: shelf[entry.sha256][1] for entry in new}
    if new and (card is None or _CARD_MARK.encode() in card):
        files["README.md"] = _card(repo, entries + new).encode()
    return files | {name: write_index(new, onto=index)} if new else {}


def _purpose(entry: IndexEntry) -> object:
    return entry.program, entry.machine, entry.options, entry.shape_guards


def _publish_to_folder(folder: Path, name: str, shelf: Shelf) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"):
        files = _additions(name, shelf, lambda file: folder / file if (folder / file).exists() else None, folder.name)
        for path, content in files.items():  # the index comes last
            write_whole(folder / path, content if isinstance(content, bytes) else content.read_bytes())
    return sum(isinstance(content, Path) for content in files.values())


def _publish_to_hub(api: Any, address: Address, name: str, shelf: Shelf, private: bool) -> int:
    from huggingface_hub import CommitOperationAdd
    from huggingface_hub.errors import HfHubHTTPError

    repo, branch = address.name, address.revision or None
    api.create_repo(repo, private=private, exist_ok=True)
    for _ in range(_ATTEMPTS):
        parent = api.repo_info(repo, revision=branch).sha
        present = {entry.path for entry in api.list_repo_tree(repo, revision=parent)} & {name, "README.md"}
        fetched = {file: Path(api.hf_hub_download(repo, file, revision=parent)) for file in present}
        files = _additions(name, shelf, fetched.get, repo)
        count = sum(isinstance(content, Path) for content in files.values())
        try:
            if count:
                operations = [CommitOperationAdd(path, content) for path, content in files.items()]
                message = f"Add {counted(count, 'package')}"
                api.create_commit(repo, operations, commit_message=message, revision=branch, parent_commit=parent)
            return count
        except HfHubHTTPError as error:
            if error.response.status_code not in (409, 412):  # another publisher came first, so merge again
                raise
    raise BuildError("others keep changing the repository. Try again")


def _card(repo: str, entries: list[IndexEntry]) -> str:
    platforms: dict[str, list[str]] = {}
    for entry in entries:
        machine = entry.machine
        device = machine.get("gpu") or f"CPU with {machine.get('cpu')}"
        platforms.setdefault(f"{machine.get('system')} | {machine.get('torch')} | {device}", []).append(entry.block)
    rows = [f"| {where} | {', '.join(sorted(set(blocks)))} | {len(blocks)} |\n" for where, blocks in platforms.items()]
    return f"""---\ntags: [quickstep, aoti, comfyui]\n---\n{_CARD_MARK}\n# {repo}

Compiled blocks for the ComfyUI node "Load AOTI Blocks". They hold no weights.
They are native code, so Quickstep loads them only after `quickstep trust` has named this repository.

| System | torch | Device | Blocks | Packages |\n|---|---|---|---|---|\n{"".join(rows)}"""
