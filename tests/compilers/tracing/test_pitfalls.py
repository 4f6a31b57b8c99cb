"""Ways in which a trace could be silently wrong. Each must give eager's result."""

import gc
import importlib.util
import logging
import os
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from harness.server import distance
from quickstep.compilers.tracing import instruction_hooks
from support import Compiled, Stack, counting

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("interpreter")]

GAIN = 1.0
EVENTS = 0
TABLE = torch.ones(8)


class Block(nn.Module):
    shared_gain = 1.0

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.scale = 1.0

    def forward(self, x):
        return x + self.mlp(self.norm(x)) * self.scale * GAIN * self.shared_gain


def model_of(forward=Block.forward):
    kind = type("Variant", (Block,), {"forward": forward, "__module__": __name__})
    return Compiled(Stack(kind(), kind()))


def tokens(batch=2, length=5):
    return torch.randn(batch, length, 8)


def test_one_build_serves_all_blocks_and_sizes():
    model = model_of()
    model.check_compiled(tokens(1), builds=1)
    for batch, length in [(3, 5), (2, 1), (1, 1), (4, 77)]:
        model.check_compiled(tokens(batch, length), builds=0)
    model.restart()
    model.check_compiled(tokens(), builds=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda block, patch: block.mlp[0].weight.data.mul_(2),
        lambda block, patch: setattr(block.mlp[0], "weight", nn.Parameter(torch.randn(16, 8))),
        lambda block, patch: setattr(block.mlp[0].weight, "data", torch.randn(8, 16).T),
        lambda block, patch: setattr(block.mlp[2], "bias", None),
        lambda block, patch: setattr(block, "scale", 3.0),
        lambda block, patch: setattr(block.norm, "eps", 5.0),
        lambda block, patch: block.mlp.__setitem__(1, nn.Tanh()),
        lambda block, patch: block.mlp.append(nn.Sigmoid()),
        lambda block, patch: block.register_forward_hook(lambda module, args, out: out * 2),
        lambda block, patch: patch.setitem(globals(), "GAIN", 2.0),
        lambda block, patch: patch.setattr(Block, "shared_gain", 2.0),
    ],
)
def test_a_change_in_the_middle_of_a_run_is_noticed(change, monkeypatch):
    model, x = model_of(), tokens()
    before = model.check_compiled(x)
    change(model.model.blocks[1], monkeypatch)
    assert distance(model.check_compiled(x), before) > 0.02


@pytest.mark.parametrize(
    "patch",
    [
        lambda block: block.mlp[0].register_forward_hook(lambda module, args, out: out * 2),
        lambda block: block.norm.register_forward_pre_hook(lambda module, args: args[0].flip(-1)),
        lambda block: setattr(block.mlp[1], "forward", torch.sin),
    ],
)
def test_a_patch_on_a_layer_in_the_middle_of_a_run_splits_its_block_alone(patch):
    model, x = model_of(), tokens()
    before = model.check_compiled(x)
    patch(model.model.blocks[1])
    moved = model.check(x)
    assert distance(moved.result, before) > 0.02 and moved["compiled_calls"] > 0
    assert "blocks.1 " in moved.fallbacks and "blocks.0" not in moved.fallbacks


def test_a_hook_may_leave_a_tensor_for_its_block():
    model = model_of(lambda self, x: self.norm(x) + self.mlp(self.stash))
    for block in model.model.blocks:
        block.stash = torch.zeros(2, 5, 8)
        block.norm.register_forward_hook(lambda _, args, out, block=block: setattr(block, "stash", out * 3))
    for _ in range(2):
        model.eager(tokens())  # leaves another tensor behind
        x = tokens()
        with counting() as moved:
            assert distance(model(x), model.eager(x)) < 1e-5
        assert moved["compiled_calls"] == 2


def test_an_attribute_that_no_code_reads_costs_no_trace():
    model = model_of()
    for number, block in enumerate(model.model.blocks):
        block.layer_number = number
    model.check_compiled(tokens(), builds=1)
    assert len(list(model.catalogue.store.root.glob("traces/*/*"))) == 1


def test_a_branch_on_size_gets_a_trace_for_each_side():
    model = model_of(lambda self, x: self.mlp(x) * (2 if x.shape[1] > 6 else 3))
    for length, builds in [(5, 1), (9, 1), (4, 0), (20, 0)]:
        model.check_compiled(tokens(2, length), builds=builds)


def test_a_branch_on_batch_one_gets_a_trace_for_each_side():
    model = model_of(lambda self, x: self.mlp(x) * (2 if x.shape[0] == 1 else 3))
    for _ in range(2):
        for batch in (1, 2, 1):
            model.check_compiled(tokens(batch))
        model.restart()


