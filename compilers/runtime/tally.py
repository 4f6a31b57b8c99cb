"""What one run did, for the user to read."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .outcomes import Compiled, Outcome
from .plan import Plan
from .status import STATUS


class Gain(NamedTuple):
    """An estimate: the uncompiled run never took place."""

    #: How many times as fast a whole step was.
    ratio: float
    #: What tracing, building and comparing cost is taken off, so this can be less than nothing.
    seconds_saved: float


class Tally:
    def __init__(self) -> None:
        self.plans: Counter[Plan] = Counter()
        self.compiled_calls = self.eager_calls = 0
        #: Why blocks were not compiled, each with their labels.
        self.reasons: dict[str, dict[str, None]] = {}
        #: Something was left uncompiled for a reason that may pass.
        self.may_do_better = False
        #: The calls that are made now will be made again, and so don't count.
        self.is_rehearsing = False
        self.work = self._compiled_work = 0
        #: The calls that agreed with the eager block, and the largest error among them, as a share of what it adds.
        self.comparisons, self.largest_difference = 0, 0.0
        self._started, self._preparing = time.perf_counter(), 0.0
        self._saved: float | None = 0.0

    def count(self, outcome: Outcome, positions: int, weights: int) -> None:
        """A call's work is its block's matrix weights, times the tokens or pixels that it is given.

        The pieces of a split block count no weights of their own, and have the positions of the whole.
        """
        if self.is_rehearsing:
            return
        self.work += positions * weights
        if isinstance(outcome, Compiled):
            self.plans[plan := outcome.plan] += 1
            self.compiled_calls += 1
            self._compiled_work += positions * plan.block.traced_size
            self._saved = None if self._saved is None or plan.saving is None else self._saved + plan.saving
        else:
            self.eager_calls += 1
        STATUS.count("compiled_calls" if isinstance(outcome, Compiled) else "eager_calls")

    def agree(self, difference: float) -> None:
        self.comparisons += 1
        self.largest_difference = max(self.largest_difference, difference)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Time the work that a run without Quickstep would not have done."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self._preparing += time.perf_counter() - started

    def count_as_running(self, seconds: float) -> None:
        """Some of the time spent on preparing has done the run's own work."""
        self._preparing -= seconds

    def start_again(self) -> None:
        """All the time so far was spent on preparing."""
        self.is_rehearsing, self._preparing, self._saved = False, time.perf_counter() - self._started, 0.0
        self.work = self._compiled_work = 0

    def fall_back(self, label: str, reason: str) -> None:
        self.reasons.setdefault(reason, {})[label] = None
        STATUS.fall_back(label, reason)

    def withdraw(self, label: str, reason: str) -> None:
        """Take back a reason that has not lasted."""
        self.reasons.get(reason, {}).pop(label, None)
        if not self.reasons.get(reason):
            self.reasons.pop(reason, None)

    def forget(self, plans: list[Plan]) -> None:
        """A plan holds its block's weights, so let go of those that are out of date."""
        for plan in plans:
            self.plans.pop(plan, None)

    @property
    def backends(self) -> list[str]:
        return sorted({plan.package.backend_name for plan in self.plans})

    @property
    def share(self) -> float:
        """The part of the blocks' work that ran compiled."""
        return min(1.0, self._compiled_work / self.work) if self.work else float(not self.eager_calls)

    def gain(self) -> Gain | None:
        """Add what each compiled call saved when its kind was timed to the time that the run has taken, if all were."""
        if not self.compiled_calls or self._saved is None:
            return None
        running = time.perf_counter() - self._started - self._preparing
        return Gain((running + self._saved) / running, self._saved - self._preparing)
