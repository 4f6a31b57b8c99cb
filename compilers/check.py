"""The first-use check: is the compiled block right, and is it worth using?"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .arguments import Call, flatten, literal, unflatten
from .callouts import Tape, answering
from .host import Host
from .plan import Plan
from .routing import handled_by
from .trace import Rehearsal

_HALF = (torch.float16, torch.bfloat16)
_TOLERANCE = {"cpu": 1e-3}
_TF32_TOLERANCE = 5e-3  # GPUs run fp32 convolutions with 10 bits of mantissa
_COARSE_TOLERANCE = 0.05
_QUICK_SECONDS = 2.0
_SLOW_RATIO, _SLOW_FLOOR_SECONDS, _SLOW_ROUNDS = 1.25, 0.002, 4


@dataclass(frozen=True)
class Verdict:
    #: Why the package must not be used for this call, if it must not.
    fault: str | None = None
    eager_seconds: float | None = None
    compiled_seconds: float | None = None
    #: The size of the first input when it was timed.
    sizes: str = ""

    @property
    def slowness(self) -> str | None:
        eager, compiled = self.eager_seconds, self.compiled_seconds
        if eager and compiled and compiled > max(_SLOW_RATIO * eager, eager + _SLOW_FLOOR_SECONDS):
            return f"it was slower compiled ({compiled * 1000:.0f} ms against {eager * 1000:.0f} ms)"
        return None


class Check:
    """Runs a plan beside the eager block, without touching the call's tensors or repeating a patch."""

    def __init__(self, plan: Plan, call: Call, host: Host) -> None:
        self._plan, self._call, self._host = plan, call, host
        self._tape = Tape(plan.answer(call))
        #: The compiled outputs, for the caller to use if the verdict allows.
        self.outputs: Sequence[Tensor] = ()
        #: The fp32 reference did not fit in memory, so a looser tolerance decided.
        self.was_coarse = False

    def verdict(self, may_time: bool) -> Verdict | None:
        """Return None if this call proves nothing, because the eager block overflows on it."""
        self._plan.write_options(self._call)
        with ExitStack() as stack, handled_by(None):
            self.outputs = self._compiled(stack)
            actual = self._with_questions(self.outputs)
            started = _clock(self._call.device)
            expected = self._with_questions(self._eager())
            eager_seconds = _clock(self._call.device) - started
            if [(t.shape, t.dtype) for t in actual] != [(t.shape, t.dtype) for t in expected]:
                return Verdict("its compiled result has another size or type than the eager one")
            if any(tensor.isnan().any() for tensor in expected):
                return None
            if not self._agree(actual, expected):
                return Verdict("its compiled result differs from the eager one")
        return self._race(eager_seconds) if may_time else Verdict()

    def _compiled(self, stack: ExitStack) -> Sequence[Tensor]:
        return self._plan.execute(self._call.tensors, self._plan.weights(stack), self._tape)

    def _eager(self, widen: bool = False) -> list[Tensor]:
        """Run the real block where that repeats no patch, else its twin. List results as a program does."""
        block, call = self._plan.block, self._call

        def convert(tensor: Tensor) -> Tensor:
            return tensor.float() if widen and tensor.dtype in _HALF else tensor

        inputs = [convert(tensor.clone()) for tensor in call.tensors]
        if widen or self._plan.trace.call_outs:
            with ExitStack() as stack:
                weights = list(map(convert, block.current_weights(stack)))
                result = answering(self._tape, Rehearsal(block, call, self._host, inputs, weights).run)
        else:
            args, kwargs = unflatten(call.spec, inputs, dict(call.options))
            result = type(block.module).forward(block.module, *args, **kwargs)
        tensors = list(inputs)
        flatten(result, tensors, literal)
        return tensors[len(inputs) :] + [inputs[index] for index in self._plan.trace.program.written]

    def _with_questions(self, results: Sequence[Tensor]) -> list[Tensor]:
        questions = {} if self._plan.is_foreign else self._tape.questions  # such a package has its own attention
        return [*results, *[tensor for slot in sorted(questions) for tensor in questions.pop(slot)]]

    def _agree(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
        doubtful = [i for i in range(len(actual)) if not self._is_close(actual[i], expected[i])]
        if not doubtful or self._call.dtype not in _HALF:
            return not doubtful
        # Half precision is itself too coarse a reference. Allow twice its own error against fp32.
        try:
            exact = self._with_questions(self._eager(widen=True))
        except torch.OutOfMemoryError:  # that reference takes twice the memory of anything that the workflow does
            self.was_coarse = True
            return all(self._is_close(actual[i], expected[i], _COARSE_TOLERANCE) for i in doubtful)
        return all(_distance(actual[i], exact[i]) <= 2 * _distance(expected[i], exact[i]) for i in doubtful)

    def _is_close(self, actual: Tensor, expected: Tensor, least: float = 0.0) -> bool:
        if not expected.is_floating_point():
            return torch.equal(actual, expected)
        # A residual connection would hide errors, so measure them against what the block adds.
        size = _distance(expected, torch.zeros_like(expected))
        added = min([size] + [_distance(expected, t) for t in self._call.tensors if t.shape == expected.shape])
        rounding = torch.finfo(expected.dtype).eps * (0.5 if expected.dtype in _HALF else 4)
        tolerance = self._plan.package.tolerance or _TOLERANCE.get(expected.device.type, _TF32_TOLERANCE)
        return _distance(actual, expected) <= max(tolerance, least) * added + rounding * size

    def _race(self, eager_seconds: float) -> Verdict:
        """Time both paths in turns, for as long as the compiled one looks slower."""

        def compiled() -> None:
            with ExitStack() as stack:
                self._compiled(stack)

        with handled_by(None):
            if eager_seconds < _QUICK_SECONDS:  # its first run also chose kernels and faulted in memory
                eager_seconds = min(eager_seconds, self._time(self._eager))
            verdict = Verdict(None, eager_seconds, self._time(compiled))
            for _ in range(_SLOW_ROUNDS):
                if verdict.slowness and verdict.eager_seconds and verdict.compiled_seconds:
                    eager = min(verdict.eager_seconds, self._time(self._eager))
                    verdict = Verdict(None, eager, min(verdict.compiled_seconds, self._time(compiled)))
        return replace(verdict, sizes="×".join(map(str, self._call.tensors[0].shape)))

    def _time(self, function: Callable[[], Any]) -> float:
        self._host.poll()
        started = _clock(self._call.device)
        function()
        return _clock(self._call.device) - started


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _distance(a: Tensor, b: Tensor) -> float:
    """Equal infinities, as in a mask, are no distance apart; an infinity against zero isn't counted either."""
    difference = (a.float() - b.float()).masked_fill_((a == b) | (a.isinf() & (b == 0)), 0)
    return float(torch.linalg.vector_norm(difference))
