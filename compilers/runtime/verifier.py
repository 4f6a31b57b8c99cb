"""Which calls of a run are compared with the host's own code, and what follows when one differs.

Three kinds of call are: the first of each kind of block, the first in the process to reach some native code, and one
more that moves on from run to run.
"""

import contextlib
import time
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..blocks.arguments import Call
from ..blocks.host import Host
from ..cache.evidence import LATE_MISMATCH, Evidence
from ..ir.sizes import Shapes
from ..support.errors import MALFORMED, Fallback
from ..support.reasons import Code, Reason
from .comparison import Agreement, compare
from .coverage import crop_of, is_huge, size_class
from .plan import Plan
from .report import Report
from .trial import Trial

_DIFFERS = Reason(Code.DIFFERS, "its compiled result differs from the eager one. Please report it")
_DIFFERED_LATE = Reason(
    Code.DIFFERED_LATE, "it differed from the eager block only after others like it had run compiled. Please report it"
)
#: In one run of so many, the moving comparison falls in a later step.
_RUNS_FOR_A_LATER_STEP = 8
#: A very long run has another after this many calls. As a prime, it reaches every block.
_CALLS_APART = 4001
#: A larger share of error is explained anew each time.
_MAX_KNOWN_NOISE = 0.05
_MAX_CLASSES = 10_000


class WrongAtSizeOne(Exception):
    """A plan that was traced for larger sizes differs at a size of 1. The call needs a trace of its own."""


@dataclass
class Compared:
    """What a comparison or a race has computed on the whole of a live call."""

    #: The program's outputs, if the live call may take them and need not run again.
    outputs: Sequence[Tensor] | None = None
    #: The times of the eager and the compiled side.
    seconds: tuple[float, float] | None = None


@dataclass
class Covered:
    """What this process has compared so far. It spares no run the comparison of each kind."""

    size_classes: set[Hashable] = field(default_factory=set)
    #: For each kind of block, the share of error that its rounding explains.
    noise: dict[str, float] = field(default_factory=dict)


@dataclass(eq=False)
class History:
    """What one model's earlier runs mean for its next."""

    runs: int = 0
    #: The compiled calls of the last run.
    calls: int = 0

    def next_place(self, blocks: int) -> int:
        """Start a run, and return which of its calls gets the moving comparison, counted from 1.

        `blocks` is the number of block calls in a step, and must not be 0. The first run gets call 4001.
        """
        run = self.runs
        steps = self.calls // blocks
        self.runs = run + 1
        self.calls = 0
        if run == 0:  # it meets all its native code for the first time
            return _CALLS_APART
        rounds, phase = divmod(run, _RUNS_FOR_A_LATER_STEP)
        step = 0
        if phase == 0 and steps > 1:  # the later steps take turns
            step = 1 + (rounds - 1) % (steps - 1)
        return 1 + run % blocks + step * blocks


