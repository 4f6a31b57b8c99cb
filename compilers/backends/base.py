"""What a backend promises."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ..program import Program
from ..sizes import Contract, Shapes
from ..tuning import Recipe

Runner = Callable[[list[Tensor]], Sequence[Tensor]]


class Backend(Protocol):
    name: str
    suffix: str

    def missing(self, device: torch.device) -> str | None:
        """Say what this machine lacks for building, and how to get it. None means ready."""

    def build(
        self, program: Program, example: Shapes, device: torch.device, file: Path
    ) -> tuple[Contract, list[Recipe]]:
        """In the worker: write the package, and return the sizes that it accepts and the weight forms that it wants."""

    def load(self, file: Path, device: torch.device) -> Runner:
        """Return a function of the program's inputs, weights included. This needs no compiler."""
