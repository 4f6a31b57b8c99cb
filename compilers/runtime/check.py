"""The check at each new size: is the compiled block right, and is it worth using?

The two paths run one after the other, and only sketches of their results are kept, so the check needs no more memory
than the block. It runs no patch: both paths get the same made-up answers, and what they ask is compared too. A block
without patches is compared with the host's own code, attention kernel and weights.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..blocks.arguments import Call, flatten, literal, unflatten
from ..blocks.callouts import Answer, answering
from ..blocks.host import Host
from ..blocks.routing import handled_by
from ..devices import device_for
from ..support.sketch import Sketch
from ..tracing.trace import TwinRun
from .plan import Plan

#: Raise this when stored verdicts can no longer be believed, as after mending a check that rejected right blocks.
REVISION = 1
_HALF = (torch.float16, torch.bfloat16)
#: A difference below this ratio or these seconds can't be told from noise.
_SLOW_RATIO, _SLOW_FLOOR_SECONDS = 1.02, 0.0002
_MOST_ROUNDS, _LEAST_SECONDS = 5, 0.05
#: The two paths round a little apart, so at worst each meets its own rounding errors, in a few layers in a row.
_ROUNDINGS = 2
_NUDGE_STEP = 7


@dataclass(frozen=True)
class Verdict:
    #: Why the package must not be used for this call, if it must not.
    fault: str | None = None
    eager_seconds: float | None = None
    compiled_seconds: float | None = None
    #: The size of the first input when it was timed.
    sizes: str = ""
    #: The numbers in all inputs then.
    amount: int = 0

    @property
    def slowness(self) -> str | None:
        eager, compiled = self.eager_seconds, self.compiled_seconds
        if eager and compiled and compiled > max(_SLOW_RATIO * eager, eager + _SLOW_FLOOR_SECONDS):
            return f"it was slower compiled at this size ({compiled * 1000:.1f} ms against {eager * 1000:.1f} ms)"
        return None


#: One way to run the block. It lists its results as a program does.
Way = Callable[[Answer], Sequence[Tensor]]


class Check:
    """Runs a plan beside the eager block, and leaves the call's tensors as they were."""

    def __init__(self, plan: Plan, call: Call, host: Host) -> None:
        self._plan, self._call, self._host = plan, call, host
        self._rewind = plan.block.rewind_point()
        self._kept: Sequence[Tensor] | None = None
        self._has_patches = len(plan.pure_slots) < len(plan.trace.call_outs)

    def verdict(self, may_time: bool) -> Verdict | None:
        """Return None if this call proves nothing, because the eager block overflows on it."""
        self._plan.write_options(self._call)
        with handled_by(None):
            eager = self._twin if self._has_patches else self._block
            expected, actual = self._observe(eager), self._observe(self._compiled, is_kept=not may_time)
            if [(t.shape, t.dtype) for t in actual] != [(t.shape, t.dtype) for t in expected]:
                return Verdict("its compiled result has another size or type than the eager one")
            if any(result.has_nan for result in expected):
                return None
            if not self._agree(actual, expected, eager):
                return Verdict("its compiled result differs from the eager one")
            self._plan.checked = self._kept
            if not may_time:
                return Verdict()
            try:
                return self._race(eager)
            finally:
                self._rewind()

    def _compiled(self, answer: Answer) -> Sequence[Tensor]:
        with ExitStack() as stack:
            return self._plan.execute(self._call.tensors, self._plan.weights(stack), answer)

    def _block(self, answer: Answer) -> Sequence[Tensor]:
        module, inputs = self._plan.block.module, self._inputs()
        if self._call.has_objects and not self._plan.trace.program.written:  # the real ones, in case a copy differs
            args, kwargs = self._call.given
        else:
            args, kwargs = unflatten(self._call.spec, inputs, dict(self._call.options))
        return self._listed(type(module).forward(module, *args, **kwargs), inputs)

    def _twin(self, answer: Answer) -> Sequence[Tensor]:
        block, inputs = self._plan.block, self._inputs()
        with ExitStack() as stack:
            twin_run = TwinRun(block, self._call, self._host.options, inputs, block.current_weights(stack))
            return self._listed(answering(answer, twin_run.run), inputs)

    def _inputs(self) -> list[Tensor]:
        written = self._plan.trace.program.written
        return [_copy(tensor) if index in written else tensor for index, tensor in enumerate(self._call.tensors)]

    def _listed(self, result: object, inputs: list[Tensor]) -> list[Tensor]:
        tensors = list(inputs)
        flatten(result, tensors, literal)
        return tensors[len(inputs) :] + [inputs[index] for index in self._plan.trace.program.written]

    def _observe(self, way: Way, is_nudged: bool = False, is_kept: bool = False) -> list[Sketch]:
        """Sketch the results of one run, followed by all that it passed to its call-outs."""
        questions: list[Sketch] = []

        def answer(slot: int, tensors: list[Tensor], size: Sequence[int]) -> Tensor:
            questions.extend(map(Sketch, tensors))
            result = _made_up(slot, tensors[0], size)
            if is_nudged:
                _nudge(result)
            return result

        with _nudged(self._call.tensors if is_nudged else []):
            # A foreign package does its own attention, so only the real kernel gives a result to compare with.
            results = way(answer if self._has_patches and not self._plan.is_foreign else self._plan.answer(self._call))
            sketches = [*map(Sketch, results), *questions]
        # After a rewind the live call must fetch the weights itself, or the next step would get their first use.
        if not self._rewind() and is_kept and not self._has_patches:
            self._kept = results
        return sketches

    def _agree(self, actual: Sequence[Sketch], expected: Sequence[Sketch], eager: Way) -> bool:
        shapes = {result.shape for result in expected}
        inputs = [Sketch(t) for t in self._call.tensors if t.shape in shapes and t.is_floating_point()]
        errors = [ours.distance(theirs) for ours, theirs in zip(actual, expected, strict=True)]
        doubtful = [i for i, error in enumerate(errors) if not error <= self._allowance(expected[i], inputs)]
        if not doubtful or self._call.dtype not in _HALF:
            return not doubtful
        # Half precision is a coarse reference. Allow twice what eager moves when last digits of its inputs change.
        self._kept = None
        nudged = self._observe(eager, is_nudged=True)
        return all(errors[i] <= 2 * nudged[i].distance(expected[i]) < torch.inf for i in doubtful)

    def _allowance(self, expected: Sketch, inputs: Sequence[Sketch]) -> float:
        if not expected.dtype.is_floating_point:
            return 0.0
        # A residual connection would hide errors, so measure them against what the block adds.
        added = min([expected.size] + [expected.distance(given) for given in inputs if given.shape == expected.shape])
        rounding = torch.finfo(expected.dtype).eps * (0.5 if expected.dtype in _HALF else 4)
        tolerance = self._plan.package.tolerance or device_for(self._call.device).tolerance
        return max(tolerance, _ROUNDINGS * self._plan.block.rounding) * added + rounding * expected.size

    def _race(self, eager: Way) -> Verdict:
        """Time both paths in turns: while the compiled one looks slower, or the times are too short to trust."""
        verdict, spent = Verdict(None, torch.inf, torch.inf), 0.0
        for _ in range(_MOST_ROUNDS):
            theirs, ours = self._time(eager), self._time(self._compiled)
            verdict = Verdict(None, min(theirs, verdict.eager_seconds or 0), min(ours, verdict.compiled_seconds or 0))
            if (spent := spent + theirs + ours) > _LEAST_SECONDS and not verdict.slowness:
                break
        return replace(verdict, sizes="×".join(map(str, self._call.tensors[0].shape)), amount=self._call.amount)

    def _time(self, way: Way) -> float:
        """Attention kernels and uploads are part of the time. Patches can't be, as they must not run twice."""
        live, pure, device = self._plan.answer(self._call), self._plan.pure_slots, device_for(self._call.device)

        def answer(slot: int, tensors: list[Tensor], size: Sequence[int]) -> Tensor:
            return live(slot, tensors, size) if slot in pure else tensors[0].new_zeros(size)

        self._host.user.poll()
        if device.is_card:  # in a step, a block's launches and uploads run beside the block before it
            way(answer)
        return device.timed(lambda: way(answer))[1]


