"""Our code stands for ComfyUI's only while that is the code that we know."""

import functools
import importlib
import inspect
import sys

import comfy.model_management
import comfy.ops
import pytest
import torch
from comfy.ldm.modules import attention
from comfy.ldm.wan import model as wan
from host_support import all_compiled, assert_close, assert_differs, quickstep, same_picture
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.families import FAMILIES, NARROW_UNET, make_model, sample, with_lora
from harness.quantised import quantised_model
from harness.server import distance
from quickstep.compilers.blocks.host import HostBlocks
from quickstep.compilers.blocks.watch import Watch
from quickstep.compilers.devices import Cpu
from quickstep.compilers.passes.device_pass import ChannelsLastPass
from quickstep.compilers.runtime.plan import Plan
from quickstep.compilers.runtime.verifier import Compared, Verifier
from quickstep.nodes.comfy import substitutions
from quickstep.nodes.comfy.kitchen.decompositions import DECOMPOSITIONS
from support import counting, needs_recent, swept, switch_guards_off

WAN = FAMILIES["Wan"]


@pytest.fixture
def plans(monkeypatch):
    seen, execute = [], Plan.execute
    monkeypatch.setattr(Plan, "execute", lambda plan, *args: seen.append(plan) or execute(plan, *args))
    return seen


@pytest.fixture(params=["guards", "comparison"])
def alone(request, monkeypatch):
    """Return a function after which only one of the two defences is left."""

    def switch_the_other_off():
        if request.param == "guards":
            monkeypatch.setattr(Verifier, "verify", lambda *args: Compared())
        else:
            switch_guards_off(monkeypatch)
            monkeypatch.setattr(substitutions, "_latest", (Watch(), ()))

    return switch_the_other_off


def updated(monkeypatch, folder, module, name, old, new):
    """Change a function's text, and put the module's file elsewhere, as an update would change it."""
    text = inspect.getsource(module)
    start = text.index(f"def {name}(")
    (file := folder / "updated.py").write_text(text[:start] + text[start:].replace(old, new, 1), encoding="utf-8")
    spec = importlib.util.spec_from_file_location(module.__name__, file)
    code = next(each for each in spec.loader.get_code(module.__name__).co_consts if getattr(each, "co_name", 0) == name)
    monkeypatch.setattr(inspect.unwrap(getattr(module, name)), "__code__", code)
    in_file = substitutions._code_in_file
    monkeypatch.setattr(substitutions, "_code_in_file", lambda each: in_file(each) | {code})


def same_as_eager(model, before, backend="torchscript", **settings):
    assert_close(result := sample(quickstep(model, backend), **settings), sample(model, **settings))
    assert_differs(result, before)


@pytest.mark.quick
@pytest.mark.oldest
def test_all_originals_are_known_in_this_comfyui():
    assert substitutions.unknown_originals() == ()
    assert DECOMPOSITIONS.keys() <= substitutions.SUBSTITUTIONS.keys()


@needs_recent
@pytest.mark.quick
@pytest.mark.parametrize("name", substitutions.SUBSTITUTIONS)
def test_a_wrapper_around_any_original_is_noticed_at_once(name, monkeypatch):
    for original in substitutions.SUBSTITUTIONS[name]:
        *path, last = original.path.split(".")
        owner = functools.reduce(getattr, path, importlib.import_module(original.module))
        assert substitutions.is_known(name)
        with monkeypatch.context() as patch:
            patch.setattr(owner, last, functools.wraps(getattr(owner, last))(lambda *args: None))
            assert not substitutions.is_known(name)


def test_an_update_changes_the_attention_kernel(alone, tmp_path, monkeypatch):
    monkeypatch.setattr(wan, "optimized_attention", attention.attention_pytorch)
    before = all_compiled(model := make_model(WAN))
    alone()
    updated(monkeypatch, tmp_path, attention, "attention_pytorch", "attention(q, k, v,", "attention(-q, k, v,")
    same_as_eager(model, before)


def test_torchs_convolution_is_replaced_as_for_seamless_tiling(alone, monkeypatch):
    def forward(self, x):
        padded = torch.nn.functional.pad(x, [self.padding[0]] * 4, mode="circular")
        return torch.nn.functional.conv2d(padded, self.weight, self.bias, self.stride)

    before = all_compiled(model := make_model(NARROW_UNET))
    alone()
    monkeypatch.setattr(torch.nn.Conv2d, "forward", forward)
    same_as_eager(model, before)


