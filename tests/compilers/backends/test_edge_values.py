"""Compiled operators round, overflow and mask as eager does, at values that no comparison saw."""

import itertools

import pytest
import torch
from host_support import DEVICE, ON_GPU, quickstep, same_decoding
from torch import nn
from torch.nn import functional

from harness.families import FAMILIES, RECENT, make_model, sample
from harness.vaes import VAES, make_vae, seeded_latent
from quickstep.compilers.blocks.host import Host, HostBlocks
from quickstep.compilers.ir.program import tensors_in
from quickstep.compilers.runtime.plan import Plan
from support import Compiled, Stack, case, counting, needs_recent

pytestmark = [pytest.mark.gpu, pytest.mark.every_backend]
BACKENDS = ("torchscript", "inductor", "aoti")
INF = float("inf")
#: Around zero, around the overflow of fp16 and of its squares and exponentials, and exact multiples of 0.1, 3 and 7.
VALUES = [0, 1e-7, 1e-4, 0.1, 0.3, 0.5, 0.7, 0.95, 1, 1.5, 2.5, 3, 7, 12, 21, 49, 90, 255, 300, 4e4, 65000, 65504, INF]
VALUES += [-value for value in VALUES] + [float("nan"), 0.9]


def clamp(x):
    """Catch an overflow as ComfyUI does in Flux and Z-Image."""
    return torch.nan_to_num(x, nan=0.0, posinf=65504, neginf=-65504)


def picture(rows):
    return rows.reshape(-1, 4, 3, 4)


def attend(queries, keys, mask):
    keys = keys[None, None]
    return functional.scaled_dot_product_attention(queries[None, None], keys, keys, mask.repeat(1, 8)[None, None])


POINTWISE = {
    "add": lambda a, b: a + b,
    "add with alpha": lambda a, b: torch.add(a, b, alpha=2),
    "add in place": lambda a, b: a.clone().add_(b),
    "sub in place with alpha": lambda a, b: a.clone().sub_(b, alpha=2),
    "sub": lambda a, b: a - b,
    "rsub": lambda a, b: 1 - a,
    "mul": lambda a, b: a * b,
    "mul by a number": lambda a, b: a * 1000.5,
    "div": lambda a, b: a / b,
    "div by a number": lambda a, b: a / 0.001,
    "addcmul": lambda a, b: torch.addcmul(b, a, b),
    "addcmul in place": lambda a, b: b.clone().addcmul_(a, b),
    "mul in place": lambda a, b: a.clone().mul_(b),
    "abs": lambda a, b: (a * b).abs(),
    "modulation": lambda a, b: (1 + b) * a - a,
    "an overflow that is scaled back": lambda a, b: a * b * 0.001,
    "neg": lambda a, b: -a,
    "square": lambda a, b: a**2,
    "square in place": lambda a, b: a.clone().pow_(2),
    "addcmul into an operand": lambda a, b: torch.addcmul(c := b.clone(), a, b, out=c),
    "sqrt": lambda a, b: a.sqrt(),
    "rsqrt": lambda a, b: a.rsqrt(),
    "exp": lambda a, b: a.exp(),
    "tanh": lambda a, b: a.tanh(),
    "sigmoid": lambda a, b: a.sigmoid(),
    "silu": lambda a, b: functional.silu(a),
    "silu in place": lambda a, b: functional.silu(a * b, inplace=True),
    "gated silu": lambda a, b: functional.silu(a) * b,
    "gelu": lambda a, b: functional.gelu(a),
    "gelu with tanh": lambda a, b: functional.gelu(a, approximate="tanh"),
    "relu": lambda a, b: a.relu(),
    "clamp": lambda a, b: (a * b).clamp(-65504, 65504),
    "clip": lambda a, b: (a * b).clip(-65504, 65504),
    "nan_to_num in place": lambda a, b: (a * b).nan_to_num_(),
    "a cast down": lambda a, b: (a.float() * b.float()).to(a.dtype),
    "a mask": lambda a, b: (a * b).masked_fill_(~(b <= 0), -INF),
    "a choice": lambda a, b: torch.where((a * b).isinf(), a, b),
}
#: These take rows of which one value is at an edge.
REDUCTIONS = {
    "mean": lambda rows: rows.mean(-1, keepdim=True),
    "mean of squares": lambda rows: rows.pow(2).mean(-1, keepdim=True),
    "sum": lambda rows: (rows * 2).sum(-1),
    "softmax": lambda rows: (rows * 2).softmax(-1),
    "normalize": lambda rows: functional.normalize(rows * 2, dim=-1),
    "layer_norm": lambda rows: functional.layer_norm(rows * 2, rows.shape[-1:], eps=1e-6),
    "rms_norm": lambda rows: functional.rms_norm(rows * 2, rows.shape[-1:], eps=1e-6),
    "group_norm": lambda rows: functional.group_norm(picture(rows) * 2, 2),
    "upsampling": lambda rows: functional.interpolate(picture(rows) * 2, size=(7, 21)),
    "exact upsampling": lambda rows: functional.interpolate(picture(rows) * 2, None, 2.0, "nearest-exact"),
    "upsampling in time": lambda rows: functional.interpolate(picture(rows)[:, :, None] * 2, None, 2.0),
}
#: These also take a matrix of twos, which makes a product overflow, and a bias that would bring it back.
MATMULS = {
    "linear": lambda rows, twos, bias: functional.linear(rows, twos, bias),
    "matmul": lambda rows, twos, bias: rows[None] @ twos.T + bias,
    "bmm": lambda rows, twos, bias: torch.bmm(rows[None], twos.T[None]),
    "baddbmm": lambda rows, twos, bias: torch.baddbmm(bias, rows[None], twos.T[None], beta=0, alpha=0.25),
    "conv1d": lambda rows, twos, bias: functional.conv1d(rows[..., None], twos[..., None], bias),
    "conv2d": lambda rows, twos, bias: functional.conv2d(rows[..., None, None], twos[..., None, None], bias),
    "conv3d": lambda rows, twos, bias: functional.conv3d(rows.view(-1, 48, 1, 1, 1), twos.view(8, 48, 1, 1, 1), bias),
    "attention under a mask": lambda rows, twos, bias: attend(clamp(rows).tanh(), twos, rows[:, 5:6].clamp(max=0)),
}
STEPS = {
    "floor_divide": lambda a, b: a // b,
    "floor_divide by a number": lambda a, b: a // 0.1,
    "div towards zero": lambda a, b: a.div(b, rounding_mode="trunc"),
    "remainder": lambda a, b: a % b,
    "remainder by a number": lambda a, b: a % 0.1,
    "fmod": lambda a, b: a.fmod(0.1),
    "floor of a quotient": lambda a, b: (a / b).floor(),
    "floor of a quotient by a number": lambda a, b: (a / 0.1).floor(),
    "ceil of a quotient in place": lambda a, b: a.clone().div_(7).ceil(),
    "floor of a reciprocal": lambda a, b: (21 / a).floor(),
    "a number divided by a tensor": lambda a, b: 21 // a + torch.div(21, a).floor(),
    "a division by a size": lambda a, b: (a * 48 / len(a) * len(a)).floor() + torch.true_divide(a, 0.1).floor(),
    "integers divided by a size": lambda a, b: (n := torch.arange(len(a), device=a.device) * 7) // len(a) + n % len(a),
    "round": lambda a, b: (a * 10 + b).round(),
    "round to decimals": lambda a, b: a.round(decimals=1),
    "a cast to integers": lambda a, b: clamp(a / 3).clamp(-1000, 1000).long(),
    "a comparison": lambda a, b: a / 7 >= b,
}


