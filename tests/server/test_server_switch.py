"""The switch for every workflow, and the choice of attention kernels, on real servers."""

import asyncio
import json
import re

import aiohttp
import pytest
import torch
from PIL import Image

from harness import guest_work, seeded
from harness.host import PROJECT
from harness.server import Server, distance, saving, wait_for
from harness.workflows import Node, afresh, load_unet, quickstep, sample, seeded_prompt, to_prompt

MODEL = "sd15-tiny"
OPT_OUT = {"quickstep": {"everywhere": False}}
WAIT = {"quickstep": {"build_in_background": False}}


def unet(seed=0):
    return load_unet(seeded.unet_file(MODEL, seed))


def lora(model, seed):
    return Node("LoraLoaderModelOnly", model=model, lora_name=seeded.lora_file(MODEL, seed).name, strength_model=1.0)


def controlled():
    control = Node("ControlNetLoader", control_net_name=seeded.controlnet_file(MODEL).name)
    image = Node("EmptyImage", width=128, height=128, batch_size=1, color=0x80C040)
    positive = Node("ControlNetApply", conditioning=seeded_prompt(1), control_net=control, image=image, strength=1.0)
    return sample(unet(), prompts=(positive, seeded_prompt(2)))


WORKFLOWS = {
    "a checkpoint": lambda: sample(Node("CheckpointLoaderSimple", ckpt_name=seeded.checkpoint_file(MODEL).name)),
    "two models": lambda: sample(unet(1), latent=sample(unet())),
    "a LoRA chain": lambda: sample(lora(lora(unet(), 0), 1)),
    "a ControlNet": controlled,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache):
    folder, models = tmp_path_factory.mktemp("server"), {"checkpoints": seeded.checkpoint_file(MODEL).parent}
    env = {"QUICKSTEP_EVERYWHERE": ' "On" ', **guest_work.environment(folder)}
    packs = {"Quick-step v1.0": PROJECT, "guest": guest_work.GUEST}
    with Server(folder, cache, env=env, packs=packs, models=models) as server:
        yield server


def run(server, samples, extra_data=WAIT):
    """Return the latent, and how many block calls ran compiled and uncompiled."""
    before = server.status()
    latent, after = server.latent_of(server.queue(saving(samples), extra_data=extra_data)), server.status()
    return latent, *[after[name] - before[name] for name in ("compiled_calls", "eager_calls")]


@pytest.mark.parametrize("name", WORKFLOWS)
def test_an_unedited_workflow_runs_compiled(name, server):
    expected, *calls = run(server, WORKFLOWS[name](), OPT_OUT)
    actual, compiled, eager = run(server, WORKFLOWS[name]())
    assert calls == [0, 0] and compiled > 0 and distance(actual, expected) < 1e-3
    # On a busy machine, `auto` may find a small block slower.
    assert not [each for each in server.status()["fallbacks"] if "slower compiled" not in each["reason"]]
    plain, *usual = run(server, sample(unet()))
    assert (compiled + eager > sum(usual)) == (name in ("two models", "a ControlNet"))
    assert name == "a checkpoint" or distance(actual, plain) > 5e-3


def test_results_stay_cached_whether_it_is_on_or_off(server):
    sent = to_prompt(saving(sample(unet())))
    server.finish(server.post("/prompt", {"prompt": sent, "extra_data": WAIT}).json()["prompt_id"])
    renumbered = json.loads(json.dumps(sent).replace('"1"', '"7:1"'))
    for prompt, extra_data in ((sent, OPT_OUT), (renumbered, WAIT)):
        again = server.finish(server.post("/prompt", {"prompt": prompt, "extra_data": extra_data}).json()["prompt_id"])
        assert set(dict(again["status"]["messages"])["execution_cached"]["nodes"]) == set(prompt)


def test_turning_it_on_or_off_loads_no_model_again(server):
    run(server, controlled())
    start = len(server.log)
    assert [run(server, controlled(), extra_data)[1] > 0 for extra_data in (OPT_OUT, WAIT)] == [False, True]
    assert "Requested to load" not in server.log[start:]


