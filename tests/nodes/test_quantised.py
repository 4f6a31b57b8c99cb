"""Layers that multiply in 8 or 4 bits, inside the program."""

import functools

import comfy.model_management
import comfy.quant_ops
import pytest
import torch
from host_support import ON_GPU, QUICK_BACKEND, quickstep
from stand_in import StandInDriver

from harness.families import FAMILIES, RECENT, sample, with_lora
from harness.quantised import FORMATS, quantised_model
from harness.server import distance
from quickstep.compilers.devices import Cpu
from quickstep.compilers.hub.address import parse_address
from quickstep.compilers.hub.publish import cached_packages, publish
from quickstep.compilers.runtime.catalogue import shared_catalogue
from quickstep.compilers.runtime.plan import Plan
from quickstep.nodes import LoadAOTIBlocks
from support import counting, needs_recent, swept

pytestmark = needs_recent
WAN = FAMILIES["Wan"].changed(dim=256, ffn_dim=512, num_heads=2, num_layers=2)
#: Rounding to 8 bits turns a last digit into a whole step, so two right results are this far apart.
STEPS_APART = {"w4a4": 0.2, "nvfp4": 0.2}
ON_ANY_DEVICE = [name for name in FORMATS if name not in ("nvfp4", "mxfp8")]


@pytest.fixture
def operators(monkeypatch):
    """The names of all operators in the programs that ran."""
    seen, execute = set(), Plan.execute

    def noting(plan, *args):
        seen.update(step[0] for step in plan.trace.program.steps)
        return execute(plan, *args)

    monkeypatch.setattr(Plan, "execute", noting)
    return seen


def compiled(model, backend=QUICK_BACKEND, builds=None, ours=None, apart=0.05, **settings):
    with counting() as moved:
        moved.result = sample(ours or quickstep(model, backend), **settings)
    assert moved["compiled_calls"] > 0 == moved["eager_calls"], moved.fallbacks
    assert builds in (None, moved["builds"])
    assert distance(moved.result, sample(model, **settings)) < apart
    return moved


def cases():
    for name in FORMATS if ON_GPU else ON_ANY_DEVICE:
        yield name, QUICK_BACKEND
        for backend in ("inductor", "aoti"):
            is_in_ci = (name, backend) in (("fp8", "inductor"), ("int8 convrot", "aoti"))
            yield (name, backend) if is_in_ci else swept(name, backend)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "backend"), list(cases()))
def test_a_format_runs_in_the_program_and_is_built_once(name, backend, operators):
    if name not in ON_ANY_DEVICE and torch.cuda.get_device_capability()[0] < 10:
        pytest.skip("this card can't multiply in that format")
    dtype, apart = torch.bfloat16 if ON_GPU else torch.float32, STEPS_APART.get(name, 0.05)
    model = quantised_model(WAN, name, dtype)
    plain = compiled(model, backend, apart=apart).result
    assert "quickstep.call_out.default" not in operators or ON_GPU  # there attention may be one
    assert any(word in operator for operator in operators for word in ("int8_linear", "scaled_mm", "quickstep.product"))
    for other in (with_lora(model), quantised_model(WAN, name, dtype, seed=1)):
        changed = compiled(other, backend, builds=0, apart=apart).result
        assert distance(changed, plain) > 2 * apart
    compiled(model, backend, builds=0, apart=apart, size=(10, 14), tokens=20)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [QUICK_BACKEND, "inductor"])
def test_fp8_that_the_card_cannot_multiply_is_widened_in_the_program(backend, operators):
    model = quantised_model(WAN, "fp8", torch.bfloat16 if ON_GPU else torch.float32)
    for layer in model.model.modules():
        if hasattr(layer, "_full_precision_mm"):
            layer._full_precision_mm = True  # as ComfyUI sets it before the RTX 40 series
    apart = 0.02 if ON_GPU else 1e-4
    plain = compiled(model, backend, apart=apart).result
    assert any("dequantize" in operator for operator in operators)
    assert not any("scaled_mm" in operator for operator in operators)
    assert distance(compiled(with_lora(model), backend, apart=apart).result, plain) > 0.1


@pytest.mark.parametrize("name", ["fp8", "int8 convrot"])
def test_a_step_replays_as_one_graph(name, monkeypatch):
    monkeypatch.setattr(Cpu, "graph_driver", StandInDriver)
    model = quantised_model(WAN, name)
    moved = compiled(model, ours=quickstep(model, cuda_graph=True), steps=4)
    assert (moved["captures"], moved["replays"]) == (1, 3), moved.notes


