"""Arguments that hold tensors: plain objects, dataclasses and closures."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from harness.server import distance
from support import Compiled, Stack

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("interpreter")]


class Table:
    def __init__(self, rows, times):
        self.rows, self.times = rows, times

    def __call__(self, x):
        return x + self.rows * self.times


class Slotted:
    __slots__ = ("rows", "times")
    __init__, __call__ = Table.__init__, Table.__call__


@dataclass
class Checked:
    rows: torch.Tensor
    times: float
    __call__ = Table.__call__

    def __post_init__(self):
        self.rows = self.rows * 2


def shift(rows, x, times):
    return x + rows * times


def closure(rows, times):
    return lambda x: x + rows * times


def nested(rows, times):
    inner = SimpleNamespace(parts=[closure(rows, times)])
    return lambda x: inner.parts[0](x)


def with_default(rows, times):
    return lambda x, rows=rows, *, times=times: x + rows * times


HOLDERS = {
    "object": Table,
    "slots": Slotted,
    "dataclass": Checked,
    "closure": closure,
    "nested": nested,
    "defaults": with_default,
    "partial": lambda rows, times: functools.partial(shift, rows, times=times),
    "method": lambda rows, times: Table(rows, times).__call__,
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))

    def forward(self, x, function, *unused):
        return x + self.mlp(function(x))


@pytest.fixture
def model():
    return Compiled(Stack(Block(), Block()))


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_what_an_argument_holds_is_an_input(holder, model):
    x, (first, second) = torch.randn(2, 5, 16), torch.randn(2, 2, 5, 16)
    results = [model.check_compiled(x, holder(first, 0.5), builds=1)]
    results.append(model.check_compiled(x, holder(second, 0.5), builds=0))
    results.append(model.check_compiled(x, holder(second, 2.5)))
    assert distance(*results[:2]) > 0.01 < distance(*results[1:])
    model.restart()
    model.check_compiled(torch.randn(3, 7, 16), holder(torch.randn(3, 7, 16), 0.5), builds=0)


def test_two_closures_over_the_same_values_are_told_apart(model):
    x, rows = torch.randn(2, 2, 5, 16)
    added, multiplied = (model.check_compiled(x, each) for each in (lambda x: x + rows, lambda x: x * rows))
    assert distance(added, multiplied) > 0.01


STRENGTH = 1.0


def test_a_global_that_a_closure_reads_is_guarded(model, monkeypatch):
    x, rows = torch.randn(2, 2, 5, 16)

    def function(x):
        return x + rows * STRENGTH

    before = model.check_compiled(x, function)
    monkeypatch.setitem(function.__globals__, "STRENGTH", 3.0)
    assert distance(model.check_compiled(x, function), before) > 0.01


class Counting(Table):
    def __call__(self, x):
        self.times += 1
        return x + self.rows


def counting_closure(rows, times):
    def function(x, asks=False):
        nonlocal times
        times += not asks
        return times if asks else x + rows

    return function


@pytest.mark.parametrize("holder", [Counting, counting_closure])
def test_a_write_into_an_argument_still_lands(holder, model):
    x, rows = torch.randn(2, 2, 5, 16)
    moved = model.check(x, function := holder(rows, 0.0))
    assert (function.times if holder is Counting else function(x, True)) == 4  # two blocks, eager and then ours
    assert moved["compiled_calls"] == moved["eager_calls"] == 2 and "blocks.0 (Block): " in moved.fallbacks


def test_a_write_into_a_held_tensor_lands_too(model):
    x, rows = torch.randn(2, 5, 16), torch.zeros(2, 5, 16)
    model(x, lambda x: x + rows.add_(1))
    assert rows.unique().tolist() == [2.0] and model.session.report.compiled_calls == 2


def test_a_seed_of_64_bits_is_no_size(model):
    model.check_compiled(torch.randn(2, 5, 16), closure(torch.ones(16), 1.0), 2**64 - 1)


def doubled(x):
    return x * 2


GAINS = {doubled: 3.0}
ASKS = {
    "is": lambda a, b: a is doubled,
    "==": lambda a, b: a == doubled,
    "a key": lambda a, b: GAINS.get(a, 0),
    "in": lambda a, b: a in GAINS,
    "given twice": lambda a, b: a is b,
}


@pytest.mark.parametrize("ask", ASKS.values(), ids=ASKS)
def test_code_that_asks_which_object_it_got_is_told_the_truth(ask):
    class Asking(Block):
        def forward(self, x, a, b):
            return x + self.mlp(x) * (2 if ask(a, b) else 1)

    def alike(x):
        return x * 2

    model, x = Compiled(Stack(Asking(), Asking())), torch.randn(2, 5, 16)
    results = [model.check(x, *pair) for pair in [(alike, doubled), (doubled, doubled)]]
    assert distance(results[0].result, results[1].result) > 0.01 and "compares an argument" in results[1].fallbacks


def test_an_object_whose_class_has_been_replaced_keeps_its_own(model, monkeypatch):
    x, table = torch.randn(2, 5, 16), Table(torch.ones(16), 1.0)
    monkeypatch.setitem(globals(), "Table", Counting)
    assert "an argument of type Table" in model.check(x, table).fallbacks


def test_a_number_that_changes_at_each_step_causes_few_builds(model, monkeypatch):
    monkeypatch.setattr(model.host.blocks, "max_builds", 4)
    x, rows = torch.randn(2, 2, 5, 16)
    assert sum(model.check(x, closure(rows, step / 8))["builds"] for step in range(12)) == 5  # one is for the pieces


def test_an_object_that_no_code_reads_may_change_at_each_step():
    class Passing(Block):
        def forward(self, x, unused):
            return x + self.mlp(x)

    model, (x, rows) = Compiled(Stack(Passing(), Passing())), torch.randn(2, 2, 5, 16)
    model.host.blocks.max_builds = 4
    for step in range(40):
        model.check_compiled(x, Table(rows, step / 8))
