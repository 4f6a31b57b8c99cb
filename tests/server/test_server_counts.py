"""Full-size models in a real server with ComfyUI's default flags. These tests count, on the null GPU."""

import re
from dataclasses import replace

import pytest

import soft_gpu
from harness import hollow
from harness.cases import CASES
from harness.counts import CountedServer, ours, plain
from harness.host import PROJECT
from harness.server import wait_for
from harness.workflows import Node, quickstep
from support import IS_RECENT, case, needs_recent, swept

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not soft_gpu.IS_PRESENT, reason="needs the soft GPU")]
BACKENDS = ["aoti", "inductor", "torchscript"]
MOST = 1.15
INT8 = case("int8", is_available=IS_RECENT)
WAN = CASES["Wan 14B fp16"].with_layers(2)
MATMULS = {"fp16": ["cublas"], "fp8": ["cublasLtMatmul fp8"], "int8": ["cutlass_int8_dequant", "cublas_gemm_int8"]}
OFFLOADED = replace(CASES["Wan 1.3B"], latent=(16, 3, 60, 104), gib=2)


@pytest.fixture(scope="module")
def cache(cache):
    """A kernel that was built for the soft GPU's numbers is of no use here."""
    return cache / "counts"


@pytest.fixture(scope="module")
def roomy(cache, tmp_path_factory):
    with CountedServer(tmp_path_factory.mktemp("server"), cache, WAN) as server:
        yield server


def steady(server, patch=plain):
    server.count(patch)
    return server.count(patch)


def launches_of(run, *words):
    return sum(count for name, count in run.step.names.items() if any(word in name for word in words))


def compiled_runs(server, backend, eager, before=plain, most=MOST, eager_share=0):
    """Return a first run, a later one and one without graphs, each all compiled, within its memory, and quiet."""
    start = len(server.log)
    patches = [ours(backend), ours(backend), ours(backend, cuda_graph=False)]
    runs = [server.count(lambda source, patch=patch: patch(before(source))) for patch in patches]
    for run in runs:
        assert run.moved["compiled_calls"] > 0, server.status()["fallbacks"]
        assert run.moved["eager_calls"] <= eager_share * run.moved["compiled_calls"], server.status()["fallbacks"]
        assert run.peak_memory <= most * eager.peak_memory
        assert run.attention == eager.attention
    assert not re.findall(r".*(?:cubin|Traceback|soft GPU:|pin_count|Warning:).*", server.log[start:])
    return runs


@pytest.mark.parametrize("backend", [swept("aoti"), "inductor", swept("torchscript")])
def test_sdxl(backend, roomy):
    roomy.change(CASES["SDXL"])
    eager = steady(roomy)
    _, later, without_graphs = compiled_runs(roomy, backend, eager)
    assert (later.step.graph_launches, later.moved["captures"], without_graphs.step.graph_launches) == (1, 0, 0)
    if backend != "torchscript":
        assert without_graphs.step.launches < 0.84 * eager.step.launches
        # The layout changes after the first convolution and around the last norm. torch copies with this kernel.
        assert launches_of(without_graphs, "gpu_kernel_impl_nocastIZZZNS0_23direct_copy") <= 3


def test_with_no_tools_sdxl_has_fewer_launches_and_one_graph(cache, tmp_path):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack" / "prestartup_script.py").write_text(
        "import os, sys\nsys.modules['triton'] = None\nos.environ.update(PATH='', CXX='missing', CC='missing')"
    )
    (tmp_path / "pack" / "__init__.py").write_text("NODE_CLASS_MAPPINGS = {}")
    packs = {"quickstep": PROJECT, "no tools": tmp_path / "pack"}
    with CountedServer(tmp_path / "server", tmp_path / "cache", CASES["SDXL"], packs=packs) as server:
        eager = steady(server)
        _, later, without_graphs = compiled_runs(server, "auto", eager)
        assert max(later.step.launches, without_graphs.step.launches) < 0.95 * eager.step.launches
        assert later.step.graph_launches == 1 and not server.children()
        assert "torchscript backend is in use. inductor may be faster, but Triton was not found" in server.log


@pytest.mark.parametrize("weights", [swept("fp16"), swept("fp8"), INT8])
def test_wan_at_full_size(weights, roomy):
    roomy.change(replace(WAN, weights=weights))
    eager = steady(roomy)
    for backend in BACKENDS:
        for run in compiled_runs(roomy, backend, eager):
            assert run.step.bytes_copied <= eager.step.bytes_copied + 2**20
            assert run.step.launches <= eager.step.launches
            assert launches_of(run, *MATMULS[weights]) == launches_of(eager, *MATMULS[weights]) >= 20


@pytest.mark.parametrize("weights", ["fp8", INT8])
def test_a_small_quantised_step_is_one_graph(weights, roomy):
    roomy.change(replace(WAN, weights=weights, latent=(16, 1, 30, 52)))
    later = compiled_runs(roomy, "inductor", steady(roomy))[1]
    assert (later.step.graph_launches, later.moved["captures"]) == (1, 0)


@pytest.mark.parametrize("backend", [swept(backend) for backend in BACKENDS])
def test_a_video_vae(backend, roomy):
    roomy.change(CASES["Wan VAE"])
    compiled_runs(roomy, backend, steady(roomy), most=1.27, eager_share=0.1)  # a video's ends run eagerly


