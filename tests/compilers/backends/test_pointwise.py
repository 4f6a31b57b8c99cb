"""What torchscript does on a card: runs of pointwise operators become kernels that NVRTC compiles."""

import ctypes
import json
import random
import shutil
import subprocess

import pytest
import torch
from host_support import DEVICE, ON_GPU, all_compiled
from torch import nn
from torch.nn import functional

from harness.families import FAMILIES, NARROW_UNET, make_model
from harness.server import distance
from quickstep.compilers.backends import BACKENDS, nvrtc, torchscript
from quickstep.compilers.ir.program import Program
from quickstep.compilers.passes.pointwise import FUSED, GROUP_NORM, with_pointwise_fused
from quickstep.compilers.runtime.catalogue import shared_catalogue
from support import Compiled, Stack

#: Each operator, with how many tensors it takes and its other arguments.
OPERATORS = [
    *[(f"{name}.default", 1, [], {}) for name in ("neg", "tanh", "sigmoid", "silu", "gelu")],
    *[(f"{name}.Tensor", 2, [], {}) for name in ("add", "sub", "mul")],
    *[(f"{name}.Tensor", 1, [number], {}) for name in ("add", "sub", "mul", "div") for number in (-3, 0.5)],
    ("mul.Tensor", 1, [1e-6], {}),
    ("gelu.default", 1, [], {"approximate": "tanh"}),
    ("sub.Tensor", 2, [], {"alpha": -2}),
    ("rsub.Scalar", 1, [1], {}),
    *[("addcmul.default", 3, [], {"value": number}) for number in (0.25, -1)],
]


def step(name, tensors, result, more=(), kwargs=None):
    return f"aten.{name}", [*[{"value": number} for number in tensors], *more], kwargs or {}, [result]


def program_of(inputs, steps, outputs=None):
    return Program([("float32", [None])] * inputs, inputs, steps, outputs or steps[-1][3], [], [], [])


def random_program(choices, writes):
    steps, inputs = [], choices.randint(1, 12)
    for number in range(inputs, inputs + choices.randint(2, 12)):
        name, count, more, kwargs = choices.choice(OPERATORS + writes)
        tensors = [choices.choice([number - 1, choices.randrange(number)]) for _ in range(count)]
        steps.append(step(name, tensors, number, more, kwargs))
    return program_of(inputs, steps, [choices.randrange(number), number])


def in_cpp(kernels, folder):
    """Give the formulas that NVRTC would get to the CPU's compiler, and return them as functions."""
    lines = ["#include <math.h>"]
    for index, kernel in enumerate(kernels):
        name, values = kernel.source.split()[4].partition("(")[0], kernel.source.partition(")")[0].count("T v")
        call = f"{name}<float>({', '.join(f'x[i * {values} + {n}]' for n in range(values))})"
        loop = f"for (int i = 0; i < n; i++) y[i] = {call};"
        lines += [kernel.source, f'extern "C" void run{index}(float *x, float *y, int n) {{ {loop} }}']
    build = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "kernels.so"]
    subprocess.run(build, input="\n".join(lines), text=True, check=True)
    library = ctypes.CDLL(str(folder / "kernels.so"))

    def run(kernel, tensors):
        rows = torch.stack(torch.broadcast_tensors(*tensors), -1).contiguous()
        result = torch.empty(rows.shape[:-1])
        pointers = [ctypes.c_void_p(each.data_ptr()) for each in (rows, result)]
        library[f"run{kernels.index(kernel)}"](*pointers, result.numel())
        return result

    return run


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_formulas_give_what_the_operators_do(monkeypatch, tmp_path):
    choices, writes = random.Random(0), [("add_.Tensor", 1, [1], {}), ("silu_.default", 1, [], {})] * 2
    programs = [random_program(choices, writes * (number % 2)) for number in range(300)]
    squares = [step("mul.Tensor", [0, 0], 2), step("add.Tensor", [2], 3, [1]), step("rsqrt.default", [3], 4)]
    programs.append(program_of(2, [*squares, step("div.Tensor", [1, 4], 5)]))
    runs = [each[1] for program in programs for each in with_pointwise_fused(program).steps if each[0] == FUSED]
    kernels = list(
        dict.fromkeys(nvrtc.fused_kernel((torch.float32,) * len(tensors), text)[0] for tensors, text in runs)
    )
    assert len(kernels) > 200 and max(len(tensors) for tensors, _ in runs) <= 8
    monkeypatch.setattr(nvrtc.NvrtcKernel, "__call__", in_cpp(kernels, tmp_path))
    for program in programs:
        inputs = torch.randn(len(program.inputs), 50)
        expected, actual = (each.run(list(inputs.clone())) for each in (program, with_pointwise_fused(program)))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("shape", [(2, 12, 5, 7), (1, 12, 3, 1, 4)])
