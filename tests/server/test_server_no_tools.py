"""A server's life on a machine that has no compiler, with a cache folder that is named as people name them."""

import contextlib
import sys

import psutil
import pytest

from harness import seeded
from harness.server import Server, distance, saving, wait_for
from harness.workflows import Node, load_unet, quickstep, sample
from quickstep.compilers.cache.store import Store
from support import forget

# Elsewhere, other tests do the same with a compiler.
pytestmark = [] if sys.platform == "win32" else [pytest.mark.sweep]


def unet():
    return load_unet(seeded.unet_file("sd15-tiny"))


def start(folder, name="server"):
    return Server(folder / name, folder / "Zoë's 模型 (cache)", env={"CXX": str(folder / "missing")})


def queue(server, model=None, backend="torchscript"):
    return server.queue(saving(sample(quickstep(model or unet(), backend))))


def builds_in_a_right_run(server, prompt_id=None, is_auto=False):
    before = 0 if prompt_id else server.status()["builds"]
    actual = server.latent_of(prompt_id or queue(server))
    assert distance(actual, server.latent(sample(unet()))) < 1e-3
    assert server.status()["compiled_calls"] > 0
    # On a busy machine, `auto` may find a small block slower. A named backend is never dropped for that.
    assert is_auto or server.status()["eager_calls"] == 0, server.status()["fallbacks"]
    assert not [each for each in server.status()["fallbacks"] if "slower compiled" not in each["reason"]]
    assert "can't be written" not in server.log
    return server.status()["builds"] - before


def test_a_first_run_a_restart_cancel_and_a_kill_during_a_write(tmp_path):
    store = Store(tmp_path / "Zoë's 模型 (cache)")
    with start(tmp_path) as server:
        assert (
            builds_in_a_right_run(server, queue(server, backend="auto"), is_auto=True)
            == 5
            == len(store.keys("packages"))
        )
    with start(tmp_path) as server:
        assert builds_in_a_right_run(server) == 0

        (key,) = forget(store, "Downsample")
        with store.exclusively(key, lambda: None):  # as another server would, while it builds that block
            calls = server.status()["compiled_calls"]
            prompt_id = queue(server)
            wait_for(lambda: server.status()["compiled_calls"] > calls, 300, "the run to start")
            server.post("/interrupt")
            assert server.finish(prompt_id, 120)["status"]["messages"][-1][0] == "execution_interrupted"
        assert server.status()["builds"] == 0

        queue(server, Node("StallWrites", model=unet()))
        wait_for(lambda: list(store.root.glob("packages/*/*.partial")), 300, "a write")
        psutil.Process(server.process.pid).kill()
    with start(tmp_path) as server:
        assert builds_in_a_right_run(server) == 1


def test_two_servers_build_each_block_once(tmp_path):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(start(tmp_path, name)) for name in "ab"]
        prompts = [queue(server) for server in servers]
        assert sum(map(builds_in_a_right_run, servers, prompts)) == 5
        assert servers[0].post("/quickstep/cache/clear").json()["cache"]["packages"] == 0  # while both use it
        assert sum(map(builds_in_a_right_run, servers)) == 5
