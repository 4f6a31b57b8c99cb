"""Every route by which a LoRA arrives, and every way in which weights are stored."""

import contextlib
import itertools
import json
import weakref
from types import SimpleNamespace

import comfy.hooks
import comfy.model_management
import comfy.ops
import comfy.sd
import pytest
import torch
from host_support import Scaling, all_compiled, assert_differs, quickstep, same_picture

from harness.families import FAMILIES, NARROW_UNET, RECENT, make_model, sample, with_lora
from harness.seeded import lora_weights
from harness.server import distance
from quickstep.compilers.blocks.block import Block
from quickstep.compilers.blocks.host import Host, HostWeights
from quickstep.compilers.blocks.parts import Layer
from quickstep.compilers.runtime.plan import Plan
from quickstep.nodes.comfy.weights import ComfyWeights
from support import Compiled, Stack, counting, needs_recent

WAN = FAMILIES["Wan"]
FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["torchscript", "aoti"])
def backend(request):
    all_compiled(make_model(WAN), request.param)
    return request.param


def layers(patcher):
    return [module for module in patcher.model.diffusion_model.blocks.modules() if isinstance(module, torch.nn.Linear)]


def assert_lora_shows(model, backend, builds=0):
    assert_differs(all_compiled(with_lora(model), backend, builds), all_compiled(model, backend, builds))


