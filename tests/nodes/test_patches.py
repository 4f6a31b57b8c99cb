"""Patches that reach inside blocks."""

import copy
import inspect

import comfy.gligen
import comfy.ldm.modules.attention as attention
import comfy.model_management
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from host_support import all_compiled, assert_differs, quickstep, same_picture
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.families import FAMILIES, NARROW_UNET, make_model, sample, with_lora
from harness.flops import Flops, uncounted
from harness.pack import SigmaAttention
from harness.seeded import UNETS, seeded_weights
from quickstep.compilers.runtime.plan import Plan
from quickstep.compilers.runtime.trial import Trial

FLUX = FAMILIES["Flux"]
MIDDLE = "diffusion_model.middle_block.1.transformer_blocks.0"


def output_patch(model, scale):
    model.set_model_attn1_output_patch(lambda n, options: n * scale)


def input_patch(model, scale):
    model.set_model_attn2_patch(lambda q, k, v, options: (q, k[:, :5], v[:, :5] * scale))


def override(model, scale):
    def scaled(kernel, *args, **kwargs):
        return kernel(*args, **kwargs) * scale * (1 + kwargs["transformer_options"]["sigmas"][0].item() / 20)

    model.model_options["transformer_options"]["optimized_attention_override"] = scaled


def patched_forward(path):
    def patch(model, scale):
        module = model.get_model_object(path)
        model.add_object_patch(f"{path}.forward", lambda *a, **k: type(module).forward(module, *a, **k) * scale)

    return patch


def replaced_block(model, scale):
    def replacement(args, extra):
        return {name: value * scale for name, value in extra["original_block"](args).items()}

    model.set_model_patch_replace(replacement, "dit", "double_block", 1)


def circular_padding(model, scale):
    for name, module in model.model.named_modules():
        if isinstance(module, torch.nn.Conv2d):
            model.add_object_patch(f"{name}.padding_mode", "circular" if scale < 2 else "replicate")


# Each case: the family, the patch, and whether every block stays whole.
CASES = {
    "attention output": (NARROW_UNET, output_patch, False),
    "attention input": (NARROW_UNET, input_patch, False),
    "attention override": (NARROW_UNET, override, True),
    "attention override in Flux": (FLUX, override, True),
    "forward of a layer": (NARROW_UNET, patched_forward(f"{MIDDLE}.attn1.to_v"), False),
    "forward of a convolution": (NARROW_UNET, patched_forward("diffusion_model.input_blocks.2.0.op"), False),
    "forward of a child": (NARROW_UNET, patched_forward(f"{MIDDLE}.attn1"), False),
    "forward of a block": (NARROW_UNET, patched_forward("diffusion_model.middle_block.1"), False),
    "replaced block": (FLUX, replaced_block, True),
}


def patched(model, patch, scale):
    patch(model := model.clone(), scale)
    return model


@pytest.mark.parametrize("name", CASES)
def test_the_patch_runs_on_every_call_and_its_strength_builds_nothing(name):
    family, patch, stays_whole = CASES[name]
    model = make_model(family)
    plain = all_compiled(model)
    first, second = (same_picture(patched(model, patch, scale)) for scale in (1.5, 3.0))
    assert_differs(first.result, plain)
    assert_differs(second.result, first.result)
    assert second["builds"] == 0
    assert (second["eager_calls"] == 0) == stays_whole, second.fallbacks
    assert torch.equal(all_compiled(model, builds=0), plain)


@pytest.mark.parametrize("backend", ["aoti", "inductor"])
def test_native_code_calls_out_to_an_override(backend):
    model = make_model(FAMILIES["Wan"])
    first = all_compiled(patched(model, override, 1.5), backend)
    assert_differs(all_compiled(patched(model, override, 3.0), backend, builds=0, size=(10, 14)).mean(), first.mean())
    assert_differs(first, sample(model))


def test_a_flipped_attribute():
    model = make_model(NARROW_UNET)
    plain = all_compiled(model)
    assert_differs(all_compiled(patched(model, circular_padding, 1)), plain)
    assert torch.equal(all_compiled(model, builds=0), plain)


def test_a_hook_on_a_child_splits_only_its_block():
    model = make_model(NARROW_UNET)
    plain = sample(model)
    model.get_model_object(f"{MIDDLE}.ff").register_forward_hook(lambda module, args, out: out * 3)
    moved = same_picture(model)
    assert_differs(moved.result, plain)
    assert "middle_block.1 " in moved.fallbacks and "input_blocks" not in moved.fallbacks


def wraps_until_the_end(network, kept):
    for module in () if kept else (network, network.blocks[0]):
        kept.append(module.forward)
        module.forward = lambda *args, original=kept[-1], **kwargs: original(*args, **kwargs) * 1.3


def inspects(network, kept):
    block = network.blocks[0]
    assert "context" in inspect.signature(block.forward).parameters and "forward" not in vars(block)
    assert block.forward.__func__ is type(block).forward


