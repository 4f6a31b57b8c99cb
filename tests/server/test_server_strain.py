"""One server, with the pack installed twice, under requests and workflows that it has no use for."""

import contextlib
import shutil
import socket
import socketserver
import threading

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


@pytest.fixture
def proxy(server):
    """Pass bytes on to the server and back, as a proxy does that adds no header."""

    def pump(source, target):
        with contextlib.suppress(OSError):
            while content := source.recv(2**16):
                target.sendall(content)
            target.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as upstream:
                threading.Thread(target=pump, args=(self.request, upstream), daemon=True).start()
                pump(upstream, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay, requests.Session() as http:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        http.trust_env, http.url = False, f"http://127.0.0.1:{relay.server_address[1]}"
        yield http
        relay.shutdown()


def test_only_the_consoles_code_changes_trust(proxy, server):
    def change(name, code, trusted=True):
        return proxy.post(f"{proxy.url}/quickstep/trust", json={"name": name, "trusted": trusted, "code": code})

    answer = proxy.post(f"{proxy.url}/quickstep/trust/check", json={"name": "/no/such/folder", "trusted": True})
    assert answer.json()["warning"] is None and "There is no folder" in server.log
    code = server.code_for("team/blocks")
    routes = ["internal/logs", "internal/logs/raw", *[f"quickstep/{name}" for name in ("status", "jobs", "overview")]]
    assert not [route for route in routes if code in proxy.get(f"{proxy.url}/{route}").text]
    assert {change("team/blocks", wrong).status_code for wrong in (None, "", True, ["A"], "AAAA-AAAA-AAAA", "é")} == {
        403
    }
    assert change("stranger/blocks", code).status_code == 403 and not server.get("/quickstep/overview")["trusted"]
    assert change("Team/Blocks", f"the panel: {code.lower()}\r\n").json()["trusted"] == ["Team/Blocks"]
    assert change("team/blocks", code).status_code == change("team/blocks", code, False).status_code == 403
    assert change("team/blocks", server.code_for("team/blocks", False), False).json()["trusted"] == []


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
