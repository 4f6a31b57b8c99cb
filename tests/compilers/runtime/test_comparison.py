"""The comparison of compiled blocks with eager ones in each run, and the sketches that it uses."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from harness.server import distance
from quickstep.compilers.blocks.host import Host, HostWeights
from quickstep.compilers.blocks.parts import Layer
from quickstep.compilers.runtime.comparison import flip_low_bits
from quickstep.compilers.runtime.trial import Trial
from quickstep.compilers.runtime.verifier import Verifier
from quickstep.compilers.support.sketch import Sketch
from support import Compiled, Stack, counting, switch_guards_off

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
def test_half_precision_catches_a_wrong_build_and_spares_its_inputs(dtype, error, is_used, interpreter):
    model, x = Compiled(Stack(Layered()).to(dtype)), torch.randn(2, 50, 64).to(dtype)
    interpreter.spoil = lambda outputs: [output * (1 + error) for output in outputs]
    before = x.clone()
    moved = model.check(x)
    assert (moved["compiled_calls"] == 1, "differs" in moved.fallbacks) == (is_used, not is_used)
    assert torch.equal(x, before)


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
def test_a_comparison_does_not_use_up_the_first_use_of_a_weight(fails, interpreter):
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
    flip_low_bits(after := before.clone())
    channels = 1 if len(shape) > 3 and shape[1] > 7 else -1
    assert (after != before).any(channels).all() and 0.1 < (after != before).float().mean() < 0.2
    flip_low_bits(after)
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


@pytest.fixture
def compared(monkeypatch):
    """For each eager run of a comparison, the block and the size of its first input."""
    seen, verify, eager = [], Verifier.verify, Trial.eager

    def noting(trial, inputs, options):
        seen.append((trial.plan.block.module, tuple(inputs[0].shape)))
        return eager(trial, inputs, options)

    def verifying(*args):
        with monkeypatch.context() as patch:
            patch.setattr(Trial, "eager", noting)
            return verify(*args)

    monkeypatch.setattr(Verifier, "verify", verifying)
    return seen


def run_of(model, steps, x):
    model.new_run()
    with counting() as moved:
        moved.result = [model(x) for _ in range(steps)]
    return moved


def test_each_run_compares_the_first_block_and_one_that_moves_on(interpreter, compared):
    model, x = Compiled(Stack(*[Layered() for _ in range(5)])), torch.randn(2, 5, 64)
    places, (first, *_) = [], run_of(model, 3, x).result
    for _ in range(10):
        compared.clear()
        moved = run_of(model, 3, x)
        assert moved["compiled_calls"] == 15 and all(torch.equal(result, first) for result in moved.result)
        places.append([list(model.model.blocks).index(block) for block, _ in compared])
    assert all(each[0] == 0 and len(each) <= 2 for each in places)
    assert {each[-1] for each in places} == {0, 1, 2, 3, 4}


def test_the_noise_of_half_precision_is_no_excuse_in_fp32(interpreter):
    interpreter.spoil = lambda outputs: [each + 0.004 * torch.randn_like(each) for each in outputs]
    network, x = Stack(Layered()), torch.randn(2, 50, 64)
    half = Compiled(copy.deepcopy(network).bfloat16())
    half(x.bfloat16())
    half.catalogue.covered.noise.update({plan.kind: 0.05 for plan in half.session.plans})
    assert half.session.report.compiled_calls and "differs" in Compiled(network).check(x).fallbacks


def test_a_complex_result_may_differ_in_its_last_digits(interpreter):
    interpreter.spoil = lambda outputs: [each * (1 + 1e-6) for each in outputs]
    model = Compiled(Stack(type("Turning", (Layered,), {"forward": lambda self, x: torch.fft.fft(self.norm(x))})()))
    model(torch.randn(2, 5, 64))
    assert model.session.report.compiled_calls == 1


def test_a_compared_call_is_not_run_again(no_races, interpreter):
    model, x, calls = Compiled(Stack(Layered(), Layered(), Layered())), torch.randn(2, 5, 64), []
    model.check_compiled(x)
    interpreter.spoil = lambda outputs: calls.append(None) or outputs
    assert run_of(model, 1, x)["comparisons"] == 2 and len(calls) == 3


def test_a_fault_of_later_steps_is_found_and_its_kind_stays_eager(interpreter):
    model, x, calls = Compiled(Stack(Layered(), Layered())), torch.randn(2, 5, 64), []
    run_of(model, 3, x)
    interpreter.spoil = lambda outputs: [each + (calls.append(None) or len(calls) > 2) for each in outputs]
    for _ in range(8):
        calls.clear()
        moved = run_of(model, 3, x)
    assert "only after others like it had run compiled" in moved.fallbacks
    model.new_run()
    assert model.check(x)["compiled_calls"] == 0


def test_a_difference_sends_its_whole_kind_to_eager_and_is_not_held_against_the_next_run(interpreter):
    model, x = Compiled(Stack(Layered(), nn.Sequential(Layered()), Layered())), torch.randn(2, 5, 64)
    model.check_compiled(x)
    interpreter.spoil = lambda outputs: [each * 1.01 for each in outputs]
    model.new_run()
    moved = model.check(x)
    assert (moved["compiled_calls"], moved["comparisons"]) == (0, 1) and "Please report it" in moved.fallbacks
    interpreter.spoil = lambda outputs: outputs
    model.new_run()
    model.check_compiled(x, builds=0)


def test_each_kind_is_compared_again_when_the_models_sizes_change(interpreter):
    model = Compiled(Stack(Layered(), Layered(), Layered()))
    model.check_compiled(torch.randn(2, 5, 64))
    interpreter.spoil = lambda outputs: [t + (t.shape[1] == 13) for t in outputs]
    assert model.check(torch.randn(2, 6, 64))["comparisons"] == 1
    assert "differs" in model.check(torch.randn(2, 13, 64)).fallbacks


def test_a_picture_is_compared_on_a_small_part_with_the_same_remainders(interpreter, compared):
    model = Compiled(Stack(Convolving()))
    interpreter.spoil = lambda outputs: [t + (t.shape[3] % 8 == 3) for t in outputs]
    model.check_compiled(torch.randn(1, 32, 64, 42))
    assert [shape for _, shape in compared] == [(1, 32, 8, 10)]
    assert "differs" in model.check(torch.randn(2, 32, 64, 43)).fallbacks


def test_a_transformers_first_call_is_compared_whole_and_a_later_one_on_few_tokens(interpreter, compared):
    model, x = Compiled(Stack(Layered(), Layered())), torch.randn(2, 515, 64)
    for _ in range(2):
        run_of(model, 1, x)
    assert [shape[1] for _, shape in compared] == [515, 19, 515]


class Resizing(Convolving):
    def forward(self, x):
        return nn.functional.interpolate(self.layers(x), scale_factor=self.scale)


@pytest.mark.parametrize(("scale", "widths"), [(2.0, [8]), (1.5, [64, 72])])
def test_a_block_that_rounds_its_sizes_is_compared_whole_at_each(scale, widths, interpreter, compared):
    model = Compiled(Stack(Resizing()))
    model.model.blocks[0].scale = scale
    with torch.inference_mode(), model.session.routing():
        for width in (64, 72):
            model.model.blocks[0](torch.randn(2, 32, 64, width))
    assert [shape[3] for _, shape in compared] == widths


def test_a_doubt_about_a_small_part_is_settled_on_the_whole(interpreter):
    interpreter.spoil = lambda outputs: [t + (t.shape[3] == 8) for t in outputs]
    Compiled(Stack(Convolving())).check_compiled(torch.randn(2, 32, 64, 64))


def test_a_package_that_is_wrong_only_at_a_size_of_one_gets_another_trace(interpreter, monkeypatch):
    def wrong_at_one(file, device, load=interpreter.load):
        run, is_general = load(file, device), '["float32", [null' in file.read_text()
        return lambda inputs: [each + (is_general and len(each) == 1) for each in run(inputs)]

    monkeypatch.setattr(interpreter, "load", wrong_at_one)
    model = Compiled(Stack(Layered(), Layered()))
    model.check_compiled(torch.randn(1, 5, 64), builds=2)
    model.restart()
    for batch in (1, 3):
        model.check_compiled(torch.randn(batch, 5, 64), builds=0)


CHANGES = {
    "another result": lambda self, x: Layered.forward(self, x) * 1.01,
    "a write into its input": lambda self, x: (Layered.forward(self, x), x.mul_(2))[0],
    "its input as its result": lambda self, x: x.copy_(Layered.forward(self, x)),
    "another type": lambda self, x: Layered.forward(self, x).double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_with_no_guards_a_change_is_caught_before_it_reaches_the_result(change, interpreter, monkeypatch):
    kind = type("Changing", (Layered,), {})
    model, x = Compiled(Stack(kind())), torch.randn(2, 5, 64)
    model.check_compiled(x)
    switch_guards_off(monkeypatch)
    kind.forward, ours, theirs = CHANGES[change], x.clone(), x.clone()
    model.restart()
    with counting() as moved, torch.inference_mode():
        assert torch.equal(model(ours), model.model(theirs)) and torch.equal(ours, theirs)
    assert "differs" in moved.fallbacks


def test_a_small_part_that_the_block_refuses_is_compared_whole(interpreter, monkeypatch):
    def eager(trial, inputs, options, original=Trial.eager):
        tokens.append(inputs[0].shape[1])
        return original(trial, [inputs[0].view(2, 515, 64)], options)

    tokens = []
    monkeypatch.setattr(Trial, "eager", eager)
    model, x = Compiled(Stack(Layered(), Layered())), torch.randn(2, 515, 64)
    for _ in range(3):
        model.new_run()
        model.check_compiled(x)
    assert tokens[tokens.index(19) + 1] == 515
