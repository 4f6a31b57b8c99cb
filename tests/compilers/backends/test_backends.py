"""Choosing a backend, optional libraries, and attention kernels that the user chose."""

import importlib.util
import subprocess
import sys

import comfy.ldm.modules.attention as attention
import comfy.ldm.wan.model as wan
import pytest
import torch
from host_support import ON_GPU, all_compiled, assert_differs, quickstep, same_picture
from stand_in import StandInDriver
from torch import nn

from harness.families import FAMILIES, NARROW_UNET, make_model, sample
from harness.host import PROJECT
from harness.portable import write_program
from quickstep.compilers.backends import BACKENDS, torchscript
from quickstep.compilers.building.builder import Builder
from quickstep.compilers.devices import Cpu
from quickstep.compilers.runtime.catalogue import shared_catalogue
from quickstep.compilers.support.errors import TransientBuildError
from support import COMPILER_REMEDY, Compiled, Stack, counting

WAN = FAMILIES["Wan"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.linear(x).sin()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))
    yield
    shared_catalogue().packages.builder.stop()


@pytest.mark.quick
@pytest.mark.usefixtures("empty_cache")
def test_without_a_compiler_auto_runs_compiled_and_a_named_backend_gives_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    moved = Compiled(Stack(Block(), Block()), "auto").check(torch.randn(2, 8))
    assert (moved["compiled_calls"], moved["eager_calls"]) == (2, 0)
    assert "torchscript backend is in use" in moved.notes and COMPILER_REMEDY in moved.notes
    for backend in ("aoti", "inductor"):
        moved = Compiled(Stack(Block(), Block()), backend).check(torch.randn(2, 8))
        assert moved["eager_calls"] == 2 and COMPILER_REMEDY in moved.fallbacks and "auto" in moved.fallbacks


@pytest.mark.usefixtures("empty_cache")
def test_a_broken_compiler_is_probed_once_until_it_changes(tmp_path, monkeypatch):
    compiler = write_program(tmp_path / "c++", "sys.exit(1)")
    monkeypatch.setenv("CXX", str(compiler))
    tasks, ask = [], Builder.ask
    monkeypatch.setattr(Builder, "ask", lambda self, job, *rest: tasks.append(job["task"]) or ask(self, job, *rest))
    model = Compiled(Stack(Block(), Block()), "auto")
    model.check_compiled(torch.randn(2, 8))
    assert tasks == ["build", "probe"] * 2
    model.catalogue.packages.builder.stop()
    model.restart()
    model.check_compiled(torch.randn(2, 8), builds=0)
    assert len(tasks) == 4
    compiler.touch()
    model.restart()
    model.check_compiled(torch.randn(2, 8), builds=0)
    model.catalogue.packages.builder.stop()
    assert len(tasks) == 8


@pytest.mark.quick
@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("fault", ["crashes", "does not load"])
def test_auto_moves_past_a_backend_that_fails_late(fault, monkeypatch):
    def ask(self, job, *rest):
        if fault == "crashes" and job["task"] == "build":
            (crash := TransientBuildError("the build died")).is_crash = True
            raise crash
        return {"shape_guards": {"required": [], "assumed": []}}, job["backend"].encode()

    monkeypatch.setattr(Builder, "ask", ask)
    moved = Compiled(Stack(Block(), Block()), "auto").check(torch.randn(2, 8))
    assert (moved["compiled_calls"], moved["eager_calls"]) == (2, 0) and "torchscript backend is in use" in moved.notes


@pytest.mark.quick
@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("failure", ["ImportError('undefined symbol')", "OSError('libcudnn.so.8')"])
def test_a_broken_stable_fast_is_left_out(failure, tmp_path, monkeypatch, caplog, request):
    (tmp_path / "sfast.py").write_text(f"raise {failure}")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.partition(".")[0] == "sfast"]:
        monkeypatch.delitem(sys.modules, name)
    torchscript._stable_fast.cache_clear()
    request.addfinalizer(torchscript._stable_fast.cache_clear)
    Compiled(Stack(Block(), Block()), "torchscript").check_compiled(torch.randn(2, 8))
    assert "without stable-fast" in caplog.text


