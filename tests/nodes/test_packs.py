"""What node packs do to ComfyUI's models: each gives the same picture, and what isn't compiled has a reason."""

import contextlib
import functools
import types

import comfy.controlnet
import comfy.model_management
import comfy.ops
import pytest
import torch
from comfy.ldm.modules import attention
from comfy.ldm.wan import model as wan
from host_support import QUICK_BACKEND, all_compiled, assert_close, assert_differs, quickstep, same_picture
from stand_in import StandInDriver

from harness import seeded
from harness.families import FAMILIES, NARROW_UNET, first_call, make_model, sample
from quickstep.compilers.devices import Cpu
from quickstep.compilers.runtime import catalogue
from quickstep.nodes import ApplyStableFastControlNet
from support import counting

WAN = FAMILIES["Wan"]


class Looping(wan.WanAttentionBlock):
    def forward(self, x, *args, transformer_options={}, **kwargs):  # noqa: B006
        for name, value in transformer_options.items():
            if name.startswith("gain_"):
                x = x * value
        return super().forward(x, *args, transformer_options=transformer_options, **kwargs)


class Looking(wan.WanAttentionBlock):
    def forward(self, x, *args, transformer_options={}, **kwargs):  # noqa: B006
        x = x * transformer_options.get("gain_first", 1.0)
        return super().forward(x, *args, transformer_options=transformer_options, **kwargs)


@pytest.mark.parametrize("kind", [Looping, Looking])
def test_a_subclass_reads_an_option_that_a_node_adds(kind):
    model = make_model(WAN)
    for block in model.model.diffusion_model.blocks:
        block.__class__ = kind
    results = []
    for options in ({}, {"gain_first": 3.0}, {}):
        model.model_options["transformer_options"] = options
        results.append(moved := same_picture(model))
        assert (moved["eager_calls"] == 0) == (kind is Looking) == ("through the options" not in moved.fallbacks)
    assert_differs(results[0].result, results[1].result)


@pytest.mark.parametrize("owner", [torch.nn.functional, comfy.ops])
@pytest.mark.parametrize("kernel", ["attention_pytorch", "attention_sub_quad"])
def test_torchs_attention_is_replaced(owner, kernel, monkeypatch):
    """ComfyUI's default on a CPU doesn't use that function, so there the picture stays."""
    monkeypatch.setattr(wan, "optimized_attention", getattr(attention, kernel))
    model, original = make_model(WAN), owner.scaled_dot_product_attention
    before = all_compiled(model)
    with monkeypatch.context() as patch:
        patch.setattr(owner, "scaled_dot_product_attention", lambda q, *args, **kwargs: original(-q, *args, **kwargs))
        (assert_differs if kernel == "attention_pytorch" else assert_close)(all_compiled(model), before)
    assert torch.equal(all_compiled(model, builds=0), before)


def test_a_wrapper_replaces_a_method_of_the_class_from_the_second_step_on(monkeypatch):
    model, original, steps = make_model(WAN), wan.WanSelfAttention.forward, []

    def wrapper(apply, call):
        steps.append(None)
        with monkeypatch.context() as patch:
            if len(steps) % 3 != 1:
                patch.setattr(wan.WanSelfAttention, "forward", lambda *args, **kwargs: 3 * original(*args, **kwargs))
            return apply(call["input"], call["timestep"], **call["c"])

    before = all_compiled(model, steps=3)
    model.set_model_unet_function_wrapper(wrapper)
    assert_differs(all_compiled(model, steps=3), before)


def test_a_strength_that_changes_at_every_step_is_not_built_for_ever(interpreter, monkeypatch):
    model, original, state = make_model(WAN), wan.WanSelfAttention.forward, {}
    monkeypatch.setattr(
        wan.WanSelfAttention, "forward", lambda *args, **kwargs: state["gain"] * original(*args, **kwargs)
    )

    def wrapper(apply, call):
        state["gain"] = float(call["timestep"][0])
        return apply(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)
    moved = same_picture(model, "interpreter", steps=12)
    assert "keeps changing" in moved.fallbacks and moved["builds"] <= 2 * 4 + 2


