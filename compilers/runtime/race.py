"""Time rival ways of doing the same work, and rank them by the times of several runs."""

import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ..cache.evidence import RUN_COUNT, STANDING, Evidence
from ..devices import device_for
from ..support.digests import as_document, digest
from ..support.machine import program_stamp
from ..support.tasks import Poll
from ..support.turns import Entrants, Times, one_round

#: A difference below this ratio or these seconds can't be told from noise.
_NOISE_RATIO = 1.02
_NOISE_SECONDS = 0.0002
#: A recorded time is at least this, since ratios divide by it.
_MIN_SECONDS = 1e-9
_MAX_ROUNDS = 5
#: A race that has taken less than this in all is too short to trust.
_MIN_RACE_SECONDS = 0.05
#: Beside a call of this length, what a first call at some size has to set up doesn't count.
_LONG_CALL_SECONDS = 0.25
#: So many runs must have been timed before a ratio is stated.
_RUNS_FOR_A_RATIO = 2
#: So many runs must agree before a ranking changes.
_RUNS_FOR_A_CHANGE = 3
#: A settled race is run again after so many runs: one that went as expected, and one that did not.
_RUNS_APART = 32
_RUNS_APART_AFTER_UPSET = 8
_MAX_AGE_SECONDS = 7 * 24 * 3600


def race(
    entrants: Entrants, poll: Poll, ranking: Sequence[str] = (), first_round: Times | None = None, is_warm: bool = False
) -> Times:
    """Run the entrants in turns, and return the best time of each, in seconds.

    The race goes on while the times are too short to trust, or contradict the `ranking` so far, for five rounds at
    most. `first_round` holds times that have been taken already. `is_warm` says that each entrant has just done this
    very work.
    """
    best = dict(first_round or {})
    spent = sum(best.values())
    for rounds_done in range(1 if first_round else 0, _MAX_ROUNDS):
        has_warm_times = rounds_done > 1 or (rounds_done == 1 and (is_warm or min(best.values()) > _LONG_CALL_SECONDS))
        if has_warm_times and spent > _MIN_RACE_SECONDS and not _contradicts(best, ranking):
            break
        for name, seconds in one_round(entrants, poll).items():
            best[name] = min(seconds, best.get(name, math.inf))
            spent += seconds
    return best


def _beats(times: Times, winner: str, loser: str) -> bool:
    """Say whether `winner` was faster than `loser` by more than noise."""
    return times[loser] > max(_NOISE_RATIO * times[winner], times[winner] + _NOISE_SECONDS)


def _contradicts(times: Times, ranking: Sequence[str]) -> bool:
    """Say whether any entrant has clearly beaten the one ranked just above it."""
    return any(_beats(times, lower, higher) for higher, lower in pairwise(ranking))


class Sample(NamedTuple):
    """The result of one run's race."""

    times: Times
    #: The elements in the inputs then. Calls of somewhat different sizes share a race.
    amount: int


class Estimate(NamedTuple):
    """What one call takes in the way that was chosen."""

    seconds: float
    #: How many times as long it takes without Quickstep. None means that too few runs have been timed.
    ratio: float | None


