"""The first-use check, and the sketches by which it compares results."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from quickstep.compilers.blocks.host import Host
from quickstep.compilers.runtime import check
from quickstep.compilers.support.sketch import Sketch
from quickstep.nodes.comfy.weights import ComfyWeights
from support import Compiled, Stack, counting

pytestmark = pytest.mark.quick


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 3_000_000), st.sampled_from(["noise", "offset", "one value", "one channel"]), st.integers(0, 99))
def test_sketches_are_as_far_apart_as_their_tensors(length, fault, seed):
    torch.manual_seed(seed)
    x, error = torch.randn(length), torch.zeros(length)
    places = {"one value": slice(-1, None), "one channel": slice(seed % length, None, 1024)}
    error[places.get(fault, slice(None))] = torch.randn(length) if fault == "noise" else 1
    assert Sketch(x + error).distance(Sketch(x)) == pytest.approx(
        float(error.norm()), rel=0.3 if fault == "one channel" else 0.02
    )
    assert Sketch(x).distance(Sketch(x.clone())) == 0


def test_a_mask_neither_swamps_a_sketch_nor_hides_from_it():
    x = torch.randn(100_000)
    x[::2] = torch.finfo(x.dtype).min
    moved, opened = x.clone(), x.clone()
    moved[1], opened[0] = moved[1] + 1, 0
    assert Sketch(moved).distance(Sketch(x)) == pytest.approx(1, rel=0.01)
    assert Sketch(opened).distance(Sketch(x)) == torch.inf
    causal = torch.full((300, 300), -torch.inf).triu(1)
    assert Sketch(causal).distance(Sketch(causal.T)) == torch.inf


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layers = nn.LayerNorm(64), nn.Sequential(*[nn.Linear(64, 64) for _ in range(8)])

    def forward(self, x):
        y = self.norm(x)
        for layer in self.layers:
            y = layer(y).tanh() * 2
        return x + y


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("error", "is_used"), [(0, True), (0.1, False)])
def test_half_precision_catches_a_wrong_build_and_restores_its_inputs(dtype, error, is_used, interpreter):
    model, x = Compiled(Stack(Layered()).to(dtype)), torch.randn(2, 50, 64).to(dtype)
    interpreter.spoil = lambda outputs: [output * (1 + error) for output in outputs]
    before = x.clone()
    moved = model.check(x)
    assert (moved["compiled_calls"] == 1, "differs" in moved.fallbacks) == (is_used, not is_used)
    assert torch.equal(x, before)


def test_no_answer_of_a_call_out_is_kept(interpreter, monkeypatch):
    model, answers, most_alive, made_up = Compiled(Stack(Layered())), [], [], check._made_up
    for layer in model.model.blocks[0].layers:
        layer.register_forward_hook(lambda *_: None)

    def watched(*args):
        if args[0] == 0:  # each way of running the block starts at the first slot
            gc.collect()
            most_alive.append(sum(answer() is not None for answer in answers))
        answers.append(weakref.ref(answer := made_up(*args)))
        return answer

    monkeypatch.setattr(check, "_made_up", watched)
    model.check_compiled(torch.randn(2, 5, 64))
    assert len(answers) == 16 and most_alive == [0, 0]


def test_a_build_that_hands_a_call_out_the_wrong_input_is_not_used(interpreter, monkeypatch):
    model, load = Compiled(Stack(Layered())), interpreter.load
    model.model.blocks[0].layers[0].register_forward_hook(lambda *_: None)

    def with_wrong_norm(file, device):
        run = load(file, device)
        return lambda inputs: run([inputs[0], inputs[1] * 2, *inputs[2:]])

    monkeypatch.setattr(interpreter, "load", with_wrong_norm)
    with counting() as moved:
        model(torch.randn(2, 5, 64))
    assert "differs" in moved.fallbacks


def test_a_block_that_cannot_fetch_its_weights_twice_is_checked_later(interpreter):
    model, x = Compiled(Stack(Layered()), host=Host(weights=ComfyWeights())), torch.randn(2, 5, 64)
    layer = model.model.blocks[0].layers[0]
    layer._prefetch, layer.weight_lowvram_function = {"signature": None}, object()  # paged out, with a LoRA
    assert "can't be checked" in model.check(x).fallbacks
    layer._prefetch = {"signature": "on the card"}
    model.new_run()
    model.check_compiled(x)


def test_each_size_is_checked_once_for_all_blocks_of_a_kind(interpreter, monkeypatch):
    model, ways, block = Compiled(Stack(Layered(), Layered(), Layered())), [], check.Check._block
    model.check_compiled(torch.randn(2, 5, 64))
    monkeypatch.setattr(check.Check, "_block", lambda *args: ways.append("eager") or block(*args))
    interpreter.spoil = lambda outputs: ways.append("compiled") or [t + (t.shape[1] == 7) for t in outputs]
    model.check_compiled(torch.randn(2, 6, 64))
    assert ways == ["eager", *["compiled"] * 3]
    assert "differs" in model.check(torch.randn(2, 7, 64)).fallbacks
    ways.clear()
    model.restart()
    assert "differs" in model.check(torch.randn(2, 7, 64)).fallbacks
    for length in (5, 6):
        model.check_compiled(torch.randn(2, length, 64))
    assert "eager" not in ways
