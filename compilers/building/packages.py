"""Program -> loaded package: from memory, else from the cache folder, else from a build."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from ..backends import BACKENDS
from ..backends.base import Backend, Job, PackageFunction
from ..cache.evidence import FAILED_BUILD, Evidence
from ..cache.manifest import Manifest
from ..cache.store import Store
from ..cache.upkeep import prune, recently_used
from ..devices import device_for
from ..ir.program import Program
from ..ir.sizes import ShapeGuards, Shapes
from ..passes.host import HostPasses
from ..passes.recipes import Recipe
from ..support.choices import NO_BACKEND
from ..support.digests import as_document, digest
from ..support.environment import variable
from ..support.errors import BuildError, TransientBuildError, is_out_of_memory, shortage_in, summary
from ..support.pace import LOAD_SECONDS, Pace
from ..support.reasons import Code, Reason
from ..support.reporter import Reporter
from ..support.tasks import Poll, Task
from .builder import WORKER_BYTES, Builder
from .debugging import record_build
from .probes import Probes

_MAX_WORKERS = 8
#: How many of the packages that were used last are loaded ahead of their use.
_MAX_PRELOADED = 32
#: Why the packages of a backend's earlier revision are passed over.
OUTDATED = "an earlier Quickstep built them, and they could round or overflow differently from the uncompiled model"


@dataclass(frozen=True)
class Package:
    """A built package's file, with what a caller must know to run it. It is loaded on first use."""

    backend: Backend
    file: Path
    device: torch.device
    shape_guards: ShapeGuards
    recipes: list[Recipe]
    #: It was built to leave alone the tensors that it has passed to a call-out.
    spares_buffers: bool = False
    #: It writes into its inputs as the block does. Otherwise it returns their new values last.
    writes_in_place: bool = False

    #: A comparison allows it no more error than rounding. Only a foreign package may have a tolerance.
    tolerance = None

    @property
    def name(self) -> str:
        """The name of its file, which comes from a hash of the content."""
        return self.file.name

    @property
    def backend_name(self) -> str:
        """The name of the backend that built it."""
        return self.backend.name

    @property
    def reuses_buffers(self) -> bool:
        """Say whether a patch must be given copies, because the package would overwrite what the patch keeps."""
        return bool(self.backend.without_buffer_reuse) and not self.spares_buffers

    def load(self, reporter: Reporter, pace: Pace) -> None:
        """Load the package when the pace allows, unless it is loaded, and report the backend's caveat.

        Raise what `run` raises if it doesn't load.
        """
        if "run" not in vars(self):
            with pace.work(LOAD_SECONDS), reporter.timing("load"):
                self.run  # noqa: B018
        if self.backend.caveat:
            reporter.note(self.backend.caveat)

    @functools.cached_property
    def run(self) -> PackageFunction:
        """The loaded function, from the program's inputs to its outputs.

        A failure to load raises BuildError, or TransientBuildError if it may pass. A lack of memory is raised as it is.
        """
        try:
            return self.backend.load(self.file, self.device)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            is_ours = isinstance(error, BuildError)
            shortage = None if is_ours else shortage_in(str(error))
            is_passing = isinstance(error, OSError) or shortage or not self.file.exists()
            reason = str(error) if is_ours else f"its package did not load ({summary(error)})"
            error_class = TransientBuildError if is_passing else BuildError
            raise error_class(reason, shortage or Code.BUILD_FAILED) from error


