"""What the compiler asks of the program that it runs in. The defaults suit plain torch."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..devices import device_for
from ..passes.host import HostPasses
from ..support.errors import is_out_of_memory
from .arguments import Call
from .callouts import CallOut
from .discovery import find_blocks
from .parts import Layer, Part, Weight

#: A view of empty options that has entries of its own also has this one.
STANDS_FOR_EMPTY = "quickstep_stands_for_empty"
#: What `has_room` leaves free for the model's own work.
_SPARE_BYTES = 2 * 2**30


class FunctionalCall(NamedTuple):
    """A call that stands for a block's own, and returns the changes that the latter would make to its arguments."""

    module: nn.Module
    args: Any
    kwargs: dict[str, Any]
    #: Turns the result into that of the call which this one stands for.
    finish: Callable[[Any], Any] = lambda result: result
    #: Why this call is not worth a build, if it isn't.
    not_worth_building: str | None = None


#: One call of a foreign package: its arguments by name, in its order, and a function that converts its result.
ForeignCall = tuple[dict[str, Any], Callable[[Any], Any]]
#: For each input of such a package, the sizes that are fixed, by axis.
FixedSizes = list[dict[int, int]]


class Adapter:
    """Fits a block to a package that was made from another implementation of it. This one changes nothing."""

    #: Masks that a package may have been built without.
    optional: tuple[str, ...] = ()
    #: Whether floating-point arguments are converted to the package's types.
    casts = False

    def __init__(self, module: nn.Module, path: str) -> None:
        self.module = module
        self.kind = type(module).__name__
        self.path = path

    def weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the block's weights under the names, and in the forms, that the package takes."""
        return weights

    def calls(self, args: Any, kwargs: dict[str, Any], keywords: list[str], sizes: FixedSizes) -> Iterator[ForeignCall]:
        """Yield the calls of the package that together do this call of the block.

        `keywords` and the inputs' fixed `sizes` are the package's. Several calls' results are joined by batch. Each is
        the arguments by name, with a function that converts its result.
        """
        yield self._named(args, kwargs), lambda result: result

    def _named(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by parameter name, with the defaults filled in.

        Raise TypeError if they don't fit the signature. Keywords that `**kwargs` takes appear there, and by name too.
        """
        bound = self.signature().bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments | kwargs

    def signature(self) -> inspect.Signature:
        """Return the signature of the block's `forward`, without `self`."""
        return inspect.signature(functools.partial(type(self.module).forward, self.module))


class HostBlocks:
    """Which modules are blocks, and how they are called."""

    #: Whether packages may call the operators of `passes/cpu.py`, and so load only where Quickstep is imported.
    allows_own_operators = True
    #: How many programs one block may need for one kind of call in a run, as the values that it reads change.
    max_builds = 32
    #: A run calls each block once or a few times, as a VAE does.
    makes_one_pass = False

    def find(self, model: nn.Module) -> dict[str, nn.Module]:
        """Return the modules to compile, by path."""
        return find_blocks(model)

    def rewritten(self, model: nn.Module) -> Mapping[nn.Module, Callable[..., Any]]:
        """Return, for some of the modules between blocks, another `forward` that computes the same."""
        return {}

    def functionalize(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> FunctionalCall:
        """Turn a call that mutates its arguments into one that returns the changes."""
        return FunctionalCall(module, args, kwargs)

    def kind(self, module: nn.Module) -> str:
        """Return the name that users see for this sort of block."""
        return type(module).__name__

    def label(self, module: nn.Module, path: str) -> str:
        """Return the name that users see for the block at this path."""
        return f"{path} ({self.kind(module)})"

    def free_axes(self, module: nn.Module, call: Call) -> list[list[int]] | None:
        """Name the axes of each tensor whose sizes may vary. None means all."""
        return None

    def keeps_layout(self, module: nn.Module) -> bool:
        """Say whether the model takes this block's results channels-last, as a GPU computes them."""
        return False

    def is_seen_by_patch(self, module: nn.Module) -> bool:
        """Say whether a patch may get this block's results. It might fail on channels-last ones."""
        return True

    def adapter(self, module: nn.Module, path: str) -> Adapter | None:
        """Return what fits the block to a foreign package, or None if nothing does."""
        return Adapter(module, path)


class HostWeights:
    """Where a layer's weights come from."""

    #: How the names of the Python modules begin that `layer` answers for. They may ask what a weight is stored as.
    layer_modules: tuple[str, ...] = ("torch.",)

    def ignores(self, attribute: str) -> bool:
        """Say whether a module attribute is the host's bookkeeping, with no effect on results."""
        return False

    def reading(self) -> AbstractContextManager[Any]:
        """Return a context for reading all the layers of one block."""
        return nullcontext()

    def layer(self, module: nn.Module, dtype: torch.dtype, device: torch.device) -> Layer:
        """Describe how a module appears in a graph that computes in this dtype and on this device."""
        return Layer(type(module))

    def is_self_contained(self, layer: nn.Module) -> bool:
        """Say whether a layer that can't be traced runs only code that is known to share no state with its block."""
        return (
            "forward" not in vars(layer) and type(layer).forward is nn.Linear.forward and is_torchs(nn.Linear.forward)
        )

    def uploading(
        self, block: nn.Module, parts: Sequence[Part], device: torch.device, stack: ExitStack
    ) -> AbstractContextManager[Any]:
        """Return a context for fetching those of a block's weights that are stored on another device.

        The block's work is launched after the context ends, and before the stack closes.
        """
        return nullcontext()

    def step(self, model: nn.Module, options: dict[str, Any]) -> AbstractContextManager[Any]:
        """Return the context for a call of the whole model."""
        return nullcontext()

    def rewind_point(self, module: nn.Module) -> Callable[[], bool]:
        """Return a function that undoes the effects of fetching the module's weights from now on.

        A host may give a weight's first use other values than its later ones. A run that the workflow didn't ask for,
        such as a comparison, must not use that first one up. The function says whether it had anything to undo.
        """
        return lambda: False

    def channels_last(self, block: nn.Module, weight: Weight, current: Tensor) -> Tensor:
        """Rearrange a convolution's weight where it lies, if the host allows that. Return the weight to use."""
        return current


class HostOptions:
    """The options that the host passes to its blocks, with the patches and attention kernels in them."""

    #: The argument through which blocks receive them, if there is one.
    name: str | None = None
    #: How the names of the host's own Python modules begin. Their code shares no state with patches but the options.
    own_modules: tuple[str, ...] = ("torch.",)

    def view(self, module: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options as a trace of this block sees them, and as its guards do.

        By default that is empty, whatever the options hold.
        """
        return {}

    def traced(self, view: dict[str, Any], call_out: CallOut) -> dict[str, Any]:
        """Put whatever must call out into a sealed copy of the view."""
        return view

    def may_read(self, key: Any, module: str) -> bool:
        """Say whether the code of this Python module would find the option in the view as good as the real one."""
        return True

    def replayable(self, options: dict[str, Any]) -> dict[str, Any] | None:
        """Reduce the options to the plain data that the whole model may read. None means that they hold a patch."""
        return {}

    def may_capture(self, kernel: str) -> bool:
        """Say whether an attention kernel launches on the current stream, as a CUDA graph needs."""
        return False

    def choosing(self, options: dict[str, Any]) -> AbstractContextManager[bool]:
        """Return a context for running a block, in which the host may pick its kernels. It says whether it does."""
        return nullcontext(False)

    def chosen_kernels(self, options: dict[str, Any]) -> Hashable:
        """Return a key for the kernels that the host would pick now. Raise NoGraph if no CUDA graph may hold them."""
        return None

    def answering_first_attention(self, options: dict[str, Any], answer: Any) -> AbstractContextManager[Any]:
        """Return a context in which the next attention gives this answer, and runs no patch."""
        return nullcontext()

    def for_trial(self, options: dict[str, Any], has_patches: bool) -> dict[str, Any]:
        """Copy the options for a run that the user didn't ask for. With `has_patches`, no attention patch may run."""
        return dict(options)


class HostMemory:
    """The host's management of the device's memory."""

    def without_eviction(self) -> AbstractContextManager[Any]:
        """Return a context in which the host moves no weights and never waits for the GPU, as a capture needs."""
        return nullcontext()

    def lasting_allocations(self) -> AbstractContextManager[Any]:
        """Return a context for allocating memory that outlives the call."""
        return nullcontext()

    def extra_work(self, device: torch.device) -> AbstractContextManager[Any]:
        """Return a context for a run of a block that later steps won't repeat, and that may allocate workspaces."""
        return nullcontext()

    def has_room(self, size: int, device: torch.device) -> bool:
        """Say whether `size` more bytes may stay on the device between calls.

        By default, `_SPARE_BYTES` must stay free there too.
        """
        return device_for(device).free_memory() > size + _SPARE_BYTES

    def make_room(self, size: int, device: torch.device) -> None:
        """Leave `size` bytes of a GPU to other processes, as far as the running call allows.

        By default it only empties torch's cache, whatever the size.
        """
        device_for(device).empty_cache()


class HostUser:
    """The person who waits for the result."""

    def poll(self) -> None:
        """Raise if the user has cancelled."""

    def progress(self, text: str) -> None:
        """Show what slow work is doing. An empty text means that it is over."""

    def must_propagate(self, error: Exception) -> bool:
        """Say whether an error is the host's to handle, and so no reason to fall back.

        By default, only a shortage of memory is.
        """
        return is_out_of_memory(error)


@dataclass(frozen=True)
class Host:
    """All that the compiler may ask of its host, by subject.

    Code that asks about only one of these subjects is given only that one.
    """

    blocks: HostBlocks = field(default_factory=HostBlocks)
    weights: HostWeights = field(default_factory=HostWeights)
    options: HostOptions = field(default_factory=HostOptions)
    memory: HostMemory = field(default_factory=HostMemory)
    user: HostUser = field(default_factory=HostUser)
    passes: HostPasses = field(default_factory=HostPasses)
    #: Its functions, by module and name, that manage memory or look for Cancel. They have no part in a result, and
    #: must not be stopped half way, so a trace doesn't follow them.
    unfollowed: frozenset[tuple[str, str]] = frozenset()
    #: Names the substitutions whose original code has changed. An operator's substitution has the operator's name.
    unknown_originals: Callable[[], tuple[str, ...]] = tuple


def is_torchs(function: object) -> bool:
    """Say whether a Python function was defined in one of torch's submodules."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.")
