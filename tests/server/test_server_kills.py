"""The server or its worker is killed at a random moment of a build or a download."""

import contextlib
import itertools
import random
import shutil
import time

import filelock
import psutil
import pytest

from harness import seeded
from harness.server import Server, distance, is_gone, saving, wait_for
from harness.workflows import Node, load_unet, quickstep, sample
from quickstep.compilers.hub.address import parse_address
from quickstep.compilers.hub.publish import cached_packages, publish
from support import copy_without, forget

VICTIMS = ["the server, in a build", "the worker", "the server, in a download"]


def is_held(lock):
    with contextlib.suppress(filelock.Timeout), filelock.FileLock(lock, timeout=0):
        return False
    return True


class Machine:
    """One cache and temporary folder, and a server on them that can be replaced."""

    def __init__(self, folder, store, expected):
        self.folder, self.store, self.expected, self.server = folder, store, expected, None
        (folder / "tmp").mkdir()

    def restart(self):
        self.stop()
        env = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.folder / "tmp"))
        self.server = Server(self.folder / "server", self.store.root.parent, env=env).__enter__()

    def stop(self):
        if self.server is not None:
            self.server.stop()

    def run_right(self, model):
        before = self.server.status()
        assert distance(self.server.latent(sample(model)), self.expected) < 1e-3
        after = self.server.status()
        assert after["compiled_calls"] > before["compiled_calls"], after["fallbacks"]
        assert after["eager_calls"] == before["eager_calls"], after["fallbacks"]
        return self.server.last_seconds

    def workers(self):
        return psutil.Process(self.server.process.pid).children()

    def kill(self, processes):
        """Kill only these, and see that all which they started ends too."""
        family = self.server.children()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_for(lambda: all(map(is_gone, family)), 20, "the worker and its compilers to end")

    def assert_tidy(self):
        assert not [path for pattern in ("*.partial", "*.incomplete") for path in self.folder.rglob(pattern)]
        assert not any(map(is_held, [*self.store.root.glob("locks/*"), *self.folder.glob("hf/.locks/*/*")]))
        assert all(is_held(folder / "owner") for folder in self.folder.glob("tmp/quickstep-scratch-*"))


@pytest.fixture
def machine(cache, tmp_path, hub):
    unet = load_unet(seeded.unet_file("sd15-tiny"))
    with Server(tmp_path / "server", cache) as server:
        expected = server.latent(sample(unet))
        server.latent(sample(quickstep(unet, "aoti")))
    store, _ = copy_without(cache, tmp_path / "cache")
    publish(parse_address("fleet/sd15"), store, cached_packages(store))
    machine = Machine(tmp_path, store, expected)
    machine.built, machine.loaded = quickstep(unet, "aoti"), Node("LoadAOTIBlocks", model=unet, repo_id="fleet/sd15")
    yield machine
    machine.stop()


@pytest.mark.compiler
def test_the_next_run_is_right_and_nothing_is_left(machine, hub, is_long):
    moments = random.Random(0)
    machine.restart()
    forget(machine.store, "Downsample")
    seconds = machine.run_right(machine.built)
    for victim in itertools.islice(itertools.cycle(VICTIMS), 20 if is_long else 2):
        moment = moments.random() if is_long else 0.3  # early enough to be sure of hitting the work
        if "download" in victim:
            shutil.rmtree(machine.folder / "hf", ignore_errors=True)
            machine.restart()
            hub.pause, hub.requests = 0.5, []
            machine.server.queue(saving(sample(machine.loaded)))
            wait_for(lambda moment=moment: len(hub.downloads) > 5 * moment - 1 and hub.downloads, 120, "a download")
            time.sleep(moments.uniform(0, 0.6))
        else:
            machine.kill(machine.workers())  # so that the build starts from nothing
            forget(machine.store, "Downsample")
            builds = machine.server.status()["builds"]
            prompt_id = machine.server.queue(saving(sample(machine.built)))
            wait_for(machine.workers, 120, "a worker")
            time.sleep(moment * seconds * 0.9)
            assert is_long or machine.server.status()["builds"] == builds
        print(f"Killing {victim}, at {moment:.0%}")
        if victim == "the worker":
            machine.kill(machine.workers())
            assert distance(machine.server.latent_of(prompt_id), machine.expected) < 1e-3
            assert is_long or "the build died" in str(machine.server.status()["fallbacks"])
        else:
            machine.kill([psutil.Process(machine.server.process.pid)])
            hub.pause = 0
            machine.restart()
        machine.run_right(machine.loaded if "download" in victim else machine.built)
        machine.assert_tidy()
