"""One server, with the pack installed twice, under requests and workflows that it has no use for."""

import shutil

import pytest
import requests

from harness import seeded
from harness.host import PROJECT
from harness.server import Server, saving, wait_for
from harness.workflows import Node, load_unet, quickstep, sample, to_prompt

JSON = "application/json"


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache):
    copy = tmp_path_factory.mktemp("packs") / "second"
    shutil.copytree(PROJECT, copy, ignore=shutil.ignore_patterns(".*", "tests", "docs"))
    with Server(tmp_path_factory.mktemp("server"), cache, packs={"first": PROJECT, "second": copy}) as running:
        yield running


def model():
    return quickstep(load_unet(seeded.unet_file("sd15-tiny")), "torchscript")


def test_one_of_two_copies_works_and_names_the_other(server):
    server.latent(sample(model()))
    status = server.status()
    (note,) = [note for note in status["notes"] if "installed twice" in note]
    assert "first" in note and "second" in note
    assert status["compiled_calls"] > 0 == status["eager_calls"] == len(status["fallbacks"])


def test_a_sampler_that_passes_the_node_by_is_named(server):
    server.run(Node("OwnSampler", model=quickstep(model(), "torchscript", cuda_graph=False)))
    (fallback,) = wait_for(lambda: server.status()["fallbacks"], 20, "the reason")
    assert "another pack runs it in its own way" in fallback["reason"] and fallback["reason"] in server.log


@pytest.mark.parametrize(
    ("body", "kind", "code"),
    [
        (lambda: b"[" + b"0," * 49_000_000 + b"0]", JSON, 413),
        (lambda: iter([b" " * 2**16] * 4), JSON, 413),
        (lambda: b"[" * 30_000 + b"]" * 30_000, JSON, 400),
        (lambda: b"{}", f"{JSON}; charset=klingon", 400),
    ],
    ids=["99 MB", "in chunks", "nested", "charset"],
)
@pytest.mark.parametrize("route", ["trust", "cache/clear"])
def test_a_bad_request_is_refused(route, body, kind, code, server):
    with requests.Session() as http:
        http.trust_env = False
        response = http.post(f"{server.url}/quickstep/{route}", body(), headers={"Content-Type": kind}, timeout=60)
    assert response.status_code == code and len(response.json()["error"]) < 200


def test_jobs_tell_why_nothing_ran(server):
    def lines(prompt):
        server.finish(server.post("/prompt", {"prompt": prompt}).json()["prompt_id"])
        (node,) = server.get("/quickstep/jobs")["jobs"][-1]["nodes"].values()
        return " ".join(node["lines"])

    prompt = to_prompt(saving(sample(quickstep(load_unet(seeded.unet_file("sd15-tiny")), "torchscript"))))
    assert lines(prompt).startswith("100% compiled")
    sampler = next(node for node in prompt.values() if node["class_type"] == "KSampler")
    circle = {"class_type": "FreeU", "inputs": {"model": ["91", 0]}}
    assert "ComfyUI reused" in lines(prompt | {"90": sampler, "91": circle})  # neither leads to an output
    strange = to_prompt(Node("ShowInputs", model=quickstep(Node("StrangeLoader"))))
    assert all("not of ComfyUI's own kind" in lines(strange) for _ in range(2))
