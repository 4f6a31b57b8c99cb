"""Python that runs in the middle of a compiled block: an attention kernel, an override, a self-contained layer.

In the graph such a call is one operator that carries only a slot number. What fills the slot is
looked up at each call, so one build serves every kernel.
"""

import sys
from collections.abc import Callable, Container, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..support.errors import Fallback, Untraceable
from .arguments import Spec, flatten, is_complete, literal, unflatten
from .routing import handled_by
from .values import resolve

#: Takes the slot, the call's tensors, and the size that the graph expects back.
Answer = Callable[[int, list[Tensor], Sequence[int]], Tensor]


#: Beside linear layers, these are the layers whose result's size is known.
SIZED_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class CallOutSite(NamedTuple):
    """All that it takes to repeat one call out of a program."""

    #: A "layer", a "kernel" or a "weight" computes from its arguments alone, and the last writes into a weight that the
    #: program has made for it. A "patch" may do anything, and must run just once.
    kind: str
    #: The layer's path, or the qualified name of the function to call.
    name: str
    arguments: Spec
    #: The options that the block has set since the call-out before.
    option_writes: Spec
    #: The qualified name of the attention kernel that will do the work, where that is known.
    kernel: str


class UnexpectedAnswer(Fallback):
    """A call-out gave something that the program can't go on with. The eager block may."""

    def __init__(self, slot: int, answer: Any) -> None:
        super().__init__("a patch inside it changes the size or type of a result")
        self.slot, self.answer = slot, answer


class PartAt(NamedTuple):
    """Stands for one of the block's modules among a call-out's keywords."""

    path: str


@dataclass
class _Exchange:
    """Carries the answers in, and an error out: native code would reduce it to a RuntimeError."""

    answer: Answer
    error: BaseException | None = None


# The operator is one for the whole process, which may hold a pip-installed Quickstep beside the node's.
_exchange: ContextVar[_Exchange] = vars(torch.ops.quickstep).setdefault("_exchange", ContextVar("quickstep_exchange"))
#: The host's matmuls whose kernels a trace can't see into, by the names that `quickstep::product` is given.
MATMULS: dict[str, Callable[[Tensor, Sequence[Tensor]], Tensor]] = vars(torch.ops.quickstep).setdefault("_products", {})


