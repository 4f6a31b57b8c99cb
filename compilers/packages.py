"""Program -> loaded package: from memory, else from the cache folder, else from a build."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .backends import BACKENDS
from .backends.base import Backend, Runner
from .builder import Builder, WorkerDied
from .digests import digest
from .errors import BuildError, summary
from .machine import describe_machine
from .program import Program
from .sizes import Contract, Shapes
from .status import STATUS
from .store import Store
from .tuning import Recipe


@dataclass(frozen=True)
class Package:
    backend: Backend
    file: Path
    device: torch.device
    contract: Contract
    recipes: list[Recipe]

    @functools.cached_property
    def run(self) -> Runner:
        try:
            with STATUS.timing("load"):
                return self.backend.load(self.file, self.device)
        except Exception as error:
            raise BuildError(f"its package did not load ({summary(error)})") from error


@dataclass(frozen=True)
class Request:
    program: Program
    #: The sizes that the package must accept, and sizes without 1s to build it with.
    shapes: Shapes
    example: Shapes
    device: torch.device
    backend: str
    #: Called before a build, and then repeatedly while it runs.
    announce: Callable[[], None]
    poll: Callable[[], None]


class Packages:
    def __init__(self, store: Store) -> None:
        self.builder = Builder()
        self._store = store
        self._known: dict[tuple[str, torch.device], dict[str, Package]] = {}
        # Failures are forgotten on a restart, when the toolchain may have been mended.
        self._failures: dict[str, str] = {}

    def get(self, request: Request) -> Package:
        lacks = []
        for backend in BACKENDS.values() if request.backend == "auto" else [BACKENDS[request.backend]]:
            key = digest([request.program.digest, backend.name, describe_machine(request.device)])
            if package := self._find(key, backend, request):
                return package
            if (lack := backend.missing(request.device)) is None:
                return self._build_once(key, backend, request)
            lacks.append(lack)
        raise BuildError(lacks[0])

    def _find(self, key: str, backend: Backend, request: Request) -> Package | None:
        fitting = (
            p for p in self._candidates(key, backend, request.device) if p.contract.bends(request.shapes) is not None
        )
        return next(fitting, None)

    def _candidates(self, key: str, backend: Backend, device: torch.device) -> Iterator[Package]:
        known = self._known.setdefault((key, device), {})
        yield from list(known.values())
        for manifest in self._store.documents("packages", key):
            name = manifest["file"]
            if name not in known and (file := self._store.file("packages", key, name)):
                recipes = [Recipe(**recipe) for recipe in manifest["recipes"]]
                known[name] = Package(backend, file, device, Contract(**manifest["contract"]), recipes)
                yield known[name]

    def _build_once(self, key: str, backend: Backend, request: Request) -> Package:
        attempt = digest([key, request.example])
        if failure := self._failures.get(key) or self._failures.get(attempt):
            raise BuildError(failure)
        request.announce()
        try:
            with self._store.exclusively(key, request.poll):
                if self._find(key, backend, request) is None:  # unless another process has just built it
                    self._build(key, backend, request)
        except OSError as error:
            raise BuildError(
                f"a build could not be written ({summary(error)}). Free some space, or set QUICKSTEP_CACHE"
            ) from error
        except WorkerDied:
            raise
        except BuildError as error:
            self._failures[key] = str(error)
            raise
        if package := self._find(key, backend, request):
            return package
        self._failures[attempt] = "its build does not accept these sizes"
        raise BuildError(self._failures[attempt])

    def _build(self, key: str, backend: Backend, request: Request) -> None:
        program: dict[str, Any] = dataclasses.asdict(request.program)
        job = {"backend": backend.name, "program": program, "example": request.example, "device": str(request.device)}
        with STATUS.timing("build"):
            reply, content = self.builder.build(job, request.poll)
        STATUS.count("builds")
        name = self._store.add_file("packages", key, content, backend.suffix)
        origin = {
            "backend": backend.name,
            "program": request.program.digest,
            "machine": describe_machine(request.device),
        }
        self._store.add_document("packages", key, {"file": name, **origin, **reply})
