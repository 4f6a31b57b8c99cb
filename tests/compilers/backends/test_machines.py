"""Each kind of machine gets the best backend that works there, and advice that is true for it."""

import importlib
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from host_support import DEVICE, ON_GPU, all_compiled

from harness.families import FAMILIES, make_model, sample
from harness.host import PROJECT
from quickstep.compilers.backends import exporting
from quickstep.compilers.building import builder
from quickstep.compilers.devices import Cuda, Mps, Rocm, Xpu, device_for, toolchain
from quickstep.compilers.runtime import diagnosis
from quickstep.compilers.runtime.catalogue import shared_catalogue
from quickstep.compilers.runtime.status import STATUS
from quickstep.compilers.support import installation
from quickstep.compilers.support.reasons import Code, Reason
from quickstep.compilers.support.scratch import scratch_parent
from quickstep.nodes import LoadAOTIBlocks
from quickstep.nodes.words import in_words
from support import counting


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Return a function that describes a machine with no tools, and gives doctor's answer for it."""

    def describe(kind, platform="linux", release="2.9.1", packages=None, capability=(8, 9), has_headers=False):
        (home := tmp_path / "python_embeded").mkdir(exist_ok=True)
        for name in ["python.exe", "python312._pth", *["Python.h", "libs/python312.lib"] * has_headers]:
            (home / name).parent.mkdir(exist_ok=True)
            (home / name).touch()
        python = SimpleNamespace(platform=platform, executable=str(home / "python.exe"), base_prefix=str(home))
        for module in (toolchain, installation):
            monkeypatch.setattr(module, "sys", python)
        device, found = kind(torch.device("cpu")), packages or {}
        vars(device)["description"] = {"system": platform}
        for module in ("backends.aoti", "backends.inductor", "runtime.diagnosis"):
            monkeypatch.setattr(f"quickstep.compilers.{module}.device_for", lambda place: device)
        monkeypatch.setattr(diagnosis, "default_device", lambda: device.place)
        monkeypatch.setattr(torch, "__version__", release)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda place: capability)
        monkeypatch.setattr(toolchain, "has_triton", lambda: bool(found))
        listed = [SimpleNamespace(name=name, version=version) for name, version in found.items()]
        monkeypatch.setattr("importlib.metadata.distributions", lambda name=None: listed)
        monkeypatch.setattr("importlib.util.find_spec", lambda name: name == "pip" or None)
        monkeypatch.setattr("shutil.which", lambda name, path=None: None)
        monkeypatch.setattr("sysconfig.get_path", lambda name: str(home))
        monkeypatch.setenv("ROCM_HOME", str(home))
        return diagnosis.diagnose(probing=False)

    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))
    return describe


@pytest.mark.quick
@pytest.mark.parametrize(("release", "triton"), [("2.8.0+cu128", "3.4"), ("2.9.1", "3.5"), ("2.11.0+cu130", "3.6")])
def test_the_portable_build_is_one_step_from_inductor(release, triton, machine, tmp_path):
    report = machine(Cuda, "win32", release)
    assert (report["machine"]["installation"], report["best"]) == ("the portable build", "torchscript")
    assert re.search(rf'python.exe"? -s -m pip install triton-windows=={triton}\.\*`', report["next_step"])
    assert f"include and libs of Python 3.{sys.version_info.minor} into {tmp_path}" in report["next_step"]
    assert "Visual Studio" not in str(report) and "toolkit" not in str(report)

    report = machine(Cuda, "win32", release, {"triton-windows": "3.2.0.post21"}, has_headers=True)
    assert f"3.2.0.post21 does not fit torch {release}" in report["next_step"] and "headers" not in report["next_step"]
    report = machine(Cuda, "win32", release, {"triton-windows": f"{triton}.1.post22"}, has_headers=True)
    assert (report["best"], report["next_step"]) == ("inductor", None)


@pytest.mark.quick
def test_no_step_is_offered_that_can_not_work(machine):
    assert machine(Cuda, "win32", capability=(6, 1))["next_step"] is None
    assert "pypi.org/project/triton-windows" in machine(Cuda, "win32", "3.9.0")["next_step"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "platform", "packages", "best"),
    [
        (Rocm, "linux", {"pytorch-triton-rocm": "3.5.1"}, "inductor"),
        (Rocm, "linux", None, "torchscript"),
        (Rocm, "win32", None, "torchscript"),
        (Xpu, "linux", {"pytorch-triton-xpu": "3.5.0"}, "torchscript"),
        (Xpu, "win32", None, "torchscript"),
        (Mps, "darwin", None, "inductor"),
    ],
)
def test_other_makers_cards_hear_nothing_of_nvidias_tools(kind, platform, packages, best, machine):
    report = machine(kind, platform, packages=packages, has_headers=True)
    said = [*report["backends"].values(), *report["features"].values(), report["next_step"]]
    assert report["best"] == best and not re.search("nvidia|nvcc|nvrtc|cuda|rtx|triton-win", str(said), re.IGNORECASE)


