"""Our node beside other compile nodes, and beside itself."""

import threading
from concurrent.futures import ThreadPoolExecutor

import comfy.model_management
import pytest
from comfy_api.torch_helpers import set_torch_compile_wrapper
from host_support import TOLERANCE, all_compiled, assert_differs, quickstep, same_picture

from harness.families import FAMILIES, make_model, sample
from harness.host import PROJECT
from harness.server import Server, distance
from harness.workflows import Node
from support import counting

WAN = FAMILIES["Wan"]


def test_the_node_twice_counts_once(caplog):
    model = make_model(WAN)
    once = same_picture(model)
    twice = same_picture(model, compiled=quickstep(quickstep(model, "aoti")))
    assert (twice["compiled_calls"], twice["builds"]) == (once["compiled_calls"], 0)
    assert "applied twice" in caplog.text


def test_two_models_take_turns_on_one_build():
    experts = [make_model(WAN, seed) for seed in (0, 1)]
    results = [all_compiled(experts[0])] + [all_compiled(model, builds=0) for model in experts[::-1]]
    assert_differs(results[0], results[1])
    assert distance(results[0], results[2]) == 0


@pytest.mark.parametrize("ours_first", [True, False])
def test_the_core_compile_node_runs_instead(ours_first):
    model, graphs = make_model(WAN), []
    both = quickstep(model) if ours_first else model.clone()
    set_torch_compile_wrapper(both, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    with counting() as moved:
        assert distance(sample(both if ours_first else quickstep(both)), sample(model)) < TOLERANCE
    assert graphs and moved["compiled_calls"] == 0
    assert "TorchCompileModel" in moved.fallbacks and "runs instead" in moved.fallbacks


def test_another_pack_with_our_node_id(tmp_path, cache):
    (pack := tmp_path / "pack").mkdir()
    (pack / "__init__.py").write_text(
        "class Theirs:\n"
        "    RETURN_TYPES, INPUT_TYPES = ('MODEL',), dict\n"
        "NODE_CLASS_MAPPINGS = {'ApplyStableFastUnet': Theirs}\n"
    )
    with Server(tmp_path / "server", cache, packs={"ComfyUI_stable_fast": pack, "quickstep": PROJECT}) as server:
        server.run(Node("CountSurvivors", nonce=0))
        holder = server.get("/object_info/ApplyStableFastUnet")["ApplyStableFastUnet"]["python_module"]
        outcome = "Workflows get Quickstep's" if holder.endswith("quickstep") else "Workflows get that one"
        assert f"ComfyUI_stable_fast also has a node ApplyStableFastUnet. {outcome}" in server.log


def test_two_threads_sample_through_the_node_at_once(interpreter):
    models = [make_model(FAMILIES["Wan"], seed) for seed in (0, 1)]
    expected, in_step = [sample(model, steps=4) for model in models], threading.Barrier(2, timeout=60)

    def together(apply, call):
        in_step.wait()
        return apply(call["input"], call["timestep"], **call["c"])

    nodes = [quickstep(model, "interpreter") for model in models]
    for node in nodes:
        node.set_model_unet_function_wrapper(together)
    comfy.model_management.load_models_gpu(nodes)
    with counting() as moved, ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda node: sample(node, steps=4), nodes))
    assert max(map(distance, results, expected)) < 1e-3
    assert (moved["builds"], moved["compiled_calls"], moved["eager_calls"]) == (1, 24, 0), moved.fallbacks
