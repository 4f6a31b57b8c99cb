"""The `attention` setting, with stand-in kernels that ComfyUI has registered. The clock is the test's own."""

import logging
import math
import shutil
import threading
from types import SimpleNamespace

import comfy.model_management
import pytest
import torch
from comfy.ldm.modules import attention
from host_support import ON_GPU, assert_close, assert_differs
from stand_in import StandInDriver

import soft_gpu
from harness import kernels as stand_ins
from harness.families import FAMILIES, make_model, sample
from harness.server import wait_for
from quickstep.compilers.devices import Cpu, Cuda, Device
from quickstep.compilers.runtime import backlog
from quickstep.compilers.runtime.race import Races
from quickstep.compilers.runtime.report import Source
from quickstep.compilers.runtime.status import STATUS
from quickstep.compilers.runtime.verifier import Compared, Verifier
from quickstep.nodes import ApplyStableFastUnet
from quickstep.nodes.comfy.attention import Attention
from quickstep.nodes.comfy.kernels import advice, contest, first_trials
from quickstep.nodes.comfy.kernels.exact import Exact
from quickstep.nodes.comfy.kernels.ledger import Finding
from quickstep.nodes.network import Network
from soft_gpu import counters
from support import counting

WAN, STEPS = FAMILIES["Wan"], 4
EXACT, FASTEST = "Fastest exact", "Fastest"
on_cpu = pytest.mark.skipif(ON_GPU, reason="a card has kernels of its own")


@pytest.fixture
def offer(monkeypatch, cache, tmp_path):
    """Return a function that registers stand-ins. Nothing is known of any kernel, and none is tried in a worker."""
    for kind in ("traces", "packages"):
        (folder := cache / "v1" / kind).mkdir(parents=True, exist_ok=True)
        shutil.copytree(folder, tmp_path / "v1" / kind, ignore=shutil.ignore_patterns("*.partial", "*.pt2"))
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path))
    monkeypatch.setattr(attention, "REGISTERED_ATTENTION_FUNCTIONS", {"pytorch": attention.attention_pytorch})
    monkeypatch.setattr(Device, "timed", stand_ins.timed)
    monkeypatch.setattr(first_trials, "_trial", lambda *_: Finding())
    return stand_ins.register


def run(model, setting, backend="torchscript", cuda_graph=False, steps=STEPS, **more):
    """Return the counters, with the result, the kernels in use, why others were dropped, and the stand-ins' calls."""
    stand_ins.calls.clear()
    STATUS._attention.clear()
    with counting() as moved:
        node = ApplyStableFastUnet().apply(model, cuda_graph, backend, attention=setting)[0]
        moved.result = sample(node, steps=steps, **more)
    rows = [row for call in STATUS.report()["attention"] for row in call["kernels"]]
    moved.chosen = {row["name"] for row in rows if row["is_chosen"]}
    moved.dropped = {row["name"]: row["dropped"] for row in rows if row["dropped"]}
    moved.calls = stand_ins.calls.copy()
    assert moved["compiled_calls"] > 0 == moved["eager_calls"], moved.fallbacks
    return moved


@on_cpu
def test_the_default_keeps_the_kernel(offer):
    offer("xformers")
    moved = run(make_model(WAN), "Default")
    assert not moved.calls and not moved.chosen and moved["timed_kernels"] == 0


@on_cpu
@pytest.mark.parametrize("family", ["Wan", "SD1.5", "Flux", "SD3"])
def test_the_fastest_exact_kernel_runs_in_every_block_and_is_timed_in_two_runs(family, offer):
    offer("flash", "xformers", "sage")
    model = make_model(FAMILIES[family])
    first, _, second = (run(model, EXACT) for _ in range(3))
    assert first.chosen == second.chosen == set(second.calls) == {"xformers"} and "sage" not in first.calls
    assert first["timed_kernels"] > 0 == second["timed_kernels"] == second["builds"]
    assert torch.equal(first.result, second.result)
    assert_close(first.result, sample(model, steps=STEPS))


