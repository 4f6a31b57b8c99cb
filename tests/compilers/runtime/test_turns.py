"""Taking turns, and when a gap counts."""

import pytest

from quickstep.compilers.support.turns import differ_clearly, speedup, take_turns

pytestmark = pytest.mark.quick


def test_no_entrant_always_goes_first():
    order = []
    times = take_turns({name: lambda name=name: order.append(name) or len(order) for name in "ab"}, 3)
    assert order == list("abbaab") and times == {"a": [1, 4, 5], "b": [2, 3, 6]}


def test_a_slow_spell_that_meets_both_leaves_the_ratio():
    assert speedup([1, 3, 1], [2, 6, 2]) == 2


@pytest.mark.parametrize(
    ("first", "second", "is_clear"),
    [
        ([10, 10.1, 10.2], [8, 8.1, 8.2], True),
        ([10, 10.5, 12], [8, 9, 9.5], False),
        ([10, 10, 10], [9.8, 9.8, 9.8], False),
        ([0.02, 0.02], [0.01, 0.01], False),
        ([10], [5], False),
    ],
    ids=["apart", "a wide spread", "a small share", "a short time", "one round"],
)
def test_a_gap_counts_only_beyond_the_spread(first, second, is_clear):
    assert differ_clearly(first, second) == differ_clearly(second, first) == is_clear