@dataclass(frozen=True)
class BuildRequest:
    """A program that needs a package, with the sizes, device and settings to find or build one for."""

    block: str
    program: Program
    #: The sizes of inputs and weights that the package must accept, and sizes without 1s to build it with.
    shapes: Shapes
    example: Shapes
    device: torch.device
    backend: str | None
    options: dict[str, Any]
    in_background: bool
    #: The code between blocks takes channels-last tensors. A package that was built without this is right too.
    keeps_layout: bool = False
    #: The program calls out to a patch, which may keep the tensors that it gets or gives.
    has_patches: bool = False
    passes: HostPasses = field(default_factory=HostPasses)
    #: Hears of the builds and loads that this leads to.
    reporter: Reporter = field(default_factory=Reporter)

    @property
    def name(self) -> str:
        """A key that tells apart the requests that need different builds.

        It leaves out the sizes and `keeps_layout`, so requests that differ only in those share one task at a time.
        """
        return repr((self.program.digest, self.device, self.backend, self.options, self.has_patches))

    @property
    def is_auto(self) -> bool:
        """Whether the choice of backend is left to Quickstep."""
        return self.backend == "auto"

    @property
    def acceptable(self) -> list["BuildRequest"]:
        """The requests whose packages can serve: this one, then any that does the same on copies of its inputs."""
        if not self.program.writes_in_place:
            return [self]
        return [self, replace(self, program=replace(self.program, writes_in_place=False))]

    def names(self, backend: Backend) -> list[str]:
        """Return the program's package name for each revision of a backend. The last is current."""
        return backend.package_names(self.program, self.device)

    def options_for(self, backend: Backend) -> dict[str, Any]:
        """Return the Inductor options to build with: the user's, without buffer reuse if the block has patches."""
        return self.options | dict(backend.without_buffer_reuse) if self.has_patches else self.options

    def keys(self, backend: Backend, machine: dict[str, str] | None = None) -> list[str]:
        """Return the cache's key for each revision of a backend, on this machine or another. The last is current."""
        machine = machine or device_for(self.device).description
        options = self.options_for(backend)
        return [_key(name, backend, self.device, machine, options) for name in self.names(backend)]


def _key(name: str, backend: Backend, device: torch.device, machine: dict[str, str], options: dict[str, Any]) -> str:
    """Return the cache's key for a package name, as built by this backend on this machine with these options."""
    return digest([name, backend.name, backend.flavour(device), machine, sorted(options.items())])


class _NeedsWorker(Exception):
    """The package must be built in a worker, for which only a task may wait."""


