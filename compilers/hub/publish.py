"""Upload chosen AOTI packages of the cache."""

import hashlib
import threading
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from ..backends import pt2
from ..cache.manifest import Description, Manifest
from ..cache.store import Store, write_whole
from ..support.digests import as_document, digest
from ..support.environment import variable
from ..support.errors import BuildError, UserError
from ..support.reporter import counted, log
from .address import Address, parse_address
from .index import IndexEntry, index_name, read_index, write_index
from .places import Hub, explained
from .repository import clean_variant

_CARD_MARK = "<!-- Quickstep rewrites this card. Remove this line to keep your own. -->"
#: How often a commit is tried while other publishers get in first.
_ATTEMPTS = 8
#: For the time limit: about how many requests publishing makes.
_REQUESTS = 10
#: For the time limit: how much slower than a download an upload may be.
_UPLOAD_SLOWNESS = 10


class CachedPackage(NamedTuple):
    """A package's manifest and its file in the cache."""

    manifest: Manifest
    file: Path


def cached_packages(store: Store, programs: Container[str] | None = None) -> list[CachedPackage]:
    """Return the cache's undamaged AOTI packages of the named programs. None means all programs."""
    found = []
    for key in store.keys("packages"):
        for manifest in store.documents("packages", key, Manifest.read):
            is_wanted = manifest.backend == "aoti" and (programs is None or manifest.program in programs)
            if not is_wanted:
                continue
            if file := store.file("packages", key, manifest.file):
                found.append(CachedPackage(manifest, file))
    return found


def publish(
    address: Address, store: Store, packages: Sequence[CachedPackage], variant: str = "", private: bool = True
) -> int:
    """Add those of the packages that the repository or folder lacks, and return how many that was.

    Raise UserError if that fails. `private` applies only to a repository that has to be created. C++ sources are left
    out, and README.md is rewritten unless it is the owner's own.
    """
    name = index_name(clean_variant(variant))
    try:
        if address.is_folder:
            return _publish_to_folder(Path(address.name), name, packages)
        hub = Hub(address, store)
        size = sum(package.file.stat().st_size for package in packages)
        with explained():
            count: int = hub.in_time(
                lambda: _publish_to_hub(hub.api, address, name, packages, private), _UPLOAD_SLOWNESS * size, _REQUESTS
            )
            return count
    except (BuildError, OSError) as error:
        raise UserError(f"Could not publish to {address.name}: {error}.") from error


class Publisher:
    """Sends what this process builds to the repository that QUICKSTEP_PUBLISH names. Sampling doesn't wait for it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        #: After a failure, these go along with the next build.
        self._unsent: list[CachedPackage] = []

    def add(self, manifest: Manifest, file: Path) -> None:
        """Start publishing a package on another thread, if QUICKSTEP_PUBLISH is set.

        The process does not exit until that thread is done.
        """
        if target := variable("QUICKSTEP_PUBLISH"):
            work = (target, CachedPackage(manifest, file))
            threading.Thread(target=self._send, args=work, name="quickstep-publish", daemon=False).start()

    def _send(self, target: str, package: CachedPackage) -> None:
        """Publish this package and any that failed before. A failure becomes a note to the user."""
        with self._lock:
            self._unsent = [each for each in (*self._unsent, package) if each.file.exists()]
            try:
                if count := publish(parse_address(target), self._store, self._unsent):
                    log.info("Quickstep: published %s to %s", counted(count, "package"), target)
                self._unsent = []
            except UserError as error:
                self._store.reporter.note(str(error))


def _additions(
    name: str, packages: Sequence[CachedPackage], fetch: Callable[[str], Path | None], repo: str
) -> dict[str, bytes]:
    """Return the files to write, by path: new packages, the model card, and last the index `name`.

    The result is empty if no package is new. `fetch` returns a file of the repository, or None if there is none.

    Two machines that built the same block make different bytes, so compare what the packages are for.
    """
    index, readme = (None if file is None else file.read_bytes() for file in map(fetch, (name, "README.md")))
    entries = [] if index is None else read_index(index)
    present = set(map(_purpose, entries))
    new: list[IndexEntry] = []
    files: dict[str, bytes] = {}
    for manifest, file in packages:
        if _purpose(manifest) not in present:
            present.add(_purpose(manifest))
            content = pt2.without_sources(file)
            entry = IndexEntry.of(manifest, hashlib.sha256(content).hexdigest())
            new.append(entry)
            files[entry.file] = content
    if not new:
        return {}
    if readme is None or _CARD_MARK.encode() in readme:
        files["README.md"] = _model_card(repo, entries + new).encode()
    return files | {name: write_index(new, onto=index)}


def _purpose(package: Description) -> str:
    """Return a digest of what a package is for: its program, machine, options and shape guards."""
    settings = [sorted(package.machine.items()), sorted(package.options.items())]
    return digest([package.program, *settings, as_document(package.shape_guards)])


def _count_packages(files: dict[str, bytes]) -> int:
    """Return how many of the files are packages, going by the suffix `.pt2`."""
    return sum(path.endswith(".pt2") for path in files)


def _publish_to_folder(folder: Path, name: str, packages: Sequence[CachedPackage]) -> int:
    """Add the packages that a folder's index `name` lacks, under a lock, and return how many that was."""
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"):
        files = _additions(
            name, packages, lambda file: folder / file if (folder / file).exists() else None, folder.name
        )
        for path, content in files.items():  # the index comes last
            write_whole(folder / path, content)
    return _count_packages(files)


def _publish_to_hub(api: Any, address: Address, name: str, packages: Sequence[CachedPackage], private: bool) -> int:
    """Add the packages that a repository's index `name` lacks, in one commit, and return how many that was.

    The repository is created if need be. Raise BuildError if other publishers keep getting in first.
    """
    from huggingface_hub import CommitOperationAdd
    from huggingface_hub.errors import HfHubHTTPError

    repo = address.name
    branch = address.revision or None
    api.create_repo(repo, private=private, exist_ok=True)
    for _ in range(_ATTEMPTS):
        parent = api.repo_info(repo, revision=branch).sha
        present = {entry.path for entry in api.list_repo_tree(repo, revision=parent)} & {name, "README.md"}
        fetched = {file: Path(api.hf_hub_download(repo, file, revision=parent)) for file in present}
        files = _additions(name, packages, fetched.get, repo)
        count = _count_packages(files)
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


def _model_card(repo: str, entries: list[IndexEntry]) -> str:
    """Return the text of a repository's README.md, which lists its blocks by platform.

    It covers only `entries`, and so not the repository's other variants.
    """
    platforms: dict[str, list[str]] = {}
    for entry in entries:
        machine = entry.machine
        device = machine.get("gpu") or f"CPU with {machine.get('cpu')}"
        platform = f"{machine.get('system')} | {machine.get('torch')} | {device}"
        platforms.setdefault(platform, []).append(entry.block)
    rows = [f"| {where} | {', '.join(sorted(set(blocks)))} | {len(blocks)} |\n" for where, blocks in platforms.items()]
    return f"""---\ntags: [quickstep, aoti, comfyui]\n---\n{_CARD_MARK}\n# {repo}

Compiled blocks for the ComfyUI node "Load AOTI Blocks". They hold no weights.
They are native code, so Quickstep loads them only after `quickstep trust` has named this repository.

| System | torch | Device | Blocks | Packages |\n|---|---|---|---|---|\n{"".join(rows)}"""