@on_cpu
def test_the_winner_stays_until_another_has_beaten_it_in_three_runs(offer, monkeypatch):
    offer("flash", "xformers")
    assert run(model := make_model(WAN), EXACT).chosen == {"xformers"}
    monkeypatch.setitem(stand_ins.SECONDS, "flash", 0.001)
    assert [run(model, EXACT).chosen for _ in range(4)] == [{"xformers"}, {"xformers"}, {"flash"}, {"flash"}]


@on_cpu
def test_a_first_trial_waits_for_an_idle_moment_and_the_gain_is_reported(offer, monkeypatch):
    def trial(kernel, inputs, device, ledger, poll):
        threads.append(threading.get_ident())
        ledger.keep(Finding(), kernel.identity, inputs)

    offer("xformers")
    threads, reports, end = [], [], Network.end
    monkeypatch.setattr(first_trials, "_trial", trial)
    monkeypatch.setattr(Network, "end", lambda network, report: reports.append(report) or end(network, report))
    node = ApplyStableFastUnet().apply(make_model(WAN), False, "torchscript", None, True, EXACT)[0]
    for _ in range(3):
        with backlog.BACKLOG.busy():
            sample(node)
        wait_for(lambda: not backlog.BACKLOG.size, 60, "the backlog")
    assert threads and threading.get_ident() not in threads
    assert [report.kernels == ["xformers"] for report in reports] == [False, True, True]
    assert reports[-1].eager_calls == 0 and reports[-1].ratio_of(Source.ATTENTION) == pytest.approx(1.25)


@on_cpu
def test_a_kernel_that_is_slightly_off_serves_only_fastest(offer):
    offer("xformers", "slightly_off", "far_off", "raising")
    model = make_model(WAN)
    exact, fastest, again = run(model, EXACT), run(model, FASTEST), run(model, EXACT)
    assert (exact.chosen, fastest.chosen, again.chosen) == ({"xformers"}, {"slightly_off"}, {"xformers"})
    assert exact.dropped["slightly_off"] == "its result was 3.0% from exact attention, and the limit is 0.1%"
    assert fastest.dropped["far_off"] == "its result was 50.0% from exact attention, and the limit is 8.0%"
    assert "no kernel image" in fastest.dropped["raising"] and fastest["builds"] == 0
    assert torch.equal(exact.result, again.result)
    assert_differs(fastest.result, exact.result)


@on_cpu
def test_a_kernel_that_writes_into_its_inputs_gets_only_copies_and_is_dropped(offer):
    offer("scribbling", "xformers")
    moved = run(model := make_model(WAN), EXACT)
    assert (moved.chosen, moved.dropped) == ({"xformers"}, {"scribbling": "it writes into its inputs"})
    assert_close(moved.result, sample(model, steps=STEPS))


@on_cpu
def test_a_nan_late_in_the_run_never_reaches_the_picture(offer):
    offer("xformers", "late_nan")
    model = make_model(WAN)
    first, _, second = (run(model, FASTEST, steps=8) for _ in range(3))
    assert first.calls["late_nan"] > first.calls["xformers"] and set(second.calls) == {"xformers"}
    assert "late_nan is dropped for WanModel: its result was not a number" in first.notes
    assert_close(first.result, sample(model, steps=8))
    assert run(make_model(WAN, seed=1), FASTEST, steps=1).chosen == {"late_nan"}


@on_cpu
def test_a_nan_on_a_later_day_is_caught_too(offer, monkeypatch):
    offer("late_nan")
    model = make_model(WAN)
    monkeypatch.setitem(stand_ins.limits, "sigma", 0)
    assert run(model, FASTEST).chosen == run(model, FASTEST).chosen == {"late_nan"}
    monkeypatch.setitem(stand_ins.limits, "sigma", 2)
    later = run(model, FASTEST)
    assert later.calls["late_nan"] == 1 and "late_nan" not in later.chosen
    assert_close(later.result, sample(model, steps=STEPS))


