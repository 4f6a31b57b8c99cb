"""Installed copies work away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from harness import seeded
from harness.host import PROJECT
from harness.portable import link_folder
from harness.server import Server, distance
from harness.workflows import load_unet, quickstep, sample
from quickstep.cli import main
from quickstep.compilers.support.environment import VERSION
from quickstep.nodes import NODE_CLASS_MAPPINGS
from support import counting, swept


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"], check=True)


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(PROJECT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))


def as_wheel(source):
    pip("wheel", source, "--wheel-dir", source.parent)
    return next(source.parent.glob("comfyui_quickstep-*.whl"))


def as_git_url(source):
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run(
            ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command], cwd=source, check=True
        )
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, swept(as_git_url)])
@pytest.mark.compiler
def test_installed_copy_linked_into_custom_nodes(package, source, cache, tmp_path):
    pip("install", package(source), "--target", tmp_path / "site")
    source.rename(tmp_path / "gone")
    unet = load_unet(seeded.unet_file("sd15-tiny"))
    with Server(tmp_path / "server", cache, packs={"quickstep": tmp_path / "site" / "quickstep"}) as server:
        assert distance(server.latent(sample(quickstep(unet, "aoti"))), server.latent(sample(unet))) < 1e-3
        assert server.status()["compiled_calls"] > 0 == server.status()["eager_calls"]
        assert server.get("/workflow_templates")["quickstep"]
        assert "/extensions/quickstep/quickstep.js" in server.get("/extensions")
    program, env = (
        shutil.which("quickstep", path=tmp_path / "site" / "bin"),
        os.environ | {"PYTHONPATH": str(tmp_path / "site")},
    )
    assert json.loads(subprocess.check_output([program, "cache", "--json"], env=env, cwd=tmp_path))["packages"]


@pytest.mark.quick
def test_importing_the_package_loads_neither_torch_nor_comfyui(tmp_path):
    link_folder(tmp_path / "quickstep", PROJECT)
    code = "import quickstep, sys; print('torch' in sys.modules, 'comfy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split() == ["False", "False"]


@pytest.mark.quick
def test_an_older_torch_gets_a_message_and_the_workflow_runs(monkeypatch, capsys):
    monkeypatch.setattr("torch.__version__", "2.7.1+cu128")
    message, given = "torch 2.7.1+cu128 is too old. Update it to 2.8 or later", object()
    for node in NODE_CLASS_MAPPINGS.values():
        with counting() as moved:
            assert getattr(node(), node.FUNCTION)(**dict.fromkeys(node.INPUT_TYPES()["required"], given)) == (given,)
        assert message in moved.fallbacks
    assert main(["doctor"]) == 1 and message in capsys.readouterr().err
    with pytest.raises(ImportError, match=re.escape(message)):
        sys.modules["quickstep"].compile  # noqa: B018


@pytest.mark.quick
def test_the_registry_reads_what_comfyui_installs():
    project = pytest.importorskip("tomllib").loads((PROJECT / "pyproject.toml").read_text())["project"]
    assert project["dependencies"] == re.findall(r"^\w+", (PROJECT / "requirements.txt").read_text(), re.MULTILINE)
    assert project["version"] == VERSION
