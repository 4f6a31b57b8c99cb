"""Which ComfyUI the tests run on."""

import subprocess

import pytest

from harness import host

pytestmark = pytest.mark.quick


def make_comfyui(folder, is_recent=True):
    (folder / "comfy").mkdir(parents=True)
    for name in ["model_patcher.py", "model_prefetch.py"][: 1 + is_recent]:
        (folder / "comfy" / name).touch()
    return folder


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A work folder with only the oldest ComfyUI, and an upstream that doesn't exist."""
    monkeypatch.delenv("COMFYUI_PATH")
    monkeypatch.setenv("QUICKSTEP_DEV", str(tmp_path / "work"))
    monkeypatch.setattr(host, "UPSTREAM", str(tmp_path / "upstream"))
    return make_comfyui(tmp_path / "work" / "comfyui-0.3.75", is_recent=False).parent


def test_the_variable_comes_first_and_then_the_newest_copy(work, tmp_path, monkeypatch):
    for release in ("0.9", "0.33", "0.31.1"):
        make_comfyui(work / f"comfyui-{release}")
    assert host.comfyui_path() == work / "comfyui-0.33"
    monkeypatch.setenv("COMFYUI_PATH", f' "{make_comfyui(tmp_path / "own")}" ')
    assert host.comfyui_path() == (tmp_path / "own").resolve()


def test_the_pinned_release_is_cloned_once(work, tmp_path):
    upstream, author = make_comfyui(tmp_path / "upstream"), ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    release = [["init"], ["add", "."], ["commit", "-m", "release"], ["tag", f"v{host.RECENT_RELEASE}"]]
    for words in [*release, ["rm", "comfy/model_patcher.py"], ["commit", "-m", "later"]]:
        subprocess.run(["git", *author, *words], cwd=upstream, check=True, capture_output=True)
    assert (host.comfyui_path() / "comfy" / "model_patcher.py").exists()
    upstream.rename(tmp_path / "gone")
    assert host.comfyui_path() == work / f"comfyui-{host.RECENT_RELEASE}"


def test_without_a_clone_the_oldest_stands_in(work, capsys):
    assert host.comfyui_path() == work / "comfyui-0.3.75" and "could not be cloned" in capsys.readouterr().err
    assert [folder.name for folder in work.iterdir()] == ["comfyui-0.3.75"]
