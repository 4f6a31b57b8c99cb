"""Compare a compiled call with the host's own code.

The two run one after the other, and only sketches of the eager results are kept. So beside the block's own memory, a
comparison needs only copies of the inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..blocks.arguments import Spec, flatten, literal, unflatten
from ..blocks.values import describe_data
from ..devices import device_for
from ..support.errors import Fallback
from ..support.sketch import Sketch
from .trial import Trial

_HALF = (torch.float16, torch.bfloat16)
#: For each dtype, an integer type of its size and the bit that a nudge flips. That is the last one in half precision.
_NUDGED_BITS = {torch.float16: (torch.int16, 1), torch.bfloat16: (torch.int16, 1), torch.float32: (torch.int32, 2**11)}
#: A nudge changes one element in so many.
_NUDGE_STEP = 7
#: Each side meets rounding errors of its own.
_ROUNDINGS = 2


@dataclass(frozen=True)
class Agreement:
    """What a comparison found, where the compiled and the eager side agreed."""

    #: The program's outputs, unless their memory was needed.
    outputs: Sequence[Tensor] | None
    compiled_seconds: float
    eager_seconds: float
    #: The largest error, as a share of what the block adds to its input.
    difference: float
    #: The share that rounding was found to explain, if that had to be measured.
    noise: float = 0.0


class _Effects(NamedTuple):
    """All that one run of a block gives and does."""

    #: Its result without the tensors' values, and the options that it leaves.
    structure: tuple[Spec, str]
    #: The new tensors of its result, and then the inputs that the program writes into.
    tensors: list[Sketch]
    has_other_writes: bool = False
    seconds: float = 0.0


def compare(trial: Trial, known_noise: float) -> Agreement | None:
    """Run a trial eagerly and compiled, and return how well the two agree. None means that they differ.

    `known_noise` is a share of error that rounding has explained before. Raise Fallback if the eager result has a NaN.
    In half precision or with rounded inputs, an error beyond the tolerance still passes if nudging the inputs moves the
    eager result half as far. The agreement then has no outputs.
    """
    expected = _eager_effects(trial)
    if any(result.has_nan for result in expected.tensors):
        raise Fallback("its eager result is not a number, so the compiled one can't be compared with it")
    outputs, seconds = trial.compiled()
    actual = _compiled_effects(trial, outputs)
    if expected.has_other_writes or _form(actual) != _form(expected):
        return None
    errors = [ours.distance(theirs) for ours, theirs in zip(actual.tensors, expected.tensors, strict=True)]
    added = _added_sizes(trial, expected.tensors)
    difference = max([_share(error, size) for error, size in zip(errors, added, strict=True)], default=0.0)
    tolerance = max(trial.plan.package.tolerance or device_for(trial.call.device).tolerance, known_noise)
    allowed = [tolerance * size + _last_digit(result) for size, result in zip(added, expected.tensors, strict=True)]
    doubtful = [index for index, error in enumerate(errors) if not error <= allowed[index]]  # a NaN is doubtful too
    if not doubtful:
        return Agreement(outputs, seconds, expected.seconds, difference)
    if trial.call.dtype not in _HALF and not trial.plan.block.rounds_inputs:
        return None

    # Eager is a coarse reference here. So see how far it moves itself when the last digits of its inputs change.
    del outputs  # to leave the eager block its memory
    nudged = _eager_effects(trial, is_nudged=True)
    explained = {index: _ROUNDINGS * nudged.tensors[index].distance(expected.tensors[index]) for index in doubtful}
    if not all(errors[index] <= size < torch.inf for index, size in explained.items()):
        return None
    noise = min(_share(size, added[index]) for index, size in explained.items())
    return Agreement(None, seconds, expected.seconds, difference, noise)


def _eager_effects(trial: Trial, is_nudged: bool = False) -> _Effects:
    """Run the eager block on copies, and sketch its effects. `is_nudged` first flips low bits of the inputs."""
    inputs = trial.copied_inputs()
    options = trial.copied_options()
    written = trial.plan.trace.program.written
    if is_nudged:
        for tensor in inputs:
            flip_low_bits(tensor)
    versions = [tensor._version for tensor in inputs]
    result, seconds = trial.timed_eager(inputs, options)
    changed = {index for index, tensor in enumerate(inputs) if tensor._version != versions[index]}
    effects = _effects(result, options, inputs, [inputs[index] for index in written])
    return effects._replace(has_other_writes=not changed <= set(written), seconds=seconds)


def _compiled_effects(trial: Trial, outputs: Sequence[Tensor]) -> _Effects:
    """Return the effects that the program's outputs stand for, without applying them to the live call."""
    trace = trial.plan.trace
    options = trial.copied_options()
    count = len(trace.program.outputs)
    options.update(unflatten(trace.option_writes, trial.tensors))
    # For a view of a whole tensor, a package can return that tensor itself. The live call gets a new view, as in eager.
    distinct = [output.detach() for output in outputs[:count]]
    result = unflatten(trace.result, [*trial.tensors, *distinct])
    return _effects(result, options, trial.tensors, outputs[count:])


