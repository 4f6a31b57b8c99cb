"""Results share memory only where eager's do, and a copy of a weight follows every write into it."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from harness.server import distance
from quickstep.compilers.runtime import prepacking
from support import Compiled, Stack, swept


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(8, 8), nn.Parameter(torch.randn(5, 8))

    def forward(self, x):
        y = self.linear(x)
        return self.table * 1.0, x + 0, y * 2, y * 2


@pytest.mark.parametrize("backend", ["aoti", swept("inductor"), "torchscript"])
def test_the_caller_may_write_into_each_result(backend):
    model, x = Compiled(Stack(Tables()), backend), torch.randn(2, 5, 8)
    expected, before = model.eager(x), x.clone()
    for _ in range(2):
        with torch.inference_mode():
            results = [result.add_(1) for result in model(x)]
        assert all(distance(ours, theirs + 1) < 1e-5 for ours, theirs in zip(results, expected, strict=True))
    assert torch.equal(x, before) and (model.session.report.compiled_calls, model.session.report.eager_calls) == (2, 0)


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return self.linear(x)


def mapped(weight, folder):
    save_file({"weight": weight.detach()}, folder / "weights.safetensors")
    weight.data = load_file(folder / "weights.safetensors")["weight"]
    return weight.data


WAYS_IN = {
    "its data": lambda weight, folder: weight.data,
    "a view": lambda weight, folder: weight.data.view(8, -1).view(64, 64),
    "NumPy": lambda weight, folder: weight.detach().numpy(),
    "a mapped file": mapped,
}


@pytest.mark.quick
@pytest.mark.parametrize("way", WAYS_IN)
def test_one_value_of_a_weight_changes_in_the_middle_of_a_run(way, interpreter, tmp_path):
    with torch.inference_mode():
        model, x = Compiled(Stack(Mixing(), Mixing())), torch.randn(2, 5, 64)
        values = WAYS_IN[way](model.model.blocks[1].linear.weight, tmp_path)
        before = model.check_compiled(x)
        assert model.memory.prepacked
        values[7, 13] = 9.0
    assert distance(model.check_compiled(x), before) > 0.1


@pytest.mark.quick
def test_a_weight_that_nobody_writes_is_not_read_again(interpreter, monkeypatch):
    model, x = Compiled(Stack(Mixing(), Mixing())), torch.randn(2, 5, 64)
    model.check_compiled(x)
    monkeypatch.setattr(prepacking, "_fingerprint", None)
    model.new_run()
    model.check_compiled(x)
    assert model.memory.prepacked


@pytest.mark.quick
def test_no_weight_stays_marked_after_its_run(interpreter):
    model, x = Compiled(Stack(Mixing(), Mixing())), torch.randn(2, 5, 64)
    before, weights = model.check_compiled(x), [block.linear.weight for block in model.model.blocks]
    assert all(map(torch._C._is_cow_tensor, weights))
    model.session.close()
    assert not any(map(torch._C._is_cow_tensor, weights))
    weights[0].data[3, 4] = 9.0
    model.new_run()
    assert distance(model.check_compiled(x), before) > 0.05
