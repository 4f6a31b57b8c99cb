"""Where `auto` keeps a build, and what the user is told about it. The clock is the test's own."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from quickstep.compilers.blocks.host import Host, HostBlocks, HostUser, HostWeights, Layer
from quickstep.compilers.devices import Cpu
from quickstep.compilers.runtime import tally
from quickstep.compilers.runtime.progress import Progress
from quickstep.compilers.runtime.trial import Trial
from support import Compiled, Stack

pytestmark = pytest.mark.quick


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.up, self.down = nn.Linear(16, width), nn.Linear(width, 16)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


@pytest.fixture
def clock(interpreter, monkeypatch):
    """An eager block takes 10 ms a token, and a compiled one `clock.ratio(tokens)` times that."""
    clock, block = SimpleNamespace(now=0.0, ratio=lambda tokens: 0.5), Trial.eager

    def eager(self, inputs, options):
        clock.now += 0.01 * inputs[0].shape[1]
        return block(self, inputs, options)

    def compiled(outputs):
        clock.now += 0.01 * outputs[0].shape[1] * clock.ratio(outputs[0].shape[1])
        return outputs

    interpreter.spoil = compiled
    monkeypatch.setattr(Trial, "eager", eager)
    monkeypatch.setattr(Cpu, "_clock", lambda self: clock.now)
    monkeypatch.setattr(tally, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def tokens(count):
    return torch.randn(2, count, 16)


@pytest.mark.parametrize("sizes", [(8, 500), (500, 8)])
def test_auto_drops_a_build_only_at_the_sizes_where_it_is_slower(sizes, clock):
    clock.ratio = lambda tokens: 1.05 if tokens > 100 else 0.8
    model = Compiled(Stack(Block(), Block()), "auto")
    for _ in range(2):
        for size in sizes:
            moved = model.check(tokens(size))
            assert (moved["compiled_calls"], "slower" in moved.fallbacks) == ((2, False) if size == 8 else (0, True))
        clock.ratio = lambda tokens: 1 / (tokens == 8)  # the timings are stored, so the large size never runs again
        model.restart()


def test_a_difference_within_noise_is_kept(clock):
    clock.ratio = lambda tokens: 1.01
    Compiled(Stack(Block()), "auto").check_compiled(tokens(50))


def test_weights_that_must_be_fetched_are_judged_too(clock):
    class Paging(HostWeights):
        def layer(self, module, dtype, device):
            shapes = {name: weight.shape for name, weight in module.named_parameters(recurse=False)}
            return Layer(type(module), shapes=shapes, fetch=lambda stack: list(module.parameters(recurse=False)))

    network = Stack(Block())
    Compiled(network, "auto").check_compiled(tokens(50))
    clock.ratio = lambda tokens: 1.2
    assert "slower" in Compiled(network, "auto", Host(weights=Paging())).check(tokens(50)).fallbacks


def test_the_gain_is_that_of_the_whole_step(clock):
    model = Compiled(Stack(Block(), Block()))
    model.check_compiled(tokens(100))
    assert model.session.tally.gain().seconds_saved < 0  # its timing cost more
    model.new_run()
    model(tokens(100))
    clock.now += 2  # outside the blocks, which took 1 s in place of 2
    assert model.session.tally.gain() == pytest.approx((4 / 3, 1.0 - 2))  # two eager blocks ran for comparison


def test_the_share_counts_work_and_leaves_out_what_ran_in_python(interpreter):
    model = Compiled(Stack(Block(16), Block(48)))
    model.model.blocks[1].up.register_forward_hook(lambda *_: None)
    moved = model.check(tokens(5))
    assert (moved["compiled_calls"], model.session.tally.share) == (1, pytest.approx(1 / 4))


def test_a_network_that_makes_one_pass_is_timed_at_one_size(clock):
    blocks = HostBlocks()
    blocks.makes_one_pass = True
    model = Compiled(Stack(Block(), Block(), Block(), Block()), host=Host(blocks))
    model.check_compiled(tokens(10))
    model.new_run()
    started = clock.now
    model(tokens(1000))
    assert clock.now - started == pytest.approx(4 * 5 + 2 * 10)  # the blocks, and two comparisons


def test_progress_ends_though_some_blocks_were_never_met():
    said, blocks, user = [], [nn.Linear(1, 1), nn.Linear(2, 2)], HostUser()
    user.progress, progress, build = said.append, Progress(blocks, user), Future()
    progress.meet(blocks[0])
    progress.follow(build)
    build.set_result(None)
    progress.expect_no_more()
    assert said == ["Building 1 of 2", "Built 1 so far", "Built 1 of 1"]