def test_partly_loaded_model_patches_weights_as_it_casts_them(backend):
    model = make_model(WAN)
    plain, patched = sample(model), with_lora(model)
    compiled = quickstep(patched, backend)
    comfy.model_management.load_models_gpu([compiled])
    compiled.partially_unload(compiled.offload_device, compiled.model_size() // 2)
    compiled.partially_load = lambda *args, **kwargs: 0  # a CPU always has room, so keep it from loading again
    moved = same_picture(with_lora(make_model(WAN)), compiled=compiled)
    assert 0 < sum(bool(layer.weight_function) for layer in layers(model)) < len(layers(model))
    assert (moved["builds"], moved["eager_calls"]) == (0, 0)
    assert_differs(moved.result, plain)


def test_offloading_through_rotating_buffers_holds_one_block(backend, monkeypatch):
    """Imitates a GPU on ComfyUI 0.33, where an offloaded weight is a view of one of two reused buffers."""
    model = make_model(WAN)
    buffers, offloaded = itertools.cycle(torch.empty(2, 2**18)), set(layers(model))
    real_cast, real_weights, handed_over, blocks_held = comfy.ops.cast_bias_weight, Block.current_weights, [], set()

    def rotating(layer, *args, **kwargs):
        if layer not in offloaded:
            return real_cast(layer, *args, **kwargs)
        weight = next(buffers)[: layer.weight.numel()].view(layer.weight.shape).copy_(layer.weight)
        return weight, layer.bias, ("a stream", None, None)

    def watched(block, stack):
        weights = real_weights(block, stack)
        handed_over.append([weakref.ref(weight) for weight in weights if weight.ndim == 2])
        blocks_held.add(sum(any(reference() is not None for reference in block) for block in handed_over))
        return weights

    for layer in offloaded:
        model.add_weight_wrapper(next(f"{n}.weight" for n, m in model.model.named_modules() if m is layer), Scaling(1))
    expected = all_compiled(model, backend, builds=0)
    imitation = {"cast_bias_weight": rotating, "uncast_bias_weight": lambda *args: None}
    monkeypatch.setattr(
        "quickstep.nodes.comfy.layers.comfy", SimpleNamespace(ops=SimpleNamespace(**vars(comfy.ops) | imitation))
    )
    monkeypatch.setattr(Block, "current_weights", watched)
    assert torch.equal(all_compiled(model, backend, builds=0), expected)
    assert blocks_held == {1}


@pytest.mark.quick
def test_uploaded_weights_are_freed_only_after_their_stream_waits_for_the_block():
    """cudaMallocAsync frees a tensor on the stream that made it, however busy another stream is with it."""
    uploads, were_alive = [], []

    class Uploading(HostWeights):
        def layer(self, module, dtype, device):
            return Layer(type(module), shapes={"weight": (4, 4)}, fetch=self.fetch)

        def fetch(self, stack):
            uploads.append(weakref.ref(weight := torch.ones(4, 4)))
            return [weight]

        def uploading(self, block, parts, device, stack):
            stack.callback(lambda: were_alive.append(uploads[0]() is not None))
            return contextlib.nullcontext()

    with contextlib.ExitStack() as stack:
        Block(torch.nn.Linear(4, 4, device="meta"), Uploading(), torch.float32, torch.device("cpu")).current_weights(
            stack
        )
    assert were_alive == [True] and uploads[0]() is None


def test_scheduled_hook_lora(backend):
    model = make_model(WAN)
    hooks = comfy.hooks.create_hook_lora(lora_weights(model.model.diffusion_model, 0), 1.0, 0.0)
    keyframes = comfy.hooks.HookKeyframeGroup()
    for strength, start in [(0.2, 0.0), (1.0, 0.3), (0.5, 0.6)]:
        keyframes.add(comfy.hooks.HookKeyframe(strength, start))
    hooks.set_keyframes_on_hooks(keyframes)
    for cfg in (1.0, 3.0):  # with cfg, the weights also change between the two prompts of each step
        hooked = all_compiled(model, backend, builds=0, steps=4, cfg=cfg, hooks=hooks)
        assert_differs(hooked, all_compiled(model, backend, builds=0, steps=4, cfg=cfg))


@needs_recent
def test_bypass_lora(backend):
    model = make_model(WAN)
    plain = sample(model)

    def bypassed(seed):
        lora = lora_weights(model.model.diffusion_model, seed)
        return comfy.sd.load_bypass_lora_for_models(model, None, lora, 1, 0)[0]

    first, second = bypassed(0), bypassed(1)
    result = all_compiled(first, backend)
    assert_differs(result, plain)
    assert_differs(all_compiled(second, backend, builds=0), result)
    assert torch.allclose(all_compiled(model, backend, builds=0), plain, atol=1e-3)


@pytest.mark.parametrize("stored", [FP8, torch.float8_e5m2, torch.float16, torch.bfloat16])
def test_weights_stored_in_another_dtype(stored, backend):
    assert_lora_shows(make_model(WAN, stored=stored), backend, builds=None)


@pytest.mark.oldest
@pytest.mark.slow_to_build
@pytest.mark.parametrize("form", ["scaled_fp8", "quantization metadata"])
def test_scaled_fp8_checkpoint(form, backend):
    family = type(WAN)(WAN.config_class, WAN.config | {"text_dim": 4096}, 4096)
    weights, metadata = make_model(family).model.diffusion_model.state_dict(), {}
    names = [key.removesuffix(".weight") for key, w in weights.items() if key.startswith("blocks") and w.ndim == 2]
    for name in names:
        weights[f"{name}.weight"] = (weights[f"{name}.weight"] / 0.01).to(FP8)
        weights[f"{name}.scale_weight" if form == "scaled_fp8" else f"{name}.weight_scale"] = torch.tensor(0.01)
    if form == "scaled_fp8":
        weights["scaled_fp8"] = torch.empty(0, dtype=FP8)
    else:
        metadata["_quantization_metadata"] = json.dumps(
            {"layers": {name: {"format": "float8_e4m3fn"} for name in names}}
        )
    with torch.inference_mode():
        model = comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": torch.float32}, metadata)
    model.model.family = family
    stored = model.model.diffusion_model.blocks[0].self_attn.q.weight
    assert getattr(stored, "_qdata", stored).dtype == FP8
    assert_lora_shows(model, backend, builds=None)


def test_a_layer_of_unknown_kind_splits_its_block():
    class Operations(comfy.ops.manual_cast):
        class Linear(comfy.ops.manual_cast.Linear):
            def forward_comfy_cast_weights(self, x):
                return super().forward_comfy_cast_weights(x * 1.2)

    model = make_model(WAN, operations=Operations)
    with counting() as moved:
        assert torch.equal(result := sample(quickstep(model)), sample(model))
    assert_differs(result, sample(make_model(WAN)))
    assert "weights that only its own code can use" in moved.fallbacks


def test_a_packs_functions_on_weights_run_once_and_in_eagers_order():
    def counted(weight):
        calls.append(None)
        return weight * (1 + len(calls) / 4)

    model, results = make_model(NARROW_UNET, operations=comfy.ops.manual_cast), []
    plain = sample(model)
    for layer in ("ff.net.2", "attn2.to_v"):  # registered in this order, and called in the other
        model.add_weight_wrapper(f"diffusion_model.middle_block.1.transformer_blocks.0.{layer}.weight", counted)
    for patcher in (model, quickstep(model)):
        calls = []
        with counting() as moved:
            results.append(sample(patcher))
        assert len(calls) == 4
    assert moved["compiled_calls"] > 0 and distance(*results) < 1e-4
    assert_differs(results[1], plain)


def test_fp32_control_tensors_in_a_bf16_model():
    def with_control(apply, call):
        batch = len(call["input"])
        control = {"middle": [torch.ones(batch, 128, 2, 2)], "output": [torch.ones(batch, 128, 2, 2)]}
        return apply(call["input"], call["timestep"], **call["c"] | {"control": control})

    model, exact = make_model(NARROW_UNET, dtype=torch.bfloat16), make_model(NARROW_UNET)
    exact.model.diffusion_model.load_state_dict(model.model.diffusion_model.state_dict())
    plain = sample(exact)
    for patcher in (model, exact):
        patcher.set_model_unet_function_wrapper(with_control)
    reference = sample(exact)
    with counting() as moved:
        assert distance(sample(quickstep(model)), reference) <= 2 * distance(sample(model), reference)
    assert moved["compiled_calls"] > 0 == moved["eager_calls"], moved.fallbacks
    assert_differs(reference, plain)


@pytest.fixture
def plans(monkeypatch):
    """The plans that ran."""
    seen, execute = set(), Plan.execute
    monkeypatch.setattr(Plan, "execute", lambda plan, *args: seen.add(plan) or execute(plan, *args))
    return seen


@needs_recent
@pytest.mark.gpu
@pytest.mark.parametrize("stored", [torch.float16, torch.float8_e4m3fn])
def test_fp16_layers_beside_an_fp32_residual_get_their_weights_in_fp16(stored, plans):
    model = make_model(RECENT["Anima"], dtype=torch.float16, stored=stored)
    with counting() as moved:
        result = sample(quickstep(model), steps=1)
    assert moved["compiled_calls"] > 0 == moved["eager_calls"] and distance(result, sample(model, steps=1)) < 4e-3
    (plan, *_) = [plan for plan in plans if plan.block.dtype == torch.float32]
    assert {weight.dtype for weight in plan.block.weights} == {torch.float16} and not plan.trace.program.weight_casts


class WithAnFp32Layer(torch.nn.Module):
    def __init__(self, stored):
        super().__init__()
        self.linear = comfy.ops.manual_cast.Linear(8, 8, dtype=stored)
        self.linear.load_state_dict(torch.nn.Linear(8, 8).state_dict())

    def forward(self, x):
        return self.linear(x.float())


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_an_fp32_layer_in_a_bf16_block_keeps_its_digits(stored, interpreter):
    model = Compiled(Stack(WithAnFp32Layer(stored), WithAnFp32Layer(stored)), host=Host(weights=ComfyWeights()))
    x = torch.randn(2, 5, 8).bfloat16()
    assert distance(model.check_compiled(x), model.eager(x)) < 1e-6
