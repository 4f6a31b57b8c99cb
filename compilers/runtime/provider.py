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
    """A traced call that needs a package. `path` is the block's place in the model."""

    path: str
    block: Block
    call: Call
    match: Match
    trace: Trace


class PackageProvider:
    """Finds one run's packages, and decides whether the run waits for those that must be built."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._builder = context.catalogue.packages.builder
        for repository in context.settings.repositories:
            repository.new_run()

    def close(self) -> None:
        """End the run's use of the workers. Its builds are cancelled, unless it builds in the background.

        If CUDA is in use, idle workers are stopped. This run's pause of the workers is lifted.
        """
        progress = self._context.progress
        if not self._context.settings.background:
            progress.cancel()
        progress.expect_no_more()
        if torch.cuda.is_initialized():  # a waiting worker holds memory that the VAE is about to need
            self._builder.stop(only_idle=True)
        self._builder.resume(self)

    def pause_gpu_workers(self) -> None:
        """Keep workers off the GPU until the run ends, or waits for one."""
        self._builder.pause(self)

    def pause_gpu_workers_if_short(self, call: Call) -> None:
        """Pause the workers, if there are any or a build is under way, and the GPU has no room for one."""
        is_active = self._builder.has_workers or self._context.catalogue.packages.is_building
        if is_active and not self.has_room_for_worker(call):
            self.pause_gpu_workers()

    def order(self, need: PackageRequest) -> None:
        """Start a package's build, or load it, without waiting for a worker. A BuildError is ignored.

        The run's pace may still raise Postponed.
        """
        with contextlib.suppress(BuildError):
            self.fetch(need, self._context.pace)

    def get(self, need: PackageRequest, before_waiting: Callable[[Task[Package]], None]) -> AnyPackage:
        """Return the loaded package. Raise Postponed where the run does not wait for it.

        `before_waiting` is given a build that the run is about to wait for, and may raise Postponed instead. Raise
        BuildError if there can be no package, or once `torch.OutOfMemoryError` if a CPU build lacks RAM that the host
        can free.
        """
        while True:
            supplied = self._fetch_or_ask_for_memory(need)
            if not isinstance(supplied, Task):
                return supplied
            if not self._context.settings.background:
                self._wait(supplied, need.call, before_waiting)
            elif self.has_room_for_worker(need.call) or not BACKLOG.allows(BUILD_SECONDS):
                raise Postponed(supplied.done)
            else:  # a worker doesn't fit beside the model, and the host has long had no idle time for it
                with BACKLOG.spending():
                    self._wait(supplied, need.call, lambda build: None)

    def fetch(self, need: PackageRequest, pace: Pace) -> PackageOrBuild:
        """Return the loaded package, or else its build in a worker. Raise BuildError if there can be neither.

        Raise Postponed if `pace` leaves the work for later, and NeedsLiveCall if a call without data finds only another
        tool's package.
        """
        settings, catalogue = self._context.settings, self._context.catalogue
        request = self._request(need)
        if not settings.repositories:
            return self._built(request, pace)
        # A repository that lacks something is asked again now and then. No block goes back to eager for that.
        repositories = [(each.address, each.asked_variant) for each in settings.repositories]
        in_use = catalogue.in_use.setdefault(repr((request.name, repositories)), [])
        if settings.waits_for_nothing:
            for package in in_use:
                if package.shape_guards.accept(request.shapes) and package.file.exists():
                    return package
        supplied = self._loaded_or_built(need, request, pace)
        if isinstance(supplied, Package) and supplied not in in_use:
            in_use.append(supplied)
        return supplied

    def has_room_for_worker(self, call: Call) -> bool:
        """Say whether a worker fits on the call's GPU beside the model. Without a GPU it always does."""
        if not device_for(call.device).is_gpu:
            return True
        return self._context.host.memory.has_room(WORKER_BYTES + _worker_gpu_bytes(call), call.device)

    def _fetch_or_ask_for_memory(self, need: PackageRequest) -> PackageOrBuild:
        """Return what `fetch` does, at the run's pace.

        If a build lacks memory, a host that can free some is told so once, by `torch.OutOfMemoryError`.
        """
        context = self._context
        try:
            return self.fetch(need, context.pace)
        except TransientBuildError as error:
            evidence = context.catalogue.evidence
            shortage = torch.OutOfMemoryError(f"Quickstep: {error}. Run it again.")
            may_ask = (
                not context.settings.background
                and not device_for(need.call.device).is_gpu  # a GPU has been cleared
                and error.code is Code.NO_MEMORY
                and context.host.user.must_propagate(shortage)
            )
            if may_ask and not evidence.get(SHORTAGE, "build"):
                evidence.keep(SHORTAGE, "build", True)
                raise shortage from None
            raise

    def _wait(self, task: Task[Package], call: Call, before_waiting: Callable[[Task[Package]], None]) -> None:
        """Wait for all the run's builds, after making room on the GPU. Any error but Postponed cancels them.

        All paused workers are resumed first. `task` is only passed to `before_waiting`.
        """
        host, progress = self._context.host, self._context.progress
        self._builder.resume()
        try:
            before_waiting(task)
            if device_for(call.device).is_gpu:
                host.memory.make_room(_worker_gpu_bytes(call), call.device)
            progress.wait()  # for all: the step needs them anyway, and blocks time best on a quiet machine
        except Postponed:
            raise
        except BaseException:
            progress.cancel()
            raise

    def _request(self, need: PackageRequest) -> BuildRequest:
        """Return the build request for a traced call, with the run's settings."""
        context = self._context
        blocks, settings = context.host.blocks, context.settings
        trace, match = need.trace, need.match
        example = trace.example if match.broken_assumptions else match.shapes
        is_shared = blocks.allows_own_operators and not device_for(need.call.device).is_gpu
        program = trace.shared_program if is_shared else trace.program
        weight_shapes = [weight.shape for weight in need.block.weights]
        return BuildRequest(
            block=blocks.kind(need.block.module),
            program=program.in_place if blocks.allows_own_operators else program,
            shapes=[*match.shapes, *weight_shapes],
            example=[*example, *weight_shapes],
            device=need.call.device,
            backend=settings.backend,
            options=settings.options,
            in_background=settings.background,
            keeps_layout=blocks.keeps_layout(need.block.module),
            has_patches=trace.has_patches,
            passes=context.host.passes,
            reporter=context.report,
        )

    def _loaded_or_built(self, need: PackageRequest, request: BuildRequest, pace: Pace) -> PackageOrBuild:
        """Return the package of the first repository that has it, or else find or build it here.

        Raise BuildError if no repository has it and the settings name no backend.
        """
        settings, report = self._context.settings, self._context.report
        lacks = []
        for repository in settings.repositories:
            try:
                return self._from_repository(repository, need, request, pace)
            except BuildError as error:
                lacks.append(f"{repository.address.name}: {error}")
            finally:
                if repository.place.caveat:
                    report.remark(Reason(Code.OFFLINE, repository.place.caveat))
        if settings.backend is None:
            raise BuildError("; ".join(lacks), Code.NOT_LOADED)
        instead = "not in a repository" if settings.backend == NO_BACKEND else "compiled here instead of loaded"
        for lack in lacks:
            text = f"Some blocks are {instead}. {lack}."
            report.remark(Reason(Code.NOT_IN_REPOSITORY, text))
        return self._built(request, pace)

    def _from_repository(
        self, repository: Repository, need: PackageRequest, request: BuildRequest, pace: Pace
    ) -> PackageOrBuild:
        """Load a block's package from one repository, or raise BuildError.

        Our own come first: they state their platform, and can be replayed. Raise NeedsLiveCall if there is only another
        tool's, and the call has no data.
        """
        context = self._context
        host, progress = context.host, context.progress
        name = repository.address.name
        adapter = host.blocks.adapter(need.block.module, need.path)
        with progress.fetching(name, pace.poll) as poll:
            try:
                return repository.package(request, poll, pace)
            except BuildError:
                if adapter is None:
                    raise
                file = foreign_file(repository, adapter, poll)
                if file is None:
                    raise
        if need.call.tensors[0].is_meta:  # another tool's package is fitted to a live call, so that call waits for it
            raise NeedsLiveCall
        with progress.fetching(name, host.user.poll) as poll:
            foreign = ForeignFinder(repository, adapter, host.memory, context.catalogue.evidence, self._builder, poll)
            package = foreign.package(
                file, need.block, need.call, need.trace, lambda: context.model_state.prepacked.generation
            )
        if package.tolerance:
            context.report.remark(Reason(Code.LOSSY, f"The variant {repository.asked_variant} may change the picture."))
        return package

    def _built(self, request: BuildRequest, pace: Pace) -> PackageOrBuild:
        """Return a package that is found or built here, or else its build in a worker, which the progress then follows.

        After a TransientBuildError, the same program raises it again for the rest of the run.
        """
        catalogue = self._context.catalogue
        evidence = catalogue.evidence
        if reason := evidence.get(TRANSIENT_FAILURE, request.program.digest, self):
            raise TransientBuildError.of(reason)
        try:
            supplied = catalogue.packages.get(request, pace)
        except TransientBuildError as error:
            evidence.keep(TRANSIENT_FAILURE, request.program.digest, error.reason, self)
            raise
        if isinstance(supplied, Task):
            self._context.progress.follow(supplied)
        return supplied


class NeedsLiveCall(Exception):
    """The package can't be prepared from a call without its data."""


def _worker_gpu_bytes(call: Call) -> int:
    """Guess the bytes that a worker may take on the GPU, where it tunes kernels on buffers of the call's own sizes."""
    return WORKER_BYTES + _WORKING_MEMORY * sum(tensor.nbytes for tensor in call.tensors)