async def events_of(server, prompt, extra_data):
    """Run a job, and return its history entry and all that a page hears of it."""
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{server.url}/ws?clientId=page") as socket:
        await socket.receive()
        request = {"prompt": prompt, "extra_data": extra_data, "client_id": "page"}
        prompt_id, events = server.post("/prompt", request).json()["prompt_id"], []
        async for message in socket:
            if (event := message.json())["type"] != "status":  # the queue's length is sent at no fixed moment
                events.append(event)
            if event["type"] == "executing" and event["data"]["node"] is None:
                break
    return server.finish(prompt_id), events


def test_nothing_else_can_tell_that_it_is_on(server):
    model = Node("LabelledLoader", unet_name=seeded.unet_file(MODEL).name, weight_dtype="default")
    given = {"model": model, "control_net": guest_work.controlnet(), "vae": guest_work.vae()}
    prompt = to_prompt(
        Node(
            "SaveImage",
            images=Node("Record", images=guest_work.picture(*given.values()), **given),
            filename_prefix="seen",
        )
    )
    seen, compiled = [], []
    for is_on in (False, True):
        guest_work.free(server)
        before = server.status()["compiled_calls"]
        entry, events = asyncio.run(events_of(server, prompt, WAIT if is_on else OPT_OUT))
        compiled.append(server.status()["compiled_calls"] - before)
        (saved,) = [image for output in entry["outputs"].values() for image in output.get("images", [])]
        info = Image.open(server.folder / "output" / saved["filename"]).info
        text = json.dumps([entry["prompt"][2], entry["outputs"], entry["status"], events, info])
        seen.append(re.sub(rf'{entry["prompt"][1]}|"timestamp": \d+|seen_\d+', "", text))
    assert compiled[0] == 0 < compiled[1] and seen[0] == seen[1]
    assert json.loads(info["prompt"])[str(len(prompt) - 1)]["inputs"]["picked_seed"] == 7 and "progress" in seen[0]
    titles = [each["title"].split()[0] for each in server.get("/quickstep/jobs")["jobs"][-1]["networks"]]
    assert sorted(titles) == ["ControlNet", "Model", "VAE"]


def test_a_loader_inside_an_expansion_and_an_empty_list(server):
    loader = Node("ExpandingLoader", unet_name=seeded.unet_file(MODEL).name, weight_dtype="default")
    actual, compiled, _ = run(server, sample(loader))
    assert compiled > 0 and distance(actual, run(server, sample(unet()), OPT_OUT)[0]) < 1e-3
    assert server.run(Node("CountModels", model=Node("NoModels"))) == {"count": [0]}


def test_a_pack_that_patches_the_same_method(server):
    patched = Node("ClassPatcher", model=unet())
    (actual, compiled, _), (expected, *_) = (run(server, sample(patched), each) for each in (WAIT, OPT_OUT))
    assert compiled > 0 and distance(actual, expected) < 1e-3 < distance(actual, run(server, sample(unet()))[0]) / 10


def test_cancel_gets_through_and_the_next_job_runs_compiled(server):
    prompt_id = server.queue(saving(sample(Node("AwaitCancel", model=unet(), step=1))), extra_data=WAIT)
    wait_for(lambda: "Awaiting Cancel" in server.log, 120, "the step to cancel")
    server.post("/interrupt")
    assert server.finish(prompt_id)["status"]["messages"][-1][0] == "execution_interrupted"
    assert run(server, sample(unet()))[1] > 0 and "error of its own" not in server.log


def test_our_own_nodes_win(server):
    _, compiled, _ = run(server, sample(quickstep(lora(unet(), 0), "torchscript", cuda_graph=False)))
    assert compiled > 0 and "applied twice" not in server.log
    folder = server.folder / "blocks"
    loading = Node("LoadAOTIBlocks", model=unet(), repo_id=str(folder))
    _, compiled, eager = run(server, sample(loading), OPT_OUT)
    assert compiled == 0 < eager  # that node alone builds nothing
    assert run(server, sample(loading))[1] > 0  # the switch builds what the repository lacks
    assert "not_in_repository" in [remark["code"] for remark in server.runs()[0]["remarks"]]


