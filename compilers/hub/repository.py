"""A trusted repository or folder, as a source of packages. Nothing is fetched until a block needs it."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..backends import BACKENDS, pt2
from ..building.packages import OUTDATED, BuildRequest, Package
from ..cache.store import Store
from ..devices import device_for
from ..support.environment import cache_folder
from ..support.errors import BuildError, UserError, summary
from ..support.pace import Pace
from ..support.privacy import keep_private
from ..support.tasks import Poll, Task
from . import index
from .address import Address
from .places import Folder, Hub, Place
from .trust import require_trust

T = TypeVar("T")

#: How long a failure, or the lack of a package, stands before the Hub is asked again.
RETRY_SECONDS = 60.0
#: Names the unnamed variant, and allows it to be quantised.
LOSSY = "lossy"
_VARIANT = re.compile(r"quickstep\.([^/]+)\.json|[^/.]+\.([^/]+)/package\.pt2")
_REPUBLISH = "Its owner must build and publish them again"
_loaded: dict[Any, Package] = {}


def clean_variant(variant: str) -> str:
    keep_private(variant.strip())
    if not re.fullmatch(r"[\w.-]{0,64}", variant := variant.strip(), re.ASCII):
        raise UserError(f"{variant[:80]!r} is not a variant's name, which has only letters, digits, dots and dashes.")
    return variant


class Repository:
    def __init__(self, address: Address, variant: str = "", is_vouched_for: bool = False) -> None:
        self.address, self.asked_variant, self._is_vouched_for = address, clean_variant(variant), is_vouched_for
        self.require_trust()
        self.place: Place = Folder(Path(address.name)) if address.is_folder else Hub(address, Store(cache_folder()))
        self._results: dict[Any, Any] = {}
        self._requests: dict[str, Task[Any]] = {}
        self._opened = time.monotonic()

    def __reduce__(self) -> Any:
        return Repository, (self.address, self.asked_variant, self._is_vouched_for)

    def require_trust(self) -> None:
        if not self._is_vouched_for:
            require_trust(self.address)

    def new_run(self) -> None:
        """If anything was lacking last time, look again, since a fleet may be filling the repository."""
        self.require_trust()
        has_failed = any(isinstance(result, BuildError) for result in self._results.values())
        if has_failed and (self.address.is_folder or time.monotonic() - self._opened > RETRY_SECONDS):
            # What has been loaded is keyed by its hash, and stays.
            kept = {key: result for key, result in self._results.items() if type(key) is tuple}
            self._results = {key: result for key, result in kept.items() if not isinstance(result, BuildError)}
            self._opened = time.monotonic()

    def listing(self, poll: Poll) -> dict[str, int]:
        return self._requested("listing", self.place.listing, poll)

    def variant(self, poll: Poll) -> str:
        """Return the variant as the repository spells it."""
        names = {match[1] or match[2] for match in map(_VARIANT.fullmatch, self.listing(poll)) if match}
        spellings = {"": "", LOSSY: ""} | {name.lower(): name for name in names}
        if (variant := spellings.get(self.asked_variant.lower())) is None:
            others = f"It has {', '.join(sorted(names))}" if names else "Leave the variant empty"
            raise self.lacking(f"there is no variant {self.asked_variant}. {others}")
        return variant

    def fetch(self, name: str, most: int, poll: Poll, sha256: str | None = None) -> Path:
        if (size := self.listing(poll).get(name)) is None:
            raise self.lacking(f"the file {name} is missing")
        if size > most:
            raise BuildError(f"{name} has {size >> 20} MiB, which is past the limit of {most >> 20} MiB")
        return self._requested(name, lambda: self.place.fetch(name, sha256), poll)

    def entries(self, poll: Poll) -> list[index.IndexEntry]:
        if (name := index.index_name(self.variant(poll))) not in self.listing(poll):
            return []
        return self.once("index", lambda: index.read_index(self.fetch(name, index.MAX_BYTES, poll).read_bytes()))

    def package(self, request: BuildRequest, poll: Poll, pace: Pace) -> Package:
        """Return a loaded package that Quickstep built, after every check."""
        revisions = [each.names(BACKENDS["aoti"]) for each in request.acceptable]
        names, outdated = [each[-1] for each in revisions], [name for each in revisions for name in each[:-1]]
        entries, mismatch = self.entries(poll), device_for(request.device).mismatch
        fitting = [entry for entry in entries if mismatch(entry.machine) is None]
        if entries and not fitting:
            closest = max(entries, key=lambda entry: entry.machine.get("device") == request.device.type)
            raise self.lacking(f"its packages are for other machines. One {mismatch(closest.machine)}")
        # A package is right with or without a patch, whichever it was built for. The one that was meant is faster.
        sparing = request.options | dict(BACKENDS["aoti"].without_buffer_reuse)
        ours = [entry for entry in fitting if entry.program in names and entry.options in (request.options, sparing)]
        ours.sort(
            key=lambda entry: (entry.options != request.options_for(BACKENDS["aoti"]), names.index(entry.program))
        )
        if not ours:
            if any(entry.program in outdated for entry in fitting):
                raise self.lacking(f"its packages for this block are passed over, because {OUTDATED}. {_REPUBLISH}")
            raise self.lacking(f"it has no package for this block{_difference(request, fitting)}")
        if (entry := next((e for e in ours if e.shape_guards.accept(request.shapes)), None)) is None:
            raise self.lacking("its package does not accept these sizes")
        file = self.fetch(entry.file, pt2.MAX_BYTES, poll, entry.sha256)
        if (key := (entry.sha256, request.device)) not in _loaded:
            details = entry.shape_guards, entry.recipes, entry.options == sparing, entry.writes_in_place
            package = Package(BACKENDS["aoti"], file, request.device, *details)
            self.once(key, lambda: package.load(request.reporter, pace))
            _loaded[key] = package
        return _loaded[key]

    def lacking(self, reason: str) -> BuildError:
        self._results["lacking"] = BuildError(reason)
        return BuildError(summary(reason, 500))  # it quotes the repository

    def _requested(self, key: str, request: Callable[[], T], poll: Poll) -> T:
        """Wait for the place's answer. If `poll` ends the wait, the request goes on, and a later call takes it up."""

        def answer() -> T:
            if self.address.is_folder and not key.endswith(".pt2"):  # a folder's small files are no wait
                return request()
            task = self._requests.get(key) or self._requests.setdefault(key, Task(lambda _: request()))
            task.wait(poll)
            self._requests.pop(key, None)
            return task.result()  # type: ignore[no-any-return]

        return self.once(key, answer)

    def once(self, key: Any, work: Callable[[], T]) -> T:
        """Remember a result, or the failure to get it."""
        if key not in self._results:
            try:
                self._results[key] = work()
            except BuildError as error:
                self._results[key] = BuildError(str(error))
            except OSError as error:
                self._results[key] = BuildError(f"a file could not be read or written ({summary(error)})")
        if isinstance(result := self._results[key], BuildError):
            raise BuildError(str(result))
        return result  # type: ignore[no-any-return]


def _difference(request: BuildRequest, entries: list[index.IndexEntry]) -> str:
    """Say how a repository's packages can differ from the one that is needed. An index holds only their digests."""
    if not (blocks := sorted({entry.block for entry in entries})):
        return ""
    if request.block not in blocks:
        return f". Its packages ({', '.join(blocks)[:200]}) are for another model"
    if any(name == "quickstep.call_out.default" for name, *_ in request.program.steps):
        return (
            ". Here a part of the block runs outside its package, as attention does under the attention setting or an "
            "override. Publish from a run with the same choice, and the same precision and version of the model's code"
        )
    return (
        ". Its packages for this class were made for other arguments, such as with or without a mask, or for another "
        "width, precision or version of the model's code"
    )
