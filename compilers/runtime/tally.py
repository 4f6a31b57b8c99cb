"""What one run did, for the user to read."""

from collections import Counter
from typing import Any

from ..support.status import STATUS
from .plan import Plan


class Tally:
    def __init__(self) -> None:
        self.plans: Counter[Plan] = Counter()
        self.compiled_calls = self.eager_calls = 0
        self.reasons: dict[str, None] = {}
        self.notes: list[str] = []
        #: Something was left uncompiled for a reason that may pass.
        self.may_do_better = False

    def compiled(self, *plans: Plan) -> None:
        for plan in plans:
            self.plans[plan] += 1
        self.compiled_calls += len(plans)
        STATUS.count("compiled_calls", len(plans))

    def eager(self) -> None:
        self.eager_calls += 1
        STATUS.count("eager_calls")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
        STATUS.note(text)

    def forget(self, outcomes: list[Any]) -> None:
        """A plan holds its block's weights, so let go of those that are out of date."""
        for outcome in outcomes:
            self.plans.pop(outcome, None)

    @property
    def backends(self) -> list[str]:
        return sorted({plan.package.backend_name for plan in self.plans})

    @property
    def share(self) -> float:
        return self.compiled_calls / max(1, self.compiled_calls + self.eager_calls)

    @property
    def gain(self) -> float | None:
        """How much faster the compiled blocks were when each was timed beside the eager one, if all were."""
        if not self.plans or any(plan.seconds is None for plan in self.plans):
            return None
        times = [(plan.seconds, calls) for plan, calls in self.plans.items() if plan.seconds]
        return sum(eager * calls for (eager, _), calls in times) / sum(ours * calls for (_, ours), calls in times)
