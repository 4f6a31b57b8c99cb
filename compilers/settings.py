"""What a user can choose about a model's compilation."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    cuda_graph: bool = False
    #: Run a block eagerly while it is being built.
    background: bool = False
    #: Inductor settings of the user's own.
    options: dict[str, Any] = field(default_factory=dict)