class Verifier:
    """Picks the calls of one run that are compared, and rejects the kinds of block that differ."""

    def __init__(
        self, host: Host, covered: Covered, evidence: Evidence, history: History, report: Report, blocks: int
    ) -> None:
        self._host = host
        self._covered = covered
        self._evidence = evidence
        self._history = history
        self._report = report
        self.calls = 0
        #: The call that gets the next moving comparison, counted from 1.
        self._place = history.next_place(max(1, blocks))
        #: The kinds of block that have agreed in this run, each with the model's input sizes then.
        self._passed: set[tuple[str, Hashable]] = set()
        #: The plans for which a comparison in this run vouches.
        self._verified: weakref.WeakSet[Plan] = weakref.WeakSet()
        self._rejected = dict[str, Reason]()
        #: The sizes of the model's own inputs. Where they change, a kind's next unverified plan is compared.
        self.step_sizes: Hashable = None

    def is_due_within(self, calls: int) -> bool:
        """Say whether the moving comparison falls on one of the next `calls` calls."""
        return self.calls < self._place <= self.calls + calls

    def count(self, calls: int) -> None:
        """Count calls, such as those in a replayed step, and move the moving comparison on once it is passed."""
        self.calls += calls
        self._history.calls = self.calls
        if self.calls > self._place:
            self._place += _CALLS_APART

    def verify(self, plan: Plan, call: Call) -> Compared:
        """Compare the call if it is due, and return what the live call can use of that.

        Raise Fallback if it must run eagerly, and WrongAtSizeOne if it needs a trace of its own. The call is counted,
        unless its kind has been rejected already. The result is empty if nothing was compared, or only a crop.
        """
        if plan not in self._verified and self._evidence.get(LATE_MISMATCH, plan.kind, self._history):
            self._rejected[plan.kind] = _DIFFERED_LATE  # its first call would mislead this run in the same way
        if reason := self._rejected.get(plan.kind):
            raise Fallback(reason.details, reason.code)
        is_spot_check = self.is_due_within(1)
        self.count(1)
        compared = Compared()
        if plan in self._verified and not is_spot_check:
            return compared
        kind = (plan.kind, self.step_sizes)
        sizes = size_class(plan, call)
        is_new = sizes not in self._covered.size_classes
        is_first = is_new or kind not in self._passed
        if is_first or is_spot_check:
            crop = None if is_new and is_huge(call) else crop_of(plan, call, may_drop_tokens=kind in self._passed)
            if not self._compare(plan, call, crop, compared):
                raise self._rejection(plan, is_late=not is_first)
        if len(self._covered.size_classes) > _MAX_CLASSES or len(self._passed) > _MAX_CLASSES:
            self._covered.size_classes.clear()
            self._passed.clear()
        self._covered.size_classes.add(sizes)
        self._passed.add(kind)
        self._verified.add(plan)
        return compared

    def _compare(self, plan: Plan, call: Call, crop: Shapes | None, compared: Compared) -> bool:
        """Say whether the two sides agree, and leave in `compared` what the live call can use.

        A crop may be unlike any real input, so a doubt about it is settled on the whole call. It reports the
        comparison, and remembers the noise that it finds for the kind. Raise Fallback if the whole call's eager result
        has a NaN.
        """
        agreement: Agreement | None = None
        noise = self._covered.noise
        started = time.perf_counter()
        reused_seconds = 0.0
        with self._host.memory.extra_work(call.device):  # a package allocates its workspaces on first use
            if crop is not None:
                with contextlib.suppress(Fallback, RuntimeError, *MALFORMED):  # a crop may have cut a wrong axis
                    agreement = compare(Trial(plan, call, self._host, crop), noise.get(plan.kind, 0.0))
            if agreement is None:
                trial = Trial(plan, call, self._host)
                agreement = compare(trial, noise.get(plan.kind, 0.0))
                if agreement is not None:
                    compared.seconds = agreement.eager_seconds, agreement.compiled_seconds
                    if trial.is_as_live and agreement.outputs is not None:
                        compared.outputs = agreement.outputs
                        reused_seconds = agreement.compiled_seconds
        self._report.add_overhead("compare", time.perf_counter() - started - reused_seconds)
        self._report.count("comparisons")
        if agreement is not None:
            self._report.agree(agreement.difference)
            if agreement.noise:
                noise[plan.kind] = min(agreement.noise, _MAX_KNOWN_NOISE)
        return agreement is not None

    def _rejection(self, plan: Plan, is_late: bool) -> Exception:
        """Return the error for a plan that differed, and reject its kind unless a size of 1 may be the cause.

        `is_late` means that only the moving comparison found it. The kind then stays eager while the model is loaded.
        """
        if is_late:
            self._evidence.keep(LATE_MISMATCH, plan.kind, True, self._history)
        elif plan.broken_assumptions:
            return WrongAtSizeOne()
        reason = self._rejected[plan.kind] = _DIFFERED_LATE if is_late else _DIFFERS
        return Fallback(reason.details, reason.code)