def test_other_compile_nodes_win(server):
    expected, _, _ = run(server, sample(unet()))
    actual, *calls = run(server, sample(Node("Accelerate", model=unet())))
    assert calls == [0, 0] and distance(actual, expected) < 1e-3
    assert [reason["code"] for run in server.runs() for reason in run["reasons"]] == ["other_compiler"]
    assert run(server, sample(Node("PackCompiler", model=unet())))[1:] == (0, 0)


def test_what_a_pack_calls_a_model_passes_untouched(server):
    loader = Node("StrangeLoader")
    shown = server.run(Node("ShowInputs", model=loader[0], vae=loader[1], control_net=loader[2]))
    assert shown == {"model": ["'a language model'"], "vae": ["None"], "control_net": ["{}"]}
    vae, control = Node("ApplyStableFastVAE", vae=loader[1]), Node("ApplyStableFastControlNet", control_net=loader[2])
    control.inputs["enable_cuda_graph"] = True
    assert server.run(Node("ShowInputs", model=quickstep(loader[0]), vae=vae, control_net=control)) == shown


def test_a_variable_can_not_be_overruled_from_the_page(server):
    response = server.post("/quickstep/switch", {"everywhere": False})
    assert response.status_code == 400 and "QUICKSTEP_EVERYWHERE" in response.text
    assert "must be one of" in server.post("/quickstep/switch", {"attention": "sage"}).text
    assert server.post("/quickstep/switch", {"attention": " default "}).json()["switch"]["attention"] == "Default"


@pytest.mark.compiler
def test_nobody_waits_for_a_build_and_off_means_off(tmp_path):
    with Server(tmp_path, tmp_path / "cache", env={"QUICKSTEP_CONFIG": str(tmp_path / "config")}) as server:
        expected, *calls = run(server, sample(unet()), {})
        assert calls == [0, 0] and not (tmp_path / "cache").exists() and not server.children()
        actual, compiled, eager = run(server, sample(unet()), {"quickstep": {"everywhere": True}})
        assert compiled == 0 < eager and distance(actual, expected) < 1e-3
        assert server.post("/quickstep/switch", {"Everywhere": True}).ok
        actual, _, eager = run(server, sample(unet()), {})  # the first builds may be done by now
        assert eager > 0 and distance(actual, expected) < 1e-3
        wait_for(server.children, 60, "a worker")


def test_a_crashing_kernel_and_a_restart(tmp_path):
    def sampled(server, setting):
        node = quickstep(load_unet(seeded.unet_file(MODEL)), "torchscript")
        node.inputs["attention"] = setting
        latent = server.latent(sample(Node("UseStandInClock", model=node), latent=afresh("BlankLatent", shape=shape)))
        rows = [row for call in server.status()["attention"] for row in call["kernels"]]
        return latent, {row["name"] for row in rows if row["is_chosen"]}, {row["name"]: row["dropped"] for row in rows}

    shape, pictures = "[1, 4, 8, 8]", []
    packs = {"quickstep": PROJECT, "stand-in.kernels": PROJECT / "tools" / "harness" / "kernels"}
    env = {"STAND_IN_KERNELS": "flash xformers slightly_off raising crashing"}
    for is_restart in (False, True):
        with Server(tmp_path / "server", tmp_path / "cache", env=env, packs=packs) as server:
            for setting in () if is_restart else ("Fastest exact", "Fastest"):  # a race is run twice
                sampled(server, setting)
            exact, chosen, dropped = sampled(server, " fastest EXACT")
            assert chosen == {"xformers"} and dropped["flash"] is None
            assert "crashed its process in a first trial" in dropped["crashing"]
            assert "no kernel image is available" in dropped["raising"]
            fastest, chosen, _ = sampled(server, "Fastest")
            assert chosen == {"slightly_off"} and distance(fastest, exact) > 1e-3
            status = server.status()
            assert (status["timed_kernels"] == 0) == is_restart and status["compiled_calls"] > 0 == status[
                "eager_calls"
            ]
            pictures.append(torch.stack([exact, fastest]))
    assert torch.equal(*pictures)