def test_thirty_wan_blocks_are_one_graph(roomy):
    roomy.change(CASES["Wan 1.3B"])
    eager = steady(roomy)
    later = compiled_runs(roomy, "torchscript", eager)[1]
    assert (later.step.graph_launches, later.moved["captures"]) == (1, 0)
    assert later.step.host_launches <= eager.step.host_launches / 10


@pytest.mark.parametrize("backend", ["torchscript", swept("aoti"), swept("inductor")])
def test_ltx_keeps_its_attention_kernels(backend, roomy):
    roomy.change(CASES["LTX"])
    eager = steady(roomy)
    assert len(eager.attention) == 2
    assert compiled_runs(roomy, backend, eager)[1].moved["captures"] == 0


def test_a_chosen_attention_kernel_needs_no_copies_and_keeps_the_graph(roomy):
    def choosing(source):
        node = quickstep(source, "inductor")
        node.inputs["attention"] = "Fastest exact"
        return node

    roomy.change(WAN)
    eager, usual = steady(roomy), steady(roomy, ours("inductor"))
    for run in (roomy.count(choosing), roomy.count(choosing), later := roomy.count(choosing)):
        assert run.moved["compiled_calls"] > 0 == run.moved["eager_calls"]
        assert run.peak_memory <= MOST * eager.peak_memory
    assert later.step.bytes_copied <= usual.step.bytes_copied + 2**10
    assert later.step.launches <= usual.step.launches + 4  # one number for each block's call-outs, and the noise level
    assert later.attention.total() == eager.attention.total() and later.moved["timed_kernels"] == 0
    roomy.change(replace(WAN, latent=(16, 1, 30, 52)))
    assert steady(roomy, choosing).step.graph_launches == 1


def test_a_comparison_that_doubts_its_result_fits_too(cache, tmp_path):
    with CountedServer(tmp_path, cache, WAN, differ=True) as server:
        for weights in ("fp16", "fp8"):
            server.change(replace(WAN, weights=weights))
            eager = steady(server)
            compiled_runs(server, "torchscript", eager)


@pytest.mark.parametrize(
    "flags", [(), case(("--disable-dynamic-vram",), is_swept=True, is_available=IS_RECENT)], ids=repr
)
def test_offloaded_weights_upload_beside_the_work(flags, cache, tmp_path):
    offloaded = replace(OFFLOADED, flags=flags, gib=2 if IS_RECENT and not flags else 3)

    def with_lora(model):
        return Node(
            "LoraLoaderModelOnly", model=model, lora_name=hollow.lora_file(offloaded.family).name, strength_model=1.0
        )

    with CountedServer(tmp_path, cache, offloaded) as server:
        for before, backend in [(plain, "inductor"), (with_lora, "torchscript")]:
            eager = steady(server, before)
            assert eager.step.bytes_to_device > 2**29
            for run in compiled_runs(server, backend, eager, before):
                assert run.step.seconds <= MOST * eager.step.seconds
                assert run.step.bytes_on_device <= eager.step.bytes_on_device + 2**20


@needs_recent
@pytest.mark.parametrize("weights", ["int8", swept("fp8")])
def test_a_lora_adds_no_work_to_an_offloaded_step(weights, cache, tmp_path):
    case = replace(CASES[f"Krea 2 {weights}"], gib=3)
    lora = {"lora_name": hollow.lora_file(case.family).name, "strength_model": 1.0}

    def with_lora(model):
        return Node("LoraLoaderModelOnly", model=model, **lora)

    with CountedServer(tmp_path, cache, case) as server:
        eager, bare = server.count(with_lora).step, server.count(ours("torchscript")).step
        run = server.count(lambda model: ours("torchscript")(with_lora(model)), steps=6)
    assert run.moved["compiled_calls"] > 0 == run.moved["eager_calls"]
    assert run.step.launches <= 1.05 * bare.launches < 0.6 * eager.launches
    assert run.step.bytes_to_device <= 1.1 * bare.bytes_to_device


def test_a_nearly_full_card_survives_run_after_run_with_graphs(cache, tmp_path, is_long):
    case, replays = CASES["Wan 1.3B"].with_layers(16, gib=3), []
    with CountedServer(tmp_path, cache, case) as server:
        for frames in [1, 2, 5, 11, 1, 3, 21, 31] * (5 if is_long else 2):
            server.case = replace(case, latent=(16, frames, 60, 104))
            moved = server.count(ours("torchscript"), steps=2).moved
            assert (moved["compiled_calls"], moved["eager_calls"]) == (32, 0)
            replays.append(moved["replays"])
        assert "too little free memory" in str(server.status()["notes"]) and "soft GPU:" not in server.log
    assert replays[-4] > 0 == replays[-1]  # the smallest size, and the largest


def test_workers_keep_off_a_card_that_the_model_needs(tmp_path):
    def in_background(model):
        node = quickstep(model, "inductor")
        node.inputs["build_in_background"] = True
        return Node("ListWorkers", model=node)

    with CountedServer(tmp_path / "server", tmp_path / "cache", OFFLOADED) as server:
        assert server.count(in_background, steps=6).moved["compiled_calls"] == 0
        assert re.findall(r"Workers: (\d+)", server.log) == ["0"] * 6
        wait_for(lambda: server.status()["builds"] and "quickstep_backlog 0\n" in server.metrics(), 600, "the build")
        assert server.count(in_background).moved["eager_calls"] == 0
        assert re.findall(r"Workers: (\d+)", server.log) == ["0"] * 9
