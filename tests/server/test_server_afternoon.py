"""An afternoon's work through a real server on a card, which must give plain ComfyUI's pictures on that card."""

import contextlib
import functools
import itertools
import re
import shutil
from dataclasses import replace

import pytest
from host_support import ON_GPU

import soft_gpu
from harness import seeded
from harness.afternoon import MODELS, OFFLOADED, UNET, Job, work_through
from harness.guest_work import ON, free
from harness.server import Server, distance, saving
from harness.workflows import load_unet, quickstep, sample
from quickstep.nodes.comfy.frames import AT_AN_END
from support import needs_recent, swept

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not ON_GPU, reason="needs a card"),
    needs_recent,
]
FP16, BF16 = 4 * 2**-10, 4 * 2**-7
#: How far two right results may lie apart: four last digits of the dtype. Where a layer rounds its input to 8 bits,
#: a last digit becomes a whole step of that format, and the limit is twice what that rounding moves an input.
LIMITS = {"UNet": FP16, "fp16": FP16, "fp8 unscaled": FP16, "bf16": BF16, "video VAE": BF16, "LTX-2 fp8 unscaled": BF16}
LIMITS |= {"int8": 0.024, "fp8": 0.06, "fp8 fast": 0.06}
#: Between them, these have each kind of model, backend and memory. The other mixes are in the sweep.
IN_CI = [
    ("dynamic", "UNet", "torchscript"),
    ("dynamic", "fp8 unscaled", "inductor"),
    ("dynamic", "int8", "inductor"),
    ("dynamic", "fp8", "torchscript"),
    ("dynamic", "video VAE", "torchscript"),
    ("static", "fp16", "aoti"),
    ("static", "bf16", "torchscript"),
]


@pytest.fixture(scope="module")
def server_with(cache, tmp_path_factory):
    """Start one server for each kind of VRAM, when it is first asked for."""

    @functools.cache
    def start(vram):
        flags = ["--disable-dynamic-vram"] if vram == "static" else []
        server = servers.enter_context(Server(tmp_path_factory.mktemp("server"), cache, flags))
        server.plain = {}
        return server

    with contextlib.ExitStack() as servers:
        yield start


def mixes():
    for mix in itertools.product(("dynamic", "static"), MODELS, ("torchscript", "inductor", "aoti")):
        yield mix if mix in IN_CI else swept(*mix)


def plain_afternoon(server, name):
    """Return ComfyUI's own results, after asserting that each change of a job's inputs shows in its picture."""
    if name not in server.plain:
        outcomes = server.plain[name] = list(work_through(server, MODELS[name], None))
        for a, b in itertools.combinations([each for each in outcomes if each.result is not None], 2):
            if a.job.inputs != b.job.inputs and a.result.shape == b.result.shape:
                assert distance(a.result, b.result) > 2 * LIMITS[name], (a.job.name, b.job.name)
        assert not any(each.moved["compiled_calls"] for each in outcomes)
    return server.plain[name]


@pytest.mark.parametrize(("vram", "name", "backend"), list(mixes()))
def test_each_job_gives_plain_comfyuis_picture(vram, name, backend, server_with, cache):
    server = server_with(vram)
    shutil.rmtree(cache / "v1" / "verdicts", ignore_errors=True)  # so that the first job times its blocks
    expected, start, farthest = plain_afternoon(server, name), len(server.log), 0
    for plain, ours in zip(expected, work_through(server, MODELS[name], backend), strict=True):
        job, moved, reasons = (
            ours.job,
            ours.moved,
            {each["details"] for run in server.runs() for each in run["reasons"]},
        )
        assert moved["compiled_calls"] > 0 and reasons <= {AT_AN_END}, (job.name, reasons)
        assert moved["eager_calls"] == 0 or name == "video VAE"
        if job.is_cancelled:
            continue
        assert (apart := distance(ours.result, plain.result)) < LIMITS[name], job.name
        farthest = max(farthest, apart)
        if name == "video VAE":
            continue
        if job.eviction or name.startswith("LTX-2"):  # without audio, some of its layers never come to the card
            assert (moved["replays"] > 0) == (job.steps > 1), job.name
        else:  # each later step is one graph of the model, and one of the ControlNet
            assert moved["replays"] == (job.steps - 1) * (1 + job.has_controlnet), (job.name, server.status()["notes"])
    evictions = [int(size) for size in re.findall(r"Evicted (\d+)", server.log[start:])]
    assert all(evictions) and len(evictions) == sum(bool(each.job.eviction) for each in expected)
    assert not re.findall(r".*(?:Traceback|soft GPU:|pin_count).*", server.log[start:])
    print(f"{name} on {backend}: at most {farthest:.1e} from plain ComfyUI")