def _effects(result: Any, options: dict[str, Any], inputs: Sequence[Tensor], written: Sequence[Tensor]) -> _Effects:
    """Describe a result and the options, and sketch the result's new tensors and the written inputs.

    Options whose values are plain dicts are left out.
    """
    tensors = list(inputs)
    structure = flatten(result, tensors, literal)
    plain = {name: value for name, value in options.items() if type(value) is not dict}  # those can hold themselves
    new_tensors = tensors[len(inputs) :]
    return _Effects((structure, describe_data(plain)), list(map(Sketch, [*new_tensors, *written])))


def _form(effects: _Effects) -> object:
    """Return what must be exactly equal on both sides: the structure, and each tensor's shape and dtype."""
    return effects.structure, [(tensor.shape, tensor.dtype) for tensor in effects.tensors]


def _added_sizes(trial: Trial, results: Sequence[Sketch]) -> list[float]:
    """Measure what the block adds to its input in each result. A residual connection would hide errors otherwise.

    Each size is the result's distance from the nearest input of its shape, or its own norm if that is less. An exact
    result gets 0.
    """
    shapes = {result.shape for result in results}
    inputs = [Sketch(tensor) for tensor in trial.tensors if tensor.shape in shapes and tensor.is_floating_point()]

    def added(result: Sketch) -> float:
        return min([result.norm, *[result.distance(given) for given in inputs if given.shape == result.shape]])

    return [0.0 if result.is_exact else added(result) for result in results]


def _last_digit(result: Sketch) -> float:
    """Return how far storing a result in its dtype can move it, as a norm. An exact result gets 0."""
    if result.is_exact:
        return 0.0
    epsilons = 0.5 if result.dtype in _HALF else 4
    return torch.finfo(result.dtype).eps * epsilons * result.norm


def _share(part: float, whole: float) -> float:
    """Return `part / whole`, or 0 if the whole is 0."""
    return part / whole if whole else 0.0


@torch.inference_mode()
def flip_low_bits(tensor: Tensor) -> None:
    """Flip a low bit in a seventh of the elements, in place. Zeros and infinities stay, since masks are made of them.

    Every token or pixel must get some, or the block would round most of them as it did before. Channels may come second
    or last, so the chosen elements lie on diagonals of those two axes. Only float16, bfloat16 and float32 change, and
    never a scalar or an expanded tensor.
    """
    if tensor.dtype not in _NUDGED_BITS or not tensor.ndim or 0 in tensor.stride():
        return
    if tensor.ndim < 3:
        parts = [tensor[..., ::_NUDGE_STEP]]
    else:
        parts = [tensor[:, start::_NUDGE_STEP, ..., start::_NUDGE_STEP] for start in range(_NUDGE_STEP)]
    integer, bit = _NUDGED_BITS[tensor.dtype]
    for part in parts:
        is_ordinary = part.isfinite() & (part.abs() >= torch.finfo(part.dtype).tiny)
        part.view(integer).bitwise_xor_(is_ordinary.to(integer) * bit)
