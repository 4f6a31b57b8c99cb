"""Which calls of a run are compared with the host's own code, and what follows when one differs.

Three kinds of call are: the first of each kind of block, the first in the process to reach some native code, and one
more that moves on from run to run.
"""

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..blocks.arguments import Call
from ..blocks.host import Host
from ..ir.sizes import Shapes
from ..support.errors import Fallback
from .comparison import Agreement, compare
from .coverage import crop_of, is_huge, size_class
from .plan import Plan
from .status import STATUS
from .tally import Tally
from .trial import Trial

_DIFFERS = "its compiled result differs from the eager one. Please report it"
_DIFFERED_LATE = "it differed from the eager block only after others like it had run compiled. Please report it"
#: In one run of so many, the moving comparison falls in a later step.
_RUNS_FOR_A_LATER_STEP = 8
#: A very long run has another after this many calls. As a prime, it reaches every block.
_CALLS_APART = 4001
#: A larger share of error is explained anew each time.
_MOST_KNOWN_NOISE = 0.05
_MOST_CLASSES = 10_000


class WrongAtSizeOne(Exception):
    """A plan that was traced for larger sizes differs at a size of 1. The call needs a trace of its own."""


class Compared(NamedTuple):
    """The outputs that a comparison has computed for the live call, which then need not run again."""

    outputs: Sequence[Tensor]
    #: None if the time includes loading the package's kernels.
    seconds: float | None


@dataclass
class Covered:
    """What this process has compared so far. It spares no run the comparison of each kind."""

    size_classes: set[Hashable] = field(default_factory=set)
    #: For each kind of block, the share of error that its rounding explains.
    noise: dict[str, float] = field(default_factory=dict)


@dataclass
class History:
    """What one model's earlier runs mean for its next."""

    runs: int = 0
    #: The compiled calls of the last run.
    calls: int = 0
    #: Kinds whose first call agreed, though a later one did not. The next run would be misled in the same way.
    wrong_kinds: set[str] = field(default_factory=set)

    def next_place(self, blocks: int) -> int:
        """Start a run, and return the number of its call that is compared besides the first ones."""
        run, steps = self.runs, self.calls // blocks
        self.runs, self.calls = run + 1, 0
        if run == 0:  # it meets all its native code for the first time
            return _CALLS_APART
        rounds, phase = divmod(run, _RUNS_FOR_A_LATER_STEP)
        step = 1 + (rounds - 1) % (steps - 1) if phase == 0 and steps > 1 else 0
        return 1 + run % blocks + step * blocks


class Verifier:
    """Lasts for one run."""

    def __init__(self, host: Host, covered: Covered, history: History, tally: Tally, blocks: int) -> None:
        self._host, self._covered, self._history, self._tally = host, covered, history, tally
        self._calls, self._place = 0, history.next_place(max(1, blocks))
        self._passed: set[tuple[str, Hashable]] = set()
        self._rejected = dict.fromkeys(history.wrong_kinds, _DIFFERED_LATE)
        #: The sizes of the model's own inputs. Where they change, each kind is compared again.
        self.step_sizes: Hashable = None

    def is_due_within(self, calls: int) -> bool:
        return self._calls < self._place <= self._calls + calls

    def count(self, calls: int) -> None:
        """Take note of compiled calls, such as those in a replayed step."""
        self._history.calls = self._calls = self._calls + calls
        if self._calls > self._place:
            self._place += _CALLS_APART

    def verify(self, plan: Plan, call: Call) -> Compared | None:
        """Compare the call if it is due, and raise Fallback if it must run eagerly."""
        if plan.kind in self._rejected:
            raise Fallback(self._rejected[plan.kind])
        is_spot_check = self.is_due_within(1)
        self.count(1)
        if plan.is_verified and not is_spot_check:
            return None
        kind, sizes = (plan.kind, self.step_sizes), size_class(plan, call)
        is_new = sizes not in self._covered.size_classes
        is_first = is_new or kind not in self._passed
        compared = None
        if is_first or is_spot_check:
            crop = None if is_new and is_huge(call) else crop_of(plan, call, may_drop_tokens=kind in self._passed)
            agreement, is_as_live = self._compare(plan, call, crop)
            if agreement is None:
                raise self._rejection(plan, is_late=not is_first)
            if is_as_live and agreement.outputs is not None:
                compared = Compared(agreement.outputs, None if is_new else agreement.seconds)
                self._tally.count_as_running(agreement.seconds)
                STATUS.add_seconds("compare", -agreement.seconds)
        if len(self._covered.size_classes) > _MOST_CLASSES or len(self._passed) > _MOST_CLASSES:
            self._covered.size_classes.clear()
            self._passed.clear()
        self._covered.size_classes.add(sizes)
        self._passed.add(kind)
        plan.is_verified = True
        return compared

    def _compare(self, plan: Plan, call: Call, crop: Shapes | None) -> tuple[Agreement | None, bool]:
        """A crop may be unlike any real input, so a doubt about it is settled on the whole call."""
        agreement, noise = None, self._covered.noise
        # A package allocates its workspaces on first use.
        with self._tally.preparing(), STATUS.timing("compare"), self._host.memory.extra_work(call.device):
            if crop is not None:
                with contextlib.suppress(Fallback):
                    agreement = compare(trial := Trial(plan, call, self._host, crop), noise.get(plan.kind, 0.0))
            if agreement is None:
                agreement = compare(trial := Trial(plan, call, self._host), noise.get(plan.kind, 0.0))
        STATUS.count("comparisons")
        if agreement is not None:
            self._tally.agree(agreement.difference)
            if agreement.noise:
                noise[plan.kind] = min(agreement.noise, _MOST_KNOWN_NOISE)
        return agreement, trial.is_as_live

    def _rejection(self, plan: Plan, is_late: bool) -> Exception:
        if is_late:
            self._history.wrong_kinds.add(plan.kind)
        elif plan.broken_assumptions:
            return WrongAtSizeOne()
        self._rejected[plan.kind] = _DIFFERED_LATE if is_late else _DIFFERS
        return Fallback(self._rejected[plan.kind])