class Packages:
    """Finds, builds and loads packages. `after_build` gets the manifest and file of each new AOTI package."""

    def __init__(self, store: Store, evidence: Evidence, after_build: Callable[[Manifest, Path], None]) -> None:
        self._store = store
        self._evidence = evidence
        self._after_build = after_build
        self.builder = Builder(store.reporter)
        self.probes = Probes(evidence, self.builder)
        self._lock = threading.RLock()
        self._known: dict[tuple[str, torch.device], dict[str, Package]] = {}
        self._tasks: dict[str, Task[Package]] = {}
        self._machines: list[dict[str, str]] | None = None

    @property
    def is_building(self) -> bool:
        """Whether any build task is still running."""
        return not all(task.done() for task in list(self._tasks.values()))

    def get(self, request: BuildRequest, pace: Pace) -> Package | Task[Package]:
        """Return a loaded package, or else the task that builds it in a worker. Ask again when that is done.

        Raise BuildError if there can be no package, as when that task has failed. A backend that needs no worker builds
        within this call.
        """
        with self._lock:
            if task := self._tasks.get(request.name):
                if not task.done():
                    return task
                del self._tasks[request.name]
                with contextlib.suppress(CancelledError):
                    task.result()
        try:
            return self._choose(request, pace, None)  # without the lock, for which no job may wait
        except _NeedsWorker:
            with self._lock:
                if request.name not in self._tasks:
                    self._tasks[request.name] = Task(lambda poll: self._choose(request, Pace(), poll))
                return self._tasks[request.name]

    def preload(self, device: torch.device, pace: Pace) -> None:
        """Load the packages that were used last, so that the first run after a restart finds them ready.

        Only the last `_MAX_PRELOADED` keys are looked at. Packages that don't suit this device, or raise BuildError,
        are passed over in silence.
        """
        for key in recently_used(self._store, "packages")[:_MAX_PRELOADED]:
            for manifest in self._store.documents("packages", key, Manifest.read)[:1]:
                backend = BACKENDS.get(manifest.backend)
                machine = manifest.machine
                if backend is None or device_for(device).mismatch(machine):
                    continue
                if key == _key(manifest.program, backend, device, machine, manifest.options):
                    with contextlib.suppress(BuildError):
                        for package in self._candidates(key, backend, device):
                            package.load(self._store.reporter, pace)

    def _choose(self, request: BuildRequest, pace: Pace, poll: Poll | None) -> Package:
        """Return the package of the best backend that works. Only a task, which has a `poll`, may use a worker.

        Only "auto" tries more than one backend, and "none" only reads the cache. Raise _NeedsWorker if a worker is
        needed and there is no `poll`, and BuildError if there can be no package.
        """
        if request.backend == NO_BACKEND:
            return self._cached(request, pace)
        if not request.is_auto:
            return self._get(BACKENDS[str(request.backend)], request, pace, poll)
        passed_over: dict[str, Reason] = {}
        for backend in BACKENDS.values():
            try:
                package = self._get(backend, request, pace, poll)
            except TransientBuildError:
                raise
            except BuildError as error:
                passed_over[backend.name] = error.reason
                continue
            possible = [name for name in passed_over if not BACKENDS[name].ruled_out(request.device)]
            if possible:
                name = possible[-1]  # the next best backend asks for the least
                text = f"The {backend.name} backend is in use. {name} may be faster, but {passed_over[name].details}."
                request.reporter.remark(Reason(Code.SLOWER_BACKEND, text))
            return package
        failures = [reason for reason in passed_over.values() if reason.code is not Code.MISSING_TOOLS]
        reasons = failures or list(passed_over.values())
        raise BuildError.of(reasons[0])

    def _cached(self, request: BuildRequest, pace: Pace) -> Package:
        """Load and return the best package that the cache has. Raise BuildError if it has none."""
        for backend in BACKENDS.values():
            if package := self._stored(backend, request, pace):
                package.load(request.reporter, pace)
                return package
        raise BuildError("The cache has no build of them, and the backend is none", Code.NOT_LOADED)

    def _get(self, backend: Backend, request: BuildRequest, pace: Pace, poll: Poll | None) -> Package:
        """Return one backend's package, from the cache or a build. Raise BuildError if there can be none.

        It is also loaded, except in a task, which has a `poll`. Outside one, raise _NeedsWorker if a worker must build
        it. A lasting failure to build or load is remembered until a restart.
        """
        key = request.keys(backend)[-1]
        package = self._stored(backend, request, pace)
        if package is None:
            outdated = (old for each in request.acceptable for old in each.keys(backend)[:-1])
            if any(self._store.documents("packages", each) for each in outdated):
                request.reporter.remark(Reason(Code.BUILT_AGAIN, f"Some blocks need a new build, because {OUTDATED}."))
            if lack := backend.missing(request.device):
                raise BuildError(lack if request.is_auto else f"{lack}; or choose the backend auto", Code.MISSING_TOOLS)
            package = self._build_once(key, backend, request, pace, poll)
        self._require_no_failure(package.name)
        if poll is None:  # here, `auto` can still move on to another backend
            try:
                package.load(request.reporter, pace)
            except TransientBuildError:
                raise
            except BuildError as error:
                raise self._failure(package.name, error.reason) from error
        return package

    def _stored(self, backend: Backend, request: BuildRequest, pace: Pace) -> Package | None:
        """Return a package from the cache, or None.

        One that copies its inputs serves too, unless a new build costs nothing. It must accept the request's sizes, may
        come from another machine, and is not loaded here.
        """
        is_free = not backend.uses_worker and request.backend != NO_BACKEND
        acceptable = [request] if is_free else request.acceptable
        for each in acceptable:
            key = each.keys(backend)[-1]
            if package := self._find(key, backend, each) or self._find_of_another_machine(backend, each, pace):
                return package
        return None

    def _find(self, key: str, backend: Backend, request: BuildRequest) -> Package | None:
        """Return the first package under a key that accepts the request's sizes, or None."""
        candidates = self._candidates(key, backend, request.device)
        return next((package for package in candidates if package.shape_guards.accept(request.shapes)), None)

    def _find_of_another_machine(self, backend: Backend, request: BuildRequest, pace: Pace) -> Package | None:
        """Return a package that another machine left in the cache, as in a container's image, or None.

        If there is one that can't serve here, the user is told why.
        """
        here = device_for(request.device)
        mismatches = []
        for machine in self._machines_in_cache(pace):
            if machine == here.description or machine.get("device") != request.device.type:
                continue
            key = request.keys(backend, machine)[-1]
            mismatch = here.mismatch(machine)
            if mismatch is None:
                if package := self._find(key, backend, request):
                    return package
            elif self._store.documents("packages", key):
                mismatches.append(mismatch)
        if mismatches:
            text = f"The cache has {backend.name} builds of some blocks that can't be used. One {mismatches[0]}."
            request.reporter.remark(Reason(Code.BUILT_AGAIN, text))
        return None

    def _machines_in_cache(self, pace: Pace) -> list[dict[str, str]]:
        """Return the description of each machine that has packages in the cache. They are read only once."""
        if self._machines is None:
            with pace.work(LOAD_SECONDS):
                manifests: list[Manifest] = []
                for key in self._store.keys("packages"):
                    manifests += self._store.documents("packages", key, Manifest.read)
                self._machines = list({digest(manifest.machine): manifest.machine for manifest in manifests}.values())
        return self._machines

    def _candidates(self, key: str, backend: Backend, device: torch.device) -> Iterator[Package]:
        """Yield the packages under a key: those that are known and may be loaded, then the cache's others.

        None is loaded here. Each is remembered, and a known one whose file has gone is forgotten.
        """
        known = self._known.setdefault((key, device), {})
        for name, package in list(known.items()):
            if package.file.exists():
                yield package
            else:  # the cache was cleared or pruned
                known.pop(name, None)
        for manifest in self._store.documents("packages", key, Manifest.read):
            if manifest.file in known:
                continue
            if file := self._store.file("packages", key, manifest.file):
                package = Package(
                    backend,
                    file,
                    device,
                    manifest.shape_guards,
                    manifest.recipes,
                    spares_buffers=backend.without_buffer_reuse.items() <= manifest.options.items(),
                    writes_in_place=manifest.writes_in_place,
                )
                yield known.setdefault(manifest.file, package)

    def _build_once(self, key: str, backend: Backend, request: BuildRequest, pace: Pace, poll: Poll | None) -> Package:
        """Build and return a package, unless another process does so first. Raise BuildError if it fails or has failed.

        Raise _NeedsWorker if the build needs a worker and there is no `poll`.
        """
        attempt = digest([key, request.example])
        fault = self.probes.known_fault(backend, request.device) if request.is_auto else None
        if fault:
            raise BuildError(fault, Code.MISSING_TOOLS)
        self._require_no_failure(key)
        self._require_no_failure(attempt)
        if poll is None and backend.uses_worker:
            raise _NeedsWorker
        try:
            with pace.work(LOAD_SECONDS), self._store.exclusively(key, poll or (lambda: None)):
                if self._find(key, backend, request) is None:  # unless another process has just built it
                    self._build(key, backend, request, poll)
        except OSError as error:
            reason = f"a build could not be written ({summary(error)}). Free some disk space"
            raise TransientBuildError(reason, Code.DISK_FULL) from error
        except TransientBuildError:
            raise
        except BuildError as error:
            details = str(error) if request.is_auto else f"{error}. Try the backend auto"
            raise self._failure(key, Reason(error.code, details)) from error
        if package := self._find(key, backend, request):
            return package
        if not any(self._candidates(key, backend, request.device)):
            raise TransientBuildError("its build was removed from the cache before it could be used")
        raise self._failure(attempt, Reason(Code.BUILD_FAILED, "its build does not accept these sizes"))

    def _failure(self, key: str, reason: Reason) -> BuildError:
        """Remember a failure until a restart, and return its error."""
        self._evidence.keep(FAILED_BUILD, key, reason)
        return BuildError.of(reason)

    def _require_no_failure(self, key: str) -> None:
        """Raise the BuildError that is remembered under a key, if any."""
        if reason := self._evidence.get(FAILED_BUILD, key):
            raise BuildError.of(reason)

    def _build(self, key: str, backend: Backend, request: BuildRequest, poll: Poll | None) -> None:
        """Apply the passes to the program, build it, store the package under `key`, and prune the cache.

        An AOTI package is also passed to `after_build`, which may publish it.
        """
        rewritten = request.passes.rewrite(request.program)
        program, recipes = device_for(request.device).device_pass(rewritten, request.keeps_layout).rewrite()
        job = Job(
            program, request.example, request.device, request.options_for(backend), request.passes.decompositions_file
        )
        if poll is None or not backend.uses_worker:
            with request.reporter.timing("build"):
                content, shape_guards = backend.build(job)
        else:
            content, shape_guards = self._in_worker(backend, job, request, poll)
        request.reporter.count("builds")
        file = self._store.add_file("packages", key, content, backend.suffix)
        manifest = Manifest(
            block=request.block,
            program=request.names(backend)[-1],
            machine=device_for(request.device).description,
            options=job.options,
            shape_guards=shape_guards,
            recipes=recipes,
            file=file,
            backend=backend.name,
        )
        try:
            record_build(self._store, manifest, program, request.shapes[: program.first_weight], content)
        except OSError as error:
            request.reporter.note(f"The folder that QUICKSTEP_DEBUG names can't be written ({error.strerror}).")
        self._store.add_document("packages", key, as_document(manifest))
        prune(self._store, keep=key)
        if backend.name != "aoti":
            return
        if path := self._store.file("packages", key, file):
            self._after_build(manifest, path)

    def _in_worker(self, backend: Backend, job: Job, request: BuildRequest, poll: Poll) -> tuple[bytes, ShapeGuards]:
        """Build in a worker, and return the package's content and shape guards. A crash becomes a plain BuildError.

        Under "auto" the backend is then probed, and a failed probe raises BuildError even after a good build.
        """

        def require_probe() -> None:
            """Raise BuildError if the backend was picked by `auto` and fails its probe.

            The probe follows the first build, when a worker is warm, and so holds up no other build.
            """
            if not request.is_auto:
                return
            if fault := self.probes.fault(backend, job.device, poll):
                raise BuildError(fault, Code.MISSING_TOOLS)

        details = as_document(job) | {"task": "build", "backend": backend.name, "device": str(job.device)}
        workers = _room_for_workers(job.device, request.reporter)
        try:
            reply, content = self.builder.ask(details, poll, workers, request.in_background)
        except BuildError as error:
            if isinstance(error, TransientBuildError) and not error.is_crash:
                raise
            require_probe()
            raise BuildError(str(error)) from error
        require_probe()
        return content, ShapeGuards(**reply["shape_guards"])


def _room_for_workers(device: torch.device, reporter: Reporter) -> int:
    """Return how many builds this machine can run at once. QUICKSTEP_WORKERS sets an upper limit.

    It is at least 1, and goes by the physical cores, the free host RAM and, on a GPU, that GPU's free memory. Without
    the variable, the limit is `_MAX_WORKERS`.
    """
    chosen = variable("QUICKSTEP_WORKERS") or str(_MAX_WORKERS)
    is_number = chosen.isdecimal()
    if not is_number:
        reporter.note(f"QUICKSTEP_WORKERS is {chosen[:40]!r}, not a whole number such as 2, and is passed over.")
    limits = [
        int(chosen) if is_number else _MAX_WORKERS,
        psutil.cpu_count(logical=False) or 1,
        psutil.virtual_memory().available // WORKER_BYTES,
    ]
    if device_for(device).is_gpu:
        limits.append(device_for(device).free_memory() // WORKER_BYTES - 1)  # sampling needs some too
    return max(1, min(limits))
