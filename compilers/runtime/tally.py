"""What one run did, for the user to read."""

from collections import Counter

from .outcomes import Compiled, Outcome
from .plan import Plan
from .status import STATUS


class Tally:
    def __init__(self) -> None:
        self.plans: Counter[Plan] = Counter()
        self.compiled_calls = self.eager_calls = 0
        self.reasons: dict[str, None] = {}
        self.notes: list[str] = []
        #: Something was left uncompiled for a reason that may pass.
        self.may_do_better = False

    def count(self, outcome: Outcome) -> None:
        if isinstance(outcome, Compiled):
            self.plans[outcome.plan] += 1
            self.compiled_calls += 1
        else:
            self.eager_calls += 1
        STATUS.count("compiled_calls" if isinstance(outcome, Compiled) else "eager_calls")

    def fall_back(self, label: str, reason: str) -> None:
        self.reasons[reason] = None
        STATUS.fall_back(label, reason)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
        STATUS.note(text)

    def forget(self, plans: list[Plan]) -> None:
        """A plan holds its block's weights, so let go of those that are out of date."""
        for plan in plans:
            self.plans.pop(plan, None)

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
