"""The nodes for the rest of the picture."""

import gc
import weakref

import comfy.controlnet
import comfy.model_management
import comfy.sd
import pytest
import torch
from host_support import QUICK_BACKEND, TOLERANCE, assert_differs, quickstep, same_decoding
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from stand_in import StandInDriver

from harness import seeded
from harness.families import FAMILIES, make_model, sample
from harness.server import distance
from quickstep.compilers.devices import Cpu
from quickstep.compilers.passes.cpu import group_moments
from quickstep.nodes import ApplyStableFastControlNet, ApplyStableFastVAE
from quickstep.nodes.comfy.memory import state_of_model
from support import counting, swept


@pytest.mark.parametrize("backend", ["torchscript", swept("aoti")])
def test_a_picture_whole_and_tiled(backend):
    vae = comfy.sd.VAE(seeded.vae_weights())
    same_decoding(vae, "decode", torch.randn(1, 4, 8, 8), backend=backend)
    same_decoding(vae, "decode", torch.randn(2, 4, 5, 7), backend=backend, builds=0)
    same_decoding(
        vae, "decode_tiled", torch.randn(1, 4, 9, 6), tile_x=6, tile_y=6, overlap=2, backend=backend, builds=0
    )


def test_encoding():
    vae = comfy.sd.VAE(seeded.vae_weights())
    vae.first_stage_model.regularization.sample = False
    same_decoding(vae, "encode", torch.rand(1, 64, 48, 3))
    same_decoding(vae, "encode_tiled", torch.rand(1, 64, 96, 3), tile_x=64, tile_y=64, overlap=16, builds=0)


def test_a_video_keeps_its_cache_of_earlier_frames():
    vae = comfy.sd.VAE(seeded.wan_vae_weights(width=8))
    same_decoding(vae, "decode", torch.randn(1, 16, 5, 4, 4))
    same_decoding(vae, "decode", torch.randn(1, 16, 7, 3, 5), builds=0)
    same_decoding(
        vae, "decode_tiled", torch.randn(1, 16, 5, 6, 6), tile_x=4, tile_y=4, overlap=2, tile_t=5, overlap_t=1
    )
    same_decoding(vae, "encode", torch.rand(9, 32, 32, 3))


def test_a_vae_is_freed():
    vae = comfy.sd.VAE(seeded.wan_vae_weights(width=8))
    same_decoding(vae, "decode", torch.randn(1, 16, 3, 4, 4))
    network = weakref.ref(vae.first_stage_model)
    del vae
    gc.collect()
    assert network() is None


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_two_controlnets_run_on_the_unets_builds(cuda_graph, monkeypatch):
    monkeypatch.setattr(Cpu, "graph_driver", StandInDriver)
    model = make_model(FAMILIES["SD1.5"])
    plain = sample(quickstep(model), steps=4)
    stock = comfy.controlnet.load_controlnet(str(seeded.controlnet_file("sd15-tiny")))
    ours = ApplyStableFastControlNet().apply(stock, cuda_graph, QUICK_BACKEND)[0]
    hints = torch.rand(2, 1, 3, 64, 64)

    def run(control, strength):
        first = control.copy().set_cond_hint(hints[0], strength, (0.0, 0.6))
        return sample(
            model, steps=4, control=control.copy().set_cond_hint(hints[1], 0.3).set_previous_controlnet(first)
        )

    results = [plain]
    for strength in (1.0, 0.4):
        with counting() as idle:
            expected = run(stock, strength)
        with counting() as moved:
            results.append(run(ours, strength))
        assert distance(results[-1], expected) < TOLERANCE
        assert_differs(*results[-2:])
        assert moved["compiled_calls"] > 0 == moved["eager_calls"] == idle["compiled_calls"], moved.fallbacks
        assert (moved["builds"], moved["replays"] > 0) == (0, cuda_graph), moved.notes


def test_a_controlnet_keeps_its_class_and_a_cancelled_run_holds_no_copies():
    model = make_model(FAMILIES["SD1.5"])
    stock = comfy.controlnet.load_controlnet(str(seeded.controlnet_file("sd15-tiny")))
    ours = (
        ApplyStableFastControlNet().apply(stock, False, QUICK_BACKEND)[0].copy().set_cond_hint(torch.rand(1, 3, 64, 64))
    )
    assert type(ours) is type(stock)

    def cancel(apply, call):
        raise comfy.model_management.InterruptProcessingException

    model.set_model_unet_function_wrapper(cancel)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample(model, control=ours)
    kept = state_of_model(ours.control_model).prepacked._copies.values()
    copies = [weakref.ref(copy.tensor) for layer in kept for copy in layer.values()]
    comfy.model_management.unload_all_models()
    gc.collect()
    assert copies and not any(copy() is not None for copy in copies)


def test_a_check_that_is_short_of_memory_does_not_make_a_decode_tiled(interpreter):
    def short(outputs):
        raise torch.OutOfMemoryError

    interpreter.spoil, vae, latent = short, comfy.sd.VAE(seeded.vae_weights()), torch.randn(1, 4, 4, 4)
    vae.decode_tiled_ = None
    with torch.inference_mode(), counting() as moved:
        assert torch.equal(ApplyStableFastVAE().apply(vae, "interpreter")[0].decode(latent), vae.decode(latent))
    assert "emory" in moved.fallbacks


@pytest.mark.quick
def test_moments_of_a_large_flat_picture():
    x = (3.3 + 0.01 * torch.randn(1, 1021, 1024, 16)).permute(0, 3, 1, 2)
    variance, mean = torch.var_mean(x.double().reshape(4, -1), 1, correction=0)
    actual = group_moments(x, 4)
    assert distance(actual[0][0, ::4], mean) < 1e-5 and distance(actual[1][0, ::4], variance) < 1e-3


@pytest.mark.compiler
def test_trained_weights_decode_a_picture_to_within_one_level():
    file = hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
    vae = comfy.sd.VAE(load_file(file))
    rows, columns = torch.meshgrid(*[torch.linspace(-1, 1, 128)] * 2, indexing="ij")
    picture = torch.stack([(rows.hypot(columns) < 0.6).float(), (rows + 1) / 2, (columns * 9).sin() / 2 + 0.5], -1)[
        None
    ]
    with torch.inference_mode():
        expected = vae.decode(latent := vae.encode(picture))
        with counting() as moved:
            actual = ApplyStableFastVAE().apply(vae, "aoti")[0].decode(latent)
    print(f"The largest difference is {(actual - expected).abs().max() * 255:.4f} of a level.")
    assert (expected - picture).abs().mean() < 0.03 and (actual - expected).abs().max() < 1 / 255
    assert moved["compiled_calls"] > 0 == moved["eager_calls"], moved.fallbacks