def test_a_table_shared_by_the_batch_needs_no_second_build():
    model = model_of(lambda self, x, table: self.mlp(x) * table)
    model.check_compiled(tokens(1), tokens(1), builds=1)
    model.check_compiled(tokens(3), tokens(1), builds=0)


@pytest.mark.parametrize(("first", "later"), [(1, 3), (3, 1)])
def test_a_block_that_is_traced_again_at_another_batch_keeps_its_package(first, later, monkeypatch):
    model = model_of(lambda self, x, table: self.mlp(x) * table if EVENTS >= 0 else x)
    model.check_compiled(tokens(first), tokens(1), builds=1)
    monkeypatch.setitem(globals(), "EVENTS", 7)  # as an update outdates a trace
    model.restart()
    model.check_compiled(tokens(later), tokens(1), builds=0)


def test_an_integer_argument_is_a_size():
    model = model_of(lambda self, x, n: self.mlp(x) + x[:, :n].sum(1, keepdim=True))
    model.check_compiled(tokens(2, 9), 3, builds=1)
    model.check_compiled(tokens(2, 9), 5, builds=0)


def test_writes_into_an_input_reach_the_caller_once():
    model, x = model_of(lambda self, x: x.add_(self.mlp(x))), tokens()
    for _ in range(2):
        assert model.check_compiled(x) is x


def test_results_are_not_reused_buffers():
    model = model_of()
    first = model.check_compiled(tokens())
    kept = first.clone()
    model.check_compiled(tokens())
    assert torch.equal(first, kept)


def test_a_hook_runs_once_for_each_call_and_owns_what_it_keeps():
    model, x, seen = model_of(), tokens(), []
    model.model.blocks[0].mlp[0].register_forward_hook(lambda module, args, out: seen.append(args[0]))
    with counting() as moved:
        model(x)
        model(x * 2 + 1)
    assert (len(seen), moved["compiled_calls"]) == (2, 2)
    assert torch.allclose(seen[0], model.model.blocks[0].norm(x), atol=1e-6)


def test_an_error_in_a_hook_reaches_the_caller_as_itself():
    def hook(module, args, out):
        raise KeyError("from the hook")

    model = model_of()
    model.model.blocks[0].mlp[0].register_forward_hook(hook)
    with pytest.raises(KeyError, match="from the hook"):
        model(tokens())
    assert "forward" not in vars(model.model.blocks[0])


def keeps_state(self, x):
    self.last = x
    return self.mlp(x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.mlp(x) * (2 if x.sum() > 0 else 3), "the values in a tensor"),
        (lambda self, x: self.mlp(x) * TABLE, "neither an argument nor"),
        (lambda self, x: self.mlp(x) + 0 * torch.randn_like(x), "random numbers"),
        (lambda self, x: self.mlp(x) + self.norm.bias.mul_(1), "changes its own weights"),
        (keeps_state, "keeps state"),
    ],
)
def test_what_no_graph_can_hold_runs_as_python_between_compiled_parts(forward, reason):
    moved = model_of(forward).check(tokens())
    assert (moved["compiled_calls"], moved["eager_calls"]) == (2, 2)
    assert reason in moved.fallbacks and "blocks.0" in moved.fallbacks


def test_an_unknown_argument_may_be_passed_but_not_used():
    class Gain:
        value = 2

    model_of(lambda self, x, gain: self.mlp(x)).check_compiled(tokens(), Gain())
    model = model_of(lambda self, x, gain: self.mlp(x) * getattr(gain, "value", 1))
    assert "an argument of type Gain" in model.check(tokens(), Gain()).fallbacks


def test_editing_a_source_file_invalidates_its_traces(tmp_path, monkeypatch):
    def load(factor):
        file = tmp_path / "edited.py"
        file.write_text(f"def helper(x):\n    return x * {factor}\n")
        os.utime(file, (factor, factor))
        spec = importlib.util.spec_from_file_location("edited", file)
        monkeypatch.setitem(sys.modules, "edited", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["edited"])

    model = model_of(lambda self, x: sys.modules["edited"].helper(self.mlp(x)))
    for factor, builds in [(2, 1), (3, 1), (2, 0)]:
        load(factor)
        model.restart()
        model.check_compiled(tokens(), builds=builds)


