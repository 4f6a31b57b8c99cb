"""Lists and fetches the files of a folder, or of a repository through huggingface_hub."""

import functools
import re
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import filelock

from ..cache.store import Store
from ..support.digests import digest, file_hash
from ..support.errors import BuildError, shortage_in, summary
from ..support.tasks import Task
from .address import Address

#: How long one request may take, apart from the time for its bytes.
PATIENCE_SECONDS = 8.0
_SLOWEST_BYTES_PER_SECOND = 500_000
_RATE_LIMITED = "the Hub is rate-limiting this machine. Wait a few minutes, or set HF_TOKEN"


class Unreachable(BuildError):
    """The Hub gave no answer about the repository, so what is known of it may still be used."""


class Place(Protocol):
    """Where a repository's files lie. Its methods block, and raise BuildError with a reason for the user."""

    #: What the user should know about the listing.
    caveat: str | None = None

    def listing(self) -> dict[str, int]:
        """Return the size in bytes of each file, by its path with forward slashes."""

    def fetch(self, name: str, sha256: str | None = None) -> Path:
        """Return the path of a listed file, with this hash if one is given."""


class Folder(Place):
    """A folder on this machine that is laid out like a repository."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def listing(self) -> dict[str, int]:
        """Return the size in bytes of each file that lies where an index, a config or a package could."""
        if not self._path.is_dir():
            raise BuildError("there is no such folder")
        patterns = ("*.json", "*.pt2", "*/*.pt2", "package/*/*.pt2", "package/submodules/*/*.pt2")
        files = [file for pattern in patterns for file in self._path.glob(pattern) if file.is_file()]
        return {file.relative_to(self._path).as_posix(): file.stat().st_size for file in files}

    def fetch(self, name: str, sha256: str | None = None) -> Path:
        """Return the file's own path, after checking its hash if one is given."""
        return _verified(self._path / name, sha256)


class Hub(Place):
    """A repository on the Hugging Face Hub."""

    def __init__(self, address: Address, store: Store) -> None:
        import huggingface_hub  # takes a moment, which importing the extension must not

        self._hub: Any = huggingface_hub
        self._address = address
        self._store = store
        self.api = self._hub.HfApi(endpoint=self._hub.constants.ENDPOINT, library_name="quickstep")
        self._key = digest([self.api.endpoint, address.identity, address.revision])
        self._state: dict[str, Any] = {}
        self._has_stalled = False

    def listing(self) -> dict[str, int]:
        """Ask the Hub for the size of each file. If it is unreachable, use its last answer and set `caveat`.

        The last answer is kept, because the Hub's own cache can't list a repository or find its branch.
        """
        last = max(self._store.documents("listings", self._key), key=lambda state: state["time"], default=None)
        try:
            self._has_stalled = False
            self._state = self.in_time(self._ask)
            self.caveat = None
        except Unreachable as error:
            if last is None:
                raise Unreachable(f"{error}, and nothing of this repository has been downloaded before") from error
            self.caveat = f"Using what was downloaded of {self._address.name} before, because {error}."
            self._state = last
        return dict(self._state["sizes"])

    def fetch(self, name: str, sha256: str | None = None) -> Path:
        """Download a file of the listed commit, unless a good copy is cached, and return its path.

        `listing` must have been called. Without `sha256`, the Hub's own hash is checked, if it has one. This also
        removes abandoned partial downloads, and stores the listing for use offline.
        """
        where = {"repo_id": self._state["id"], "filename": name, "revision": self._state["commit"]}
        sha256 = sha256 or self._state["hashes"].get(name)
        folder = Path(self._hub.constants.HF_HUB_CACHE, f"models--{self._state['id'].replace('/', '--')}")
        if sha256 and sha256 in name:  # a file that is named by its hash is as good from any earlier commit
            for path in folder.glob(f"snapshots/*/{name}"):
                if file_hash(path) == sha256:
                    return path
        _remove_cut_downloads(folder)
        download = functools.partial(self.api.hf_hub_download, **where)
        size = self._state["sizes"][name]
        with explained():
            path = Path(self.in_time(download, size))
            if path.stat().st_size != size or sha256 not in (None, file_hash(path)):  # the cached copy may be bad
                path = Path(self.in_time(lambda: download(force_download=True), size))
        self._keep_listing()
        return _verified(path, sha256)

    def in_time(self, request: Callable[[], Any], size: int = 0, requests: int = 1) -> Any:
        """Return the result of so many requests that move `size` bytes, or raise Unreachable if they take too long.

        A download that is given up goes on by itself, and a later run finds its file. After one such timeout, each call
        gets only a second, until the next `listing`.
        """
        seconds = 1 if self._has_stalled else requests * PATIENCE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
        task = Task(lambda _: request())
        if not futures.wait([task], seconds).done:
            is_first = not self._has_stalled
            self._has_stalled = True
            raise Unreachable(
                _RATE_LIMITED if is_first and self._is_rate_limited() else "the Hub is too slow to answer"
            )
        return task.result()

    def _is_rate_limited(self) -> bool:
        """Say whether the Hub answers with status 429.

        This makes a request that huggingface_hub does not repeat. It repeats others in silence while they get a 429. No
        answer within a second counts as False.
        """
        question = Task(lambda _: self.api.repo_info(self._address.name, timeout=1))
        return bool(futures.wait([question], 1).done) and _status_code(question.exception()) == 429

    def _keep_listing(self) -> None:
        """Store the current listing for use offline.

        Until a file of this commit has arrived, an earlier listing is the one that works offline.
        """
        self._store.replace_documents("listings", self._key, self._state)

    def _ask(self) -> dict[str, Any]:
        """Return the repository's id and commit, its files' sizes and hashes, and the time.

        Raise BuildError if the repository has moved. Raise it too if the revision is a commit that is not on the main
        branch. Only LFS files have hashes.
        """
        name = self._address.name
        revision = self._address.revision or None
        with explained():
            info = self.api.repo_info(name, revision=revision, timeout=20)
            if revision and re.fullmatch("[0-9a-fA-F]{4,}", revision) and info.sha.startswith(revision.lower()):
                self._require_merged(info.sha)
            files = [f for f in self.api.list_repo_tree(name, revision=info.sha, recursive=True) if hasattr(f, "size")]
        if info.id.lower() != self._address.identity:
            raise BuildError(f"it has moved to {info.id}, which needs trust of its own")
        sizes = {file.path: file.size for file in files}
        hashes = {file.path: file.lfs.sha256 for file in files if file.lfs}
        return {"id": info.id, "commit": info.sha, "sizes": sizes, "hashes": hashes, "time": time.time()}

    def _require_merged(self, commit: str) -> None:
        """Raise BuildError if a commit is not on the main branch."""
        name = self._address.name
        is_head = commit == self.api.repo_info(name).sha
        if not is_head and commit not in [each.commit_id for each in self.api.list_repo_commits(name)]:
            raise BuildError(
                "that commit is not on the main branch, and may be a stranger's pull request. Name a branch or tag"
            )


