"""One run's packages: from a repository, else from the cache, else from a build that it waits for or not."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..blocks.arguments import Call
from ..blocks.block import Block
from ..blocks.host import Host
from ..building.builder import WORKER_BYTES
from ..building.packages import Package, Request
from ..devices import device_for
from ..hub.repository import Repository
from ..hub.spaces.foreign import ForeignFinder
from ..settings import Settings
from ..support.errors import NO_MEMORY, BuildError, TransientBuildError
from ..support.tasks import Poll, Task
from ..tracing.guards import SharedWatches
from ..tracing.trace import Trace
from .catalogue import Catalogue, Match
from .memory import Memory
from .plan import AnyPackage
from .progress import Progress
from .status import STATUS
from .tally import Tally

#: A generous guess at a block's working memory, as a multiple of its inputs. Wan's is 11.
_WORKING_MEMORY = 16

Supplied = AnyPackage | Task[Package]


@dataclass(frozen=True)
class Need:
    path: str
    block: Block
    call: Call
    match: Match
    trace: Trace

    @property
    def is_on_card(self) -> bool:
        return device_for(self.call.device).is_card

    @property
    def card_bytes(self) -> int:
        """What a worker may take on the card, where it tunes kernels on buffers of the call's own sizes."""
        return WORKER_BYTES + _WORKING_MEMORY * sum(tensor.nbytes for tensor in self.call.tensors)


class Supply:
    def __init__(
        self, host: Host, settings: Settings, catalogue: Catalogue, memory: Memory, progress: Progress, tally: Tally
    ) -> None:
        self.host, self.settings, self.catalogue, self.memory = host, settings, catalogue, memory
        self.progress, self.tally, self._builder = progress, tally, catalogue.packages.builder
        self._transient_errors: dict[str, str] = {}
        self._watches: SharedWatches = {}
        #: Asked before a build is waited for. True means that the run goes on without it, and will be repeated.
        self.may_put_off: Callable[[], bool] = lambda: False
        catalogue.new_run()
        for repository in settings.repositories:
            repository.new_run()

    def close(self) -> None:
        if not self.settings.background:
            self.progress.cancel()
        self.progress.expect_no_more()
        if torch.cuda.is_initialized():  # a waiting worker holds memory that the VAE is about to need
            self._builder.stop(only_idle=True)
        self._builder.resume(self)

    def leave_the_card(self) -> None:
        """Keep workers off the card until the run ends, or waits for one."""
        self._builder.pause(self)

    def match(self, block: Block, call: Call) -> Match | None:
        return self.catalogue.match(block, call, self.host, self._watches)

    def order(self, need: Need) -> None:
        with contextlib.suppress(BuildError):
            self._get(need)

    def get(self, need: Need, meanwhile: Callable[[], None]) -> Supplied:
        """Returns a build that is under way only if builds run in the background, or it was put off."""
        try:
            return self._awaited(need, meanwhile)
        finally:
            is_sharing = need.is_on_card and (self._builder.has_workers or self.progress.is_building)
            if is_sharing and not self._has_room(need):
                self.leave_the_card()

    def _has_room(self, need: Need) -> bool:
        return not need.is_on_card or self.host.memory.has_room(WORKER_BYTES + need.card_bytes, need.call.device)

    def _awaited(self, need: Need, meanwhile: Callable[[], None]) -> Supplied:
        while True:
            try:
                if not isinstance(supplied := self._get(need), Task) or self.settings.background:
                    return supplied
            except TransientBuildError as error:
                # The host may free some memory. If that isn't enough, later runs go without the build.
                may_ask = not (self.settings.background or need.is_on_card)  # a card has been cleared already
                shortage = torch.OutOfMemoryError(f"Quickstep: {error}. Run it again.")
                may_ask = may_ask and self.host.user.must_propagate(shortage)
                if may_ask and NO_MEMORY.search(str(error)) and not self.catalogue.ran_short_before("build"):
                    raise shortage from None
                raise
            try:
                self._builder.resume()
                if self._has_room(need) and self.may_put_off():
                    return supplied
                meanwhile()
                if need.is_on_card:
                    self.host.memory.make_room(need.card_bytes, need.call.device)
                self.progress.wait()  # for all: the step needs them anyway, and blocks time best on a quiet machine
            except BaseException:
                self.progress.cancel()
                raise

    def _get(self, need: Need) -> Supplied:
        trace, match, kind = need.trace, need.match, self.host.blocks.kind(need.block.module)
        example = trace.example if match.broken_assumptions else match.shapes
        is_shared = self.host.blocks.allows_own_operators and not need.is_on_card
        program = trace.shared_program if is_shared else trace.program
        widths = [weight.shape for weight in need.block.weights]
        chosen = (
            self.settings.backend,
            self.settings.options,
            self.settings.background,
            self.host.blocks.keeps_layout(need.block.module),
            trace.has_patches,
        )
        request = Request(kind, program, [*match.shapes, *widths], [*example, *widths], need.call.device, *chosen)
        reasons = []
        for repository in self.settings.repositories:
            try:
                with self.progress.fetching(repository.address.name) as poll:
                    return self._from_repository(repository, need, request, poll)
            except BuildError as error:
                reasons.append(f"{repository.address.name}: {error}")
            finally:
                if repository.place.caveat:
                    STATUS.note(repository.place.caveat)
        if self.settings.backend is None:
            raise BuildError("; ".join(reasons))
        for reason in reasons:
            STATUS.note(f"Some blocks are compiled here instead of loaded. {reason}.")
        return self._built(request)

    def _from_repository(self, repository: Repository, need: Need, request: Request, poll: Poll) -> Supplied:
        """Our own packages come first: they state their platform, and can be replayed."""
        try:
            return repository.package(request, poll, STATUS)
        except BuildError:
            if (adapter := self.host.blocks.adapter(need.block.module, need.path)) is None:
                raise
            foreign = ForeignFinder(repository, adapter, self.host.memory, self.catalogue.store, self._builder, poll)
            if (name := foreign.file_name()) is None:
                raise
        package = foreign.package(name, need.block, need.call, need.trace, lambda: self.memory.derived.generation)
        if package.tolerance:
            STATUS.note(f"The variant {repository.asked_variant} may change the picture.")
        return package

    def _built(self, request: Request) -> Supplied:
        """After a transient error, the next attempt is left to the next run."""
        if reason := self._transient_errors.get(request.program.digest):
            raise TransientBuildError(reason)
        try:
            supplied = self.catalogue.packages.get(request)
        except TransientBuildError as error:
            self._transient_errors[request.program.digest] = str(error)
            raise
        if isinstance(supplied, Task):
            self.progress.follow(supplied)
        return supplied
