"""What the compiler asks of the program that it runs in. The defaults suit plain torch."""

from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import psutil
import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from .callouts import CallOut


@dataclass(frozen=True)
class Layer:
    """How a module that manages its own weights appears in a graph."""

    traced_as: type[nn.Module]
    # Attributes that the traced copy has in place of the module's own.
    attributes: dict[str, Any] = field(default_factory=dict)
    # When the stored weights are not the ones to compute with: the shape of each real one, and a
    # function that produces them in that order, valid until the stack closes.
    shapes: dict[str, Sequence[int]] = field(default_factory=dict)
    fetch: Callable[[ExitStack], Sequence[Tensor]] | None = None
    # Keeps the stored weights on the device until the stack closes, and returns them. It returns None,
    # or is None, if `fetch` does more than launch the same kernels on them each time.
    pin: Callable[[ExitStack], Sequence[Tensor] | None] | None = None
    # The layer's own Python must run on every call.
    opaque: bool = False


class Host:
    #: The argument through which blocks receive the host's options, if there is one.
    options_name: str | None = None

    def poll(self) -> None:
        """Raise if the user has cancelled."""

    def progress(self, text: str) -> None:
        """Show what a slow step is doing."""

    def must_see(self, error: Exception) -> bool:
        """Say whether an error is the host's to handle, and so no reason to fall back."""
        return isinstance(error, torch.OutOfMemoryError | MemoryError)

    def may_trace(self, filename: str, classes: Sequence[type]) -> bool:
        """Say whether code from this file may be frozen into the graph of a block made of `classes`."""
        return True

    def ignores(self, attribute: str) -> bool:
        """Say whether a module attribute is the host's bookkeeping, with no effect on results."""
        return False

    def layer(self, module: nn.Module, dtype: torch.dtype, device: torch.device) -> Layer:
        return Layer(type(module))

    def visible_options(self, module: nn.Module, options: dict[str, Any], names: Container[str]) -> dict[str, Any]:
        """Reduce the options to those that can affect a block whose code mentions only `names`."""
        return {}

    def traced_options(self, module: nn.Module, visible: dict[str, Any], call_out: "CallOut") -> dict[str, Any]:
        """Complete the visible options, already sealed, into those that a trace receives."""
        return visible

    def replayable_options(self, options: dict[str, Any]) -> dict[str, Any] | None:
        """Reduce the options to the plain data that the whole model may read. None means that they hold a patch."""
        return {}

    def lasting(self) -> AbstractContextManager[Any]:
        """Return a context for allocating memory that outlives the call."""
        return nullcontext()

    def has_room(self, size: int, device: torch.device) -> bool:
        """Say whether `size` more bytes may stay on the device between calls."""
        if device.type == "cuda":
            return torch.cuda.mem_get_info(device)[0] > size + 2**31
        return bool(psutil.virtual_memory().available > size + 2**31)