@on_cpu
def test_a_lora_keeps_what_is_known_of_its_model(offer):
    offer("far_off")
    model = make_model(WAN)
    for _ in range(2):
        run(model, FASTEST)
    patched = model.clone()
    patched.add_patches({f"diffusion_model.{n}": (0.1 * p,) for n, p in model.model.diffusion_model.named_parameters()})
    moved = run(patched, FASTEST)
    assert not moved.calls
    assert_differs(moved.result, sample(model, steps=STEPS))


@on_cpu
def test_a_kernel_that_comfyui_replaces_with_torchs_is_dropped(offer, caplog):
    def falling_back(*args, **kwargs):
        logging.root.handle(logging.LogRecord("root", logging.ERROR, "attention.py", 1, "Unsupported width", (), None))
        return stand_ins.sage(*args, **kwargs)

    attention.register_attention_function("sage", falling_back)
    assert "Unsupported width" in run(make_model(WAN), FASTEST).dropped["sage"]
    assert "Unsupported width" not in caplog.text


@on_cpu
def test_a_kernel_that_passes_over_masks_loses_only_the_masked_calls(offer):
    attention.register_attention_function(
        "sage", lambda *args, **kwargs: stand_ins.sage(*args, **kwargs | {"mask": None})
    )
    model, everything = make_model(FAMILIES["LTX"]), torch.ones(1, 9, dtype=torch.long)
    moved = run(model, FASTEST, attention_mask=everything)
    assert moved.dropped == {"sage": "it does not follow this kind of mask"} and "sage" in moved.chosen


@on_cpu
def test_a_loser_that_edits_its_keys_leaves_no_trace(offer):
    attention.register_attention_function(
        "edits", lambda q, k, *more, **kwargs: stand_ins.flash(q, k.mul_(2), *more, **kwargs)
    )
    model = make_model(WAN)
    assert torch.equal(run(model, FASTEST).result, run(model, FASTEST).result)


@on_cpu
def test_a_passing_error_is_not_held_against_a_kernel(offer, monkeypatch):
    offer("xformers")
    run(model := make_model(WAN), EXACT)
    with monkeypatch.context() as patch:
        patch.setattr(stand_ins, "_exact", stand_ins.raising)
        assert "xformers" in run(model, EXACT).dropped
    assert run(model, EXACT).chosen == {"xformers"}


@on_cpu
def test_another_nodes_attention_is_kept(offer):
    offer("xformers")
    patched = (model := make_model(WAN)).clone()
    patched.model_options["transformer_options"]["optimized_attention_override"] = lambda f, *a, **k: 2 * f(*a, **k)
    moved = run(patched, FASTEST)
    assert not moved.calls and "another node sets this model's attention" in moved.notes
    assert_close(moved.result, sample(patched, steps=STEPS))
    assert_differs(moved.result, sample(model, steps=STEPS))


@on_cpu
def test_cancel_is_not_held_against_a_kernel(offer, monkeypatch):
    def cancelled(*args, **kwargs):
        raise comfy.model_management.InterruptProcessingException

    offer("xformers")
    model = make_model(WAN)
    with monkeypatch.context() as patch, pytest.raises(comfy.model_management.InterruptProcessingException):
        patch.setattr(stand_ins, "_exact", cancelled)
        run(model, EXACT)
    assert run(model, EXACT).chosen == {"xformers"}


@on_cpu
def test_graphs_follow_the_choice(offer, monkeypatch):
    monkeypatch.setattr(Cpu, "graph_driver", StandInDriver)
    offer("slightly_off")
    seconds = {"pytorch": 2.0, "slightly_off": 1.0}
    monkeypatch.setattr(contest, "race", lambda entrants, *_: {name: seconds.get(name, 3.0) for name in entrants})
    model = make_model(WAN)
    checked, later = (run(model, EXACT, cuda_graph=True) for _ in range(2))
    assert checked["replays"] == 0 and "being checked" in checked.notes
    assert later["replays"] == STEPS - 1 and later.chosen == {"pytorch"}
    approximate = [run(model, FASTEST, cuda_graph=True) for _ in range(2)][1]
    assert approximate["replays"] == 0 and "not known to be safe" in approximate.notes
    assert_close(later.result, checked.result)
    assert_differs(approximate.result, later.result)


