"""The node on a real server, compared with the same workflow without it."""

import shutil

import numpy
import pytest
import torch
from PIL import Image

from harness import seeded
from harness.server import Server, distance
from harness.workflows import Node, load_unet, quickstep, sample, seeded_prompt
from support import swept

TOLERANCE = 1e-3
MODEL = "sd15-tiny"
BACKENDS = ["aoti", swept("inductor"), "torchscript"]


def unet(seed=0):
    return load_unet(seeded.unet_file(MODEL, seed))


def lora(model, strength=1.0, seed=0):
    return Node(
        "LoraLoaderModelOnly", model=model, lora_name=seeded.lora_file(MODEL, seed).name, strength_model=strength
    )


def controlled(strength, compiled=lambda control: control):
    node = Node(
        "ControlNetApplyAdvanced",
        positive=seeded_prompt(1),
        negative=seeded_prompt(2),
        control_net=compiled(Node("ControlNetLoader", control_net_name=seeded.controlnet_file(MODEL).name)),
        image=Node("EmptyImage", width=128, height=128, batch_size=1, color=0x80C040),
        strength=strength,
        start_percent=0.0,
        end_percent=0.4,
    )
    return node[0], node[1]


# Each case takes the function that adds our node, or does nothing. These must all run on the first run's builds.
SAME_BUILDS = {
    "batch 2 after batch 1": lambda q: sample(q(unet())),
    "lora before": lambda q: sample(q(lora(unet()))),
    "lora after": lambda q: sample(lora(q(unet()))),
    "lora at half strength": lambda q: sample(lora(q(unet()), 0.5)),
    "another lora": lambda q: sample(lora(q(unet()), seed=1)),
    "lora removed": lambda q: sample(q(unet())),
    "another checkpoint": lambda q: sample(q(unet(seed=1))),
    "136x120": lambda q: sample(q(unet()), size=(136, 120)),
    "batch 3": lambda q: sample(q(unet()), batch=3),
    "154 tokens": lambda q: sample(q(unet()), prompts=(seeded_prompt(1, tokens=154), seeded_prompt(2))),
    "cfg 1": lambda q: sample(q(unet()), cfg=1.0),
    "controlnet": lambda q: sample(q(unet()), prompts=controlled(1.0)),
    "controlnet at half strength": lambda q: sample(q(unet()), prompts=controlled(0.5)),
    "function wrapper before": lambda q: sample(q(Node("FunctionWrapper", model=unet()))),
    "function wrapper after": lambda q: sample(Node("FunctionWrapper", model=q(unet()))),
}
PATCHED_BLOCKS = {
    "pag": lambda q: sample(Node("PerturbedAttentionGuidance", model=q(unet()), scale=3.0)),
    "attention that reads sigma": lambda q: sample(Node("SigmaAttention", model=q(unet()), strength=1.0)),
}
PLAIN = ("batch 2 after batch 1", "lora removed")


def without(model):
    return model


@pytest.fixture(scope="module")
def expected(tmp_path_factory, cache):
    """Every case's latent, from a server on which the node has never run."""
    with Server(tmp_path_factory.mktemp("eager"), cache) as server:
        latents = {name: server.latent(case(without)) for name, case in (SAME_BUILDS | PATCHED_BLOCKS).items()}
        assert server.status()["compiled_calls"] == 0
    return latents


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache, backend):
    """A server whose first run, and so every build, had batch 1."""
    with Server(tmp_path_factory.mktemp("server"), cache) as server:
        server.first_latent = server.latent(sample(quickstep(unet(), backend), cfg=1.0))
        yield server


def run(server, case, backend):
    before = server.status()
    latent = server.latent(case(lambda model: quickstep(model, backend)))
    after = server.status()
    return latent, {name: after[name] - before[name] for name in ("builds", "compiled_calls", "eager_calls")}


def assert_same_and_visible(name, latent, expected):
    assert distance(latent, expected[name]) < TOLERANCE
    if name not in PLAIN and latent.shape == expected[PLAIN[0]].shape:
        assert distance(latent, expected[PLAIN[0]]) > 20 * TOLERANCE


@pytest.mark.parametrize("name", SAME_BUILDS)
def test_same_picture_with_no_build(name, expected, server, backend):
    latent, moved = run(server, SAME_BUILDS[name], backend)
    assert_same_and_visible(name, latent, expected)
    assert moved["compiled_calls"] > 0
    assert (moved["builds"], moved["eager_calls"]) == (0, 0)


