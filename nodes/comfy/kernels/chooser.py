"""One run's attention: each kind of call gets the fastest kernel that has not failed on this model."""

import functools
import math
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ....compilers.blocks.arguments import dtype_name
from ....compilers.blocks.callouts import taken_by_caller
from ....compilers.blocks.values import qualified_name
from ....compilers.runtime.catalogue import shared_catalogue
from ....compilers.runtime.race import Estimate, Standing
from ....compilers.runtime.report import Source
from ....compilers.support.containment import with_eager_fallback
from ....compilers.support.digests import digest
from ....compilers.support.errors import NoGraph
from ....compilers.support.reasons import Code, Reason
from ....switch import FASTEST
from ...boundary.net import contained, report
from ..attention import TAKEN_FOR_OVERRIDES, Attention, is_sdpa_replaced, preferences
from .contest import Contest, Run, amount_of
from .exact import MAX_ERROR, Exact, is_finite, rounding_error
from .ledger import Finding, Ledger, Record, fingerprint
from .offer import AttentionKernel, is_capturable, kernels_beside


@dataclass
class _Kind:
    """The calls that share a choice."""

    key: str
    title: str
    dtype: torch.dtype
    #: Whether an approximate kernel may serve them.
    is_lenient: bool
    #: The fastest first.
    kernels: list[AttentionKernel]
    findings: dict[str, Finding]
    standing: Standing | None
    #: The work of the kind's first call, as `amount_of` counts it.
    amount: int
    #: The default kernel.
    usual: AttentionKernel
    chosen: AttentionKernel
    #: The calls that reached the chooser in all, and in the run's first step. A CUDA graph's calls don't.
    calls: int = 0
    first_step_calls: int = 0

    def estimate(self, kernel: AttentionKernel) -> Estimate | None:
        """Return a kernel's estimated time for one call, against the default's. None means that it was not raced."""
        if self.standing is None or kernel.name not in self.standing.ranking:
            return None
        usual = self.usual if self.usual.name in self.standing.ranking else kernel
        return self.standing.estimate(kernel.name, usual.name, self.amount)

    def max_error(self, kernel: AttentionKernel) -> float:
        """Return the largest error that a kernel may have on these calls.

        It is a relative L2 distance: `MAX_ERROR` for an inexact kernel on lenient calls, and else what rounding
        explains.
        """
        return MAX_ERROR if self.is_lenient and not kernel.is_exact else rounding_error(self.dtype)


