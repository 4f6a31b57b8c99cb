"""Program -> loaded package: from memory, else from the cache folder, else from a build."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from ..backends import BACKENDS
from ..backends.base import Backend, Job, PackageFunction
from ..cache.manifest import Manifest
from ..cache.store import Store
from ..cache.upkeep import prune
from ..devices import device_for
from ..ir.program import Program
from ..ir.sizes import ShapeGuards, Shapes
from ..passes.recipes import Recipe
from ..support.digests import as_document, digest
from ..support.environment import variable
from ..support.errors import SHORTAGE, BuildError, TransientBuildError, is_out_of_memory, summary
from ..support.reporter import Reporter
from ..support.tasks import Poll, Task
from .builder import WORKER_BYTES, Builder
from .debugging import record_build
from .probes import Probes

_MOST_WORKERS = 8
#: Why the packages of a backend's earlier revision are passed over.
OUTDATED = "an earlier Quickstep built them, and they could round or overflow differently from the uncompiled model"


@dataclass(frozen=True)
class Package:
    backend: Backend
    file: Path
    device: torch.device
    shape_guards: ShapeGuards
    recipes: list[Recipe]
    #: It was built to leave alone the tensors that it has passed to a call-out.
    spares_buffers: bool = False

    tolerance = None

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def backend_name(self) -> str:
        return self.backend.name

    @property
    def reuses_buffers(self) -> bool:
        """Say whether a patch must be given copies, because the package would overwrite what the patch keeps."""
        return bool(self.backend.without_buffer_reuse) and not self.spares_buffers

    def load(self, reporter: Reporter) -> None:
        with reporter.timing("load"):
            self.run  # noqa: B018
        if self.backend.caveat:
            reporter.note(self.backend.caveat)

    @functools.cached_property
    def run(self) -> PackageFunction:
        try:
            return self.backend.load(self.file, self.device)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            is_passing = isinstance(error, OSError) or SHORTAGE.search(str(error)) or not self.file.exists()
            reason = str(error) if isinstance(error, BuildError) else f"its package did not load ({summary(error)})"
            raise (TransientBuildError if is_passing else BuildError)(reason) from error


@dataclass(frozen=True)
class Request:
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

    @property
    def is_auto(self) -> bool:
        return self.backend == "auto"

    def names(self, backend: Backend) -> list[str]:
        return backend.package_names(self.program, self.device)

    def options_for(self, backend: Backend) -> dict[str, Any]:
        return self.options | dict(backend.without_buffer_reuse) if self.has_patches else self.options

    def keys(self, backend: Backend) -> list[str]:
        """Return the cache's key for each revision of a backend. The last is the current one."""
        machine, options = device_for(self.device).description, sorted(self.options_for(backend).items())
        flavour = backend.flavour(self.device)
        return [digest([name, backend.name, flavour, machine, options]) for name in self.names(backend)]


class _NeedsWorker(Exception):
    pass


