"""The first-use check, and the sketches by which it compares results."""

import copy
import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from harness.server import distance
from quickstep.compilers.blocks.host import Host, HostWeights, Layer
from quickstep.compilers.runtime import check
from quickstep.compilers.support.sketch import Sketch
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


class Unrounded(nn.Linear):
    """As a paged fp8 layer with a LoRA does, it gives its first use another weight than the later ones."""

    uses = 0

    def fetch(self, stack=None):
        self.uses += 1
        return [self.weight * (1.1 if self.uses == 1 else 1), self.bias]

    def forward(self, x):
        return nn.functional.linear(x, *self.fetch())


class UnroundedWeights(HostWeights):
    def ignores(self, attribute):
        return attribute == "uses"

    def layer(self, module, dtype, device):
        if type(module) is not Unrounded:
            return Layer(type(module))
        return Layer(nn.Linear, shapes={"weight": (64, 64), "bias": (64,)}, fetch=module.fetch)

    def rewind_point(self, module):
        uses = {layer: layer.uses for layer in module.modules() if type(layer) is Unrounded}

        def rewind():
            for layer, count in uses.items():
                layer.uses = count
            return True

        return rewind


@pytest.mark.parametrize("fails", [False, True])
def test_the_check_does_not_use_up_the_first_use_of_a_weight(fails, interpreter):
    interpreter.spoil = lambda outputs: 1 / 0 if fails else outputs
    ours, x = Compiled(Stack(Layered(), Layered()), host=Host(weights=UnroundedWeights())), torch.randn(2, 5, 64)
    for block in ours.model.blocks:
        block.layers[0] = Unrounded(64, 64)
    ours.new_run()
    plain = Compiled(copy.deepcopy(ours.model))
    with counting() as moved:
        actual = [ours(x), ours(x)]
    expected = [plain.eager(x), plain.eager(x)]
    assert (moved["compiled_calls"], moved["eager_calls"]) == ((0, 4) if fails else (4, 0)), moved.fallbacks
    assert max(map(distance, actual, expected)) < 1e-6 and distance(*expected) > 1e-4


@pytest.mark.parametrize("shape", [(2, 32, 9, 30), (1, 16, 3, 4, 6), (2, 50, 64), (1, 2, 3, 4, 64), (5, 64)])
def test_a_nudge_reaches_every_pixel_and_token_and_is_its_own_inverse(shape):
    before = torch.rand(shape).bfloat16() + 1
    check._nudge(after := before.clone())
    channels = 1 if len(shape) > 3 and shape[1] > 7 else -1
    assert (after != before).any(channels).all() and 0.1 < (after != before).float().mean() < 0.2
    check._nudge(after)
    assert torch.equal(after, before)


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*[nn.Sequential(nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 32, 1))] * 3)

    def forward(self, x):
        return self.layers(x)


def test_a_bf16_convolution_block_that_only_rounds_elsewhere_is_used(interpreter, monkeypatch):
    def in_fp32(*args, load=interpreter.load):
        return lambda inputs: [each.bfloat16() for each in load(*args)([each.float() for each in inputs])]

    monkeypatch.setattr(interpreter, "load", in_fp32)
    model = Compiled(Stack(Convolving()).bfloat16())
    with counting() as moved:
        for width in (5, 6, 7, 13, 14):
            model(torch.randn(2, 32, 6, width).bfloat16())
    assert (moved["compiled_calls"], moved["eager_calls"]) == (5, 0), moved.fallbacks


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
