"""The VAEs of today's families."""

import pytest
import torch
from host_support import ON_GPU, QUICK_BACKEND, assert_close

from harness.vaes import VAES, make_vae, seeded_latent, seeded_pixels
from quickstep.compilers.devices import Cpu
from quickstep.compilers.passes.tuning import ChannelsLastTuner
from quickstep.compilers.runtime import plan
from quickstep.nodes import ApplyStableFastVAE
from support import counting, swept

CASES = [name if name in ("Wan", "HunyuanVideo 1.5", "LTX-2") else swept(name) for name in VAES]


@torch.inference_mode()
def compare(vae, method, *args, backend=QUICK_BACKEND, builds=None, **kwargs):
    torch.manual_seed(0)
    with counting() as moved:
        actual = getattr(ApplyStableFastVAE().apply(vae, backend)[0], method)(*args, **kwargs)
    torch.manual_seed(0)
    assert_close(actual, getattr(vae, method)(*args, **kwargs))
    assert moved["compiled_calls"] > 0 == moved["eager_calls"], moved.fallbacks
    assert builds in (None, moved["builds"])
    return moved


@pytest.fixture
def as_on_a_card(interpreter, monkeypatch):
    monkeypatch.setattr(Cpu, "tuner", ChannelsLastTuner)
    monkeypatch.setattr("quickstep.compilers.blocks.host.HostBlocks.allows_own_operators", False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_whole_and_tiled(name):
    vae = make_vae(name)
    *frames, height, width = vae.small_size
    compare(vae, "decode", seeded_latent(vae))
    compare(vae, "decode", seeded_latent(vae, (*frames, height + 2, width + 3), seed=1), builds=0)
    tiles = {"tile_x": 4, "tile_y": 4, "overlap": 1} | ({"tile_t": 8, "overlap_t": 1} if vae.latent_dim == 3 else {})
    compare(vae, "decode_tiled", seeded_latent(vae, (*frames, 6, 6)), **tiles)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in VAES if len(VAES[name].size) == 3 and VAES[name].size[0] > 1])
def test_longer_videos_and_encoding(name):
    vae = make_vae(name)
    frames, *area = vae.small_size
    compare(vae, "decode", seeded_latent(vae, (frames + 5, *area)))
    compare(vae, "decode", seeded_latent(vae, (frames + 10, *area)), builds=0)
    compare(vae, "encode", seeded_pixels(vae))


@pytest.mark.skipif(ON_GPU, reason="it makes the CPU's passes those of a card")
@pytest.mark.usefixtures("as_on_a_card")
@pytest.mark.parametrize("name", CASES)
def test_activations_stay_channels_last(name, monkeypatch):
    vae, dense, turned = make_vae(name), plan._dense, []

    def noting(tensor, layout=torch.contiguous_format):
        if layout != torch.contiguous_format:
            turned.append(tensor.stride(1) != 1)
        return dense(tensor, layout)

    compare(vae, "decode", latent := seeded_latent(vae), backend="interpreter")
    monkeypatch.setattr(plan, "_dense", noting)
    compare(vae, "decode", latent, backend="interpreter")
    # Only the first block, and the one after attention, get their inputs from code that is not ours.
    assert name == "MiniMax H3" or sum(turned) < len(turned) / 5


@pytest.mark.usefixtures("as_on_a_card")
def test_a_hook_gets_the_layout_that_it_always_got():
    vae, seen = make_vae("Flux 2"), []
    vae.first_stage_model.decoder.mid.block_1.register_forward_hook(lambda *call: seen.append(call[2].is_contiguous()))
    compare(vae, "decode", seeded_latent(vae), backend="interpreter")
    assert seen == [True, True]


@pytest.mark.parametrize("is_hooked", [False, True])
def test_builds_run_side_by_side_unless_a_patch_would_run_twice(is_hooked, interpreter, monkeypatch):
    vae, calls = make_vae("Flux 2"), []
    network, decode = vae.first_stage_model, type(vae.first_stage_model).decode

    monkeypatch.setattr(interpreter, "uses_worker", True)
    monkeypatch.setattr(
        "quickstep.compilers.building.packages.Packages._in_worker", lambda _, backend, job, *rest: backend.build(job)
    )
    monkeypatch.setattr(type(network), "decode", lambda *args: calls.append(torch.rand(())) or decode(*args))
    if is_hooked:
        network.decoder.conv_in.register_forward_hook(lambda *_: None)
    assert compare(vae, "decode", seeded_latent(vae), backend="interpreter")["builds"] > 1
    assert len(calls) == (2 if is_hooked else 3) and len(set(map(float, calls))) == 1
    compare(vae, "decode", seeded_latent(vae), backend="interpreter", builds=0)
    assert len(calls) == (4 if is_hooked else 5)