@pytest.mark.parametrize("operations", [comfy.ops.disable_weight_init, comfy.ops.manual_cast])
def test_the_cast_is_replaced(operations, alone, monkeypatch):
    def cast_bias_weight(layer, *args, original=comfy.ops.cast_bias_weight, **kwargs):
        weight, *rest = original(layer, *args, **kwargs)
        return weight * 1.2, *rest

    all_compiled(model := make_model(WAN, operations=operations))
    alone()
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", cast_bias_weight)
    assert_close(sample(quickstep(model)), sample(model))


def test_an_override_that_is_added_between_two_runs(alone):
    before = all_compiled(model := make_model(WAN))
    alone()
    options = model.model_options["transformer_options"]
    options["optimized_attention_override"] = lambda kernel, q, *args, **kwargs: kernel(-q, *args, **kwargs)
    same_as_eager(model, before)


def test_a_wrapper_replaces_the_forward_of_sdxls_transformer_within_a_step(interpreter, monkeypatch):
    def wrapper(run, *args, forward=attention.SpatialTransformer.forward, **kwargs):
        with monkeypatch.context() as patch:
            if float(args[5]["sigmas"][0]) < 14:  # from the second step on
                patch.setattr(attention.SpatialTransformer, "forward", lambda *given: forward(*given) * 1.5)
            return run(*args, **kwargs)

    monkeypatch.setattr(Cpu, "device_pass", ChannelsLastPass)
    monkeypatch.setattr(HostBlocks, "allows_own_operators", False)
    before = all_compiled(model := make_model(FAMILIES["SDXL"]), "interpreter")
    model.add_wrapper("diffusion_model", wrapper)
    assert_differs(same_picture(model, "interpreter").result, before)


@needs_recent
def test_a_cast_gives_an_int8_weight_in_another_order(monkeypatch):
    """It says so only in the weight's settings."""
    model = quantised_model(WAN.changed(dim=256, ffn_dim=256, num_heads=2, num_layers=2), "int8")
    plain, cast_to = sample(model), comfy.model_management.cast_to
    sample(quickstep(model))  # so that it has its trace
    monkeypatch.setattr(Verifier, "verify", lambda *args: Compared())

    def reordering(weight, *args, **kwargs):
        if not hasattr(weight := cast_to(weight, *args, **kwargs), "_qdata") or weight.shape[1] != 256:
            return weight
        rotated = {"is_weight": True, "per_channel": True, "convrot": True, "convrot_groupsize": 256}
        return type(weight).from_float(weight.dequantize(), weight._layout_cls, **rotated)

    monkeypatch.setattr(comfy.model_management, "cast_to", reordering)
    with counting() as moved:
        assert distance(sample(quickstep(model)), plain) < 0.05
    assert "changes its format" in moved.fallbacks


@needs_recent
@pytest.mark.parametrize("backend", ["interpreter", swept("aoti")])
def test_an_operator_of_comfy_kitchen_that_has_changed_runs_as_it_is(backend, plans, request, monkeypatch):
    if backend == "interpreter":
        request.getfixturevalue("interpreter")
    else:
        monkeypatch.setattr(Cpu, "uses_decompositions", True)
    before, program = all_compiled(model := make_model(WAN), backend), plans[-1].trace.program
    kitchen = sys.modules["comfy_kitchen.backends.eager"]
    rotate = kitchen.apply_rope1
    monkeypatch.setattr(kitchen, "apply_rope1", lambda x, freqs_cis: rotate(x, freqs_cis) * 2)
    assert_differs(all_compiled(model, backend, builds=1), before)
    assert (program.kept, plans[-1].trace.program.kept) == ([], ["comfy_kitchen.apply_rope1.default"])


def test_a_choice_of_torchs_attention_kernel_reaches_it(plans, monkeypatch):
    monkeypatch.setattr(wan, "optimized_attention", attention.attention_pytorch)
    all_compiled(model := with_lora(make_model(WAN)))
    with sdpa_kernel(SDPBackend.MATH), torch.profiler.profile() as profile:
        all_compiled(model)
    kernels = {event.name for event in profile.events() if "_scaled_dot_product" in event.name}
    assert kernels == {"aten::_scaled_dot_product_attention_math"} and plans[-1].trace.call_outs
