"""CUDA graphs, on real CUDA where there is a card and on a stand-in elsewhere."""

import copy
import gc
import sys
import types
import weakref
from contextlib import ExitStack, nullcontext

import comfy.controlnet
import comfy.model_management
import comfy.ops
import pytest
import torch
from comfy.cldm.cldm import ControlNet
from comfy.cli_args import args
from comfy.patcher_extension import WrappersMP
from host_support import DEVICE, ON_GPU, Scaling, assert_close, assert_differs, quickstep, same_picture
from stand_in import StandInDriver
from torch import nn

import soft_gpu
from harness.families import FAMILIES, NARROW_UNET, make_model, sample, with_lora
from harness.seeded import seeded_weights
from harness.server import distance
from quickstep.compilers.backends import BACKENDS
from quickstep.compilers.blocks.host import Host
from quickstep.compilers.cudagraphs import graphs
from quickstep.compilers.devices import Cpu, device_for
from quickstep.compilers.devices.cuda import CudaDriver
from quickstep.compilers.runtime import race as race_module
from quickstep.compilers.runtime import referee
from quickstep.compilers.runtime.plan import Plan
from quickstep.compilers.runtime.referee import Referee
from quickstep.compilers.runtime.report import Source
from quickstep.compilers.runtime.status import STATUS
from quickstep.nodes import ApplyStableFastControlNet
from quickstep.nodes.comfy.layers import read_layer
from quickstep.nodes.comfy.memory import state_of_model
from quickstep.nodes.comfy.vram import move_small_weights
from soft_gpu import counters
from support import Compiled, Stack, counting, needs_recent

pytestmark = pytest.mark.gpu
WAN = FAMILIES["Wan"]
STEPS = 4


@pytest.fixture(autouse=True, params=["torchscript", "aoti", "inductor"] if ON_GPU else ["torchscript"])
def backend(request, monkeypatch):
    """The stand-in sees only operators that pass through torch's dispatcher, as TorchScript's do."""
    monkeypatch.setattr(Cpu, "graph_driver", StandInDriver)
    monkeypatch.setattr(CudaDriver, "longest_block_seconds", 10)  # the card may be shared with other tests
    return request.param


@pytest.fixture
def graphed(backend):
    def run(model, **settings):
        return same_picture(model, compiled=quickstep(model, backend, True), steps=STEPS, **settings)

    return run


def assert_whole(moved, captures):
    assert (moved["captures"], moved["replays"], moved["eager_calls"]) == (captures, STEPS - 1, 0), moved.notes


def assert_by_block(moved, reason):
    assert moved["replays"] > STEPS and reason in moved.notes, moved.notes


@pytest.mark.parametrize("family", [NARROW_UNET, FAMILIES["Flux"], WAN], ids=["UNet", "Flux", "Wan"])
def test_one_graph_holds_the_step_and_serves_the_next_picture(family, graphed):
    model = make_model(family)
    first = graphed(model)
    assert_whole(first, captures=1)
    second = graphed(model)
    assert_whole(second, captures=0)
    assert torch.equal(first.result, second.result)
    assert first["compiled_calls"] == same_picture(model, steps=STEPS)["compiled_calls"]


@pytest.fixture
def seconds(monkeypatch, tmp_path):
    """Decide each race by these times, on an empty cache. `auto` has only torchscript to choose from."""
    times = {"eager": 0.002, "compiled": 0.001, "launches": 0.02, "graph": 0.01, "slower kinds": ()}
    race_block, race = Referee._race_block, referee.race

    def with_kind(self, key, plan, *args):
        times["is slower"] = type(plan.block.module).__name__ in times["slower kinds"]
        race_block(self, key, plan, *args)

    def decided(entrants, *args, **kwargs):
        found = {name: times[name] for name in race(entrants, *args, **kwargs)}
        return found | {"compiled": 0.003} if "compiled" in found and times["is slower"] else found

    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path))
    monkeypatch.setattr(race_module, "_MAX_ROUNDS", 1)
    for name in ("aoti", "inductor"):
        monkeypatch.setattr(BACKENDS[name], "missing", lambda device: "it is left out")
    monkeypatch.setattr(Referee, "_race_block", with_kind)
    monkeypatch.setattr(referee, "race", decided)
    return times