def _copy(tensor: Tensor) -> Tensor:
    """Whether `contiguous` and `reshape` give a view, which a write then goes through, depends on the strides."""
    if 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _made_up(slot: int, like: Tensor, size: Sequence[int]) -> Tensor:
    if not like.is_floating_point():
        return like.new_zeros(size)
    return like.new_empty(size).normal_(generator=torch.Generator(like.device).manual_seed(slot))


@contextmanager
def _nudged(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Copies would not fit wherever the block does, so nudge in place, and then back."""
    with ExitStack() as stack:
        for tensor in tensors:
            _nudge(tensor)
            stack.callback(_nudge, tensor)
        yield


@torch.inference_mode()
def _nudge(tensor: Tensor) -> None:
    """Flip the last bit of a seventh of the numbers. Zeros and infinities stay, since masks are made of them.

    Every token or pixel must get some, or the block would round most of them as it did before. Channels may come
    second or last, so the chosen numbers lie on diagonals of those two axes.
    """
    if tensor.dtype not in _HALF or not tensor.ndim or 0 in tensor.stride():
        return
    if tensor.ndim < 3:
        parts = [tensor[..., ::_NUDGE_STEP]]
    else:
        parts = [tensor[:, start::_NUDGE_STEP, ..., start::_NUDGE_STEP] for start in range(_NUDGE_STEP)]
    for some in parts:
        some.view(torch.int16).bitwise_xor_(some.isfinite() & (some.abs() >= torch.finfo(some.dtype).tiny))
