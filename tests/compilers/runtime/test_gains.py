"""Where `auto` keeps a build, and what the user is told about it. The clock is the test's own."""

import random

import pytest
import torch
from clocks import use_clock
from torch import nn

import quickstep
from quickstep.compilers.blocks.host import Host, HostBlocks, HostWeights
from quickstep.compilers.blocks.parts import Layer
from quickstep.compilers.runtime import race
from quickstep.compilers.runtime.race import Estimate
from quickstep.compilers.runtime.report import Report, Source
from quickstep.compilers.support.reasons import Code
from support import Compiled, Stack, counting

pytestmark = pytest.mark.quick


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.up, self.down = nn.Linear(16, width), nn.Linear(width, 16)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


@pytest.fixture
def clock(interpreter, monkeypatch):
    return use_clock(interpreter, monkeypatch)


def tokens(count):
    return torch.randn(2, count, 16)


def run(model, size=50, steps=1):
    """Make one run with a right result, and return its report."""
    model.new_run()
    for _ in range(steps):
        model.check(tokens(size))
    model.session.report.finish()
    return model.session.report


def are_compiled(model, runs, size=50):
    return [run(model, size).eager_calls == 0 for _ in range(runs)]


@pytest.mark.parametrize("slow_run", range(3))
@pytest.mark.parametrize("slow_side", ["eager", "compiled"])
def test_one_slow_timing_drops_nothing_and_inflates_no_figure(slow_side, slow_run, clock, monkeypatch):
    monkeypatch.setattr(race, "_MAX_AGE_SECONDS", -1)  # so that every run is timed
    model, ratios = Compiled(Stack(Block(), Block()), "auto"), []
    for number in range(6):
        slowness = 10 if number == slow_run else 1
        clock.eager = slowness if slow_side == "eager" else 1
        clock.ratio = lambda tokens, slowness=slowness: 0.5 * (slowness if slow_side == "compiled" else 1)
        report = run(model)
        assert report.eager_calls == 0
        ratios.append(report.gain() and report.gain().ratio)
    assert ratios[0] is None and max(ratios[1:]) <= 2 + 1e-6 and ratios[-1] == pytest.approx(2)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_slower_block_is_dropped_in_its_third_run_and_returns_when_it_is_faster(restarts, clock):
    clock.ratio = lambda tokens: 1.2
    model, compiled = Compiled(Stack(Block(), Block()), "auto"), []
    for _ in range(4):
        compiled += are_compiled(model, 1)
        if restarts:
            model.restart()
    assert compiled == [True, True, False, False]
    assert [reason.code for reason in run(model).reasons] == [Code.SLOWER]
    clock.ratio, later = lambda tokens: 0.5, []
    for _ in range(14):
        later += are_compiled(model, 1)
        if restarts:
            model.restart()
    assert later == sorted(later) and 2 <= later.index(True) <= 10


def test_a_dropped_block_is_tried_again_after_a_week(clock, monkeypatch):
    clock.ratio = lambda tokens: 1.2
    model = Compiled(Stack(Block()), "auto")
    assert not are_compiled(model, 3)[-1]
    clock.ratio, now = lambda tokens: 0.5, race.time.time()
    monkeypatch.setattr(race.time, "time", lambda: now + 8 * 24 * 3600)
    model.restart()
    assert are_compiled(model, 3) == [False, False, True]


def test_a_figure_from_a_busy_machine_is_put_right_on_a_server_that_restarts(clock):
    model, clock.eager = Compiled(Stack(Block(), Block()), "auto"), 3
    are_compiled(model, 2)
    clock.eager = 1
    for _ in range(64):
        model.restart()
        report = run(model)
    assert report.gain().ratio == pytest.approx(2)


def test_a_block_that_has_become_slower_is_found(clock):
    model = Compiled(Stack(Block()), "auto")
    assert all(are_compiled(model, 3))
    clock.ratio = lambda tokens: 1.2
    assert not are_compiled(model, 67)[-1]


def test_noise_flips_nothing_back_and_forth(clock, monkeypatch):
    monkeypatch.setattr(race, "_MAX_AGE_SECONDS", -1)
    model, noise, compiled = Compiled(Stack(Block()), "auto"), random.Random(0), []
    for number in range(30):
        ratio = noise.uniform(1.05, 3) if number % 3 else noise.uniform(0.7, 1.01)
        clock.ratio = lambda tokens, ratio=ratio: ratio
        compiled += are_compiled(model, 1)
    assert all(compiled)