@pytest.mark.parametrize("backend", ["auto"], indirect=True)
@pytest.mark.parametrize(
    ("family", "kind"),
    [(NARROW_UNET, "ResBlock"), (NARROW_UNET, "SpatialTransformer"), (FAMILIES["Flux"], "SingleStreamBlock")],
    ids=["convolutions", "attention", "Flux"],
)
def test_a_step_keeps_its_graph_when_one_kind_of_block_is_slower(family, kind, graphed, seconds):
    if kind != "ResBlock" and not ON_GPU:
        pytest.skip("ComfyUI's own attention on a CPU reads a result back")
    model, seconds["slower kinds"] = make_model(family), (kind,)
    _, second, third, _, fifth = (graphed(model) for _ in range(5))
    assert_whole(second, captures=0)
    for moved, captures in ((third, 1), (fifth, 0)):
        assert (moved["captures"], moved["replays"]) == (captures, STEPS - 1), moved.notes
        assert moved["compiled_calls"] + moved["eager_calls"] == second["compiled_calls"]
        assert moved["eager_calls"] >= STEPS and f"({kind}): it was slower compiled" in moved.fallbacks


@pytest.mark.parametrize("backend", ["auto"], indirect=True)
def test_a_graph_counts_in_the_gain_and_is_dropped_if_it_stays_slower(backend, seconds, monkeypatch):
    model, x, reports = small(backend), torch.randn(2, 5, 8, device=DEVICE), []
    monkeypatch.setattr(race_module, "_MAX_AGE_SECONDS", -1)
    for number in range(6):
        seconds["graph"] = 0.01 if number < 2 else 0.03
        if number == 5:
            monkeypatch.setattr(race_module, "_MAX_AGE_SECONDS", 1000)
        model.new_run()
        for _ in range(3):
            assert_close(model(x.clone()), model.eager(x))
        reports.append(model.session.report)
    assert [report.graphs == "model" for report in reports] == [True] * 5 + [False]
    assert reports[1].ratio_of(Source.GRAPHS) == pytest.approx(2) and reports[-1].eager_calls == 0


@pytest.mark.parametrize("backend", ["auto"], indirect=True)
def test_a_block_is_judged_with_its_own_graph(backend, seconds):
    model, seconds["slower kinds"] = small(backend, Reading), ("Block",)
    for _ in range(4):
        model.new_run()
        for x in torch.randn(4, 2, 5, 8, device=DEVICE):
            assert_close(model(x.clone()), model.eager(x))
    assert (model.session.report.graphs, model.session.report.eager_calls) == ("blocks", 0)


@pytest.mark.skipif(not ON_GPU, reason="only a card has a CPU to upload from")
@pytest.mark.parametrize("backend", ["torchscript"], indirect=True)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_one_graph(family, graphed):
    assert_whole(graphed(make_model(FAMILIES[family])), captures=1)


@needs_recent
@pytest.mark.skipif(not ON_GPU, reason="only a card multiplies in fp8")
@pytest.mark.parametrize("backend", ["torchscript"], indirect=True)
def test_fp8_products_between_the_blocks_keep_the_step_one_graph(backend):
    model = make_model(WAN, dtype=torch.bfloat16, stored=torch.float8_e4m3fn, operations=comfy.ops.fp8_ops)
    with counting() as moved:
        result = sample(quickstep(model, backend, True), steps=STEPS)
    assert_whole(moved, captures=1)
    assert distance(result, sample(model, steps=STEPS)) < 0.06  # twice what fp8 moves a layer's input


@pytest.mark.parametrize("backend", ["torchscript"], indirect=True)
def test_a_controlnet_with_deep_transformers_is_one_graph(backend):
    """As SDXL's do, they run in Python and write into their options."""
    config = copy.deepcopy(NARROW_UNET.config) | {"transformer_depth": [1, 2, 0], "use_linear_in_transformer": True}
    network = ControlNet(hint_channels=3, **config)
    network.load_state_dict(seeded_weights(network.named_parameters(), 7))
    stock, model = comfy.controlnet.ControlNet(network, load_device=DEVICE), make_model(NARROW_UNET)
    hint, ours = torch.rand(1, 3, 64, 64), ApplyStableFastControlNet().apply(stock, True, backend)[0]
    expected = sample(model, steps=STEPS, control=stock.copy().set_cond_hint(hint))
    with counting() as moved:
        assert_close(sample(model, steps=STEPS, control=ours.copy().set_cond_hint(hint)), expected)
    assert_whole(moved, captures=1)
    assert_differs(expected, sample(model, steps=STEPS))


