"""The VAEs of today's families."""

import pytest
import torch
from host_support import ON_GPU, same_decoding

from harness.vaes import VAES, make_vae, seeded_latent, seeded_pixels
from quickstep.nodes import ApplyStableFastVAE
from support import case

IN_CI = ("LTX-2",) if ON_GPU else ("Wan", "HunyuanVideo 1.5", "LTX-2")  # a card has Wan's in the afternoon's work
CASES = {name: case(name, is_swept=name not in IN_CI, is_available=vae.is_available) for name, vae in VAES.items()}


@pytest.mark.gpu
@pytest.mark.parametrize("name", list(CASES.values()))
def test_whole_and_tiled(name):
    vae = make_vae(name)
    *frames, height, width = vae.small_size
    same_decoding(vae, "decode", seeded_latent(vae))
    same_decoding(vae, "decode", seeded_latent(vae, (*frames, height + 2, width + 3), seed=1), builds=0)
    tiles = {"tile_x": 4, "tile_y": 4, "overlap": 1} | ({"tile_t": 8, "overlap_t": 1} if vae.latent_dim == 3 else {})
    same_decoding(vae, "decode_tiled", seeded_latent(vae, (*frames, 6, 6)), **tiles)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [CASES[name] for name, vae in VAES.items() if len(vae.size) == 3 and vae.size[0] > 1])
def test_longer_videos_and_encoding(name):
    vae = make_vae(name)
    frames, *area = vae.small_size
    same_decoding(vae, "decode", seeded_latent(vae, (frames + 5, *area)))
    same_decoding(vae, "decode", seeded_latent(vae, (frames + 10, *area)), builds=0)
    same_decoding(vae, "encode", seeded_pixels(vae))


@pytest.mark.parametrize("name", [CASES[name] for name, vae in VAES.items() if len(vae.size) == 3 and vae.size[0] > 1])
def test_videos_of_all_lengths_take_at_most_ten_builds(name, interpreter):
    vae = make_vae(name)
    frames, *area = vae.small_size
    decodes = [
        same_decoding(vae, "decode", seeded_latent(vae, (frames + more, *area)), backend="interpreter")
        for more in (1, 2, 17)
    ]
    assert 0 < sum(moved["builds"] for moved in decodes) <= 10
    assert decodes[-1]["eager_calls"] < decodes[-1]["compiled_calls"] / 4


@pytest.mark.parametrize("patch", [None, "a hook", "a method"])
def test_builds_run_side_by_side_unless_a_patch_would_run_twice(patch, interpreter, monkeypatch):
    vae, calls = make_vae("Flux 2"), []
    network, decode = vae.first_stage_model, type(vae.first_stage_model).decode

    monkeypatch.setattr(interpreter, "uses_worker", True)
    monkeypatch.setattr(
        "quickstep.compilers.building.packages.Packages._in_worker", lambda _, backend, job, *rest: backend.build(job)
    )
    monkeypatch.setattr(type(network), "decode", lambda *args: calls.append(torch.rand(())) or decode(*args))
    if patch == "a hook":
        network.decoder.conv_in.register_forward_hook(lambda *_: None)
    elif patch == "a method":
        ApplyStableFastVAE().apply(vae)  # a patch that comes after the node's first use counts too
        stock = type(vae).decode
        monkeypatch.setattr(type(vae), "decode", lambda self, x: stock(self, 2 * x))
    assert same_decoding(vae, "decode", seeded_latent(vae), backend="interpreter")["builds"] > 1
    assert len(calls) == (2 if patch else 3) and len(set(map(float, calls))) == 1
    same_decoding(vae, "decode", seeded_latent(vae), backend="interpreter", builds=0)
    assert len(calls) == (4 if patch else 5)
