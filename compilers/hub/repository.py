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
#: The packages that this process has loaded from any repository, by hash and device.
_loaded: dict[Any, Package] = {}


def clean_variant(variant: str) -> str:
    """Return a variant's name without surrounding spaces, and hide it from diagnostics. Raise UserError if invalid.

    "" is the unnamed variant. A name has at most 64 ASCII letters, digits, dots, underscores and hyphens.
    """
    variant = variant.strip()
    keep_private(variant)
    if not re.fullmatch(r"[\w.-]{0,64}", variant, re.ASCII):
        raise UserError(f"{variant[:80]!r} is not a variant's name, which has only letters, digits, and . _ or -.")
    return variant


class Repository:
    """One variant of a trusted repository or folder. It remembers each answer and each failure.

    With `is_vouched_for`, the caller trusts it and the trust list is not asked. Methods that take a `poll` call it
    while they wait, and raise BuildError if the repository can't supply what they ask for.
    """

    def __init__(self, address: Address, variant: str = "", is_vouched_for: bool = False) -> None:
        self.asked_variant = clean_variant(variant)
        self.address = address
        self._is_vouched_for = is_vouched_for
        self.require_trust()
        self.place: Place = Folder(Path(address.name)) if address.is_folder else Hub(address, Store(cache_folder()))
        self._results: dict[Any, Any] = {}
        self._requests: dict[str, Task[Any]] = {}
        self._opened = time.monotonic()

    def __reduce__(self) -> Any:
        return Repository, (self.address, self.asked_variant, self._is_vouched_for)

    def require_trust(self) -> None:
        """Raise UntrustedError unless the repository is vouched for or on the trust list."""
        if not self._is_vouched_for:
            require_trust(self.address)

    def new_run(self) -> None:
        """Check the trust again, and forget earlier answers if anything was lacking.

        A fleet may be filling the repository. The Hub is asked again only after `RETRY_SECONDS`.
        """
        self.require_trust()
        has_failed = any(isinstance(result, BuildError) for result in self._results.values())
        if has_failed and (self.address.is_folder or time.monotonic() - self._opened > RETRY_SECONDS):
            # What has been loaded is keyed by its hash, and stays.
            kept = {key: result for key, result in self._results.items() if type(key) is tuple}
            self._results = {key: result for key, result in kept.items() if not isinstance(result, BuildError)}
            self._opened = time.monotonic()

    def listing(self, poll: Poll) -> dict[str, int]:
        """Return the size in bytes of each file, by its path in the repository. The answer is remembered."""
        return self._requested("listing", self.place.listing, poll)

    def variant(self, poll: Poll) -> str:
        """Return the variant as the repository spells it, or "" for the unnamed one.

        Case is ignored. "lossy" means the unnamed one, unless the repository has a variant of that name.
        """
        names = {match[1] or match[2] for match in map(_VARIANT.fullmatch, self.listing(poll)) if match}
        spellings = {"": "", LOSSY: ""} | {name.lower(): name for name in names}
        variant = spellings.get(self.asked_variant.lower())
        if variant is None:
            others = f"It has {', '.join(sorted(names))}" if names else "Leave the variant empty"
            raise self.lacking(f"there is no variant {self.asked_variant}. {others}")
        return variant

    def fetch(self, name: str, most: int, poll: Poll, sha256: str | None = None) -> Path:
        """Return the local path of a file, which may have `most` bytes and must have the hash, if one is given.

        It is downloaded if need be. The result is remembered by name, so only the first call checks the hash.
        """
        size = self.listing(poll).get(name)
        if size is None:
            raise self.lacking(f"the file {name} is missing")
        if size > most:
            raise BuildError(f"{name} has {size >> 20} MiB, which is past the limit of {most >> 20} MiB")
        return self._requested(name, lambda: self.place.fetch(name, sha256), poll)

    def entries(self, poll: Poll) -> list[index.IndexEntry]:
        """Return the entries of the variant's index, or none if it has no index."""
        name = index.index_name(self.variant(poll))
        if name not in self.listing(poll):
            return []
        return self.once("index", lambda: index.read_index(self.fetch(name, index.MAX_BYTES, poll).read_bytes()))

    def package(self, request: BuildRequest, poll: Poll, pace: Pace) -> Package:
        """Return the loaded package for a request, from those that Quickstep built. Raise BuildError if none fits.

        It may be downloaded, and stays loaded until the process ends. One that was built with or without buffer reuse,
        or that works on copies of its inputs, serves if the exact one is lacking.
        """
        aoti = BACKENDS["aoti"]
        revisions = [each.names(aoti) for each in request.acceptable]
        names = [each[-1] for each in revisions]
        outdated = [name for each in revisions for name in each[:-1]]
        entries = self.entries(poll)
        mismatch = device_for(request.device).mismatch
        fitting = [entry for entry in entries if mismatch(entry.machine) is None]
        if entries and not fitting:
            closest = max(entries, key=lambda entry: entry.machine.get("device") == request.device.type)
            raise self.lacking(f"its packages are for other machines. One {mismatch(closest.machine)}")
        # A package is right with or without a patch, whichever it was built for. The one that was meant is faster.
        sparing = request.options | dict(aoti.without_buffer_reuse)
        ours = [entry for entry in fitting if entry.program in names and entry.options in (request.options, sparing)]
        ours.sort(key=lambda entry: (entry.options != request.options_for(aoti), names.index(entry.program)))
        if not ours:
            if any(entry.program in outdated for entry in fitting):
                raise self.lacking(f"its packages for this block are passed over, because {OUTDATED}. {_REPUBLISH}")
            raise self.lacking(f"it has no package for this block{_difference(request, fitting)}")
        entry = next((each for each in ours if each.shape_guards.accept(request.shapes)), None)
        if entry is None:
            raise self.lacking("its package does not accept these sizes")
        file = self.fetch(entry.file, pt2.MAX_BYTES, poll, entry.sha256)
        key = (entry.sha256, request.device)
        if key not in _loaded:
            package = Package(
                aoti,
                file,
                request.device,
                entry.shape_guards,
                entry.recipes,
                spares_buffers=entry.options == sparing,
                writes_in_place=entry.writes_in_place,
            )
            self.once(key, lambda: package.load(request.reporter, pace))
            _loaded[key] = package
        return _loaded[key]

    def lacking(self, reason: str) -> BuildError:
        """Record that something is lacking, so that `new_run` looks again, and return the error to raise."""
        self._results["lacking"] = BuildError(reason)
        return BuildError(summary(reason, 500))  # it quotes the repository

    def _requested(self, key: str, request: Callable[[], T], poll: Poll) -> T:
        """Return the remembered answer to a request of the place, or else make the request and wait.

        If `poll` ends the wait, the request goes on, and a later call takes it up.
        """

        def answer() -> T:
            """Wait for the request, which is started unless it is under way."""
            if self.address.is_folder and not key.endswith(".pt2"):  # a folder's small files are no wait
                return request()
            task = self._requests.get(key) or self._requests.setdefault(key, Task(lambda _: request()))
            task.wait(poll)
            self._requests.pop(key, None)
            return task.result()  # type: ignore[no-any-return]

        return self.once(key, answer)

    def once(self, key: Any, work: Callable[[], T]) -> T:
        """Return the result of `work`, which runs only if nothing is remembered under `key`.

        A BuildError or OSError is remembered too, and raised as a BuildError each time. `new_run` may forget it, and
        any result whose key is no tuple.
        """
        if key not in self._results:
            try:
                self._results[key] = work()
            except BuildError as error:
                self._results[key] = BuildError(str(error))
            except OSError as error:
                self._results[key] = BuildError(f"a file could not be read or written ({summary(error)})")
        result = self._results[key]
        if isinstance(result, BuildError):
            raise BuildError(str(result))
        return result  # type: ignore[no-any-return]


def _difference(request: BuildRequest, entries: list[index.IndexEntry]) -> str:
    """Say how a repository's packages can differ from the one that is needed. An index holds only their digests.

    The text starts with ". ", to follow a sentence. It is "" if there are no entries.
    """
    blocks = sorted({entry.block for entry in entries})
    if not blocks:
        return ""
    if request.block not in blocks:
        return f". Its packages ({', '.join(blocks)[:200]}) are for another model"
    if any(step.op == "quickstep.call_out.default" for step in request.program.steps):
        return (
            ". Here a part of the block runs outside its package, as attention does under the attention setting or an "
            "override. Publish from a run with the same choice, and the same precision and version of the model's code"
        )
    return (
        ". Its packages for this class were made for other arguments, such as with or without a mask, or for another "
        "width, precision or version of the model's code"
    )