@pytest.mark.parametrize("stored", [None, torch.float8_e4m3fn])
def test_lora_swap(stored, graphed):
    model = make_model(WAN, stored=stored)
    results = [graphed(patched) for patched in (model, with_lora(model), with_lora(model, seed=1), model)]
    for before, after in zip(results, results[1:], strict=False):
        assert (after["builds"], after["replays"]) == (0, STEPS - 1)
        assert_differs(after.result, before.result)


def test_small_weights_that_are_loaded_anew_keep_their_addresses_and_get_their_new_values():
    model, places, addresses, values = make_model(WAN), {}, [], []
    original = {name: weight.clone() for name, weight in model.model.state_dict().items()}
    for patched in (with_lora(model), with_lora(model, seed=1)):
        patched.patch_model(DEVICE)
        name, sigmas = "diffusion_model.blocks.0.self_attn.q.weight", patched.model.model_sampling.sigmas
        patched.backup_buffers = {"model_sampling.sigmas": sigmas}
        values.append(patched.model.get_parameter(name).clone())
        move_small_weights(patched, places)
        addresses.append(patched.model.get_parameter(name).data_ptr())
        assert torch.equal(patched.model.get_parameter(name), values[-1])
        assert patched.model.model_sampling.sigmas is sigmas
        patched.unpatch_model()
    assert addresses[0] == addresses[1] and not torch.equal(*values)
    assert all(torch.equal(weight.cpu(), original[name].cpu()) for name, weight in model.model.state_dict().items())


def test_another_checkpoint_and_back(graphed):
    models = [make_model(WAN, seed) for seed in (0, 1)]
    runs = [graphed(model) for model in (*models, models[0])]
    assert_differs(runs[0].result, runs[1].result)
    assert all(run["replays"] > 0 for run in runs) and runs[1]["builds"] == runs[2]["builds"] == 0


def test_cancel_stops_at_the_next_replay(backend):
    def cancel_after_a_replay(apply, call):
        result = apply(call["input"], call["timestep"], **call["c"])
        comfy.model_management.interrupt_current_processing(STATUS.report()["replays"] > before)
        return result

    model, before = quickstep(make_model(WAN), backend, True), STATUS.report()["replays"]
    model.set_model_unet_function_wrapper(cancel_after_a_replay)
    with counting() as moved, pytest.raises(comfy.model_management.InterruptProcessingException):
        sample(model, steps=STEPS)
    assert (moved["replays"], moved.fallbacks) == (1, "")


def test_weights_written_in_place(graphed):
    model = make_model(WAN)
    before = graphed(model).result
    for weight in model.model.diffusion_model.blocks[1].ffn.parameters():
        weight.data.neg_()
    assert_differs(graphed(model).result, before)


def test_sizes_are_captured_and_the_oldest_evicted(graphed):
    model = make_model(WAN, stored=torch.bfloat16)  # a CPU would repack fp32 weights for each size
    sizes = [(8, 8 + 2 * n) for n in range(graphs.MAX_GRAPHS + 1)]
    for size in sizes:
        assert_whole(graphed(model, size=size), captures=1)
    assert len(state_of_model(model.model.diffusion_model).graphs) == graphs.MAX_GRAPHS
    assert_whole(graphed(model, size=sizes[1]), captures=0)
    assert_whole(graphed(model, size=sizes[0]), captures=1)


def test_toggling_builds_and_captures_nothing(graphed, backend):
    model = make_model(WAN)
    graphed(model)
    off = same_picture(model, backend, steps=STEPS)
    assert (off["builds"], off["replays"]) == (0, 0)
    assert_whole(graphed(model), captures=0)


def test_the_flag_that_disables_graphs(monkeypatch):
    monkeypatch.setattr(args, "disable_cuda_graphs", True, raising=False)
    with counting() as moved:
        sample(quickstep(make_model(WAN), "torchscript", True))
    assert moved["compiled_calls"] > 0 == moved["replays"] and "--disable-cuda-graphs" in moved.notes


