"""The switch for every workflow, and the choice of attention kernels, on real servers."""

import json

import pytest
import torch
from safetensors import safe_open

from harness import seeded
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
    env = {"QUICKSTEP_EVERYWHERE": ' "On" ', "QUICKSTEP_CONFIG": str(folder / "config")}
    with Server(folder, cache, env=env, models=models) as server:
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


def test_results_stay_cached_and_nothing_saved_names_our_nodes(server):
    workflow = saving(sample(unet()))
    sent, first = to_prompt(workflow), server.finish(server.queue(workflow, extra_data=WAIT))
    (saved,) = next(iter(first["outputs"].values()))["latents"]
    with safe_open(server.folder / "output" / saved["filename"], "pt") as file:
        assert json.loads(file.metadata()["prompt"]) == first["prompt"][2] == sent
    renumbered = json.loads(json.dumps(sent).replace('"1"', '"7:1"'))
    for prompt in (sent, renumbered):
        again = server.finish(server.post("/prompt", {"prompt": prompt, "extra_data": WAIT}).json()["prompt_id"])
        assert set(dict(again["status"]["messages"])["execution_cached"]["nodes"]) > set(prompt)


def test_our_own_nodes_win(server):
    _, compiled, _ = run(server, sample(quickstep(lora(unet(), 0), "torchscript", cuda_graph=False)))
    assert compiled > 0 and "applied twice" not in server.log
    (folder := server.folder / "blocks").mkdir()
    assert server.post("/quickstep/trust", {"name": str(folder), "trusted": True}).ok
    _, compiled, eager = run(server, sample(Node("LoadAOTIBlocks", model=unet(), repo_id=str(folder))))
    assert compiled == 0 < eager  # that node alone builds nothing


def test_other_compile_nodes_win(server):
    expected, _, _ = run(server, sample(unet()))
    actual, *calls = run(server, sample(Node("Accelerate", model=unet())))
    assert calls == [0, 0] and distance(actual, expected) < 1e-3
    compiled = Node("TorchCompileModel", model=lora(unet(), 0), backend="inductor")
    entry = server.finish(server.queue(Node("ShowInputs", model=compiled)))
    assert not [each for each in dict(entry["status"]["messages"])["execution_cached"]["nodes"] if "quickstep" in each]
    assert "leaves the MODEL of UNETLoader to another compile node" in server.log


def test_what_a_pack_calls_a_model_passes_untouched(server):
    loader = Node("StrangeLoader")
    shown = server.run(Node("ShowInputs", model=loader[0], vae=loader[1], control_net=loader[2]))
    assert shown == {"model": ["'a language model'"], "vae": ["None"], "control_net": ["{}"]}
    vae, control = Node("ApplyStableFastVAE", vae=loader[1]), Node("ApplyStableFastControlNet", control_net=loader[2])
    control.inputs["enable_cuda_graph"] = True
    assert server.run(Node("ShowInputs", model=quickstep(loader[0]), vae=vae, control_net=control)) == shown


def changed(node_id, **inputs):
    prompt = to_prompt(saving(sample(lora(unet(), 0))))
    prompt[node_id]["inputs"] |= inputs
    return prompt


@pytest.mark.parametrize(
    "prompt",
    [
        lambda: changed("1", unet_name="gone.safetensors"),
        lambda: changed("2", model=["1", 5]),
        lambda: changed("2", model=["99", 0]),
        lambda: changed("2", model=["2", 0]),
        lambda: changed("2", model=["1"]),
        lambda: changed("6", positive=["1", 0]),
        lambda: changed("1") | {"8": {"class_type": "Unknown", "inputs": {}}},
        lambda: changed("1") | {"8": {}},
        lambda: to_prompt(lora(unet(), 0)),
        dict,
    ],
)
def test_an_invalid_prompt_gets_comfyuis_own_error(prompt, server):
    prompt = prompt()
    on, off = (server.post("/prompt", {"prompt": prompt, "extra_data": extra}) for extra in ({}, OPT_OUT))
    assert (on.status_code, on.json()) == (400, off.json()) and "on_prompt_handler" not in server.log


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
        assert server.post("/quickstep/switch", {"everywhere": True}).ok
        actual, compiled, eager = run(server, sample(unet()), {})
        assert compiled == 0 < eager and distance(actual, expected) < 1e-3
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
