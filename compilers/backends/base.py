"""What a backend promises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ..ir.program import IN_PLACE, Program
from ..ir.sizes import ShapeGuards, Shapes
from ..support.digests import digest

PackageFunction = Callable[[list[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Job:
    """What a backend builds from: a program, example sizes of its inputs, and a device."""

    program: Program
    example: Shapes
    device: torch.device
    #: Inductor settings of the user's own.
    options: dict[str, Any] = field(default_factory=dict)
    #: A Python file with the host's decompositions of its own operators.
    decompositions_file: str | None = None


class Backend(ABC):
    """A compiler, which builds a package from a program and loads it again."""

    name: str
    suffix: str
    #: Builds run a compiler, and so belong in the worker.
    uses_worker = True
    #: Its packages hold the attention kernel that torch picked at the build, whatever is switched off later.
    has_fixed_kernels = True
    #: The options under which its code never writes into a tensor that a call-out has seen. Empty if it never does.
    without_buffer_reuse: Mapping[str, Any] = MappingProxyType({"allow_buffer_reuse": False, "inplace_buffers": False})
    #: What the user should know about the packages that it has loaded.
    caveat: str | None = None

    def ruled_out(self, device: torch.device) -> str | None:
        """Say why it can't build here, whatever the user might install. None means that it could."""
        return None

    def missing(self, device: torch.device) -> str | None:
        """Say what this machine lacks for building, and how to get it. None means ready."""
        return None

    def flavour(self, device: torch.device) -> str:
        """Return a text for anything else that changes what this backend makes. It is part of the cache's key."""
        return ""

    def revision(self, program: Program, device: torch.device) -> int:
        """Count the changes to this backend after which its earlier packages of this program could be wrong."""
        return 0

    def package_names(self, program: Program, device: torch.device) -> list[str]:
        """Return the name under which each revision keeps and publishes this program. The last is the current one."""
        later = range(1, self.revision(program, device) + 1)
        names = [program.digest, *[digest([program.digest, "revision", number]) for number in later]]
        ending = IN_PLACE if program.writes_in_place else ""
        return [name + ending for name in names]

    @abstractmethod
    def build(self, job: Job) -> tuple[bytes, ShapeGuards]:
        """Return the content of the package's file, and the sizes that it accepts."""

    @abstractmethod
    def load(self, file: Path, device: torch.device) -> PackageFunction:
        """Return a function of the program's inputs, weights included. This compiles nothing.

        The function takes one list of tensors, and need not check their sizes.
        """
