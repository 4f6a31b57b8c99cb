"""Cancel reaches ComfyUI as itself, a shortage of memory fails no job, and neither is held against a block."""

import itertools

import comfy.model_management
import pytest
import torch
from host_support import all_compiled, quickstep, same_picture
from torch import nn

from harness.families import FAMILIES, make_model, sample
from harness.portable import write_program
from quickstep.compilers.passes import recipes
from quickstep.compilers.runtime import referee
from quickstep.compilers.support.errors import is_out_of_memory
from quickstep.compilers.tracing import tracer
from support import Compiled, Stack, counting, swept

Interrupt = comfy.model_management.InterruptProcessingException


def fail_on(monkeypatch, owner, name, error, calls):
    real, numbers = getattr(owner, name), itertools.count()

    def failing(*args):
        if next(numbers) in calls:
            raise error
        return real(*args)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("phase", "kind"),
    [
        *itertools.product(["trace", "build", "comparison", "call"], [Interrupt, torch.OutOfMemoryError, MemoryError]),
        *itertools.product(["load", "prepack"], [torch.OutOfMemoryError, MemoryError]),
    ],
)
def test_in_each_phase(phase, kind, interpreter, no_races, monkeypatch):
    model = make_model(FAMILIES["Wan"])
    network, node = model.model.diffusion_model, quickstep(model, "interpreter")
    if phase == "call":
        all_compiled(model, "interpreter")
    places = {"trace": (tracer.Tracer, "_record"), "prepack": (recipes.Recipe, "prepare")}
    places |= {"build": (interpreter, "build"), "load": (interpreter, "load")}
    fail_on(monkeypatch, *places.get(phase, (interpreter, "spoil")), error := kind(), [2 * (phase == "call")])
    if kind is Interrupt:
        with counting() as moved, pytest.raises(kind) as caught:
            sample(node)
        assert caught.value is error and moved.fallbacks == ""
    else:
        assert "too little memory" in same_picture(model, compiled=node).fallbacks
    assert not any({"forward", "_compiled_call_impl"} & vars(module).keys() for module in network.modules())
    moved = same_picture(model, compiled=node)
    assert (moved["eager_calls"], moved.fallbacks) == (0, "")


@pytest.mark.quick
def test_cancel_stops_a_step_at_the_next_block(interpreter, no_races):
    model = make_model(FAMILIES["Wan"])
    all_compiled(model, "interpreter")
    interpreter.spoil = lambda outputs: comfy.model_management.interrupt_current_processing() or outputs
    with counting() as moved, pytest.raises(Interrupt):
        sample(quickstep(model, "interpreter"))
    assert (moved["compiled_calls"], moved.fallbacks) == (1, "")


@pytest.mark.quick
def test_a_race_that_does_not_fit_in_memory_is_left_out(interpreter, monkeypatch):
    def short(*args, **kwargs):
        attempts.append(args)
        raise torch.OutOfMemoryError

    model, attempts = make_model(FAMILIES["Wan"]), []
    monkeypatch.setattr(referee, "race", short)
    for _ in range(2):
        all_compiled(model, "interpreter")
    assert len(attempts) == 1


@pytest.mark.compiler
def test_a_build_that_never_fits_in_memory_stops_only_one_run(tmp_path, monkeypatch):
    source = "print('g++ (GCC) 12.2.0') if len(sys.argv) == 2 else sys.exit('cc1plus: out of memory')"
    compiler = write_program(tmp_path / "c++", source)
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setenv("CXX", str(compiler))
        model, x = Compiled(Stack(Cube()), "aoti"), torch.randn(5)
        with counting() as moved, pytest.raises(torch.OutOfMemoryError, match="the build failed"):
            model(x)
        assert moved.fallbacks == ""
        model.new_run()
        assert "out of memory" in model.check(x).fallbacks
        model.catalogue.packages.builder.stop()
    model.new_run()
    model.check_compiled(x, builds=1)


class Cube(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Linear(1, 1)

    def forward(self, x):
        x = x * self.scale.weight[0]
        return x[:, None, None] * x[:, None] * x


@pytest.mark.parametrize("backend", ["aoti", swept("inductor"), "torchscript"])
def test_an_allocation_that_really_fails(backend):
    model = Compiled(Stack(Cube()), backend)
    model.check_compiled(torch.randn(5))
    with counting() as moved, pytest.raises((RuntimeError, MemoryError)) as caught:
        model(torch.randn(1_000_000))  # even its square, 4 TB, fits no machine
    assert is_out_of_memory(caught.value)
    # Older AOTInductor libraries say only that a call failed, so the error is then the eager block's.
    assert moved.fallbacks == "" or "API call failed" in moved.fallbacks
    model.new_run()
    model.check_compiled(torch.randn(7), builds=0)