@pytest.mark.extras
@pytest.mark.skipif(not importlib.util.find_spec("sfast"), reason="stable-fast is not installed")
def test_stable_fast_changes_the_graph_and_not_the_result(monkeypatch):
    seen, apply = [], torchscript._apply_passes

    def watched(function, device):
        before = [node.kind() for node in function.graph.nodes()]
        apply(function, device)
        seen.append((before, [node.kind() for node in function.graph.nodes()]))

    def settings():
        return attention.optimized_attention, torch.nn.functional.group_norm, torch._C._get_graph_executor_optimize()

    before = settings()
    monkeypatch.setattr(torchscript, "_apply_passes", watched)
    shared_catalogue().packages._known.clear()
    moved = same_picture(make_model(NARROW_UNET), "torchscript")
    assert (moved["eager_calls"], moved.notes) == (0, "")
    assert seen and all(before != after for before, after in seen)
    assert settings() == before


@torch.library.custom_op("quickstep_tests::sharp_attention", mutates_args=())
def sharp_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, heads: int) -> torch.Tensor:
    KERNEL_CALLS.append(q.shape)
    return attention.attention_pytorch(q * 4, k, v, heads)


KERNEL_CALLS = []


@attention.wrap_attn
def attention_chosen(q, k, v, heads, **kwargs):
    return sharp_attention(q, k, v, heads)


@pytest.mark.gpu
@pytest.mark.slow_to_build
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_chosen_kernel_stays_inside_the_block_and_in_the_key(backend, monkeypatch):
    model = make_model(WAN)
    plain = all_compiled(model, backend)
    with monkeypatch.context() as patch:
        patch.setattr(wan, "optimized_attention", attention_chosen)
        patch.setattr(Cpu, "graph_driver", StandInDriver)
        assert_differs(all_compiled(model, backend), plain)
        KERNEL_CALLS.clear()
        with counting() as moved:
            sample(quickstep(model, backend, cuda_graph=True), steps=3)
        assert len(KERNEL_CALLS) == 2 * moved["compiled_calls"] > 0 and "runs inside blocks" in moved.notes
    assert torch.equal(all_compiled(model, backend, builds=0), plain)


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU or not importlib.util.find_spec("xformers"), reason="needs xformers on a card")
@pytest.mark.parametrize("backend", BACKENDS)
def test_real_xformers(backend, monkeypatch):
    import xformers.ops

    calls, kernel = [], xformers.ops.memory_efficient_attention
    monkeypatch.setattr(wan, "optimized_attention", attention.attention_xformers)
    model = make_model(WAN)
    assert same_picture(model, compiled=quickstep(model, backend, True), steps=4)["replays"] > 0
    monkeypatch.setattr(xformers.ops, "memory_efficient_attention", lambda *a, **k: calls.append(1) or kernel(*a, **k))
    with counting() as moved:
        sample(quickstep(model, backend))
    assert len(calls) == 2 * moved["compiled_calls"] > 0


def test_two_copies_in_one_process_share_the_operator_that_calls_out(tmp_path):
    code = f"""
import importlib.util, sys, torch
from plain_models import Net
from torchao.quantization import Int8WeightOnlyConfig, quantize_

def load(name):
    spec = importlib.util.spec_from_file_location(name, {str(PROJECT / "__init__.py")!r})
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]

copies, x = [load("first"), load("second")], torch.randn(2, 5, 8)
nets = [copy.compile(Net().eval(), backend="torchscript") for copy in copies]
for copy, net in zip(copies, nets):
    quantize_(net.blocks[0].up, Int8WeightOnlyConfig())  # so that this layer is called out
    with torch.no_grad():
        net(x)
    status = copy.status()
    assert (status["compiled_calls"], status["eager_calls"]) == (2, 0) and "up runs as before" in str(status), status
"""
    subprocess.run([sys.executable, "-c", code], cwd=PROJECT / "tests", check=True)