def test_unloading_drops_the_graphs(graphed):
    model = make_model(WAN)
    graphed(model)
    kept = state_of_model(model.model.diffusion_model).graphs
    token = state_of_model(model.model.diffusion_model)._token
    buffers = [weakref.ref(buffer) for buffer in kept._buffers.values()]
    comfy.model_management.unload_all_models()
    gc.collect()
    assert len(kept) == 0 and buffers and not any(buffer() is not None for buffer in buffers)
    assert_whole(graphed(model), captures=1)
    token.detach()  # as its finaliser does
    assert len(kept) == 1


def block_replacement(model, scale):
    def replacement(inputs, extra):
        return {"img": extra["original_block"](inputs)["img"] * scale}

    model.set_model_patch_replace(replacement, "dit", "double_block", 1)


def inner_wrapper(model, scale):
    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda executor, *a, **k: executor(*a, **k) * scale)


def hooked_head(model, scale):
    head = model.get_model_object("diffusion_model.head")
    model.add_object_patch("diffusion_model.head.forward", lambda *a: type(head).forward(head, *a) * scale)


@pytest.mark.parametrize("patch", [block_replacement, inner_wrapper, hooked_head])
def test_python_between_blocks_keeps_running(patch, graphed):
    model = make_model(WAN)
    results = [graphed(model)]
    for scale in (2, 4):
        patch(patched := model.clone(), scale)
        results.append(graphed(patched))
        assert_by_block(results[-1], "not the whole step")
        assert_differs(results[-1].result, results[-2].result)
    assert results[-1]["captures"] == 0


def test_a_global_patched_after_the_capture(graphed, monkeypatch):
    model, state = make_model(WAN), types.SimpleNamespace()
    results = [graphed(model)]
    wan = sys.modules["comfy.ldm.wan.model"]
    original = wan.sinusoidal_embedding_1d
    monkeypatch.setattr(wan, "sinusoidal_embedding_1d", lambda *a: original(*a) * state.scale)
    for state.scale in (3, -3):
        results.append(graphed(model))
        assert_whole(results[-1], captures=1)
        assert_differs(results[-1].result, results[-2].result)


def test_an_attribute_that_no_code_reads_costs_no_graph(graphed):
    def number_the_step(apply, call):
        for module in model.model.diffusion_model.blocks:
            module.step = getattr(module, "step", 0) + 1
        return apply(call["input"], call["timestep"], **call["c"])

    model = make_model(WAN)
    model.set_model_unet_function_wrapper(number_the_step)
    assert_whole(graphed(model), captures=1)


def test_one_run_in_eight_compares_a_later_step_and_gives_the_same_bits(graphed):
    model = make_model(WAN)
    runs = [graphed(model) for _ in range(9)]
    assert [runs[0]["replays"] - run["replays"] for run in runs] == [0] * 8 + [1]
    assert all(torch.equal(run.result, runs[0].result) for run in runs)


def test_patched_or_offloaded_weights_run_without_graphs(graphed):
    model = make_model(WAN)
    plain = graphed(model).result
    for index in range(3):
        model.add_weight_wrapper(f"diffusion_model.blocks.{index}.ffn.0.weight", Scaling(3))
    comfy.model_management.unload_all_models()
    moved = graphed(model)
    assert moved["replays"] == 0 and "offloaded" in moved.notes
    assert_differs(moved.result, plain)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        return x.add_(self.linear(self.norm(x)))


class Reading(Stack):
    def forward(self, x):
        return super().forward(x) * x.sum().item()


class Listing(Stack):
    def forward(self, x):
        return super().forward(x)[:, [0, 2]]


class Tallying(Stack):
    def __init__(self, *blocks):
        super().__init__(*blocks)
        self.register_buffer("tally", torch.zeros(2))

    def forward(self, x):
        self.tally[:1].add_(1)
        return super().forward(x)


def test_a_warm_up_repeats_no_write_through_a_view(backend):
    model = small(backend, Tallying)
    with counting() as moved:
        for _ in range(4):
            model(torch.ones(2, 5, 8, device=DEVICE))
    assert model.model.tally.tolist() == [4, 0] and moved["replays"] and "changes a tensor" in moved.notes


class Counting(Stack):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def small(backend, kind=Stack):
    return Compiled(kind(Block(), Block()).to(DEVICE), backend, cuda_graph=True)


