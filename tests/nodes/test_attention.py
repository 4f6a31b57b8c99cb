"""A compiled block attends as ComfyUI would have."""

import pytest
import torch
from comfy.cli_args import args
from comfy.ldm.modules import attention
from comfy.ldm.wan import model as wan
from host_support import all_compiled

from harness.families import FAMILIES, make_model
from quickstep.compilers.runtime.plan import Plan

pytestmark = pytest.mark.gpu


@pytest.fixture
def kernels(monkeypatch):
    """Collect the attention that compiled blocks do: "sdpa" in their graph, or the kernel that they call out to."""
    seen, call = set(), Plan.execute

    def watched(plan, *arguments):
        seen.update(site.name.rpartition(":")[2] for site in plan.trace.call_outs)
        seen.update("sdpa" for name, *_ in plan.trace.program.steps if "scaled_dot_product" in name)
        return call(plan, *arguments)

    monkeypatch.setattr(Plan, "execute", watched)
    return seen


@pytest.mark.parametrize(("flag", "kernel"), [("split", "attention_split"), ("quad", "attention_sub_quad")])
def test_a_kernel_that_was_chosen_to_save_memory_is_kept(flag, kernel, kernels, monkeypatch):
    monkeypatch.setattr(args, f"use_{flag}_cross_attention", True)
    monkeypatch.setattr(wan, "optimized_attention", getattr(attention, kernel))
    all_compiled(make_model(FAMILIES["Wan"]))
    assert kernels == {kernel}


def test_an_upcast_to_fp32_is_honoured(kernels, monkeypatch):
    monkeypatch.setattr(attention, "FORCE_UPCAST_ATTENTION_DTYPE", {torch.float16: torch.float32})
    monkeypatch.setattr(wan, "optimized_attention", attention.attention_sub_quad)
    all_compiled(make_model(FAMILIES["Wan"], dtype=torch.float16))
    assert kernels == {"attention_sub_quad"}


@pytest.mark.parametrize("kernel", ["attention_sub_quad", "attention_split"])
def test_a_boolean_mask_reaches_the_kernel_that_reads_it_in_its_own_way(kernel, kernels, monkeypatch):
    def masked(q, k, *args, **kwargs):
        mask = (torch.arange(k.shape[1], device=k.device) % 2 == 0).expand(q.shape[1], -1)
        return getattr(attention, kernel)(q, k, *args, mask=mask, **kwargs)

    monkeypatch.setattr(wan, "optimized_attention", masked)
    all_compiled(make_model(FAMILIES["Wan"]))
    assert kernels == {kernel}


def test_the_default_kernel_is_part_of_the_graph(kernels):
    all_compiled(make_model(FAMILIES["Wan"]))
    assert kernels == {"sdpa"}
