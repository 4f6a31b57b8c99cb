"""The passes that a host brings for its own operators."""

from collections.abc import Callable
from dataclasses import dataclass

from ..ir.program import Program


@dataclass(frozen=True)
class HostPasses:
    """A host's rewrite of programs, and its decompositions. The defaults change nothing."""

    #: Runs before the device's pass. It must change no result, since a package's name doesn't depend on it.
    rewrite: Callable[[Program], Program] = lambda program: program
    #: A Python file whose `DECOMPOSITIONS` maps operator names to functions. A worker runs it by its path.
    decompositions_file: str | None = None
