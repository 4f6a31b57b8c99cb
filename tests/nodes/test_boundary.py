"""The boundary to ComfyUI: its table of names, and its net."""

import ast
import contextlib

import comfy.model_management
import pytest
import torch
from host_support import DEVICE, ON_GPU, assert_close, quickstep

from harness.families import FAMILIES, NARROW_UNET, make_model, sample
from harness.host import PROJECT
from quickstep.compilers.support.containment import with_eager_fallback
from quickstep.nodes.boundary import names
from quickstep.nodes.boundary.names import NAMES, Feature
from quickstep.nodes.comfy.memory import state_of_model
from support import IS_RECENT, counting

quick = pytest.mark.quick


@quick
@pytest.mark.parametrize("feature", [each for each in Feature if IS_RECENT or each is not Feature.DYNAMIC_VRAM])
def test_this_comfyui_has_every_feature(feature):
    names.require(feature)


@quick
def test_the_table_lists_each_name_that_we_take_from_a_module():
    listed = {
        f"{module}.{word.partition('(')[0]}"
        for table in NAMES.values()
        for module, words in table.items()
        for word in words.split()
    }
    modules, used = {name.rpartition(".")[0] for name in listed} | {"comfy.quant_ops"}, set()
    for node in [node for file in PROJECT.glob("nodes/**/*.py") for node in ast.walk(ast.parse(file.read_bytes()))]:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in modules - {"server"}:
            used.add(ast.unparse(node))
        elif isinstance(node, ast.Import):
            assert {alias.name for alias in node.names if alias.name.startswith("comfy")} <= modules
        elif isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("comfy"):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert len(used) > 25 and not used - listed - modules


@pytest.fixture
def without(monkeypatch):
    def remove(word):
        words_of = names._words_of
        monkeypatch.setattr(names, "_words_of", lambda module: words_of(module) - {word})
        names._first_missing.cache_clear()

    yield remove
    names._first_missing.cache_clear()


@quick
def test_a_function_whose_parameters_have_changed_turns_compiling_off(without):
    without("cast_bias_weight(s,input,dtype,device,bias_dtype)")
    model = make_model(FAMILIES["Wan"])
    with counting() as moved:
        assert quickstep(model) is model
    assert "has changed cast_bias_weight in comfy.ops" in moved.notes


@quick
def test_what_comfyui_could_not_unload_is_not_kept(without):
    model = make_model(FAMILIES["Wan"])
    sample(quickstep(model))
    assert state_of_model(model.model.diffusion_model)
    comfy.model_management.unload_all_models()
    without("model_finalizer")
    with counting() as moved:
        assert_close(sample(quickstep(model)), sample(model))
    assert moved["compiled_calls"] > 0 and "model_finalizer" in moved.notes
    assert not state_of_model(model.model.diffusion_model)


@quick
@pytest.mark.parametrize("is_theirs", [False, True])
@pytest.mark.parametrize("moment", ["before", "after", "never"])
def test_the_hosts_code_runs_once_and_its_own_error_gets_through(moment, is_theirs):
    calls, heard, ours, theirs = [], [], RuntimeError("ours"), ValueError("theirs")

    def plain():
        calls.append(1)
        if is_theirs:
            raise theirs
        return 7

    def attempt(plain):
        if moment == "before":
            raise ours
        try:
            return plain()
        finally:
            if moment == "after":
                raise ours

    with pytest.raises(ValueError, match="theirs") if is_theirs else contextlib.nullcontext():
        assert with_eager_fallback(attempt, plain, heard.append) == 7
    assert calls == [1] and heard == [ours] * (moment != "never")


@quick
def test_a_patchs_error_is_the_workflows_own():
    def failing(*args):
        calls.append(1)
        raise ValueError("the patch fails")

    model, calls = quickstep(make_model(FAMILIES["Flux"])), []
    model.set_model_patch_replace(failing, "dit", "double_block", 1)
    with counting() as moved, pytest.raises(ValueError, match="the patch fails"):
        sample(model)
    assert calls == [1] and moved["compiled_calls"] > 0 and "error of its own" not in moved.notes + moved.fallbacks


class Recorded:
    """Calls a function once plainly, and then through a CUDA graph of its own, as some packs and ComfyUI do."""

    def __init__(self, function):
        self.function, self.calls, self.graph = function, 0, torch.cuda.CUDAGraph()

    def __call__(self, *tensors):
        self.calls += 1
        if self.calls == 1:
            return self.function(*tensors)
        if self.calls == 2:
            self.inputs = [tensor.clone() for tensor in tensors]
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                self.output = self.function(*self.inputs)
        for place, tensor in zip(self.inputs, tensors, strict=True):
            place.copy_(tensor)
        self.graph.replay()
        return self.output.clone()


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="needs a card")
@pytest.mark.parametrize("part", ["a block", "the whole call"])
def test_another_capture_holds_none_of_our_work_and_outlasts_the_run(part):
    model = make_model(NARROW_UNET)
    expected = sample(model, steps=4)
    ours, block = quickstep(model, cuda_graph=True), model.model.diffusion_model.middle_block[0]
    if part == "a block":
        call = type(block).__call__
        recorded = Recorded(lambda x, emb: call(block, x, emb))
        block.__class__ = type(type(block).__name__, (type(block),), {"__call__": lambda _, x, emb: recorded(x, emb)})
    else:
        state = {}
        recorded = Recorded(lambda x, t, context: state["apply"](x, t, **state["c"] | {"c_crossattn": context}))

        def wrapper(apply, call):
            state.update(apply=apply, c=call["c"])
            return recorded(call["input"], call["timestep"], call["c"]["c_crossattn"].to(DEVICE))

        ours.set_model_unet_function_wrapper(wrapper)
    with counting() as moved:
        for _ in range(2):
            assert_close(sample(ours, steps=4), expected)
    assert recorded.calls == 8 and moved["compiled_calls"] > 0 and "a CUDA graph of its own" in moved.fallbacks
