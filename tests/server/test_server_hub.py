"""One server builds and publishes; another loads."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness import seeded
from harness.host import PROJECT, comfyui_path
from harness.server import Server, WorkflowError, distance, saving, wait_for
from harness.workflows import Node, load_unet, quickstep, sample, to_prompt
from quickstep.compilers.support.scratch import Scratch


def loaded(model, repo_id="fleet/sd15"):
    return Node("LoadAOTIBlocks", model=model, repo_id=repo_id)


def unpacked(server):
    libraries = [Path(region.path) for region in psutil.Process(server.process.pid).memory_maps()]
    return {path.parents[4] for path in libraries if path.match("data/aotinductor/model/*")}


@pytest.mark.compiler
def test_a_server_without_a_compiler_runs_on_published_blocks(hub, cache, tmp_path):
    unet = load_unet(seeded.unet_file("sd15-tiny"))
    lora = Node("LoraLoaderModelOnly", model=unet, lora_name=seeded.lora_file("sd15-tiny").name, strength_model=1.0)
    with Server(tmp_path / "first", cache) as first:
        expected = [first.latent(sample(model)) for model in (unet, lora)]
    (tmp_path / "workflow.json").write_text(json.dumps(to_prompt(saving(sample(quickstep(unet, "aoti"))))))
    chosen = ["--workflow", tmp_path / "workflow.json", "--comfyui", comfyui_path()]
    flags = ["--cpu", "--disable-api-nodes", "--base-directory", first.folder]
    flags += ["--extra-model-paths-config", first.folder / "paths.yaml"]
    published = subprocess.check_output(
        [sys.executable, PROJECT, "publish", "fleet/sd15", *chosen, "--json", "--", *flags]
    )
    assert json.loads(published)["published"] == 5

    with Server(tmp_path / "second", tmp_path / "empty", env={"CXX": str(tmp_path / "missing")}) as second:
        hub.requests.clear()
        with pytest.raises(WorkflowError, match="not trusted on this machine.*quickstep trust stranger/sd15"):
            second.latent(sample(loaded(unet, "stranger/sd15")))
        assert not hub.requests

        second.latent(sample(unet))
        seconds = []
        for model, latent in zip((unet, unet, lora), (expected[0], *expected), strict=True):
            assert distance(second.latent(sample(loaded(model))), latent) < 1e-3
            seconds.append(second.last_seconds)
        print(f"The first run took {seconds[0]:.1f} s, and the second {seconds[1]:.1f} s")
        status = second.status()
        assert status["builds"] == status["eager_calls"] == 0 < status["compiled_calls"]
        assert len(hub.downloads) == 5 and distance(*expected) > 0.02
        assert len(left := unpacked(second)) == 5

    def is_swept():  # the server was killed, and the next process to need a scratch folder clears up
        Scratch().remove()
        return not any(folder.exists() for folder in left)

    wait_for(is_swept, 20, "the unpacked packages to be removed")
