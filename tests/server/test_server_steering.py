"""What a fleet reads from a server, and how it steers one that has none of our nodes."""

import json
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import seeded
from harness.host import PROJECT
from harness.server import Server, distance, saving
from harness.workflows import Node, afresh, load_unet, sample

OFF = {"quickstep": {"everywhere": False}}
CHECKPOINT = "sd15-tiny"


def picture():
    checkpoint = Node("CheckpointLoaderSimple", ckpt_name=seeded.checkpoint_file(CHECKPOINT).name)
    decoded = Node("VAEDecode", samples=sample(checkpoint, (64, 64)), vae=checkpoint[2])
    return saving(Node("ImagesAsLatent", images=decoded))


def start(folder, cache, **variables):
    env = {f"QUICKSTEP_{name}": str(value) for name, value in variables.items() if name != "CXX"}
    env |= {"QUICKSTEP_EVERYWHERE": "1", "QUICKSTEP_CONFIG": str(folder / "config")}
    env |= {name: str(value) for name, value in variables.items() if name == "CXX"}
    packs = {"quickstep": PROJECT, "guest": PROJECT / "tools" / "harness" / "guest"}
    return Server(
        folder, cache, env=env, packs=packs, models={"checkpoints": seeded.checkpoint_file(CHECKPOINT).parent}
    )


def run(server, output, extra_data=None):
    return server.latent_of(server.queue(output, extra_data=extra_data or {}))


def codes(server, field="reasons"):
    return {entry["code"] for each in server.runs() for entry in each[field]}


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """A server with no compiler and an empty cache."""
    folder = tmp_path_factory.mktemp("locked")
    with start(folder, folder / "cache", LOCKED=1, REPOSITORIES="stranger/blocks", CXX=folder / "missing") as server:
        yield server


def test_without_a_compiler_the_first_job_only_notes_its_needs_and_the_next_is_compiled(locked):
    model = load_unet(seeded.unet_file(CHECKPOINT))
    expected = run(locked, saving(sample(model)), OFF)
    assert locked.report()["networks"] == []
    assert distance(run(locked, saving(sample(model))), expected) == 0
    first, report = locked.last_prompt_id, locked.report()
    (network,) = report["networks"]
    assert (report["state"], network["subject"], network["class"]) == ("done", "Model", "UNetModel")
    assert codes(locked) == {"preparing"} and network["runs"][0]["compiled_calls"] == 0
    assert [remark["code"] for remark in report["remarks"]] == ["untrusted"]
    locked.wait_until_prepared()

    for _ in range(2):
        assert distance(run(locked, saving(sample(model))), expected) < 1e-3
    (later,) = locked.runs()
    assert (later["eager_calls"], later["share"], later["backends"]) == (0, 1, ["torchscript"])
    assert later["estimated_speedup"] > 0 and codes(locked, "remarks") == {"slower_backend"}
    assert "Quickstep: Model (UNetModel): 100% compiled. An estimated" in locked.log
    assert locked.get(f"/quickstep/jobs/{first}")["networks"][0]["runs"][0]["builds"] == 5

    families = text_string_to_metric_families(locked.metrics())
    values = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert values["quickstep_block_calls_total", "compiled"] == 2 * later["compiled_calls"] > 0
    assert values["quickstep_reasons_total", "preparing"] == 1 and values["quickstep_builds_total",] == 5
    assert values["quickstep_runs_total",] == 3 and values["quickstep_backlog",] == 0


def test_an_unknown_job_and_one_whose_history_is_gone(locked):
    assert "no report of that job" in locked.get("/quickstep/jobs/nothing")["error"]
    locked.run(Node("Discard", samples=afresh("BlankLatent", shape="[1]")))
    assert locked.report()["state"] == "done"
    locked.post("/history", {"clear": True})
    assert locked.report()["state"] == "forgotten"


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("cache/clear", {}),
        ("switch", {"attention": "Fastest"}),
        ("trust", {"name": "a/b", "trusted": True}),
        ("trust/check", {"name": "a/b", "trusted": True}),
    ],
)
def test_no_request_changes_a_locked_server(route, body, locked):
    before = locked.get("/quickstep/overview")
    response = locked.post(f"/quickstep/{route}", body)
    assert response.status_code == 403 and "QUICKSTEP_LOCKED" in response.text
    assert before["is_locked"] and locked.get("/quickstep/overview") == before


def test_no_job_changes_a_locked_servers_settings(locked):
    run(locked, saving(afresh("BlankLatent", shape="[1]")), {"quickstep": {"build_in_background": False}})
    assert '"build_in_background" for Quickstep is passed over, because QUICKSTEP_LOCKED' in locked.log


@pytest.mark.compiler
def test_a_second_server_runs_a_model_and_its_vae_from_a_published_folder(cache, tmp_path):
    with start(tmp_path / "first", cache, BACKEND="aoti", BUILD_IN_BACKGROUND=0) as first:
        expected = run(first, picture(), OFF)
        run(first, picture())
        blocks = [word for name in first.status()["packages"] for word in ("--block", name[:8])]
    command = [sys.executable, PROJECT, "publish", folder := tmp_path / "blocks", *blocks, "--json"]
    assert json.loads(subprocess.check_output(command))["published"] > 5

    with start(tmp_path / "second", tmp_path / "empty", TRUST=folder, CXX=tmp_path / "missing") as second:
        assert "not trusted" in second.post("/quickstep/switch", {"repositories": ["a/b"]}).text
        assert second.post("/quickstep/switch", {"Repositories": f' "{folder}" ', "backend": "none"}).ok
        run(second, picture())
        second.wait_until_prepared()
        assert distance(run(second, picture()), expected) < 1e-3
        assert [network["subject"] for network in second.report()["networks"]] == ["Model", "VAE"]
        for each in second.runs():
            assert each["compiled_calls"] > 0 == each["eager_calls"] and each["backends"] == ["aoti"], each
        assert second.status()["builds"] == 0 and not second.children()

        video = Node("VAELoader", vae_name=seeded.wan_vae_file(16).name)
        frames = Node("VAEDecode", samples=afresh("BlankLatent", shape="[1, 16, 1, 8, 8]"), vae=video)
        run(second, saving(Node("ImagesAsLatent", images=frames)), {"quickstep": {"build_in_background": False}})
        assert codes(second) == {"not_loaded"} and second.status()["builds"] == 0