class Chooser:
    """Stands in ComfyUI's options as the override of attention, in compiled and uncompiled blocks alike."""

    def __init__(self, setting: str, contest: Contest, network: nn.Module, patcher: Any) -> None:
        self._setting = setting
        self._contest = contest
        self._report = contest.report
        self._name = type(network).__name__
        self._model = fingerprint(network, patcher)
        self._ledger: Ledger
        self._kinds: dict[Hashable, _Kind] = {}
        self._sigmas: Tensor | None = None
        self._sigma = 0.0
        self._steps = 0
        #: The kernels and kinds that have passed so far in this step.
        self._passed: set[tuple[str, str]] = set()
        self._has_remarked = False
        self._ran_uncapturable = False

    def __deepcopy__(self, memo: Any) -> "Chooser":
        return self

    def follow(self, sigmas: Any) -> None:
        """Take note of the noise level in the options' `sigmas`. Another level means that a new step has begun.

        The level is their maximum. Anything but a plain tensor is ignored, and so is the same tensor as last time.
        """
        if type(sigmas) is Tensor and sigmas is not self._sigmas:
            sigma = float(sigmas.max())
            if sigma != self._sigma:
                self._end_step()
                self._steps += 1
            self._sigmas, self._sigma = sigmas, sigma

    def __call__(self, default: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Answer one attention call with the layer's own kernel if it names one, and else with the chosen one.

        `default` is the kernel that ComfyUI would have run. It serves calls that no other may, or if choosing fails.
        """
        wishes = {}
        with contained("The choice of attention"):
            wishes = preferences(taken_by_caller(TAKEN_FOR_OVERRIDES))
        for wish in wishes.values():
            own = getattr(wish, "function", None)
            if callable(own):
                self.note("the model's file names a kernel for some layers")
                return own(*args, **kwargs)  # type: ignore[no-any-return]
        return with_eager_fallback(
            lambda plain: self._attend(plain, default, args, kwargs),
            lambda: default(*args, **kwargs),
            functools.partial(report, "The choice of attention"),
        )

    def _attend(self, plain: Callable[[], Tensor], default: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        """Run a call with the fastest kernel that passes, or else with `plain`, which runs the default."""
        passed_on = {name: kwargs[name] for name in ("transformer_options", "_inside_attn_wrapper")}
        call = Attention(*args, **{name: value for name, value in kwargs.items() if name not in passed_on})
        if obstacle := _obstacle(call, default):
            self.note(obstacle)
            self._ran_uncapturable |= not is_capturable(qualified_name(default))
            return plain()

        def run(kernel: AttentionKernel, given: Attention) -> Tensor:
            """Call a kernel. Raise ValueError if its result has the wrong size or dtype."""
            result = kernel.function(given.q, given.k, given.v, given.heads, **passed_on, **given.keywords())
            if (list(result.shape), result.dtype) != (call.result_size(), call.q.dtype):
                raise ValueError("its result has another size or type")
            return result

        kind = self._kind_of(call, default, run)
        kind.calls += 1
        if self._steps <= 1:
            kind.first_step_calls += 1
        while not self._is_last_resort(kind):
            if (result := self._attempt(kind, call, run)) is not None:
                return result
        return plain()

    def for_graph(self) -> Hashable:
        """Return the chosen kernels, as a key for a CUDA graph. Raise NoGraph if one is unsafe or due for a check."""
        kinds = self._kinds.values()
        if self._ran_uncapturable or not all(kind.chosen.is_capturable for kind in kinds):
            raise NoGraph("the chosen attention kernel is not known to be safe in one")
        if any(map(self._needs_check, kinds)):
            raise NoGraph("an attention kernel is being checked on this model, which happens once")
        return frozenset((kind.key, kind.chosen.identity) for kind in kinds)

    def note(self, obstacle: str) -> None:
        """Tell the user, once in a run, that attention stays as it is because of this obstacle."""
        reason = Reason(Code.ATTENTION_KEPT, f'"{self._setting}" leaves attention as it is where {obstacle}.')
        self._has_remarked = True
        if reason not in self._report.remarks:
            self._report.remark(reason)

    def close(self) -> None:
        """Store what was learnt, and add the kernels and their gain to the run's report.

        If no call was served, only tell the user why. During an exception, the last step's passes are not recorded.
        """
        if not self._kinds:
            if not self._has_remarked and sys.exc_info()[0] is None:
                self.note("a model does not pass ComfyUI's options on to its attention")
            return
        if sys.exc_info()[0] is None:
            self._end_step()
        self._ledger.save()
        for kind in self._kinds.values():
            self._show(kind)
            calls = kind.first_step_calls * max(1, self._steps) if self._report.graphs else kind.calls
            self._report.credit(Source.ATTENTION, kind.estimate(kind.chosen), calls)
        self._report.kernels = list(dict.fromkeys(kind.chosen.name for kind in self._kinds.values()))

    def _kind_of(self, call: Attention, default: Callable[..., Tensor], run: Run) -> _Kind:
        """Return a call's kind. The first call of each holds a contest, and chooses a kernel.

        Sizes within a factor of two share a choice.
        """
        q, k, _, mask = call.by_heads()
        form = [dtype_name(q.dtype), q.shape[1], k.shape[1], call.width, call.has_heads, call.keeps_heads]
        form += [None if mask is None else f"{mask.dtype} {mask.shape[2] > 1}", *call.extras]
        form += [size.bit_length() for size in (q.shape[0], q.shape[2], k.shape[2])]
        name = (default, call.allows_approximation, *form)
        if (kind := self._kinds.get(name)) is not None:
            return kind
        if not self._kinds:
            self._ledger = Ledger(shared_catalogue().evidence, q.device, self._model)
        is_lenient = self._setting == FASTEST and call.allows_approximation
        key = digest(form)
        usual, *others = kernels_beside(default, q.device)
        kernels = [usual, *[each for each in others if is_lenient or not each.is_approximate]]
        with self._report.preparing():
            findings, standing = self._contest.hold(kernels, call, key, run, self._ledger)
        places = {name: place for place, name in enumerate(standing.ranking if standing else ())}
        kernels.sort(key=lambda each: places.get(each.name, math.inf))
        title = f"{q.shape[0]} × {q.shape[1]} heads, {q.shape[2]} × {k.shape[2]} tokens"
        if mask is not None:
            title += ", masked"
        kind = self._kinds[name] = _Kind(
            key, title, q.dtype, is_lenient, kernels, findings, standing, amount_of(call), usual=usual, chosen=usual
        )
        self._choose()
        return kind

    def _is_last_resort(self, kind: _Kind) -> bool:
        """Say whether the chosen kernel is the default, and is to run without a check.

        The default needs no check where it is exact, and can't be dropped where nothing else is left.
        """
        return kind.chosen.is_default and (kind.chosen.is_exact or bool(self._fault(kind, kind.chosen)))

    def _needs_check(self, kind: _Kind) -> bool:
        """Say whether the chosen kernel's results must be measured against exact attention in this step.

        Every call is checked at a noise level above or below all those at which its kernel has passed.
        """
        record = self._ledger.record(kind.chosen.identity, kind.key) or Record()
        return not (record.lowest <= self._sigma <= record.highest or self._is_last_resort(kind))

    def _attempt(self, kind: _Kind, call: Attention, run: Run) -> Tensor | None:
        """Return the chosen kernel's result. None means that it has failed, and the choice has been made again."""
        kernel = kind.chosen
        is_due = self._needs_check(kind)
        result = self._checked(kind, kernel, call, run, Exact(call) if is_due else None)
        if result is None:
            self._choose()
            self._ledger.save()
            if fault := self._fault(kind, kernel):
                text = f"The attention kernel {kernel.name} is dropped for {self._name}: {fault}."
                self._report.remark(Reason(Code.KERNEL_DROPPED, text))
        elif is_due:
            self._passed.add((kernel.identity, kind.key))
        return result

    def _checked(
        self, kind: _Kind, kernel: AttentionKernel, call: Attention, run: Run, exact: Exact | None
    ) -> Tensor | None:
        """Run a kernel, and measure its result if `exact` is given or an inexact kernel's result is not finite.

        Return the result. If the kernel fails, return None and keep the reason. A measured error goes into the ledger,
        even if it passes. A result that the call's own inputs have spoilt is returned.
        """
        try:
            result = run(kernel, call)
        except Exception as error:
            kind.findings[kernel.name] = self._contest.fault_of(error)  # for this run
            return None
        # Another prompt or LoRA can make an approximate kernel overflow, and one NaN blackens the whole image.
        if exact is None and (kernel.is_exact or is_finite(result)):
            return result
        if (distance := (exact or Exact(call)).error_of(result)) is None:
            return result
        self._ledger.add(kernel.identity, kind.key, Record(error=distance))
        return result if distance <= kind.max_error(kernel) else None

    def _fault(self, kind: _Kind, kernel: AttentionKernel) -> str | None:
        """Return why a kernel may not serve this kind of call, or None if it may.

        The error that counts is its worst on this model over all kinds of call.
        """
        if kernel.is_approximate and not kind.is_lenient:
            return "it is approximate"
        error = self._ledger.worst_error(kernel.identity)
        if error == math.inf:
            return "its result was not a number"
        limit = kind.max_error(kernel)
        if error > limit and not (kernel.is_default and kernel.is_exact):
            return f"its result was {error:.1%} from exact attention, and the limit is {limit:.1%}"
        return kind.findings[kernel.name].fault

    def _choose(self) -> None:
        """Give each kind its fastest kernel without a fault, or else the default."""
        for kind in self._kinds.values():
            kind.chosen = next((kernel for kernel in kind.kernels if not self._fault(kind, kernel)), kind.usual)
            self._show(kind)

    def _end_step(self) -> None:
        """Record this step's noise level for each kernel and kind that has passed in it."""
        while self._passed:
            self._ledger.add(*self._passed.pop(), Record(self._sigma, self._sigma))

    def _show(self, kind: _Kind) -> None:
        """Put each kernel's time, error and outcome for this kind into the run's report."""

        def row(kernel: AttentionKernel) -> dict[str, Any]:
            """Return one kernel's row of the report."""
            record = self._ledger.record(kernel.identity, kind.key)
            error = kind.findings[kernel.name].error if record is None else record.error
            error = None if error == math.inf else error
            outcome = {"is_chosen": kernel is kind.chosen, "dropped": self._fault(kind, kernel)}
            estimate = kind.estimate(kernel)
            return {"name": kernel.name, "seconds": estimate and estimate.seconds, "error": error, **outcome}

        self._report.show_kernels(self._name, kind.title, list(map(row, kind.kernels)))


def _obstacle(call: Attention, default: Callable[..., Tensor]) -> str | None:
    """Return why this call must go to the default kernel, or None if another may serve it."""
    if is_sdpa_replaced():
        return "another pack has replaced torch's attention"
    if call.is_upcast() and not is_capturable(qualified_name(default)):
        return "it is computed in fp32 on purpose"
    if call.has_unknown_arguments or call.k.numel() != call.v.numel() or not call.q.numel() * call.k.numel():
        return "a layer asks for something that not all kernels do"
    return None