class Packages:
    def __init__(self, store: Store, after_build: Callable[[Manifest, Path], None]) -> None:
        self._store, self._reporter, self._after_build = store, store.reporter, after_build
        self.builder = Builder(store.reporter)
        self.probes = Probes(store, self.builder)
        self._lock = threading.RLock()
        self._known: dict[tuple[str, torch.device], dict[str, Package]] = {}
        self._tasks: dict[str, Task[Package]] = {}
        # Failures are forgotten on a restart, when the toolchain may have been mended.
        self._failures: dict[str, str] = {}

    def get(self, request: Request) -> Package | Task[Package]:
        """Return a loaded package, or else its build. Ask again when that is done."""
        name = repr((request.program.digest, request.device, request.backend, request.options, request.has_patches))
        with self._lock:
            if task := self._tasks.get(name):
                if not task.done():
                    return task
                del self._tasks[name]
                with contextlib.suppress(CancelledError):
                    task.result()
            try:
                return self._choose(request, None)
            except _NeedsWorker:
                self._tasks[name] = Task(lambda poll: self._choose(request, poll))
                return self._tasks[name]

    def _choose(self, request: Request, poll: Poll | None) -> Package:
        """Only a task, which has a `poll`, may use a worker."""
        if not request.is_auto:
            return self._get(BACKENDS[str(request.backend)], request, poll)
        passed_over: dict[str, str] = {}
        for backend in BACKENDS.values():
            try:
                package = self._get(backend, request, poll)
            except TransientBuildError:
                raise
            except BuildError as error:
                passed_over[backend.name] = str(error)
                continue
            # The next best backend asks for the least.
            for name in [name for name in passed_over if not BACKENDS[name].ruled_out(request.device)][-1:]:
                reason = passed_over[name]
                self._reporter.note(f"The {backend.name} backend is in use. {name} may be faster, but {reason}.")
            return package
        raise BuildError(next(iter(passed_over.values())))

    def _get(self, backend: Backend, request: Request, poll: Poll | None) -> Package:
        *outdated, key = request.keys(backend)
        package = self._find(key, backend, request)
        if package is None and any(self._store.documents("packages", each) for each in outdated):
            self._reporter.note(f"Some blocks need a new build, because {OUTDATED}.")
        if package is None and (lack := backend.missing(request.device)):
            raise BuildError(lack if request.is_auto else f"{lack}; or choose the backend auto")
        package = package or self._build_once(key, backend, request, poll)
        if failure := self._failures.get(package.name):
            raise BuildError(failure)
        if poll is None:  # load it on the thread that will run it, and here, where `auto` can still move on
            try:
                package.load(self._reporter)
            except TransientBuildError:
                raise
            except BuildError as error:
                self._failures[package.name] = str(error)
                raise
        return package

    def _find(self, key: str, backend: Backend, request: Request) -> Package | None:
        candidates = self._candidates(key, backend, request)
        return next((package for package in candidates if package.shape_guards.accept(request.shapes)), None)

    def _candidates(self, key: str, backend: Backend, request: Request) -> Iterator[Package]:
        known = self._known.setdefault((key, device := request.device), {})
        for name, package in list(known.items()):
            if package.file.exists():
                yield package
            else:  # the cache was cleared or pruned
                known.pop(name, None)
        for manifest in self._store.documents("packages", key, Manifest.read):
            if (name := manifest.file) not in known and (file := self._store.file("packages", key, name)):
                package = Package(backend, file, device, manifest.shape_guards, manifest.recipes, request.has_patches)
                yield known.setdefault(name, package)

    def _build_once(self, key: str, backend: Backend, request: Request, poll: Poll | None) -> Package:
        attempt = digest([key, request.example])
        if request.is_auto and (fault := self.probes.known_fault(backend, request.device)):
            raise BuildError(fault)
        if failure := self._failures.get(key) or self._failures.get(attempt):
            raise BuildError(failure)
        if poll is None and backend.uses_worker:
            raise _NeedsWorker
        try:
            with self._store.exclusively(key, poll or (lambda: None)):
                if self._find(key, backend, request) is None:  # unless another process has just built it
                    self._build(key, backend, request, poll)
        except OSError as error:
            reason = f"a build could not be written ({summary(error)}). Free some disk space"
            raise TransientBuildError(reason) from error
        except TransientBuildError:
            raise
        except BuildError as error:
            self._failures[key] = str(error) if request.is_auto else f"{error}. Try the backend auto"
            raise BuildError(self._failures[key]) from error
        if package := self._find(key, backend, request):
            return package
        if not any(self._candidates(key, backend, request)):
            raise TransientBuildError("its build was removed from the cache before it could be used")
        self._failures[attempt] = "its build does not accept these sizes"
        raise BuildError(self._failures[attempt])

    def _build(self, key: str, backend: Backend, request: Request, poll: Poll | None) -> None:
        program, recipes = device_for(request.device).tuner(request.program, request.keeps_layout).tune()
        job = Job(program, request.example, request.device, request.options_for(backend))
        if poll is None or not backend.uses_worker:
            with self._reporter.timing("build"):
                content, shape_guards = backend.build(job)
        else:
            content, shape_guards = self._in_worker(backend, job, request, poll)
        self._reporter.count("builds")
        file = self._store.add_file("packages", key, content, backend.suffix)
        purpose = request.names(backend)[-1], device_for(request.device).description, job.options
        manifest = Manifest(request.block, *purpose, shape_guards, recipes, file, backend.name)
        try:
            record_build(self._store, manifest, program, request.shapes[: program.first_weight], content)
        except OSError as error:
            self._reporter.note(f"The folder that QUICKSTEP_DEBUG names can't be written ({error.strerror}).")
        self._store.add_document("packages", key, as_document(manifest))
        prune(self._store, keep=key)
        if backend.name == "aoti" and (path := self._store.file("packages", key, file)):
            self._after_build(manifest, path)

    def _in_worker(self, backend: Backend, job: Job, request: Request, poll: Poll) -> tuple[bytes, ShapeGuards]:
        def require_probe() -> None:
            """The probe follows the first build, when a worker is warm, and so holds up no other build."""
            if request.is_auto and (fault := self.probes.fault(backend, job.device, poll)):
                raise BuildError(fault)

        details = as_document(job) | {"task": "build", "backend": backend.name, "device": str(job.device)}
        workers = _room_for_workers(job.device, self._reporter)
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
    """Say how many builds this machine can run at once. QUICKSTEP_WORKERS sets an upper limit."""
    chosen = variable("QUICKSTEP_WORKERS") or str(_MOST_WORKERS)
    if not (is_number := chosen.isdecimal()):
        reporter.note(f"QUICKSTEP_WORKERS is {chosen[:40]!r}, not a whole number such as 2, and is passed over.")
    limits = [int(chosen) if is_number else _MOST_WORKERS, psutil.cpu_count(logical=False) or 1]
    limits.append(psutil.virtual_memory().available // WORKER_BYTES)
    if device_for(device).is_card:
        limits.append(device_for(device).free_memory() // WORKER_BYTES - 1)  # sampling needs some too
    return max(1, min(limits))