def copies(network, kept):
    if not kept:
        kept.append(twin := copy.copy(network.blocks[0]))
        twin._modules = twin._modules | {"ffn": torch.nn.Identity()}
        network.blocks.append(twin)


@pytest.mark.parametrize("meddle", [wraps_until_the_end, inspects, copies])
def test_a_wrapper_that_meddles_with_blocks_within_a_step(meddle):
    def meddled(model):
        def wrapper(executor, *args, **kwargs):
            meddle(executor.class_obj, kept)
            return executor(*args, **kwargs)

        kept = []
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, wrapper)
        return model

    theirs, ours, plain = (make_model(FAMILIES["Wan"]) for _ in range(3))
    moved = same_picture(meddled(theirs), compiled=quickstep(meddled(ours)), steps=3)
    if meddle is not inspects:
        assert_differs(moved.result, sample(plain, steps=3))


def test_gligen():
    model = make_model(NARROW_UNET)
    widths = [m.in_channels for m in model.model.modules() if isinstance(m, attention.SpatialTransformer)]
    fusers = [comfy.gligen.GatedSelfAttentionDense(width, 768, 8, width // 8) for width in widths]
    gligen = comfy.gligen.Gligen(fusers, comfy.gligen.PositionNet(768, 768), 768)
    gligen.load_state_dict(seeded_weights(gligen.state_dict().items(), 1))
    boxes = [(torch.randn(1, 768), 4, 4, 1, 1)]
    patcher = type(model)(gligen, model.load_device, model.offload_device)
    assert_differs(same_picture(model, gligen=("position", patcher, boxes)).result, sample(model))


@pytest.mark.parametrize("target", ["class", "global"])
def test_a_monkey_patch_with_hidden_state_is_never_frozen(target, monkeypatch):
    model, state = make_model(NARROW_UNET), torch.nn.Module()
    all_compiled(model)
    owner, name = (attention.CrossAttention, "forward") if target == "class" else (attention, "optimized_attention")
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs) * state.scale)
    results = []
    for state.scale in (1.5, 3.0):
        results.append(same_picture(model).result)
    assert_differs(*results)


def test_most_work_stays_compiled_under_an_adapter_on_every_cross_attention(monkeypatch):
    """Counts the operations of the full SD1.5 layout, at a fifth of its width."""
    family = type(NARROW_UNET)(
        "SD15", NARROW_UNET.config | UNETS["sd15"] | {"model_channels": 64, "context_dim": 160}, 160
    )
    model = make_model(family)
    settings = {"size": (32, 32), "tokens": 77, "steps": 1, "cfg": 1.0}
    weak, strong = (same_picture(SigmaAttention.run(model, strength)[0], **settings) for strength in (0.5, 2.0))
    assert_differs(weak.result, strong.result)
    assert strong["builds"] == 0

    adapted = SigmaAttention.run(model, 1.0)[0]
    with Flops() as whole:
        sample(adapted, **settings)
    monkeypatch.setattr(Plan, "execute", uncounted(Plan.execute))
    monkeypatch.setattr(Trial, "eager", uncounted(Trial.eager))
    with Flops() as left_over:
        sample(quickstep(adapted), **settings)
    share = 1 - left_over.total / whole.total
    print(f"{share:.1%} of the work ran compiled")
    assert 0.8 <= share < 1


ACTIONS = st.fixed_dictionaries(
    {
        "checkpoint": st.integers(0, 1),
        "lora": st.none() | st.tuples(st.integers(0, 1), st.sampled_from([0.5, 1.0])),
        "patches": st.lists(st.sampled_from([output_patch, input_patch, override, circular_padding]), max_size=2),
        "scale": st.sampled_from([1.5, 1.7]),
        "node_first": st.booleans(),
        "unload": st.booleans(),
        "size": st.sampled_from([(8, 8), (9, 12), (4, 16)]),
        "batch": st.integers(1, 2),
        "cfg": st.sampled_from([1.0, 3.0]),
    }
)


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(st.lists(ACTIONS, min_size=3, max_size=5))
def test_no_sequence_of_changes_differs_from_eager(actions):
    # The node's models never run without it, so anything stale stays stale.
    ours, theirs = ([make_model(NARROW_UNET, seed) for seed in (0, 1)] for _ in range(2))
    for action in actions:

        def change(model, action=action):
            model = with_lora(model, *action["lora"]) if action["lora"] else model
            for patch in action["patches"]:
                model = patched(model, patch, action["scale"])
            return model

        model = ours[action["checkpoint"]]
        compiled = change(quickstep(model)) if action["node_first"] else quickstep(change(model))
        run = {name: action[name] for name in ("size", "batch", "cfg")}
        same_picture(change(theirs[action["checkpoint"]]), compiled=compiled, steps=1, **run)
        if action["unload"]:
            comfy.model_management.unload_all_models()
