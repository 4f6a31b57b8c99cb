"""What a user can choose about a model's compilation."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .support.choices import AS_CHOSEN

if TYPE_CHECKING:
    from .hub.repository import Repository


@dataclass(frozen=True)
class Settings:
    """The user's choices for compiling one model."""

    #: None uses only the repositories. "none" also uses the cache, and builds nothing either.
    backend: str | None = "auto"
    #: Replay whole steps, or else single blocks, as CUDA graphs.
    cuda_graph: bool = False
    #: Run a block eagerly while it is being traced, built or loaded.
    background: bool = False
    #: Where to look for packages before building.
    repositories: tuple["Repository", ...] = ()
    #: Inductor settings of the user's own.
    options: dict[str, Any] = field(default_factory=dict)
    #: Which attention kernels may be chosen, in the host's words.
    attention: str = AS_CHOSEN
    #: With `background`, still wait for tracing and loading, and leave only the workers' builds for later.
    waits_for_loads: bool = False

    @property
    def waits_for_nothing(self) -> bool:
        """Whether a run postpones tracing and loading, as well as builds."""
        return self.background and not self.waits_for_loads