@pytest.mark.parametrize(
    ("vram", "name", "backend"),
    [
        ("dynamic", "int8", "torchscript"),
        ("static", "fp16", "torchscript"),
        *[swept("dynamic", name, "torchscript") for name in ("fp8", "fp16", "UNet", "LTX-2 fp8 unscaled")],
        swept("dynamic", "fp8", "inductor"),
        swept("dynamic", "int8", "aoti"),
    ],
)
def test_an_offloaded_model_gets_its_lora_once(vram, name, backend, server_with):
    server, model = server_with(vram), replace(MODELS[name], samplings=OFFLOADED)
    expected, start = list(work_through(server, model, None)), len(server.log)
    for a, b in itertools.pairwise(expected[:6]):
        assert distance(a.result, b.result) > 2 * LIMITS[name], b.job.name
    for plain, ours in zip(expected, work_through(server, model, backend), strict=True):
        job, moved = ours.job, ours.moved
        assert moved["compiled_calls"] > 0 == moved["eager_calls"], (job.name, server.status()["fallbacks"])
        assert job.is_cancelled or distance(ours.result, plain.result) < LIMITS[name], job.name
        if job.is_offloaded and job.lora == "loaded" and not job.is_cancelled and "unscaled" not in name:
            assert min(ours.patched) < min(plain.patched) / 2, job.name  # the layers outside blocks are ComfyUI's
    assert not re.findall(r".*(?:Traceback|soft GPU:|pin_count).*", server.log[start:])


@pytest.mark.parametrize("lora", ["", "loaded"])
def test_pins_that_change_their_owner_give_no_wrong_weights(lora, server_with):
    server, job = server_with("dynamic"), Job("", lora=lora, is_offloaded=True, most_pins=14, steps=5, late="side")
    model = replace(MODELS["fp16"], samplings=[job, replace(job, prompt_seed=3)])
    expected = list(work_through(server, model, None))
    for plain, ours in zip(expected, work_through(server, model, "torchscript"), strict=True):
        assert ours.moved["compiled_calls"] > 0 == ours.moved["eager_calls"]
        assert distance(ours.result, plain.result) < FP16 / 8


@pytest.mark.parametrize(("vram", "name"), [("static", "fp16"), swept("dynamic", "UNet")])
def test_the_switch_replays_whole_steps_from_job_to_job(vram, name, server_with):
    server, job = server_with(vram), Job("", has_controlnet=name == "UNet", late="side")
    free(server)
    expected = server.latent(MODELS[name].workflow(job, None))
    for captures in (1 + job.has_controlnet, 0):
        before = server.status()
        actual = server.latent_of(server.queue(saving(MODELS[name].workflow(job, None)), extra_data=ON))
        moved = {key: server.status()[key] - before[key] for key in ("captures", "replays", "eager_calls")}
        assert distance(actual, expected) < LIMITS[name]
        assert list(moved.values()) == [captures, (job.steps - 1) * (1 + job.has_controlnet), 0], server.status()[
            "notes"
        ]


def test_compare_shows_distances_and_no_speed_for_an_emulated_card(server_with):
    model = quickstep(load_unet(seeded.unet_file(UNET)), "torchscript")
    job = server_with("dynamic").compare(saving(sample(model, (64, 64), steps=3)), faster=True)
    assert job["state"] == "done", job["error"]
    result, (plain, ours, *others) = job["result"], job["result"]["contenders"]
    assert plain["distance"] == 0 < ours["distance"] < FP16 and ours["networks"][0]["runs"][0]["replays"] > 0
    assert others and all(each["distance"] > 0 for each in others), [each["error"] for each in others]
    assert all((each["seconds"] is None) == soft_gpu.IS_PRESENT for each in result["contenders"])
    assert ("its speed was not measured" in result["headline"]) == soft_gpu.IS_PRESENT
