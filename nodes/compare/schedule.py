"""How many runs a Compare job takes, and how far it has come."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

from ...compilers.runtime.progress import duration_in_words

_WARM_UPS = 2
#: The timed rounds, by the most seconds that a run may take. Short runs are noisier, and cheap to repeat.
_ROUNDS = {10.0: 5, 120.0: 3, float("inf"): 2}
_USUAL_ROUNDS = 3


class Cancelled(Exception):
    """The user has cancelled the job from the panel or by its route."""


class Schedule:
    """Counts a job's runs, estimates the time that is left, and holds its cancel flag."""

    def __init__(self, contenders: int, guessed_seconds: float | None) -> None:
        """`guessed_seconds` is the time of the user's last job with this workflow, if there was one."""
        self.contenders, self.rounds, self._guess = contenders, _USUAL_ROUNDS, guessed_seconds
        self.is_cancelled = False
        self._seconds: list[float] = []
        self._activity, self._started, self._share = "Waiting in the queue", time.monotonic(), 0.0
        if guessed_seconds is not None:
            self.set_rounds(guessed_seconds)

    @property
    def runs(self) -> int:
        """The number of runs that the whole job is expected to take."""
        return self.contenders * (_WARM_UPS + self.rounds)

    def set_rounds(self, run_seconds: float | None) -> None:
        """Choose the number of rounds for runs of this length. None means that they are not timed."""
        self.rounds = 1 if run_seconds is None else next(n for most, n in _ROUNDS.items() if run_seconds <= most)

    @contextlib.contextmanager
    def run(self, activity: str) -> Iterator[None]:
        """Count and time the run within this context. Raise Cancelled instead if the job is cancelled.

        A run that raises is not counted.
        """
        if self.is_cancelled:
            raise Cancelled
        self._activity, self._started = activity, time.monotonic()
        yield
        self._seconds.append(time.monotonic() - self._started)

    def announcement(self) -> str:
        """Say how long the job will take, before it starts."""
        runs = f"Compare runs the workflow about {self.runs} times, and saves none of its results."
        if self._guess is None:
            length = f"That takes about {self.runs} times as long as one job."
        else:
            length = f"Going by your last job, that takes about {duration_in_words(self.runs * self._guess)}."
        return f"{runs} {length} A model that Quickstep has not met before adds a minute or a few for compiling."

    def progress(self) -> dict[str, Any]:
        """Return the share that is done, the seconds left, and both in words. The share never falls.

        It stops at 0.99. The seconds are None until there is a run or a guess to go by.
        """
        done = len(self._seconds)
        self._share = max(self._share, min(0.99, done / max(1, self.runs)))
        usual = statistics.median_low(self._seconds) if self._seconds else self._guess
        if usual is None:
            return {"share": self._share, "seconds_left": None, "text": self._activity}
        left = max(1, self.runs - done) * usual - min(usual, time.monotonic() - self._started)
        text = f"{self._activity}, about {duration_in_words(left)} left"
        return {"share": self._share, "seconds_left": left, "text": text}
