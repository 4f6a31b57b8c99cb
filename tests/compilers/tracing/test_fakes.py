"""A trace sees what eager sees, or the block is left to Python. A closed gate hides each case from the comparison."""

import contextlib
import numbers

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from harness.server import distance
from support import Compiled, Stack, counting

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("interpreter")]
GAINS = {"block_3": 3.0, "block_4": 5.0}


class Gated(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.linear, self.conv = nn.Linear(8, 8), nn.Conv2d(4, 4, 1)
        self.gate = nn.Parameter(torch.tensor(gate))


def gated(gain):
    """Return a model whose second block adds `gain(self, x, *args)` times its input."""

    def forward(self, x, *args):
        return self.linear(x) + self.gate * x * gain(self, x, *args)

    return model_of(forward)


def model_of(forward):
    kind = type("Variant", (Gated,), {"forward": forward})
    return Compiled(Stack(kind(0.0), kind(1.0)))


@pytest.mark.parametrize("batches", [(1, 3, 1), (3, 1, 3)])
@pytest.mark.parametrize(
    "gain",
    [
        lambda self, x: 1 if x.shape[0] == 1 else 0,
        lambda self, x: 0 if x.shape[0] > 1 else 1,
        lambda self, x: 0 if x.shape[0] - 1 else 1,
        lambda self, x: x.squeeze().ndim,
        lambda self, x: 2 * (x.shape[0] > 1),
        lambda self, x: int(x.shape[0] > 1),
        lambda self, x: x[:2].shape[0],
        lambda self, x: 3 if x.shape[0] > 2 else 1,
    ],
)
def test_no_branch_on_a_size_of_one_is_forgiven(gain, batches):
    model = gated(gain)
    for batch in batches:
        model.check_compiled(torch.randn(batch, 5, 8))


def test_no_branch_on_a_shared_table_is_forgiven():
    model = gated(lambda self, x, table: (x + table) * (2 if table.shape[0] == x.shape[0] else 5))
    for batch in (1, 3):
        model.check_compiled(torch.randn(batch, 5, 8), torch.randn(1, 5, 8))


@pytest.mark.parametrize(
    "gain",
    [
        lambda self, x, number: GAINS.get(f"block_{number}", 1.0),
        lambda self, x, number: GAINS.get("block_" + str(number), 1.0),
        lambda self, x, number: number if isinstance(number, int) else 1.0,
        lambda self, x, number: number if type(number) is int else 1.0,
        lambda self, x, number: number if number.__class__ is int else 1.0,
        lambda self, x, number: number if isinstance(number + 1, numbers.Number) else 1.0,
    ],
)
def test_a_number_as_text_or_by_its_class(gain):
    model, x = gated(gain), torch.randn(2, 5, 8)
    assert distance(model.check_compiled(x, 3), model.check_compiled(x, 4)) > 0.1


@pytest.mark.parametrize(
    "gain",
    [
        lambda self, x: 3 if isinstance(self.linear.weight, nn.Parameter) else 1,
        lambda self, x: 3 if type(x) is torch.Tensor else 1,
        lambda self, x: 3 if (x + 1).__class__ is torch.Tensor else 1,
        lambda self, x: 3 if type(x.shape[1]) is int else 1,
        lambda self, x: 3 if self.linear.weight.requires_grad else 1,
        lambda self, x: 3 if self.linear.weight is self.tied else 1,
    ],
)
def test_a_tensors_class_or_identity(gain):
    model = gated(gain)
    for block in model.model.blocks:
        block.tied = block.linear.weight
    assert "it asks" in model.check(torch.randn(2, 5, 8)).fallbacks


def test_a_block_that_adds_into_its_input_if_that_is_channels_last():
    model = model_of(lambda self, x: x.contiguous(memory_format=torch.channels_last).add_(self.conv(x)))
    for layout in (torch.channels_last, torch.contiguous_format, torch.channels_last):
        ours = torch.randn(2, 4, 6, 8).contiguous(memory_format=layout)
        theirs = ours.clone()
        with counting() as moved, torch.inference_mode():
            assert distance(model(ours), model.model(theirs)) < 1e-5 and distance(ours, theirs) < 1e-5
        assert (moved["compiled_calls"] > 0) == (layout == torch.contiguous_format)


def test_a_write_through_the_unbound_form_of_contiguous():
    model, x = model_of(lambda self, x: self.linear(torch.Tensor.contiguous(x).mul_(2))), torch.randn(2, 8, 8).mT
    assert "memory layout" in model.check(x).fallbacks


def test_a_branch_on_strides():
    model, x = gated(lambda self, x, other: 1 if other.is_contiguous() else 3), torch.randn(2, 8, 8)
    before = model.check_compiled(x, x + 1)
    moved = model.check(x, (x + 1).mT)
    assert distance(moved.result, before) > 0.1 and "memory layout" in moved.fallbacks


def attending(self, x):
    return scaled_dot_product_attention(self.linear(x), x, x)


class SwapsAttention(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(-args[0], *args[1:]) if func is scaled_dot_product_attention else func(*args, **kwargs or {})


def test_a_mode_that_is_entered_after_a_first_call():
    model, x = model_of(attending), torch.randn(2, 2, 5, 8)
    before = model.check_compiled(x)
    with SwapsAttention():
        moved = model.check(x)
    assert distance(moved.result, before) > 0.1 and "SwapsAttention is active" in moved.fallbacks
    model.check_compiled(x, builds=0)


def test_a_default_device_is_no_obstacle():
    with torch.device("cpu"):
        model_of(attending).check_compiled(torch.randn(2, 2, 5, 8))


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_choice_of_torchs_attention_kernel(is_inside):
    def forward(self, x):
        with sdpa_kernel(SDPBackend.MATH) if is_inside else contextlib.nullcontext():
            return attending(self, x)

    model, x = model_of(forward), torch.randn(2, 2, 5, 8)
    model.check(x)
    with contextlib.nullcontext() if is_inside else sdpa_kernel(SDPBackend.MATH):
        moved = model.check(x)
    assert moved["compiled_calls"] == 0 and "attention kernels" in moved.fallbacks
    assert torch.backends.cuda.flash_sdp_enabled()
