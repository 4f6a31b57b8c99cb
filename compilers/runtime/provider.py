"""Provide a run's packages: from a repository, else from the cache, else by a build now or later."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..blocks.arguments import Call
from ..blocks.block import Block
from ..building.builder import WORKER_BYTES
from ..building.packages import BuildRequest, Package
from ..cache.evidence import SHORTAGE, TRANSIENT_FAILURE
from ..devices import device_for
from ..hub.repository import Repository
from ..hub.spaces.foreign import ForeignFinder, foreign_file
from ..support.choices import NO_BACKEND
from ..support.errors import BuildError, TransientBuildError
from ..support.pace import BUILD_SECONDS, Pace, Postponed
from ..support.reasons import Code, Reason
from ..support.tasks import Task
from ..tracing.trace import Trace
from .backlog import BACKLOG
from .catalogue import Match
from .context import RunContext
from .plan import AnyPackage

#: A generous guess at a block's working memory, as a multiple of its inputs. Wan's is 11.
_WORKING_MEMORY = 16

PackageOrBuild = AnyPackage | Task[Package]


@dataclass(frozen=True)
class PackageRequest:
    path: str
    block: Block
    call: Call
    match: Match
    trace: Trace


class PackageProvider:
    """Finds one run's packages, and decides whether the run waits for those that must be built."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._builder = context, context.catalogue.packages.builder
        for repository in context.settings.repositories:
            repository.new_run()

    def close(self) -> None:
        if not self._context.settings.background:
            self._context.progress.cancel()
        self._context.progress.expect_no_more()
        if torch.cuda.is_initialized():  # a waiting worker holds memory that the VAE is about to need
            self._builder.stop(only_idle=True)
        self._builder.resume(self)

    def pause_gpu_workers(self) -> None:
        """Keep workers off the card until the run ends, or waits for one."""
        self._builder.pause(self)

    def pause_gpu_workers_if_short(self, call: Call) -> None:
        if (self._builder.has_workers or self._context.catalogue.packages.is_building) and not self.has_room_for_worker(
            call
        ):
            self.pause_gpu_workers()

    def order(self, need: PackageRequest) -> None:
        with contextlib.suppress(BuildError):
            self.fetch(need, self._context.pace)

    def get(self, need: PackageRequest, before_waiting: Callable[[Task[Package]], None]) -> AnyPackage:
        """Return the loaded package. Raise Postponed where the run does not wait for it.

        `before_waiting` is given a build that the run is about to wait for, and may raise Postponed instead.
        """
        while isinstance(supplied := self._fetch_or_ask_for_memory(need), Task):
            if not self._context.settings.background:
                self._wait(supplied, need.call, before_waiting)
            elif self.has_room_for_worker(need.call) or not BACKLOG.allows(BUILD_SECONDS):
                raise Postponed(supplied.done)
            else:  # a worker doesn't fit beside the model, and the host has long had no idle time for it
                with BACKLOG.spending():
                    self._wait(supplied, need.call, lambda build: None)
        return supplied

    def fetch(self, need: PackageRequest, pace: Pace) -> PackageOrBuild:
        """Return the loaded package, or else its build in a worker."""
        request = self._request(need)
        if not self._context.settings.repositories:
            return self._built(request, pace)
        # A repository that lacks something is asked again now and then. No block goes back to eager for that.
        repositories = [(each.address, each.asked_variant) for each in self._context.settings.repositories]
        in_use = self._context.catalogue.in_use.setdefault(repr((request.name, repositories)), [])
        for package in in_use if self._context.settings.waits_for_nothing else ():
            if package.shape_guards.accept(request.shapes) and package.file.exists():
                return package
        supplied = self._loaded_or_built(need, request, pace)
        if isinstance(supplied, Package) and supplied not in in_use:
            in_use.append(supplied)
        return supplied

    def has_room_for_worker(self, call: Call) -> bool:
        is_on_card = device_for(call.device).is_gpu
        return not is_on_card or self._context.host.memory.has_room(WORKER_BYTES + _worker_gpu_bytes(call), call.device)

    def _fetch_or_ask_for_memory(self, need: PackageRequest) -> PackageOrBuild:
        """Fetch a package. If a build lacks memory, a host that can free some is told so once."""
        try:
            return self.fetch(need, self._context.pace)
        except TransientBuildError as error:
            evidence, shortage = (
                self._context.catalogue.evidence,
                torch.OutOfMemoryError(f"Quickstep: {error}. Run it again."),
            )
            may_ask = not (
                self._context.settings.background or device_for(need.call.device).is_gpu
            )  # a card has been cleared
            may_ask = may_ask and error.code is Code.NO_MEMORY and self._context.host.user.must_propagate(shortage)
            if may_ask and not evidence.get(SHORTAGE, "build"):
                evidence.keep(SHORTAGE, "build", True)
                raise shortage from None
            raise

    def _wait(self, task: Task[Package], call: Call, before_waiting: Callable[[Task[Package]], None]) -> None:
        self._builder.resume()
        try:
            before_waiting(task)
            if device_for(call.device).is_gpu:
                self._context.host.memory.make_room(_worker_gpu_bytes(call), call.device)
            self._context.progress.wait()  # for all: the step needs them anyway, and blocks time best on a quiet machine
        except Postponed:
            raise
        except BaseException:
            self._context.progress.cancel()
            raise

    def _request(self, need: PackageRequest) -> BuildRequest:
        trace, match, blocks, settings = need.trace, need.match, self._context.host.blocks, self._context.settings
        example = trace.example if match.broken_assumptions else match.shapes
        is_shared = blocks.allows_own_operators and not device_for(need.call.device).is_gpu
        program = trace.shared_program if is_shared else trace.program
        widths = [weight.shape for weight in need.block.weights]
        return BuildRequest(
            block=blocks.kind(need.block.module),
            program=program.in_place if blocks.allows_own_operators else program,
            shapes=[*match.shapes, *widths],
            example=[*example, *widths],
            device=need.call.device,
            backend=settings.backend,
            options=settings.options,
            in_background=settings.background,
            keeps_layout=blocks.keeps_layout(need.block.module),
            has_patches=trace.has_patches,
            passes=self._context.host.passes,
            reporter=self._context.report,
        )

    def _loaded_or_built(self, need: PackageRequest, request: BuildRequest, pace: Pace) -> PackageOrBuild:
        lacks = []
        for repository in self._context.settings.repositories:
            try:
                return self._from_repository(repository, need, request, pace)
            except BuildError as error:
                lacks.append(f"{repository.address.name}: {error}")
            finally:
                if repository.place.caveat:
                    self._context.report.remark(Reason(Code.OFFLINE, repository.place.caveat))
        if self._context.settings.backend is None:
            raise BuildError("; ".join(lacks), Code.NOT_LOADED)
        instead = (
            "not in a repository" if self._context.settings.backend == NO_BACKEND else "compiled here instead of loaded"
        )
        for lack in lacks:
            text = f"Some blocks are {instead}. {lack}."
            self._context.report.remark(Reason(Code.NOT_IN_REPOSITORY, text))
        return self._built(request, pace)

    def _from_repository(
        self, repository: Repository, need: PackageRequest, request: BuildRequest, pace: Pace
    ) -> PackageOrBuild:
        """Load a block's package. Our own come first: they state their platform, and can be replayed."""
        name, adapter = repository.address.name, self._context.host.blocks.adapter(need.block.module, need.path)
        with self._context.progress.fetching(name, pace.poll) as poll:
            try:
                return repository.package(request, poll, pace)
            except BuildError:
                if adapter is None or (file := foreign_file(repository, adapter, poll)) is None:
                    raise
        if need.call.tensors[0].is_meta:  # another tool's package is fitted to a live call, so that call waits for it
            raise NeedsLiveCall
        with self._context.progress.fetching(name, self._context.host.user.poll) as poll:
            foreign = ForeignFinder(
                repository, adapter, self._context.host.memory, self._context.catalogue.evidence, self._builder, poll
            )
            package = foreign.package(
                file, need.block, need.call, need.trace, lambda: self._context.memory.prepacked.generation
            )
        if package.tolerance:
            self._context.report.remark(
                Reason(Code.LOSSY, f"The variant {repository.asked_variant} may change the picture.")
            )
        return package

    def _built(self, request: BuildRequest, pace: Pace) -> PackageOrBuild:
        """Find or build a package here. After a transient error, the next attempt is left to the next run."""
        evidence = self._context.catalogue.evidence
        if reason := evidence.get(TRANSIENT_FAILURE, request.program.digest, self):
            raise TransientBuildError.of(reason)
        try:
            supplied = self._context.catalogue.packages.get(request, pace)
        except TransientBuildError as error:
            evidence.keep(TRANSIENT_FAILURE, request.program.digest, error.reason, self)
            raise
        if isinstance(supplied, Task):
            self._context.progress.follow(supplied)
        return supplied


class NeedsLiveCall(Exception):
    """The package can't be prepared from a call without its data."""


def _worker_gpu_bytes(call: Call) -> int:
    """Return what a worker may take on the card, where it tunes kernels on buffers of the call's own sizes."""
    return WORKER_BYTES + _WORKING_MEMORY * sum(tensor.nbytes for tensor in call.tensors)