@pytest.mark.parametrize("spoil", [lambda t: t + 1e-3 * torch.randn_like(t), lambda t: t * torch.nan, lambda t: t[:1]])
def test_a_wrong_build_is_not_used(spoil, interpreter):
    """The noise is small beside the block's result, but not beside what the block adds."""
    interpreter.spoil = lambda outputs: list(map(spoil, outputs))
    model = model_of()
    for _ in range(2):
        moved = model.check(tokens() * 30)
        assert moved["compiled_calls"] == 0
        assert "blocks.0 (Variant): its compiled result" in moved.fallbacks
        model.restart()


def test_two_threads_sample_one_model_at_once():
    """They start together on an empty cache, with different sizes, and share the prepacked weights."""
    model, start = model_of(), threading.Barrier(2)
    other = Compiled(model.model)
    other.memory = model.memory

    def work(runner, length):
        start.wait()
        for _ in range(20):
            runner.new_run()
            x = torch.linspace(-1, 1, 16 * length).view(2, length, 8).sin()
            assert distance(runner(x), runner.eager(x)) < 1e-4

    with counting() as moved, ThreadPoolExecutor(2) as threads:
        list(threads.map(work, (model, other), (5, 300)))
    assert (moved["builds"], moved["compiled_calls"], moved["eager_calls"]) == (1, 80, 0), moved.fallbacks
    assert not any("forward" in vars(module) for module in model.model.modules())


def test_two_threads_that_keep_tracing_leave_python_and_torch_whole():
    def forward(self, x):
        return Block.forward(self, x) * self.scale

    def work(gain):
        for step in range(25):
            (block := type(f"Scaled{gain + step}", (Block,), {"forward": forward})()).scale = gain + step
            model, x = Compiled(Stack(block)), tokens()
            assert distance(model(x), model.eager(x)) < 1e-4

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with counting() as moved, ThreadPoolExecutor(2) as threads:
            list(threads.map(work, (0.25, 0.5)))
    finally:
        sys.setswitchinterval(interval)
    assert (moved["compiled_calls"], moved["eager_calls"]) == (50, 0), moved.fallbacks
    graphs = []
    torch.compile(lambda x: x.sin() + 1, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)(tokens())
    assert len(graphs) == 1


def test_tracing_while_another_thread_is_in_a_debugger():
    with ThreadPoolExecutor(1) as other:
        other.submit(sys.settrace, lambda *event: None).result()
        try:
            model_of().check_compiled(tokens())
        finally:
            other.submit(sys.settrace, None).result()


def test_another_thread_on_the_same_model_stays_eager():
    model, x = model_of(), tokens()
    with counting() as moved, model.session.routing():
        other = threading.Thread(target=model.eager, args=(x,))
        other.start()
        other.join()
        model.eager(x)
    assert (moved["compiled_calls"], moved["eager_calls"]) == (2, 0)


def test_garbage_that_is_collected_during_a_trace_is_no_part_of_it():
    class Garbage:
        def __del__(self):
            finalised.append("finalised")

    def forward(self, x):
        gc.collect()
        return Block.forward(self, x)

    model, finalised = model_of(forward), []
    gc.disable()
    try:
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        model(tokens())
    finally:
        gc.enable()
    assert finalised and (model.session.report.compiled_calls, model.session.report.eager_calls) == (2, 0)


@pytest.mark.parametrize("cause", ["collection", "logging"])
def test_a_bystander_that_counts_in_a_global_is_no_part_of_a_trace(cause, monkeypatch):
    def count(*event):
        global EVENTS
        EVENTS += 1

    def forward(self, x):
        gc.collect(0) if cause == "collection" else logger.warning("traced")
        return Block.forward(self, x)

    logger = logging.Logger("bystander")
    logger.addHandler(handler := logging.Handler())
    handler.emit = count
    gc.callbacks.insert(0, count)
    try:
        model, before = model_of(forward), EVENTS
        model.check_compiled(tokens())
    finally:
        gc.callbacks.remove(count)
    assert before < EVENTS
    assert all("EVENTS" not in str(plan.trace.guards) for plan in model.session.plans)


def test_a_trace_within_another_leaves_the_outer_one_its_instructions():
    """A look-ahead follows the model, and traces each block on the way. Both may run the same function."""
    heard = Counter()

    def shared():
        return 1

    def follow(name, then=list):
        def hook(frame, event, argument):
            if frame.f_code is shared.__code__:
                subscribe(frame)
                frame.f_trace = hook
                heard[name] += event == "opcode"
            return frame.f_trace

        with instruction_hooks.reporting_to(hook) as subscribe:
            for step in (shared, then, shared):
                sys.settrace(hook)
                step()
                sys.settrace(None)

    follow("outer", lambda: follow("inner"))
    assert heard["outer"] == heard["inner"] > 0