@pytest.mark.parametrize("name", PATCHED_BLOCKS)
@pytest.mark.slow_to_build
def test_patch_inside_a_block(name, expected, server, backend):
    latent, moved = run(server, PATCHED_BLOCKS[name], backend)
    assert_same_and_visible(name, latent, expected)
    assert moved["compiled_calls"] > moved["eager_calls"] > 0
    assert any("middle_block.1" in fallback["block"] for fallback in server.status()["fallbacks"])


@pytest.mark.slow_to_build
def test_freeu(server, backend):
    """FreeU acts on the wider levels, which the tiny model lacks."""

    def case(q):
        return sample(Node("FreeU", model=q(wide), b1=1.5, b2=1.6, s1=0.5, s2=0.2))

    wide = load_unet(seeded.unet_file("sd15-small"))
    eager = server.latent(case(without))
    latent, moved = run(server, case, backend)
    assert distance(latent, eager) < TOLERANCE < distance(eager, server.latent(sample(wide))) / 20
    assert moved["compiled_calls"] > 0 == moved["eager_calls"]


def test_controlnet_and_vae_nodes(server, backend):
    def picture(control, vae):
        before = server.status()
        latent = sample(unet(), size=(64, 64), prompts=controlled(1.0, control))
        decoded = Node("VAEDecode", samples=latent, vae=vae(Node("VAELoader", vae_name=seeded.vae_file().name)))
        (saved,) = server.run(Node("SaveImage", images=decoded, filename_prefix="picture"))["images"]
        assert server.status()["eager_calls"] == before["eager_calls"], server.status()["fallbacks"]
        pixels = numpy.asarray(Image.open(server.folder / "output" / saved["filename"]), dtype=float)
        return pixels, server.status()["compiled_calls"] - before["compiled_calls"]

    plain, _ = picture(without, without)
    for nodes in (
        (lambda c: Node("ApplyStableFastControlNet", control_net=c, enable_cuda_graph=True, backend=backend), without),
        (without, lambda vae: Node("ApplyStableFastVAE", vae=vae, backend=backend)),
    ):
        pixels, calls = picture(*nodes)
        assert calls > 0 and plain.std() > 10 and abs(pixels - plain).max() <= 1


def test_first_picture_equals_later_ones(server, backend):
    assert torch.equal(server.first_latent, run(server, SAME_BUILDS["cfg 1"], backend)[0])


def test_nothing_is_left_behind(expected, server, backend):
    run(server, SAME_BUILDS["lora after"], backend)
    for name in ("lora removed", "lora after", "pag"):
        latent, moved = run(server, lambda q, name=name: (SAME_BUILDS | PATCHED_BLOCKS)[name](without), backend)
        assert torch.equal(latent, expected[name])
        assert moved == {"builds": 0, "compiled_calls": 0, "eager_calls": 0}


def test_unloading_gives_memory_back(server, backend):
    def survivors(nonce):
        shown = server.run(Node("CountSurvivors", nonce=nonce, model=unet()))
        return shown["packed"][0], shown["watched"][0]

    server.run(Node("LoadNow", model=unet()))
    run(server, SAME_BUILDS["lora removed"], backend)
    server.latent(sample(unet()))  # now the loaded clone is one without the node
    packed, watched = survivors(0)
    assert watched > 0 and packed > 0

    server.post("/free", {"unload_models": True})
    server.run(Node("CountSurvivors", nonce=1, model=unet()))  # the server frees between prompts
    assert survivors(2) == (0, watched)

    run(server, SAME_BUILDS["lora removed"], backend)
    server.post("/free", {"free_memory": True})
    server.run(Node("CountSurvivors", nonce=3))
    assert server.run(Node("CountSurvivors", nonce=4)) == {"packed": [0], "watched": [0]}
    assert "memory leak" not in server.log


def test_restart_builds_nothing(expected, server, backend, cache, tmp_path):
    """The cache and the pack have moved, the home and temporary folders are new, and there is no compiler."""
    moved = tmp_path / "my módels 模型"
    shutil.copytree(cache, moved / "cache")
    env = {"HOME": str(moved), "TMPDIR": str(moved), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    env["CXX"] = str(tmp_path / "missing")
    with Server(tmp_path / "server", moved / "cache", env=env) as restarted:
        latent, counts = run(restarted, SAME_BUILDS["lora after"], backend)
        seconds = [restarted.last_seconds, restarted.status()["seconds"]]
    print(f"{backend}: the first run after a restart took {seconds}")
    assert distance(latent, expected["lora after"]) < TOLERANCE
    assert counts["compiled_calls"] > 0 == seconds[1]["export"]
    assert (counts["builds"], counts["eager_calls"]) == (0, 0)