@pytest.mark.parametrize("name", ["fp8", "int8 convrot"])
def test_a_partly_loaded_model(name):
    ours = quickstep(model := quantised_model(WAN, name))
    expected = compiled(model).result
    comfy.model_management.load_models_gpu([ours])
    with torch.inference_mode():
        assert ours.partially_unload(ours.offload_device, ours.model_size() // 2)
    ours.partially_load = lambda *args, **kwargs: 0  # a CPU always has room, so keep it from loading again
    assert torch.equal(compiled(quantised_model(WAN, name), ours=ours, builds=0).result, expected)


@pytest.mark.parametrize("name", [swept("fp8"), "int8 convrot", swept("w4a4")])
def test_a_published_package_serves_another_cache(name, tmp_path, monkeypatch):
    model = quantised_model(WAN, name)
    compiled(model, "aoti", apart=STEPS_APART.get(name, 0.05))
    publish(parse_address(str(tmp_path / "repository")), store := shared_catalogue().store, cached_packages(store))
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("QUICKSTEP_TRUST", str(tmp_path / "repository"))
    loaded = LoadAOTIBlocks().load(model, str(tmp_path / "repository"))[0]
    compiled(model, ours=loaded, builds=0, apart=STEPS_APART.get(name, 0.05))


@pytest.mark.parametrize("name", ["fp8", "int8 convrot"])
@pytest.mark.parametrize("fault", ["last digits", "a scale", "two layers swapped"])
def test_the_comparison_bears_rounding_and_catches_a_wrong_block(name, fault, interpreter, monkeypatch):
    load = interpreter.load

    def spoiled(inputs):
        inputs, packed = list(inputs), [i for i, t in enumerate(inputs) if t.element_size() == 1]
        if fault == "last digits":
            inputs[0] = inputs[0] * (1 + 1e-4 * torch.randn_like(inputs[0]))
        elif fault == "a scale":
            inputs[packed[-1] + 1] = inputs[packed[-1] + 1] * (1.1 if name == "fp8" else 1.05)
        else:
            inputs[packed[2]], inputs[packed[3]] = inputs[packed[3]], inputs[packed[2]]
        return inputs

    monkeypatch.setattr(interpreter, "load", lambda *args: lambda inputs: load(*args)(spoiled(inputs)))
    with counting() as moved:
        sample(quickstep(quantised_model(WAN, name), "interpreter"))
    assert ("differs" in moved.fallbacks, moved["compiled_calls"] > 0) == (
        fault != "last digits",
        fault == "last digits",
    )


@pytest.mark.parametrize(("family", "activation"), [("Wan", "gelu_tanh"), ("MiniMax H3", "swiglu")])
def test_an_int8_product_applies_the_activation_before_it(family, activation, tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("QUICKSTEP_DEBUG", str(tmp_path / "debug"))
    compiled(quantised_model(RECENT.get(family, WAN), "int8 convrot"))
    programs = [file.read_text(encoding="utf-8") for file in tmp_path.glob("debug/*/graph.txt")]
    assert any(f"True, 256, '{activation}'" in program for program in programs)


def test_a_patch_of_the_layers_class_is_kept(monkeypatch):
    model = quantised_model(WAN, "fp8")
    plain, kind = compiled(model).result, type(model.model.diffusion_model.blocks[0].self_attn.o)
    model.model.diffusion_model.blocks[0].self_attn.o.gain, forward = 3.0, kind.forward
    patch = functools.wraps(forward)(lambda self, x: forward(self, x) * getattr(self, "gain", 1))
    monkeypatch.setattr(kind, "forward", patch)
    assert distance(result := sample(quickstep(model)), sample(model)) < 0.02 and distance(result, plain) > 0.06


def test_a_format_gets_no_allowance_for_its_name(interpreter):
    """A 4-bit weight doesn't round the layer's input, so here an error of 3% is more than rounding explains."""
    interpreter.spoil = lambda outputs: [each + 0.03 * each.std() * torch.randn_like(each) for each in outputs]
    model = quantised_model(WAN, "w4a8")
    for layer in model.model.modules():
        if getattr(layer, "quant_format", None):
            layer.quant_format = "w6a8_int8"
    comfy.quant_ops.QUANT_ALGOS["w6a8_int8"] = comfy.quant_ops.QUANT_ALGOS["asym_w4a8_int8"]
    try:
        with counting() as moved:
            assert torch.equal(sample(quickstep(model, "interpreter")), sample(model))
    finally:
        del comfy.quant_ops.QUANT_ALGOS["w6a8_int8"]
    assert "differs" in moved.fallbacks


def test_a_changed_format_is_traced_again(monkeypatch, operators):
    model = quantised_model(WAN, "fp8")
    compiled(model)
    operators.clear()
    monkeypatch.setitem(comfy.quant_ops.QUANT_ALGOS["float8_e4m3fn"], "quantize_input", False)
    compiled(model, apart=1e-3)
    assert "comfy_kitchen.quantize_fp8.default" not in operators


@pytest.mark.parametrize("layer", ["self_attn.o", "ffn.2"])
def test_a_hook_on_an_int8_layer_does_what_it_does_without_the_node(layer):
    """ComfyUI multiplies by the second one's weight without calling it."""
    for name in ("dense", "int8 convrot"):
        model = quantised_model(WAN, name)
        plain = sample(model)
        model.model.diffusion_model.blocks[0].get_submodule(layer).register_forward_hook(lambda *call: call[2] * 3)
        with counting() as moved:
            assert distance(result := sample(quickstep(model)), sample(model)) < 0.02
        assert moved["compiled_calls"] > 0
        assert (distance(result, plain) > 0.05) == (name == "dense" or layer != "ffn.2")