@pytest.mark.gpu
@pytest.mark.skipif(not soft_gpu.IS_PRESENT, reason="counts launches")
@pytest.mark.parametrize("winner", ["torch flash", "torch cuDNN", "torch efficient"])
def test_the_chosen_kernel_is_the_one_that_is_launched(winner, offer, monkeypatch):
    words = {"torch flash": "flash_fwd", "torch cuDNN": "cudnn attention", "torch efficient": "fmha_cutlass"}

    def launched(work):
        before, result = counters.snapshot(), work()
        names = counters.difference(before, counters.snapshot()).names
        return result, {kernel for kernel, word in words.items() if any(word in name for name in +names)}

    def timed(device, function):
        result, kernels = launched(function)
        return result, 0.001 if kernels == {winner} else 0.002

    monkeypatch.setattr(Cuda, "timed", timed)
    model = make_model(WAN, dtype=torch.float16)
    for _ in range(2):
        run(model, EXACT, size=(32, 32), cuda_graph=True)
    monkeypatch.setattr(Races, "enter", lambda *args: False)  # by this clock, the blocks' races are never settled
    monkeypatch.setattr(Verifier, "is_due_within", lambda *args: False)
    monkeypatch.setattr(Verifier, "verify", lambda *args: Compared())  # a comparison launches the default kernel
    for cuda_graph in (False, True):
        moved, kernels = launched(lambda cuda_graph=cuda_graph: run(model, EXACT, size=(32, 32), cuda_graph=cuda_graph))
        assert kernels == {winner} and moved.chosen <= {winner, "pytorch"} and moved["timed_kernels"] == 0
        assert moved["replays"] == (STEPS - 1) * cuda_graph, moved.notes


@pytest.mark.quick
@pytest.mark.parametrize("mask", [None, "bool", "added"])
@pytest.mark.parametrize(("tokens", "key_heads", "has_heads"), [(1, 4, False), (333, 4, False), (200, 2, True)])
def test_the_reference_is_exact_attention(tokens, key_heads, has_heads, mask, monkeypatch):
    monkeypatch.setattr("quickstep.nodes.comfy.kernels.exact._CHUNK", 1)
    q, k, v = torch.randn(2, 4, tokens, 8), torch.randn(2, key_heads, 50, 8), torch.randn(2, key_heads, 50, 8)
    if not has_heads:
        q, k, v = (each.transpose(1, 2).flatten(2) for each in (q, k, v))
    masks = {None: None, "bool": torch.rand(tokens, 50) > 0.5, "added": torch.randn(2, 1, 50)}
    call = Attention(q, k, v, 4, masks[mask], skip_reshape=has_heads, scale=0.7, enable_gqa=key_heads < 4)
    exact, result = Exact(call), call.sdpa()
    assert exact.error_of(result) < 1e-5 and exact.error_of(result * 1.1) == pytest.approx(0.1, rel=1e-3)
    result[-1, -1] = 0
    assert exact.error_of(result) > 0.01
    result[0, 0, 0] = math.nan
    assert exact.error_of(result) == math.inf
    q[0, 0] = math.nan
    assert exact.error_of(result) is None


@pytest.mark.quick
@pytest.mark.parametrize(
    ("capability", "has_flash", "present", "advised"),
    [
        ((8, 9), False, [], ["SageAttention", "flash-attn"]),
        ((8, 9), True, [], ["SageAttention"]),
        ((12, 0), False, ["sage", "xformers"], []),
        ((7, 5), False, [], []),
    ],
)
def test_advice_on_kernels_that_are_missing(capability, has_flash, present, advised, monkeypatch):
    monkeypatch.setattr(comfy.model_management, "get_torch_device", lambda: SimpleNamespace(type="cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: has_flash)
    monkeypatch.setattr(attention, "REGISTERED_ATTENTION_FUNCTIONS", dict.fromkeys(present))
    assert all(word in text for word, text in zip(advised, advice.missing_kernels(), strict=True))
