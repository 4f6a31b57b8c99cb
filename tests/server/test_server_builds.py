"""What a user sees while blocks are built, or can't be."""

import asyncio
import contextlib
import time

import aiohttp
import psutil
import pytest

from harness import seeded
from harness.server import Server, distance, is_gone, saving, wait_for
from harness.workflows import load_unet, quickstep, sample, to_prompt
from support import COMPILER_REMEDY, copy_without


@pytest.fixture(scope="module")
def unet():
    return load_unet(seeded.unet_file("sd15-tiny"))


def compilers(server):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [child for child in server.children() if child.name() in ("cc1plus", "cl.exe")]
    return []


async def first_text_on_a_node(server, output):
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{server.url}/ws") as socket:
        prompt_id = server.queue(output)
        async for message in socket:
            event = message.json() if message.type == aiohttp.WSMsgType.TEXT else {}
            if event.get("type") == "quickstep.status" and (data := event["data"])["lines"] != ["Running"]:
                assert data["prompt_id"] == prompt_id
                return prompt_id, *data["nodes"], *data["lines"]
    raise AssertionError("the socket closed")


@pytest.mark.compiler
def test_a_build_shows_progress_and_can_be_cancelled(unet, tmp_path):
    with Server(tmp_path / "server", tmp_path / "cache") as server:
        output = saving(sample(quickstep(unet)))
        prompt_id, node, text = asyncio.run(asyncio.wait_for(first_text_on_a_node(server, output), 120))
        assert to_prompt(output)[node]["class_type"] == "ApplyStableFastUnet"
        assert text.startswith("Preparing: 0%, about ") and text in server.log

        wait_for(lambda: compilers(server), 120, "a compiler to start")
        processes, cancelled = server.children(), time.time()
        server.post("/interrupt")
        event, details = server.finish(prompt_id)["status"]["messages"][-1]

        assert event == "execution_interrupted"
        print(f"Cancel took {details['timestamp'] / 1000 - cancelled:.2f} s")
        wait_for(lambda: all(map(is_gone, processes)), 10, "the compilers to end")
        assert (server.status()["builds"], server.status()["fallbacks"]) == (0, [])
        assert not list((tmp_path / "cache").glob("*/packages/*/*"))


@pytest.mark.compiler
def test_building_in_the_background_does_not_delay_the_picture(unet, cache, tmp_path):
    """The cache lacks one kind of block, whose build can't finish until the test lets it."""
    with Server(tmp_path / "server", cache) as server:
        expected = server.latent(sample(unet))
        server.latent(sample(quickstep(unet, "aoti")))
    store, keys = copy_without(cache, tmp_path / "cache", "Downsample")
    node = quickstep(unet, "aoti")
    node.inputs["build_in_background"] = True
    with Server(tmp_path / "server", tmp_path / "cache") as server:
        with contextlib.ExitStack() as locks:
            for key in keys:
                locks.enter_context(store.exclusively(key, lambda: None))
            server.latent(sample(node))
            wait_for(lambda: "quickstep_backlog 1\n" in server.metrics(), 300, "all but that block")
            assert distance(server.latent(sample(node)), expected) < 1e-3
            (run,) = server.runs()
        assert (run["eager_calls"], run["is_preparing"], server.status()["fallbacks"]) == (2, True, [])
        server.wait_until_prepared()
        assert distance(server.latent(sample(node)), expected) < 1e-3
        assert (server.status()["builds"], server.runs()[0]["eager_calls"]) == (1, 0)


def test_without_a_compiler_one_message_says_what_to_install(unet, tmp_path):
    with Server(tmp_path / "server", tmp_path / "cache", env={"CXX": str(tmp_path / "missing")}) as server:
        expected = server.latent(sample(unet))
        for _ in range(2):
            assert distance(server.latent(sample(quickstep(unet, "aoti"))), expected) < 1e-3
        assert server.log.count(COMPILER_REMEDY) == 1
        assert all("C++ compiler" in fallback["reason"] for fallback in server.status()["fallbacks"])
        assert server.status()["eager_calls"] > 0