def three_calls(model):
    for x in torch.randn(3, 2, 5, 8, device=DEVICE):
        assert_close(model(x.clone()), model.eager(x))


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(Stack, ""), (Reading, "reads a result back"), (Listing, "Python data"), (Counting, "keeps state")],
)
def test_inputs_are_fresh_and_outputs_are_not_overwritten(kind, reason, backend):
    model = small(backend, kind)
    inputs = [torch.randn(2, 5, 8, device=DEVICE) for _ in range(8)]
    with counting() as moved:
        results = [model(x.clone()) for x in inputs]
    assert kind is not Counting or model.model.calls == len(inputs)
    assert_close(torch.stack(results), torch.stack([model.eager(x) for x in inputs]))
    assert moved["replays"] > 0 and reason in moved.notes


def test_a_failed_capture_is_tried_once(backend, monkeypatch):
    attempts = []

    def fail(self, function):
        attempts.append(function)
        raise RuntimeError("operation not supported")

    monkeypatch.setattr(device_for(DEVICE).graph_driver, "capture", fail)
    model = small(backend)
    with counting() as moved:
        for _ in range(2):
            model.new_run()
            three_calls(model)
    assert moved["eager_calls"] == moved["replays"] == 0
    assert "operation not supported" in moved.notes
    assert len(attempts) == 2  # the model, and the one kind of block


@pytest.mark.parametrize("error", [comfy.model_management.InterruptProcessingException, torch.OutOfMemoryError])
def test_an_error_within_a_capture_leaves_the_card_usable(error, backend, monkeypatch):
    driver = device_for(DEVICE).graph_driver
    capture, model = driver.capture, quickstep(make_model(WAN), backend, True)

    def failing(self, function):
        def until_the_error():
            function()
            held = torch.ones(2**20, device=DEVICE)  # noqa: F841
            raise error

        return capture(self, until_the_error)

    with monkeypatch.context() as patch, counting() as moved:
        patch.setattr(driver, "capture", failing)
        with nullcontext() if error is torch.OutOfMemoryError else pytest.raises(error):
            sample(model, steps=STEPS)
    assert moved["compiled_calls"] > 0 == moved["replays"] == moved["eager_calls"]
    assert_whole(same_picture(make_model(WAN), compiled=model, steps=STEPS), captures=1)


def test_long_blocks_get_no_graph_at_a_new_size_either(backend, monkeypatch):
    monkeypatch.setattr(device_for(torch.device(DEVICE)).graph_driver, "longest_block_seconds", -1)
    model = small(backend)
    for tokens in (5, 7):
        with counting() as moved:
            for x in torch.randn(3, 2, tokens, 8, device=DEVICE):
                assert_close(model(x.clone()), model.eager(x))
        assert (moved["compiled_calls"], moved["captures"]) == (6, 0)


SCALE = torch.tensor(2.0)


class Tabled(Stack):
    def forward(self, x):
        return super().forward(x + torch.arange(8).to(x)) * SCALE


@pytest.mark.skipif(not ON_GPU, reason="only a card has a CPU to upload from")
def test_a_table_that_is_made_on_the_cpu_stays_in_the_graph(backend):
    model = small(backend, Tabled)
    three_calls(model)
    assert model.session.report.graphs == "model"


