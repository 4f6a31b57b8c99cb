"""Activations stay channels-last from block to block. A CPU runs a card's passes here, so results can be compared."""

import gc
import weakref

import comfy.model_management
import pytest
import torch
from comfy.ldm.modules.attention import SpatialTransformer
from comfy.ldm.modules.diffusionmodules import openaimodel
from host_support import all_compiled, assert_differs, same_decoding

from harness.families import FAMILIES, NARROW_UNET, make_model, sample
from harness.vaes import VAES, make_vae, seeded_latent
from quickstep.compilers.blocks.host import HostBlocks
from quickstep.compilers.devices import Cpu
from quickstep.compilers.passes.device_pass import ChannelsLastPass
from quickstep.compilers.runtime import plan
from quickstep.compilers.runtime.backlog import BACKLOG
from quickstep.nodes import ApplyStableFastUnet
from support import case, swept

BACKEND = "interpreter"


@pytest.fixture(autouse=True)
def turned(interpreter, monkeypatch):
    """For each input that a package takes channels-last, whether it came in another layout."""
    dense, seen = plan.dense, []

    def noting(tensor, layout=torch.contiguous_format):
        if layout != torch.contiguous_format:
            seen.append(tensor.stride(1) != 1)
        return dense(tensor, layout)

    monkeypatch.setattr(Cpu, "device_pass", ChannelsLastPass)
    monkeypatch.setattr(HostBlocks, "allows_own_operators", False)
    monkeypatch.setattr(plan, "dense", noting)
    return seen


def test_work_in_the_background_keeps_no_patch_of_a_unet_alive():
    model = make_model(NARROW_UNET)
    model.set_model_output_block_patch(lambda h, skip, options, held=model.model: (h, skip))
    network = weakref.ref(model.model.diffusion_model)
    with BACKLOG.busy():
        sample(ApplyStableFastUnet().apply(model, False, "interpreter", None, True)[0])
        assert BACKLOG.size
        comfy.model_management.unload_all_models()
        del model
        for _ in range(2):
            gc.collect()
        assert network() is None and not BACKLOG.size


def convolutional_vaes():
    for name, vae in VAES.items():
        if name != "MiniMax H3":  # whose decoder is a transformer
            yield case(name, is_swept=name not in ("Wan", "LTX-2"), is_available=vae.is_available)


@pytest.mark.parametrize("name", list(convolutional_vaes()))
def test_a_vae(name, turned):
    vae = make_vae(name)
    frames, *area = (1, *vae.small_size)[-3:]
    latent = seeded_latent(vae, (8 * frames + 1 if frames > 2 else frames, *area))
    for _ in range(2):  # the first run also checks
        turned.clear()
        same_decoding(vae, "decode", latent, backend=BACKEND)
    # Only the first block, the one after attention, and a video's first frames come from code that is not ours.
    assert sum(turned) < len(turned) / 5


@pytest.mark.parametrize("path", ["mid.block_2", "norm_out"])
def test_a_hook_in_a_vae_gets_the_usual_layout(path):
    vae, seen = make_vae("Flux 2"), []
    hooked = vae.first_stage_model.decoder.get_submodule(path)
    hooked.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].is_contiguous()))
    same_decoding(vae, "decode", seeded_latent(vae), backend=BACKEND)
    assert seen == [True, True]


@pytest.mark.parametrize("family", ["SDXL", swept("SD1.5")])
def test_a_unet_and_a_patch_between_its_blocks(family, turned):
    model = make_model(FAMILIES[family])
    for _ in range(2):
        turned.clear()
        plain = all_compiled(model, BACKEND, steps=1)
    assert turned and not any(turned)
    model.set_model_output_block_patch(lambda h, skip, options: ((h.view(len(h), -1) * 1.5).view(h.shape), skip))
    assert_differs(all_compiled(model, BACKEND, builds=0, steps=1), plain)


def test_a_replaced_function_between_a_unets_blocks_gets_the_usual_layout(monkeypatch):
    model = make_model(FAMILIES["SDXL"])
    plain = all_compiled(model, BACKEND, steps=1)
    monkeypatch.setattr(
        openaimodel, "apply_control", lambda h, *_: h if h is None else (h.view(-1) * 1.5).view(h.shape)
    )
    assert_differs(all_compiled(model, BACKEND, steps=1), plain)


def test_a_replaced_forward_of_the_transformer_still_runs(monkeypatch):
    model, forward = make_model(FAMILIES["SDXL"]), SpatialTransformer.forward
    plain = all_compiled(model, BACKEND, steps=1)
    monkeypatch.setattr(SpatialTransformer, "forward", lambda *args: forward(*args) * 1.5)
    assert_differs(all_compiled(model, BACKEND, steps=1), plain)