def _call_out(turn: Tensor, slot: int, tensors: Sequence[Tensor], size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Run `quickstep::call_out`: return the next `turn`, and the current answer for this slot.

    Each call hands `turn` to the next, which keeps a compiler from reordering them. An error is kept for `answering` to
    raise, and from then on each call gives zeros. An answer that is no tensor of `size`, in the dtype of the first of
    `tensors`, is such an error: UnexpectedAnswer. A good one is made contiguous, and copied if it shares memory with
    `tensors`.
    """
    exchange = _exchange.get()
    if exchange.error is None:
        try:
            result = exchange.answer(slot, list(tensors), size)
            if not isinstance(result, Tensor) or (list(result.shape), result.dtype) != (list(size), tensors[0].dtype):
                raise UnexpectedAnswer(slot, result)
            is_alias = any(result.untyped_storage() is tensor.untyped_storage() for tensor in tensors)
            return torch.empty_like(turn), _own_copy(result) if is_alias else result.contiguous()
        except BaseException as error:
            exchange.error = error
    return torch.empty_like(turn), tensors[0].new_zeros(size)


def _blank_answer(turn: Tensor, slot: int, tensors: Sequence[Tensor], size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return uninitialised results of `quickstep::call_out`, as its fake implementation."""
    return torch.empty_like(turn), tensors[0].new_empty(size)


def _product(x: Tensor, weights: Sequence[Tensor], name: str, width: int) -> Tensor:
    """Run `quickstep::product`: the host's matmul of this name.

    Unlike a call-out, this depends on its arguments alone, so a compiler may move it and a CUDA graph hold it. `width`
    is the size of the result's last axis, which only the fake implementation needs.
    """
    return MATMULS[name](x, weights).contiguous()


def _blank_product(x: Tensor, weights: Sequence[Tensor], name: str, width: int) -> Tensor:
    """Return an uninitialised result of `quickstep::product`, as its fake implementation."""
    return x.new_empty(*x.shape[:-1], width)


for _name, _real, _blank in (("call_out", _call_out, _blank_answer), ("product", _product, _blank_product)):
    if not hasattr(torch.ops.quickstep, _name):
        torch.library.custom_op(f"quickstep::{_name}", _real, mutates_args=()).register_fake(_blank)


def answering(answer: Answer, function: Callable[[], Any]) -> Any:
    """Run a function whose graph calls out to `answer`, and return its result. Raise any error of a call-out.

    That happens only once the function has finished, on zeros from the failed call-out onwards.
    """
    exchange = _Exchange(answer)
    token = _exchange.set(exchange)
    try:
        result = function()
    finally:
        _exchange.reset(token)
    if exchange.error is not None:
        raise exchange.error
    return result


class CallOut:
    """Numbers the calls out of one run of a twin, and keeps what is needed to repeat them."""

    def __init__(self) -> None:
        self.sites: list[CallOutSite] = []
        #: The options that the block is given.
        self.options: dict[str, Any] = {}
        #: Describes the options that the block has set since it was last asked.
        self.option_writes: Callable[[], Spec] = lambda: ("dict",)
        self._turn: Tensor | None = None
        #: The paths of the twin's modules, by their ids. A call may be given one.
        self.paths: dict[int, str] = {}

    @property
    def has_called_a_patch(self) -> bool:
        """Whether any call-out so far goes to a patch."""
        return any(site.kind == "patch" for site in self.sites)

    def has_options(self, options: dict[str, Any]) -> bool:
        """Say whether these are the block's own options, for which a call-out gets the real ones."""
        return options is self.options

    def __call__(
        self, kind: str, name: str, args: Any, kwargs: dict[str, Any], size: Sequence[int], kernel: str = ""
    ) -> Tensor:
        """Record a call-out that returns one tensor of `size`, in the dtype of its first tensor argument.

        Raise Untraceable if a graph can't pass on one of its arguments. `kind`, `name` and `kernel` are those of
        `CallOutSite`. The arguments must hold a tensor.
        """
        tensors: list[Tensor] = []
        named = {key: PartAt(self.paths[id(each)]) if id(each) in self.paths else each for key, each in kwargs.items()}
        spec = flatten((args, named), tensors, literal)
        if not is_complete(spec):
            raise Untraceable(f"{name} takes an argument that a graph can't pass on")
        if self._turn is None:
            self._turn = tensors[0].new_zeros(1)
        self._turn, result = torch.ops.quickstep.call_out(self._turn, len(self.sites), tensors, list(size))
        self.sites.append(CallOutSite(kind, name, spec, self.option_writes(), kernel))
        return result  # type: ignore[no-any-return]


def live_answer(
    sites: Sequence[CallOutSite],
    block: nn.Module,
    inputs: Sequence[Tensor],
    options: dict[str, Any],
    copies_for_patches: bool,
) -> Answer:
    """Return the function that answers a program's call-outs, with the real block's layers and the real options.

    With `copies_for_patches`, a patch gets copies of its tensors, and the program a copy of its result. Each answer
    first writes into `options` what the block had set by then. Routed modules run eagerly within it.
    """

    def answer(slot: int, tensors: list[Tensor], size: Sequence[int]) -> Tensor:
        """Make the call that was recorded for this slot, on these tensors."""
        site = sites[slot]
        function = block.get_submodule(site.name) if site.kind == "layer" else resolve(site.name)
        is_copied = copies_for_patches and site.kind == "patch"
        options.update(unflatten(site.option_writes, inputs))
        args, kwargs = unflatten(site.arguments, list(map(_own_copy, tensors)) if is_copied else tensors, options)
        kwargs |= {key: block.get_submodule(each.path) for key, each in kwargs.items() if type(each) is PartAt}
        with handled_by(None):
            result = function(*args, **kwargs)
        del args, kwargs  # so that the result's copy can take the place of theirs
        return _own_copy(result) if is_copied and isinstance(result, Tensor) else result

    return answer


def _own_copy(tensor: Tensor) -> Tensor:
    """Return a contiguous copy that shares no memory with the tensor."""
    return tensor.clone(memory_format=torch.contiguous_format)


def taken_by_caller(known: Container[str]) -> dict[str, Any]:
    """Find the keywords that the caller's caller took for itself, each into a variable of the keyword's name.

    It returns, by name, that frame's variables whose names are also strings in its code, except those in `known`.
    """
    frame = sys._getframe(2)
    return {
        name: value for name, value in frame.f_locals.items() if name in frame.f_code.co_consts and name not in known
    }


def layer_stand_in(call_out: CallOut, path: str, layer: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Record a call-out to the layer at `path`, in place of running its `forward` in a trace."""
    return call_out("layer", path, (x, *args), kwargs, _expected_size(layer, x.shape))


def _expected_size(layer: Any, size: Sequence[int]) -> list[int]:
    """Return the size of a linear or convolutional layer's result. Raise Untraceable if its padding is a string."""
    if not isinstance(layer, SIZED_LAYERS):
        return [*size[:-1], layer.out_features]
    if isinstance(layer.padding, str):
        raise Untraceable(f'a layer with code of its own has the padding "{layer.padding}"')
    geometry = zip(size[2:], layer.padding, layer.dilation, layer.kernel_size, layer.stride, strict=True)
    return [size[0], layer.out_channels, *[(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, p, d, k, s in geometry]]
