"""Blocks that write into their inputs, or return views of them."""

import pytest
import torch
from torch import nn

from quickstep.compilers.ir.program import Program
from quickstep.compilers.runtime.plan import Plan
from support import Compiled, Stack, swept


class Adding(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        x[:, 1:] += self.layer(x)[:, 1:]
        return x


def tokens():
    return torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def given(monkeypatch):
    """The addresses of the first inputs that packages were given."""
    seen, run = [], Plan._run
    monkeypatch.setattr(Plan, "_run", lambda plan, inputs: seen.append(inputs[0].data_ptr()) or run(plan, inputs))
    return seen


def settled(backend):
    """Return a model whose blocks are past their comparisons."""
    model = Compiled(Stack(Adding(), Adding()), backend)
    for _ in range(4):
        model.check_compiled(tokens())
    return model


@pytest.mark.parametrize("backend", ["torchscript", "aoti", swept("inductor")])
def test_a_package_writes_into_the_callers_tensor(backend, given):
    model, x = settled(backend), tokens()
    given.clear()
    assert model.check_compiled(x) is x
    assert given.count(x.data_ptr()) == 2


class Keeping(Adding):
    def forward(self, x):
        y = self.layer(x)
        return y, x[..., -8:], y[..., -8:]  # as Wan's VAE keeps its last frames, which can be all


@pytest.mark.parametrize("backend", ["torchscript", "aoti", swept("inductor")])
def test_a_view_of_a_whole_tensor_passes_the_comparison(backend):
    class Model(Stack):
        def forward(self, x):
            return torch.stack([result for block in self.blocks for result in block(x)])

    model = Compiled(Model(Keeping(), Keeping()), backend)
    for _ in range(2):
        model.check_compiled(tokens())
        model.new_run()


def test_a_tensor_with_gaps_gets_its_new_values_too(interpreter):
    model, x = settled("interpreter"), torch.randn(2, 9, 8)
    for _ in range(3):
        rest = x[:, 5:].clone()
        model.check_compiled(x[:, :5])
        assert torch.equal(x[:, 5:], rest)


def test_a_failure_after_a_write_is_raised_and_later_runs_work_on_copies(interpreter):
    model = settled("interpreter")

    def fail(outputs):
        raise RuntimeError("the kernel failed")

    interpreter.spoil = fail
    with pytest.raises(RuntimeError, match="the kernel failed"):
        model(tokens())
    model.new_run()
    interpreter.spoil = lambda outputs: outputs
    for _ in range(3):
        model.check_compiled(tokens())
    interpreter.spoil = fail
    assert model.check(tokens())["eager_calls"] == 2


def test_a_stored_package_that_works_on_copies_still_serves(interpreter, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Program, "in_place", property(lambda program: program))
        settled("interpreter")
    model = Compiled(Stack(Adding(), Adding()), "none")
    model.restart()
    for _ in range(3):
        model.check_compiled(tokens(), builds=0)
    assert [plan.package.writes_in_place for plan in model.session.plans] == [False, False]


def test_a_script_can_view_a_tensor_as_another_dtype():
    class Truncating(Adding):
        def forward(self, x):
            return (x.view(torch.int32) & -256).view(torch.float32) + self.layer(x)

    Compiled(Stack(Truncating(), Truncating()), "torchscript").check_compiled(tokens())