def download_folder() -> str:
    """Return the folder in which huggingface_hub keeps its downloads."""
    from huggingface_hub import constants

    return str(constants.HF_HUB_CACHE)


@contextmanager
def explained() -> Iterator[None]:
    """Turn huggingface_hub's failures into a BuildError or Unreachable, in the user's words.

    Any other exception in the block is converted too, as a rule to Unreachable.
    """
    from huggingface_hub import constants, errors

    try:
        yield
    except BuildError:
        raise
    except errors.GatedRepoError as error:
        raise BuildError("the repository is gated. Accept its terms on the Hub, and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        reason = "there is no such repository, or it is private. Check its name, and set HF_TOKEN if it is"
        raise BuildError(reason) from error
    except errors.RevisionNotFoundError as error:
        raise BuildError("the repository has no such revision") from error
    except Exception as error:  # its HTTP library, and so the kinds of error, change from release to release
        code = _status_code(error)
        if isinstance(error, MemoryError) or shortage_in(str(error)):
            raise BuildError(f"this machine is short of memory or disk space ({summary(error, 150)})") from error
        if constants.HF_HUB_OFFLINE:
            raise Unreachable("HF_HUB_OFFLINE is set") from error
        if code == 429:
            raise Unreachable(_RATE_LIMITED) from error
        if code in (401, 403):
            raise BuildError("the Hub refused access. Set HF_TOKEN to a token that has it") from error
        raise Unreachable(f"the Hub could not be reached, or broke off ({summary(error, 150)})") from error


def _status_code(error: BaseException | None) -> int | None:
    """Return the HTTP status of an error or of its cause, or None if neither has a response."""
    responses = [getattr(cause, "response", None) for cause in (error, error and error.__cause__)]
    return next((response.status_code for response in responses if response is not None), None)


def _remove_cut_downloads(folder: Path) -> None:
    """Remove the partial files that no download is writing.

    huggingface_hub gives each attempt a new name, and so never clears up after a killed one.
    """
    for file in folder.glob("blobs/*.incomplete"):
        lock = folder.parent / ".locks" / folder.name / f"{file.name.partition('.')[0]}.lock"
        with suppress(OSError), filelock.FileLock(lock, timeout=0):  # a download under way holds it
            file.unlink()


def _verified(path: Path, sha256: str | None) -> Path:
    """Return the path. Raise BuildError if a hash is given and the file has another."""
    if sha256 is not None and file_hash(path) != sha256:
        raise BuildError(f"a package has the wrong hash, so it is damaged or was changed ({path.name[:12]})")
    return path