class Smooth(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("twos", torch.zeros(8, 48).index_fill(1, torch.tensor(5), 2))
        self.register_buffer("bias", torch.tensor([0, -4e4] * 4))

    def forward(self, a, b, rows):
        results = {name: function(a, b) for name, function in POINTWISE.items()}
        results |= {name: function(rows) for name, function in REDUCTIONS.items()}
        results |= {name: function(rows, self.twos, self.bias) for name, function in MATMULS.items()}
        return results | {f"{name}, clamped": clamp(result) for name, result in results.items()}


class Stepped(nn.Module):
    def forward(self, a, b, rows):
        return {name: function(a, b) for name, function in STEPS.items()}


class OneBlock(HostBlocks):
    def find(self, model):
        return {"blocks.0": model.blocks[0]}


def edges(dtype):
    a, b = torch.tensor(list(itertools.product(VALUES, VALUES))).T
    rows = torch.randn(len(VALUES), 48)
    rows[:, 5] = torch.tensor(VALUES)
    return [each.contiguous().to(DEVICE, dtype) for each in (a, b, rows)]


def differences(kind, dtype, backend):
    """Compare the block on ordinary values. Then describe each result that differs from eager's at the edges."""
    model, inputs = Compiled(Stack(kind()).to(DEVICE, dtype), backend, Host(OneBlock())), edges(dtype)
    model(*[torch.full_like(each, 0.95) + torch.rand_like(each) / 50 for each in inputs])
    with counting() as moved:
        actual, expected = model(*inputs), model.eager(*inputs)
    assert (moved["compiled_calls"], moved["eager_calls"]) == (1, 0), moved.fallbacks
    # A step function must be exact. Another may differ in its last digits, or by that much of 1 where terms cancel.
    tolerance = 0 if kind is Stepped else max(2 * torch.finfo(dtype).eps, 1e-5)
    found = {}
    for name, wanted in expected.items():
        is_wrong = ~actual[name].double().isclose(wanted.double(), tolerance, tolerance, equal_nan=True)
        if is_wrong.any():
            given = [each[is_wrong][:3].tolist() for each in inputs[:2]] if wanted.shape == inputs[0].shape else ""
            found[name] = f"{given} gave {actual[name][is_wrong][:3].tolist()} for {wanted[is_wrong][:3].tolist()}"
    return found


def cases():
    in_ci = [(Smooth, "float16", "inductor"), (Stepped, "float32", "aoti")]
    for kind, dtype, backend in itertools.product((Smooth, Stepped), ("float16", "bfloat16", "float32"), BACKENDS):
        yield case(kind, dtype, backend, is_swept=backend != "torchscript" and (kind, dtype, backend) not in in_ci)


@pytest.mark.oldest
@pytest.mark.parametrize(("kind", "dtype", "backend"), list(cases()))
def test_each_operator_equals_eager_at_the_edges(kind, dtype, backend):
    found = differences(kind, getattr(torch, dtype), backend)
    assert not found, "\n".join(f"{name}: {text}" for name, text in found.items())


#: These only move or make values, or are comfy_kitchen's, which test_fusible.py compares where we write them out.
EXACT = (
    "arange cat chunk clone constant contiguous copy_ detach dropout_ empty expand expand_as flatten index "
    "index_select movedim pad permute prod repeat repeat_interleave reshape select slice split split_with_sizes "
    "squeeze stack tensor_split transpose unbind unflatten unsqueeze view view_as zeros zeros_like"
).split()


@needs_recent
@pytest.mark.sweep
@pytest.mark.skipif(ON_GPU, reason="one device's programs are enough")
def test_those_are_all_the_operators_that_the_families_use(interpreter, monkeypatch):
    used, execute = set(), Plan.execute

    def noting(plan, *args):
        names = [name for name, *_ in plan.trace.program.steps if not name.startswith(("comfy_kitchen", "quickstep"))]
        used.update(name.removeprefix("aten.").partition(".")[0] for name in names)
        return execute(plan, *args)

    monkeypatch.setattr(Plan, "execute", noting)
    assert not differences(Smooth, torch.float16, "interpreter")
    tested, _ = set(used), used.clear()
    for family in (FAMILIES | RECENT).values():
        sample(quickstep(make_model(family, dtype=torch.float16), "interpreter"), steps=1, cfg=1.0)
    for vae in map(make_vae, VAES):
        same_decoding(vae, "decode", seeded_latent(vae), backend="interpreter")
    assert len(used) > 50 and not used - tested - set(EXACT)


def overflow_flux(network):
    """Some channels of the prompt come in near fp16's limit, and each block adds more."""
    network.txt_in.bias.data[:8] = 65000
    for layer in [block.txt_mlp[2] for block in network.double_blocks] + [b.linear2 for b in network.single_blocks]:
        layer.bias.data[:8] = 2e4
    return [*network.double_blocks, *network.single_blocks]


def overflow_z_image(network):
    """The gated products overflow, and so do the sums of the layer after them."""
    for block in network.layers:
        for layer in (block.feed_forward.w1, block.feed_forward.w3):
            layer.weight.data.mul_(300)
    return list(network.layers)


OVERFLOWS = {"Flux": overflow_flux, "Z-Image": overflow_z_image}


def overflow_cases():
    for family, backend in itertools.product(OVERFLOWS, BACKENDS):
        is_in_ci = backend == "torchscript" or (ON_GPU and (family, backend) == ("Flux", "inductor"))
        yield case(family, backend, is_swept=not is_in_ci)


@pytest.mark.parametrize(("family", "backend"), list(overflow_cases()))
@needs_recent
def test_blocks_in_fp16_are_finite_wherever_eager_is(family, backend, monkeypatch):
    def outputs_of(patcher):
        outputs.clear()
        with counting() as moved:
            sample(patcher, steps=1, cfg=1.0)
        return moved, torch.cat([each.flatten() for each in outputs])

    def noting(x, *args, nan_to_num=torch.nan_to_num, **kwargs):
        overflows.append(bool(x.isinf().any()))
        return nan_to_num(x, *args, **kwargs)

    model, outputs, overflows = make_model(FAMILIES[family], dtype=torch.float16), [], []
    sample(quickstep(model, backend), steps=1, cfg=1.0)  # the comparison sees ordinary values
    with torch.inference_mode():
        for block in OVERFLOWS[family](model.model.diffusion_model):
            block.register_forward_hook(lambda *call: outputs.extend(map(torch.clone, tensors_in(call[2]))))
    with monkeypatch.context() as patch:
        patch.setattr(torch, "nan_to_num", noting)
        expected = outputs_of(model)[1]
    assert any(overflows) and expected.isfinite().float().mean() > 0.9
    moved, actual = outputs_of(quickstep(model, backend))
    assert moved["compiled_calls"] > 0 == moved["eager_calls"], moved.fallbacks
    assert actual[expected.isfinite()].isfinite().all()
