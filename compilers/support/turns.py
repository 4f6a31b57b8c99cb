"""Time rivals in turns, so that a change in the machine's speed meets them all."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from .tasks import Poll

#: Each does its work once, and returns the seconds that it took.
Entrants = Mapping[str, Callable[[], float]]
Times = dict[str, float]

#: A smaller gap, as a share of the shorter time or in seconds, is never called a difference.
_MIN_GAP = 0.03
_MIN_GAP_SECONDS = 0.02


def timed(function: Callable[..., object], *args: object) -> float:
    """Return the seconds of a call that has ended when it returns, unlike one that only launches work on a GPU."""
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def one_round(entrants: Entrants, poll: Poll = lambda: None) -> Times:
    """Run each entrant once, in order, and return the seconds of each."""
    times = {}
    for name, run in entrants.items():
        poll()
        times[name] = run()
    return times


def take_turns(entrants: Entrants, rounds: int, poll: Poll = lambda: None) -> dict[str, list[float]]:
    """Return each entrant's seconds in each round. Every other round is in reverse, so that none always goes first."""
    orders = [entrants, dict(reversed(list(entrants.items())))]
    results = [one_round(orders[number % 2], poll) for number in range(rounds)]
    return {name: [times[name] for times in results] for name in entrants}


def speedup(seconds: Sequence[float], reference: Sequence[float]) -> float:
    """Return how many times as fast an entrant is as the reference: the median of the rounds' ratios."""
    return statistics.median(theirs / own for own, theirs in zip(seconds, reference, strict=True))


def differ_clearly(first: Sequence[float], second: Sequence[float]) -> bool:
    """Say whether two entrants' medians are further apart than both their spreads together.

    A spread is the range of an entrant's seconds. One round, or a gap of at most 3% or 0.02 s, is never enough.
    """
    shorter, longer = sorted(map(statistics.median, (first, second)))
    spreads = max(first) - min(first) + max(second) - min(second)
    return len(first) > 1 and longer - shorter > max(spreads, _MIN_GAP * shorter, _MIN_GAP_SECONDS)
