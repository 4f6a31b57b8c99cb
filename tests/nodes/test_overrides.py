"""Another node's attention runs inside a compiled block: once, with no copies, and on the state that eager shows it."""

import pytest
import torch
from comfy.ldm.modules import attention
from comfy.ldm.wan import model as wan
from host_support import all_compiled, assert_close, assert_differs, quickstep, same_picture

from harness.families import FAMILIES, NARROW_UNET, make_model, sample
from quickstep.compilers.blocks import callouts
from quickstep.compilers.blocks.host import Host
from quickstep.nodes.comfy.options import ComfyOptions
from support import Compiled, counting, needs_recent, swept

WAN = FAMILIES["Wan"]


def overridden(model, override):
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return model


def with_blocks(kind):
    model = make_model(WAN)
    for block in model.model.diffusion_model.blocks:
        block.__class__ = kind
    return model


class Labelling(wan.WanAttentionBlock):
    def forward(self, x, e, freqs, context, transformer_options={}, **kwargs):  # noqa: B006
        transformer_options["part"] = "self"
        x = x + self.self_attn(x, freqs, transformer_options=transformer_options)
        transformer_options["part"] = "cross"
        return x + self.cross_attn(x, context, transformer_options=transformer_options)


def test_an_override_sees_each_option_as_it_is_at_that_point():
    def override(kernel, *args, **kwargs):
        return kernel(*args, **kwargs) * (3 if kwargs["transformer_options"]["part"] == "self" else 1)

    plain = sample(with_blocks(Labelling))
    assert_differs(all_compiled(overridden(with_blocks(Labelling), override)), plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_override_counts_in_an_option_that_the_block_has_set(dtype):
    """With another type of result, the compiled block can't go on after the override has run."""

    class Resetting(wan.WanAttentionBlock):
        def forward(self, x, e, freqs, context, transformer_options={}, **kwargs):  # noqa: B006
            transformer_options["number"] = 0
            for _ in range(2):
                x = x + wan.optimized_attention(x, x, x, 2, transformer_options=transformer_options).float()
            return x

    def override(kernel, *args, transformer_options, **kwargs):
        transformer_options["number"] += 1
        numbers.append(transformer_options["number"])
        return kernel(*args, **kwargs).to(dtype) * len(numbers)

    model, runs = overridden(with_blocks(Resetting), override), []
    for patcher in (model, quickstep(model)):
        numbers = []
        with counting() as moved:
            runs.append((sample(patcher), numbers))
    assert_close(runs[0][0], runs[1][0])
    assert len(runs[0][1]) == len(numbers) and (moved["eager_calls"] == 0) == (dtype == torch.float32)
    assert numbers == runs[0][1] or dtype != torch.float32


STATE = {}


class Listening(wan.WanAttentionBlock):
    def forward(self, x, e, freqs, context, transformer_options={}, **kwargs):  # noqa: B006
        x = x + self.self_attn(x, freqs, transformer_options=transformer_options)
        return x + self.ffn(x) * self.listen(transformer_options)


@pytest.mark.parametrize("place", ["an option", "a global", "a captured variable"])
def test_a_block_reads_what_an_override_has_just_left(place):
    def override(kernel, *args, **kwargs):
        nonlocal gain
        gain = STATE["gain"] = kwargs["transformer_options"]["gain"] = gain % 3 + 1
        return kernel(*args, **kwargs)

    listen = {
        "an option": lambda self, options: options.get("gain", 1),
        "a global": lambda self, options: STATE["gain"],
        "a captured variable": lambda self, options: gain,
    }[place]
    model, results = overridden(with_blocks(type("Variant", (Listening,), {"listen": listen})), override), []
    for patcher in (model, quickstep(model)):
        gain = STATE["gain"] = 1
        with counting() as moved:
            results.append(sample(patcher))
    assert_close(*results)
    assert moved["compiled_calls"] > 0 and "after an attention override has run" in moved.fallbacks


def test_a_block_gives_an_override_other_options():
    class Adding(wan.WanAttentionBlock):
        def forward(self, x, e, freqs, context, transformer_options={}, **kwargs):  # noqa: B006
            return x + self.self_attn(x, freqs, transformer_options={**transformer_options, "gain": 3})

    def override(kernel, *args, **kwargs):
        return kernel(*args, **kwargs) * kwargs["transformer_options"].get("gain", 1)

    assert_differs(same_picture(overridden(with_blocks(Adding), override)).result, sample(with_blocks(Adding)))


@pytest.mark.parametrize("backend", ["torchscript", "aoti", swept("inductor")])
def test_an_override_runs_once_gets_no_copies_and_owns_what_it_keeps(backend, monkeypatch):
    def override(kernel, q, k, v, *args, **kwargs):
        kept.append([q, k, v, kernel(q, k, v, *args, **kwargs)])
        return kept[-1][-1]

    monkeypatch.setattr(callouts, "_own_copy", None)
    model, runs = overridden(make_model(WAN), override), []
    for patcher in (model, *[quickstep(model, backend)] * 2):
        runs.append(kept := [])
        with counting() as moved:
            sample(patcher)
    assert moved["compiled_calls"] > 0 == moved["eager_calls"] and moved["comparisons"] == 2, moved.fallbacks
    for run in runs[1:]:
        for ours, theirs in zip(run, runs[0], strict=True):
            list(map(assert_close, ours, theirs))


def test_an_override_sees_the_position_of_each_layer_in_a_unet():
    def override(kernel, *args, **kwargs):
        seen.append(tuple(kwargs["transformer_options"][name] for name in ("block", "block_index")))
        return kernel(*args, **kwargs)

    model, seen = overridden(make_model(NARROW_UNET), override), []
    all_compiled(model, steps=1)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


@needs_recent
def test_comfyuis_own_choice_of_a_kernel_is_no_patch():
    """So a pack's block stays whole, though it reads its state after the attention."""
    model = with_blocks(type("Variant", (Listening,), {"listen": lambda self, options: self.dim / 100}))
    model.set_model_optimized_attention(attention.attention_split)
    all_compiled(model)


class Asking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)

    def forward(self, x, transformer_options):
        return self.linear(x) * (3 if transformer_options else 1)


class Passing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Asking()])

    def forward(self, x, options):
        return self.blocks[0](x, options)


@pytest.mark.quick
@pytest.mark.parametrize("first", [{}, {"any": 1}])
def test_options_that_are_empty_are_false(first, interpreter):
    model, x = Compiled(Passing(), host=Host(options=ComfyOptions())), torch.randn(2, 8)
    for options in (first, {"any": 1}, {}):
        moved = model.check(x, options)
        assert moved["compiled_calls"] == bool(options) and "differs" not in moved.fallbacks
