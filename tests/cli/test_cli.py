"""The `quickstep` command."""

import json
import os
import subprocess
import sys

import pytest
import torch
from plain_models import Net

from harness import seeded
from harness.host import PROJECT, comfyui_path
from harness.server import Server, saving
from harness.workflows import load_unet, quickstep, sample, to_prompt
from quickstep import build, compile
from quickstep.cli import main
from support import COMPILER_REMEDY

PROMPT = {"1": {"class_type": "ApplyStableFastUnet", "inputs": {"enable_cuda_graph": True}, "_meta": {"title": "é 速"}}}


def answer(capsys, *words, code=0):
    assert main([*words, "--json"]) == code
    return json.loads(capsys.readouterr().out)


@pytest.mark.quick
def test_doctor_gives_the_remedy(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    backends = answer(capsys, "doctor")["backends"]
    assert COMPILER_REMEDY in backends["aoti"] and backends["torchscript"] is None
    (tmp_path / "file").touch()
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "file" / "cache"))
    assert "Set QUICKSTEP_CACHE" in answer(capsys, "doctor", code=1)["features"]["cache"]


@pytest.mark.quick
def test_cache_list_prune_and_clear(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path))
    (mine := tmp_path / "v1" / "photos" / "2020" / "a.png").parent.mkdir(parents=True)
    mine.touch()
    build(compile(Net(), backend="torchscript"), (torch.randn(2, 5, 8),))
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    old = answer(capsys, "cache")
    build(compile(Net().head, backend="torchscript"), (torch.randn(2, 5, 8),))
    both = answer(capsys, "cache", "list")
    assert sorted(package["block"] for package in both["packages"]) == ["Block", "Linear"]
    pruned = answer(capsys, "cache", "Prune", "--gb", str((both["bytes"] - old["bytes"] + 1) / 1e9))
    assert [package["block"] for package in pruned["packages"]] == ["Linear"]
    assert answer(capsys, "cache", "clear")["bytes"] == 0 and mine.exists()


@pytest.mark.quick
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_warm_reads_a_workflow_as_windows_saves_it(encoding, capsys, tmp_path):
    (file := tmp_path / "my workflow.json").write_text(
        json.dumps({"prompt": PROMPT}, ensure_ascii=False, indent=1), encoding, newline="\r\n"
    )
    assert answer(capsys, "warm", f' "{file}" ', "--check") == PROMPT


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((PROJECT / "example_workflows" / "SD1.5.json").read_text(), "Export (API)"),
        ('{"1": ', "is not JSON"),
        ("[]", "API format"),
        ('{"1": {"class_type": "KSampler", "inputs": {}}}', "no Quickstep node"),
    ],
    ids=["editor", "cut", "list", "without"],
)
def test_warm_says_what_is_wrong_with_a_file(content, message, capsys, tmp_path):
    (tmp_path / "workflow.json").write_text(content)
    assert message in answer(capsys, "warm", str(tmp_path / "workflow.json"), code=1)["error"]


def test_warm_can_require_a_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("QUICKSTEP_EVERYWHERE", "1")
    (tmp_path / "workflow.json").write_text(
        json.dumps(to_prompt(saving(sample(load_unet(seeded.unet_file("sd15-tiny"))))))
    )
    with Server(tmp_path / "server", tmp_path / "cache") as server:
        flags = ["--cpu", "--base-directory", server.folder, "--extra-model-paths-config", server.folder / "paths.yaml"]
    command = [sys.executable, PROJECT, "warm", tmp_path / "workflow.json", "--json", "--comfyui", comfyui_path()]
    command += ["--backend", " AOTI", "--", *flags, "--disable-api-nodes"]
    refused = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    assert refused.returncode == 1 and "Not all blocks were built with aoti" in json.loads(refused.stdout)["error"]
    assert COMPILER_REMEDY in json.loads(refused.stdout)["error"]


def test_warm_leaves_nothing_to_build(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))
    output = sample(quickstep(load_unet(seeded.unet_file("sd15-tiny")), "torchscript"))
    (tmp_path / "workflow.json").write_text(json.dumps(to_prompt(saving(output))))
    with Server(tmp_path / "server", tmp_path / "cache") as server:
        flags = ["--cpu", "--base-directory", server.folder, "--extra-model-paths-config", server.folder / "paths.yaml"]
        command = [sys.executable, PROJECT, "warm", tmp_path / "workflow.json", "--json", "--comfyui", comfyui_path()]
        flags += ["--disable-api-nodes"]
        assert json.loads(subprocess.check_output([*command, "--backend", "torchscript", "--", *flags]))["builds"] == 5
        prompt = to_prompt(saving(output)) | {"99": {"class_type": "SaveLatent", "inputs": {"filename_prefix": "a"}}}
        (tmp_path / "workflow.json").write_text(json.dumps(prompt))
        dropped = subprocess.run([*command, "--", *flags], stdout=subprocess.PIPE, check=False)
        assert dropped.returncode == 1 and "node 99, SaveLatent" in json.loads(dropped.stdout)["error"]
        server.latent(output)
        assert server.status()["builds"] == 0 < server.status()["compiled_calls"]
