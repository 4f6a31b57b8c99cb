"""Servers that share a cache, run for long, or are updated."""

import contextlib
import random

import psutil
import pytest

from harness import seeded
from harness.host import oldest_comfyui
from harness.server import Server, distance, saving, wait_for
from harness.workflows import Node, load_unet, quickstep, sample
from support import copy_without, needs_recent

MODEL = "sd15-tiny"


def unet(seed=0, lora=None):
    model = load_unet(seeded.unet_file(MODEL, seed))
    if lora is None:
        return model
    return Node("LoraLoaderModelOnly", model=model, lora_name=seeded.lora_file(MODEL, lora).name, strength_model=1.0)


@pytest.mark.compiler
def test_several_servers_build_each_block_once(cache, tmp_path, is_long):
    if not is_long:
        with Server(tmp_path / "0", cache) as server:
            server.latent(sample(quickstep(unet(), "aoti")))
        copy_without(cache, tmp_path / "cache", "Downsample", "Upsample")
    with contextlib.ExitStack() as stack:
        count = 4 if is_long else 2
        servers = [stack.enter_context(Server(tmp_path / str(i), tmp_path / "cache")) for i in range(count)]
        expected = servers[0].latent(sample(unet()))
        prompts = [server.queue(saving(sample(quickstep(unet(), "aoti")))) for server in servers]
        for server, prompt_id in zip(servers, prompts, strict=True):
            assert distance(server.latent_of(prompt_id), expected) < 1e-3
            assert server.status()["compiled_calls"] > 0 == server.status()["eager_calls"]
        assert sum(server.status()["builds"] for server in servers) == (5 if is_long else 2)


@pytest.mark.compiler
def test_memory_and_open_files_stay_level(cache, tmp_path, is_long):
    choices, memory, files = random.Random(0), [], []
    rounds = (110, 110, 110) if is_long else (4, 8, 8)
    with Server(tmp_path / "server", cache) as server:
        process = psutil.Process(server.process.pid)
        server.latent(sample(quickstep(unet(), "aoti"), steps=1))
        builds = server.status()["builds"]
        for prompts in rounds:
            for _ in range(prompts):
                model = unet(choices.choice([0, 1]), choices.choice([None, 0, 1]))
                size = (choices.randrange(64, 168, 8), choices.randrange(64, 168, 8))
                server.latent(sample(quickstep(model, "aoti"), size, steps=1))
            # What a workflow needs depends on its size and LoRA, so each reading follows the same one.
            server.latent(sample(quickstep(unet(lora=2), "aoti"), (128, 128), steps=1))
            memory.append(process.memory_info().rss // 10**6)
            files.append(process.num_handles() if psutil.WINDOWS else process.num_fds())
        status = server.status()
        print(f"After each round: {memory} MB, {files} open files")
        assert (status["builds"], status["eager_calls"]) == (builds, 0) and status["compiled_calls"] > sum(rounds)
        assert max(memory) < memory[0] * (1.05 if is_long else 1.1)
        assert max(files) <= files[0] + 2

        server.post("/free", {"unload_models": True})
        wait_for(lambda: process.memory_info().rss // 10**6 < memory[-1] - 100, 60, "the system to get memory back")


@needs_recent
@pytest.mark.sweep
def test_a_cache_from_an_older_comfyui(tmp_path):
    with Server(tmp_path / "old", tmp_path / "cache", comfyui=oldest_comfyui()) as old:
        plain = old.latent(sample(quickstep(unet(), "torchscript")))
    with Server(tmp_path / "new", tmp_path / "cache") as new:
        expected = new.latent(sample(unet(lora=0)))
        assert distance(new.latent(sample(quickstep(unet(lora=0), "torchscript"))), expected) < 1e-3
        status = new.status()
    assert distance(plain, expected) > 0.02
    assert status["compiled_calls"] > 0 == status["eager_calls"] and status["seconds"]["export"] > 0