def test_a_group_norm_gives_what_the_operator_does(shape, monkeypatch, tmp_path):
    kernels = [nvrtc.norm_kernel(0.1, then_silu, torch.float32) for then_silu in (False, True)]
    monkeypatch.setattr(nvrtc.NvrtcKernel, "__call__", in_cpp(kernels, tmp_path))
    x, (weight, bias) = (torch.randn(shape) + 3).movedim(1, -1).contiguous().movedim(-1, 1), torch.randn(2, 12)
    norm = ("aten.group_norm.default", [{"value": 0}, 4, {"value": 1}, {"value": 2}, 0.1], {}, [3])
    for program in (program_of(3, [norm]), program_of(3, [norm, step("silu_.default", [3], 4)])):
        assert [each[0] for each in with_pointwise_fused(program).steps] == [GROUP_NORM]
        (actual,), (expected,) = (each.run([x, weight, bias]) for each in (with_pointwise_fused(program), program))
        assert distance(actual, expected) < 1e-6


@pytest.mark.quick
def test_the_first_tensor_of_the_whole_formula_comes_first():
    (fused,) = with_pointwise_fused(program_of(3, [step("mul.Tensor", [0, 1], 3), step("add.Tensor", [2, 3], 4)])).steps
    assert fused[1][0] == [{"value": 2}, {"value": 0}, {"value": 1}] and len(json.loads(fused[1][1])) == 2


@pytest.fixture
def fusing(monkeypatch, tmp_path):
    """Fuse on any device. Yield the kernels that were called, each with whether it gave the result."""
    calls, call = [], nvrtc.NvrtcKernel.__call__

    def watched(self, tensors):
        calls.append((result := call(self, tensors)) is not None)
        return result

    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path))
    monkeypatch.setattr(nvrtc.NvrtcKernel, "__call__", watched)
    monkeypatch.setattr(torchscript.TorchScript, "flavour", lambda self, device: "fused")
    return calls


@pytest.mark.gpu
@pytest.mark.parametrize("family", [NARROW_UNET, FAMILIES["Wan"], FAMILIES["Flux"]], ids=["UNet", "Wan", "Flux"])
def test_real_blocks_give_the_same_picture(family, fusing):
    all_compiled(make_model(family), "torchscript")
    assert set(fusing) == {ON_GPU}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + functional.gelu(self.linear(x)) * 0.37


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="needs a card")
@pytest.mark.parametrize("is_probe_fine", [True, False])
def test_where_nvrtc_fails_blocks_run_unfused(is_probe_fine, monkeypatch, tmp_path, request, caplog):
    def broken(source, create=nvrtc.jiterator._create_jit_fn):
        return create(source if is_probe_fine and "v0 + v0" in source else source.replace("return", "nonsense"))

    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path))
    monkeypatch.setattr(nvrtc, "digest", lambda item, digest=nvrtc.digest: digest([item, str(tmp_path)]))
    monkeypatch.setattr(nvrtc.jiterator, "_create_jit_fn", broken)
    monkeypatch.setattr(BACKENDS["torchscript"], "caveat", None)
    for cached in (nvrtc.fault_on, nvrtc.fused_kernel):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    model, x = Compiled(Stack(Gated(), Gated()).to(DEVICE), "torchscript"), torch.randn(4, 8).to(DEVICE)
    result, report = model(x), model.session.report
    assert (report.compiled_calls, report.eager_calls) == (2, 0) and "because NVRTC failed" in caplog.text
    assert distance(result, model.eager(x)) < 1e-5
    assert shared_catalogue().packages.builder.has_workers is False