def test_a_patch_on_the_unets_class_sees_the_real_position(monkeypatch):
    original = attention.BasicTransformerBlock.forward

    def forward(self, x, context=None, transformer_options={}):  # noqa: B006
        return original(self, x, context, transformer_options) * (
            3 if transformer_options["block"][0] == "output" else 1
        )

    before = all_compiled(model := make_model(NARROW_UNET))
    monkeypatch.setattr(attention.BasicTransformerBlock, "forward", forward)
    assert_differs(same_picture(model).result, before)


def test_an_option_that_changes_at_every_step_costs_the_unet_no_trace(interpreter):
    model, steps = make_model(NARROW_UNET), []

    def wrapper(apply, call):
        steps.append(None)
        call["c"]["transformer_options"]["step"] = len(steps)
        return apply(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)
    all_compiled(model, "interpreter")
    known = list(stored_traces())
    all_compiled(model, "interpreter", steps=3)
    assert list(stored_traces()) == known


def stored_traces():
    return catalogue.shared_catalogue().store.root.glob("traces/*/*")


def test_options_that_the_unet_only_passes_on_are_no_variants(interpreter, monkeypatch):
    monkeypatch.setattr(catalogue, "MAX_VARIANTS", 3)
    model = make_model(NARROW_UNET)
    for number in range(5):
        model.model_options["transformer_options"] = {f"of_pack_{number}": 1}
        all_compiled(model, interpreter.name, builds=0 if number else None, steps=1)


def test_a_number_on_each_of_forty_blocks_splits_nothing(interpreter):
    model = make_model(WAN.changed(num_layers=40, dim=128, ffn_dim=32, num_heads=1))
    for number, block in enumerate(model.model.diffusion_model.blocks):
        block.idx = number
    all_compiled(model, "interpreter", builds=1, steps=1)
    assert len(list(stored_traces())) == 1


def test_a_pack_that_swaps_each_forward_within_the_models_call_has_the_parts_compiled(monkeypatch):
    model, original = make_model(WAN), wan.WanModel.forward_orig

    def forward_orig(self, *args, **kwargs):
        kept = [block.forward for block in self.blocks]
        for block in self.blocks:
            block.forward = types.MethodType(lambda *a, **k: 2 * wan.WanAttentionBlock.forward(*a, **k), block)
        try:
            return original(self, *args, **kwargs)
        finally:
            for block, forward in zip(self.blocks, kept, strict=True):
                block.forward = forward

    before = sample(model)
    monkeypatch.setattr(wan.WanModel, "forward_orig", forward_orig)
    with counting() as moved:
        result = sample(quickstep(model))
    assert_close(result, sample(model))
    assert_differs(result, before)
    assert moved["compiled_calls"] > 0 and "it has a replaced forward()" in moved.fallbacks


@pytest.mark.parametrize("uses_the_way_in", [False, True])
def test_a_packs_own_sampler(uses_the_way_in):
    model = quickstep(make_model(WAN))
    network, (args, kwargs) = model.model.diffusion_model, first_call(model)
    with torch.inference_mode(), counting() as moved:
        expected = network(*args, **kwargs)
        model.pre_run()
        with model.get_attachment("quickstep").running(model) if uses_the_way_in else contextlib.nullcontext():
            assert_close(network(*args, **kwargs), expected)
        model.cleanup()
    assert (moved["compiled_calls"], moved["eager_calls"]) == (3 * uses_the_way_in, 0)
    assert ("another pack runs it in its own way" in moved.fallbacks) != uses_the_way_in