@pytest.mark.parametrize("name", ["quickstep.json", "WanTransformerBlock/package.pt2"])
def test_windows_says_what_to_use_in_place_of_linux_packages(name, hub, monkeypatch, tmp_path):
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "is_windows", lambda: True)
    monkeypatch.setitem(device_for(DEVICE).description, "system", "Windows AMD64")
    hub.add("fleet/blocks", {name: (PROJECT / "tests" / "stored" / "v1" / "quickstep.json").read_bytes()})
    model = make_model(FAMILIES["Wan"])
    with counting() as moved:
        assert torch.equal(sample(LoadAOTIBlocks().load(model, "fleet/blocks")[0]), sample(model))
    assert "built on Linux, and Windows can't load it" in moved.fallbacks
    words = {in_words(Reason(Code(each["code"]), each["reason"])) for each in STATUS.report()["fallbacks"]}
    assert words and all('add "Apply Stable Fast UNet"' in each for each in words)
    assert not [each for each in hub.downloads if ".pt2" in each]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([r"C:\Comfy\python.exe", "-m", "pip", "a==1.*"], r"`C:\Comfy\python.exe -m pip a==1.*`"),
        ([r"C:\My AI (1)\python.exe", "D:\\a b\\"], r'`cmd /c call "C:\My AI (1)\python.exe" "D:\a b\\"`'),
        ([r"C:\R&D 100%\python.exe", "it's"], r"`& 'C:\R&D 100%\python.exe' 'it''s'` in PowerShell"),
    ],
)
def test_a_command_for_windows(words, expected, monkeypatch):
    monkeypatch.setattr(installation, "sys", SimpleNamespace(platform="win32"))
    assert installation.spelled(words) == expected


@pytest.mark.quick
def test_the_desktop_app_is_known_by_its_folders(monkeypatch, tmp_path):
    python = SimpleNamespace(executable=str(tmp_path / ".venv" / "Scripts" / "python.exe"), prefix=tmp_path / ".venv")
    monkeypatch.setattr(installation, "sys", python)
    (tmp_path / "custom_nodes").mkdir()
    assert installation.installation() == "the desktop app"
    (tmp_path / "main.py").touch()
    assert installation.installation() == "a plain environment"


@pytest.mark.quick
@pytest.mark.parametrize(("release", "is_static"), [("2.8.0", False), ("2.10.0", False), ("2.11.0", True)])
def test_windows_gets_a_launcher_that_takes_any_stream(release, is_static, monkeypatch):
    monkeypatch.setattr(exporting, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(torch, "__version__", release)
    assert exporting.inductor_settings().get("use_static_cuda_launcher", True) == is_static


WATCH = """
import os, sys
def watch(event, args, os=os, log=os.open({log!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)):
    if event in ("os.mkdir", "os.rename") or event == "open" and args[2] & os.O_CREAT:
        for path in args[: 1 + (event == "os.rename")]:
            os.write(log, os.fsencode(os.path.abspath(path)) + b"\\n") if not isinstance(path, int) else None
sys.addaudithook(watch)
"""


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="needs a card")
@pytest.mark.parametrize("has_static_launcher", [True, False])
def test_no_path_is_too_long_for_windows(has_static_launcher, monkeypatch, tmp_path):
    """Each folder that the user can choose counts as 60 characters. The hook can't be removed, and does no harm."""
    folders = [tmp_path / "cache", tmp_path / "triton", tmp_path / "inductor"]
    for name, folder in zip(("QUICKSTEP_CACHE", "TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR"), folders, strict=True):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setenv("TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER", str(int(has_static_launcher)))
    monkeypatch.setattr(builder, "_BOOTSTRAP", (watch := WATCH.format(log=str(tmp_path / "log"))) + builder._BOOTSTRAP)
    (tmp_path / "watch.py").write_text(watch)
    runpy.run_path(str(tmp_path / "watch.py"))
    with importlib.import_module("torch._inductor.config").patch(use_static_cuda_launcher=has_static_launcher):
        all_compiled(make_model(FAMILIES["Wan"]), "inductor", builds=1)
    shared_catalogue().packages.builder.stop()

    lengths = {}
    for path in map(Path, (tmp_path / "log").read_text().splitlines()):
        root = next(filter(path.is_relative_to, [*folders, scratch_parent()]), None)
        if root and ".pyc" not in path.name and not path.is_relative_to(sys.pycache_prefix or PROJECT):
            lengths[path] = 60 + 1 + len(str(path.relative_to(root)))
    longest = max(lengths, key=lengths.get)
    assert lengths[longest] < 260 and any(path.suffix == ".cubin" for path in lengths), longest