def test_a_build_is_dropped_only_at_the_sizes_where_it_is_slower(clock):
    clock.ratio = lambda tokens: 1.05 if tokens > 100 else 0.8
    model = Compiled(Stack(Block(), Block()), "auto")
    assert [are_compiled(model, 3, size)[-1] for size in (500, 8)] == [False, True]


def test_a_named_backend_and_a_difference_within_noise_are_kept(clock):
    clock.ratio = lambda tokens: 1.01
    assert all(are_compiled(Compiled(Stack(Block()), "auto"), 4))
    clock.ratio = lambda tokens: 2
    assert all(are_compiled(Compiled(Stack(Block(24))), 4))


def test_weights_that_must_be_fetched_are_judged_apart(clock):
    class Paging(HostWeights):
        def layer(self, module, dtype, device):
            shapes = {name: weight.shape for name, weight in module.named_parameters(recurse=False)}
            return Layer(type(module), shapes=shapes, fetch=lambda stack: list(module.parameters(recurse=False)))

    network = Stack(Block())
    assert all(are_compiled(Compiled(network, "auto"), 2))
    clock.ratio = lambda tokens: 1.2
    assert not are_compiled(Compiled(network, "auto", Host(weights=Paging())), 3)[-1]
    assert all(are_compiled(Compiled(network, "auto"), 2))


def test_a_comparison_gives_its_times_to_the_race(clock):
    model = Compiled(Stack(Block(), Block()), "auto")
    first, second = run(model, 60), run(model, 60)
    assert clock.eager_trials == first.counts["comparisons"] + second.counts["comparisons"]
    assert second.gain().ratio == pytest.approx(2)


def test_the_python_api_drops_a_slower_block_too(clock):
    clock.ratio = lambda tokens: 1.2
    network, calls = quickstep.compile(Stack(Block(), Block())), []
    for _ in range(4):
        with counting() as moved, torch.no_grad():
            network(tokens(50))
        calls.append(moved["compiled_calls"])
    assert calls == [2, 2, 0, 0]


def test_the_gain_is_that_of_the_whole_step(clock):
    model = Compiled(Stack(Block(), Block()))
    for _ in range(2):
        run(model, 100)
    model.new_run()
    model(tokens(100))
    clock.now += 2  # outside the blocks, which took 1 s in place of 2
    comparisons = 1 + 0.2 + 0.1  # one whole eager block, and one on 20 tokens each way
    assert model.session.report.gain() == pytest.approx((4 / 3, 1.0 - comparisons))


def test_the_gain_has_graphs_and_attention_and_stays_within_their_ratios(clock):
    report = Report()
    report.count_compiled("aoti", 1, 1, Estimate(1.0, 1.5))
    clock.now += 2
    assert report.gain().ratio == pytest.approx(2.5 / 2)
    report.credit(Source.GRAPHS, Estimate(1.0, 2.0))
    report.credit(Source.ATTENTION, Estimate(0.25, 3.0), calls=2)
    assert report.gain().ratio == pytest.approx(4.5 / 2)
    for source in Source:  # as if all had been timed on a machine that was a thousand times slower
        report.credit(source, Estimate(1000.0, report.ratio_of(source)))
    assert report.gain().ratio == pytest.approx(1.5 * 2 * 3)


def test_the_share_counts_work_and_leaves_out_what_ran_in_python(interpreter):
    model = Compiled(Stack(Block(16), Block(48)))
    model.model.blocks[1].up.register_forward_hook(lambda *_: None)
    moved = model.check(tokens(5))
    assert (moved["compiled_calls"], model.session.report.share) == (1, pytest.approx(1 / 4))


def test_a_network_that_makes_one_pass_is_timed_again_only_at_a_far_size(clock):
    blocks = HostBlocks()
    blocks.makes_one_pass = True
    model = Compiled(Stack(Block(), Block(), Block(), Block()), host=Host(blocks))
    for _ in range(2):
        run(model, 10)
    before = clock.eager_trials
    near = run(model, 34)
    assert near.counts["comparisons"] == clock.eager_trials - before == 2 and near.gain().ratio == pytest.approx(2)
    assert run(model, 1000).gain() is None