def test_a_controlnet_that_another_node_has_rebuilt_around_our_network():
    class Theirs(comfy.controlnet.ControlNet):
        def control_merge(self, control, *args, **kwargs):
            return super().control_merge({key: [-t for t in each] for key, each in control.items()}, *args, **kwargs)

    model, hint = make_model(FAMILIES["SD1.5"]), torch.rand(1, 3, 64, 64)
    stock = comfy.controlnet.load_controlnet(str(seeded.controlnet_file("sd15-tiny")))
    ours = ApplyStableFastControlNet().apply(stock, False, QUICK_BACKEND)[0]

    def run(control):
        with counting() as moved:
            rebuilt = Theirs(control.control_model, load_device=control.load_device).set_cond_hint(hint)
            moved.result = sample(model, control=rebuilt)
        assert not any(rebuilt.control_model_wrapped.callbacks.get("on_cleanup", {}).values())
        return moved

    compiled, plain = run(ours), run(stock)
    assert compiled["compiled_calls"] > 0 == compiled["eager_calls"] == plain["compiled_calls"], compiled.fallbacks
    assert_close(compiled.result, plain.result)
    assert_differs(plain.result, sample(model, control=stock.copy().set_cond_hint(hint)))


def with_preference(kernel):
    """Wrap a kernel as ComfyUI does after 0.33: an override comes first, and then the layer's own choice."""

    def wrapper(*args, **kwargs):
        preferred_attention = kwargs.pop("preferred_attention", None)
        options, kwargs["_inside_attn_wrapper"] = kwargs.get("transformer_options", {}), True
        if "optimized_attention_override" in options:
            return options["optimized_attention_override"](kernel, *args, **kwargs)
        return (getattr(preferred_attention, "function", None) or kernel)(*args, **kwargs)

    return types.FunctionType(wrapper.__code__, vars(attention), closure=wrapper.__closure__)


class Preferring(torch.nn.Module):
    def __init__(self, **keywords):
        super().__init__()
        self.q, self.choice, self.keywords = torch.nn.Linear(256, 256), torch.nn.Module(), keywords
        self.choice.function = None

    def forward(self, x, freqs, transformer_options={}):  # noqa: B006
        keywords = {"preferred_attention": self.choice, "transformer_options": transformer_options}
        return attention.attention_pytorch(self.q(x), x, x, 2, **keywords, **self.keywords)


def with_own_attention(monkeypatch, kernel, **keywords):
    monkeypatch.setattr(attention, "attention_pytorch", functools.wraps(kernel)(with_preference(kernel)))
    model = make_model(WAN)
    for block in model.model.diffusion_model.blocks:
        block.self_attn = Preferring(**keywords)
    return model


def test_a_layers_preferred_attention(monkeypatch):
    kernel = attention.attention_pytorch.__wrapped__
    model = with_own_attention(monkeypatch, kernel)
    before = all_compiled(model)
    model.model.diffusion_model.blocks[1].self_attn.choice.function = lambda q, *args, **kwargs: kernel(
        -q, *args, **kwargs
    )
    assert_differs(all_compiled(model), before)


def test_a_preferred_kernel_of_comfyuis_is_no_patch_and_keeps_its_graph(monkeypatch):
    model = with_own_attention(monkeypatch, attention.attention_pytorch.__wrapped__)
    for block in model.model.diffusion_model.blocks:
        block.self_attn.choice.function = attention.attention_pytorch
    monkeypatch.setattr(Cpu, "graph_driver", StandInDriver)
    moved = same_picture(model, compiled=quickstep(model, cuda_graph=True), steps=4)
    assert moved["replays"] > 0 == moved["eager_calls"], moved.notes


def test_an_unknown_argument_reaches_the_kernel(monkeypatch):
    stock = attention.attention_pytorch.__wrapped__

    def attention_pytorch(q, *args, sign=1, stock=stock, **kwargs):
        return stock(sign * q, *args, **kwargs)

    kernel = types.FunctionType(attention_pytorch.__code__, vars(attention))
    kernel.__kwdefaults__, kernel.__qualname__ = attention_pytorch.__kwdefaults__, "attention_pytorch"
    model = with_own_attention(monkeypatch, kernel)
    before = all_compiled(model)
    model.model.diffusion_model.blocks[1].self_attn.keywords["sign"] = -1
    assert_differs(all_compiled(model), before)