@dataclass(frozen=True)
class Standing:
    """The last results of a race, and the ranking that they have led to."""

    #: The entrants, from the one to use.
    ranking: list[str]
    samples: list[Sample]
    #: When the last sample was taken, and in which of its network's runs.
    taken: float
    run: int

    @classmethod
    def read(cls, document: dict[str, Any]) -> "Standing":
        """Return the standing that a stored document describes. Raise one of `errors.MALFORMED` if it is damaged."""
        ranking = list(map(str, document["ranking"]))
        samples = [
            Sample({name: float(times[name]) for name in ranking}, int(amount)) for times, amount in document["samples"]
        ]
        if not min(seconds for sample in samples for seconds in sample.times.values()) > 0:
            raise ValueError("a time is not positive")
        return cls(ranking, samples, float(document["taken"]), int(document["run"]))

    @property
    def is_settled(self) -> bool:
        """Whether enough runs have been timed, and the last one agrees with the ranking."""
        return len(self.samples) >= _RUNS_FOR_A_RATIO and not _contradicts(self.samples[-1].times, self.ranking)

    def with_sample(self, sample: Sample, run: int) -> "Standing":
        """Return the standing after one more run's result, with only the last three samples.

        An entrant passes another only once it has clearly beaten it in all three.
        """
        samples = [*self.samples, sample][-_RUNS_FOR_A_CHANGE:]
        ranking = list(self.ranking)
        if len(samples) == _RUNS_FOR_A_CHANGE:
            for _ in range(len(ranking)):  # a bubble sort, so that only neighbours change places
                for place in range(1, len(ranking)):
                    higher, lower = ranking[place - 1], ranking[place]
                    if all(_beats(each.times, lower, higher) for each in samples):
                        ranking[place - 1], ranking[place] = lower, higher
        return Standing(ranking, samples, time.time(), run)

    def estimate(self, name: str, usual: str, amount: int) -> Estimate:
        """Estimate an entrant's call with `amount` input elements, beside the `usual` entrant's.

        Times are scaled in proportion to the amount. The ratio is None until two runs have been timed. No one slow time
        can raise the estimate.
        """
        seconds = min(sample.times[name] * max(1, amount) / max(1, sample.amount) for sample in self.samples)
        ratios = [sample.times[usual] / sample.times[name] for sample in self.samples]
        ratio = min(statistics.median_low(ratios), ratios[-1])
        return Estimate(seconds, ratio if len(ratios) >= _RUNS_FOR_A_RATIO else None)


class Races:
    """The races of one run. Each is run at most once in it, and only when it is due."""

    def __init__(self, evidence: Evidence, network: str, is_machine_busy: Callable[[], bool]) -> None:
        self._evidence = evidence
        self._is_machine_busy = is_machine_busy
        self._standings: dict[str, Standing | None] = {}
        self._entered: set[str] = set()
        self._count_key = digest(["runs", network])
        self._run = 0

    def new_run(self) -> None:
        """Let each race be entered again, and read the standings anew."""
        self._standings.clear()
        self._entered.clear()

    @staticmethod
    def key(device: torch.device, *subject: Any) -> str:
        """Return the key of a race about `subject`, on this device and with its driver."""
        here = device_for(device)
        driver = program_stamp(here.driver_program, os.environ.get("PATH"))
        return digest(["race", here.description, here.model_name, driver, subject])

    def standing(self, key: str) -> Standing | None:
        """Return a race's newest standing, or None if it has never been run."""
        if key not in self._standings:
            stored = self._evidence.read(STANDING, key, Standing.read)
            self._standings[key] = max(stored, key=lambda standing: standing.taken, default=None)
        return self._standings[key]

    def enter(self, key: str, favourite: str | None = None) -> bool:
        """Say whether a race is due. Only the first time that a run asks can it be.

        The `favourite` is expected to win, so a race that it has lost is due sooner. A run's first entry also counts
        the run. While the machine is busy the answer is False, and the race is left to a later run.
        """
        if key in self._entered:
            return False
        if not self._entered:
            counts = self._evidence.read(RUN_COUNT, self._count_key, lambda document: int(document["runs"]))
            self._run = 1 + max([self._run, *counts])
            self._evidence.keep(RUN_COUNT, self._count_key, {"runs": self._run})
        self._entered.add(key)
        if self._is_machine_busy():
            return False
        standing = self.standing(key)
        if standing is None or not standing.is_settled or abs(time.time() - standing.taken) > _MAX_AGE_SECONDS:
            return True
        runs = abs(self._run - standing.run)
        if favourite not in (None, standing.ranking[0]):
            return runs >= _RUNS_APART_AFTER_UPSET
        return runs >= _RUNS_APART + int(key, 16) % _RUNS_APART  # so that no one run has them all

    def record(self, key: str, times: Times, amount: int, first_ranking: Sequence[str]) -> Standing:
        """Store this run's result, and return the new standing. A race that has none starts from `first_ranking`.

        `amount` is the number of input elements in the timed call.
        """
        sample = Sample({name: max(seconds, _MIN_SECONDS) for name, seconds in times.items()}, amount)
        previous = self.standing(key) or Standing(list(first_ranking), samples=[], taken=0.0, run=0)
        standing = previous.with_sample(sample, self._run)
        self._standings[key] = standing
        self._evidence.keep(STANDING, key, as_document(standing))
        return standing