@pytest.mark.skipif(not ON_GPU, reason="on a CPU a graph reads that tensor by its address")
def test_a_graph_is_captured_again_when_a_number_on_the_cpu_changes(backend, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", SCALE.clone())
    model = small(backend, Tabled)
    for value, captures in [(2.0, 1), (2.0, 0), (3.0, 1)]:
        SCALE.fill_(value)
        with counting() as moved:
            three_calls(model)
        assert (moved["captures"], model.session.report.graphs) == (captures, "model")


@pytest.mark.skipif(not ON_GPU, reason="a CPU leaves a shortage to ComfyUI")
def test_a_shortage_on_the_card_means_eager_for_the_rest_of_the_run(backend, monkeypatch):
    def short(*arguments):
        raise torch.OutOfMemoryError

    model = small(backend)
    three_calls(model)
    model.new_run()
    with monkeypatch.context() as patch, counting() as moved:
        patch.setattr(Plan, "execute", short)
        three_calls(model)
    assert (moved["eager_calls"], len(model.memory.graphs)) == (6, 0) and "too little free memory" in moved.fallbacks
    model.new_run()
    three_calls(model)
    assert model.session.report.graphs == "model"


FREED, BETWEEN, INSIDE = [], {"gain": 1.0}, {"gain": 1.0}


def free_cached_results():
    FREED.append(None)


class Tidying(Stack):
    def forward(self, x):
        free_cached_results()
        return super().forward(x)


@pytest.mark.parametrize("is_the_hosts", [False, True])
def test_the_hosts_memory_functions_are_never_stopped_half_way(is_the_hosts, backend):
    """Dynamic VRAM frees cached results while it fetches a weight, and that may run any pack's code."""
    model = small(backend, Tidying)
    model.host = Host(unfollowed=frozenset([(__name__, "free_cached_results")] * is_the_hosts))
    model.new_run()
    with counting() as moved:
        three_calls(model)
    expected = ("model", False) if is_the_hosts else ("blocks", True)
    assert (model.session.report.graphs, "changes FREED" in moved.notes) == expected


class Gained(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x) * INSIDE["gain"]


class GainedStack(Stack):
    def forward(self, x):
        return super().forward(x) * BETWEEN["gain"]


@pytest.mark.parametrize("state", [BETWEEN, INSIDE], ids=["between blocks", "in a block"])
@pytest.mark.parametrize("is_new_run", [False, True])
def test_a_graph_follows_what_its_python_read(state, is_new_run, backend, monkeypatch):
    model = Compiled(GainedStack(Gained(), Gained()).to(DEVICE), backend, cuda_graph=True)
    x, results = torch.randn(2, 8, device=DEVICE), []
    for gain in (1.0, 3.0):
        monkeypatch.setitem(state, "gain", gain)
        if is_new_run:
            model.new_run()
        with counting() as moved:
            for _ in range(3):
                assert_close(result := model(x), model.eager(x))
        results.append(result)
        assert (moved["captures"], model.session.report.graphs) == (1, "model"), moved.notes
    assert_differs(*results)


@pytest.mark.skipif(not soft_gpu.IS_PRESENT, reason="counts all of the card's memory")
def test_a_dropped_model_gives_its_graphs_memory_back(backend):
    model, x = small(backend), torch.randn(2, 2**20, 8, device=DEVICE)
    before = counters.read().memory
    with counting() as moved:
        for _ in range(3):
            model(x)
    assert moved["captures"] == 1 and counters.read().memory > before + 3 * x.nbytes
    del model
    gc.collect()
    assert counters.read().memory < before + x.nbytes


def test_a_kernel_that_escapes_the_capture_is_noticed(backend, monkeypatch):
    monkeypatch.setattr(device_for(DEVICE).graph_driver, "capture", lambda self, function: lambda: None)
    model = small(backend)
    with counting() as moved:
        three_calls(model)
    assert "another result" in moved.notes


@pytest.mark.skipif(ON_GPU, reason="imitates dynamic VRAM's pager, which needs ComfyUI's own start-up on a card")
def test_dynamic_vram_is_pinned_for_each_replay(monkeypatch):
    pager = types.SimpleNamespace(page=1, pins=[], vbar_signature_compare=lambda a, b: a == b)
    pager.vbar_fault = lambda place: pager.page and (pager.pins.append(place) or pager.page)
    pager.vbar_unpin = pager.pins.remove
    monkeypatch.setitem(sys.modules, "comfy_aimdo.model_vbar", pager)
    layer = comfy.ops.manual_cast.Linear(4, 4, device="meta")
    vars(layer).update(_v="place", _v_signature=1, _v_weight=torch.ones(4, 4), _v_bias=None)
    for pager.page, pinned in [(1, True), (2, False), (None, False)]:  # resident, evicted and mapped again, no room
        with ExitStack() as stack:
            stored = read_layer(layer, torch.float32, DEVICE).pin(stack)
            assert (stored[0] is layer._v_weight and pager.pins == ["place"]) if pinned else stored is None
        assert not pager.pins


@pytest.mark.skipif(ON_GPU, reason="is about devices without graphs")
def test_the_checkbox_is_harmless_on_a_cpu(graphed, monkeypatch):
    monkeypatch.setattr(Cpu, "graph_driver", None)
    moved = graphed(make_model(WAN))
    assert (moved["replays"], moved["eager_calls"], moved.notes) == (0, 0, "")
