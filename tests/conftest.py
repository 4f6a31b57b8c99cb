import os
import re
import sys
from pathlib import Path

import pytest

import soft_gpu
from harness.host import PROJECT, TOO_OLD, comfyui_path, import_comfyui, import_quickstep

if "PYTEST_XDIST_WORKER" in os.environ:  # each process then has one core's worth of the machine
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("QUICKSTEP_WORKERS", "1")

os.environ["COMFYUI_PATH"] = str(comfyui_path())  # so that a clone is tried only once
import_quickstep()
if os.environ.get("QUICKSTEP_TEST_DEVICE") == "cuda":
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")  # as ComfyUI sets it
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the tolerances are fp32's
    import_comfyui()
else:
    import_comfyui("--cpu")
pytest.register_assert_rewrite("support", "host_support", "state_support")


class RootIsNoTestPackage:
    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == PROJECT else None


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the kills, sharing, soak and fuzzing at full length")


@pytest.fixture(scope="session")
def is_long(request):
    return request.config.getoption("--long")


def pytest_configure(config):
    config.pluginmanager.register(RootIsNoTestPackage())


def pytest_terminal_summary(terminalreporter):
    skipped = [report for report in terminalreporter.stats.get("skipped", []) if TOO_OLD in str(report.longrepr)]
    if skipped:
        advice = "Set COMFYUI_PATH to a recent one to run them."
        terminalreporter.write_line(f"{len(skipped)} cases could not run on {comfyui_path().name}. {advice}", red=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that start servers share builds, and so do the rest, so each half gets a process."""
    from quickstep.compilers.devices.toolchain import missing_compiler

    has_no_compiler = sys.platform == "win32" and bool(missing_compiler())
    for item in items:
        has_server = item.path.parent.name in ("server", "cli", "api")
        builds_slowly = bool(re.search(r"\b(aoti|inductor)\b", item.name))
        if soft_gpu.IS_PRESENT and builds_slowly and not (has_server or item.get_closest_marker("every_backend")):
            item.add_marker(pytest.mark.sweep)  # the servers' tests cover these backends
        if builds_slowly and item.get_closest_marker("slow_to_build"):
            item.add_marker(pytest.mark.sweep)
        if item.get_closest_marker("compiler") or builds_slowly:
            item.add_marker(pytest.mark.skipif(has_no_compiler, reason="needs a C++ compiler"))
        item.add_marker(pytest.mark.xdist_group(group_of(item.path, has_server)))


def group_of(path, has_server):
    """Name the tests that run in one process. Files that share no builds go to whichever process is free."""
    if path.parent.name in ("cache", "tracing", "tools") or path.stem.endswith(("edge_values", "fuzz", "workers")):
        return path.stem
    return "servers" if has_server and "afternoon" not in path.name else "library"


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """One cache for the whole run, so that each block is built once. QUICKSTEP_TEST_CACHE keeps it between runs."""
    folder = Path(os.environ.get("QUICKSTEP_TEST_CACHE") or tmp_path_factory.mktemp("cache"))
    os.environ["QUICKSTEP_CACHE"] = str(folder)
    os.environ["QUICKSTEP_CONFIG"] = str(tmp_path_factory.mktemp("config"))
    for name in "TRUST PUBLISH EVERYWHERE ATTENTION BACKEND BUILD_IN_BACKGROUND REPOSITORIES LOCKED".split():
        os.environ.pop(f"QUICKSTEP_{name}", None)
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A loopback Hub, for this process and for those that it starts. Everything of `fleet` is trusted."""
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    from harness.hub import TOKEN, LoopbackHub

    # An earlier test may have left a request that retries its ended Hub. Each refused connection would close the
    # client that huggingface_hub shares between threads, and so cut this test's requests off.
    monkeypatch.setattr(_http, "close_session", lambda: None, raising=False)
    with LoopbackHub() as server:
        settings = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}
        for name, value in (
            settings | {"HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1", "QUICKSTEP_TRUST": "fleet/*"}
        ).items():
            monkeypatch.setenv(name, value)
        for name, value in settings.items():
            monkeypatch.setattr(constants, name.replace("HF_ENDPOINT", "ENDPOINT"), value)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def own_headers(tmp_path_factory, monkeypatch):
    """Keep a test that prunes its cache in this process from the headers that other tests' workers share."""
    from quickstep.compilers.cache import upkeep
    from quickstep.compilers.support import headers

    monkeypatch.setattr(upkeep, "scratch_parent", tmp_path_factory.getbasetemp)
    return headers.folder_in(tmp_path_factory.getbasetemp(), may_create=True)


@pytest.fixture
def interpreter(monkeypatch, tmp_path):
    from support import use_interpreter

    return use_interpreter(monkeypatch, tmp_path / "cache")


@pytest.fixture
def no_races(monkeypatch):
    """For a test that counts a backend's calls."""
    from quickstep.compilers.runtime.race import Races

    monkeypatch.setattr(Races, "enter", lambda *args: False)


@pytest.fixture(autouse=True)
def seed():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_faults():
    """Fail a test in which the soft GPU met a kernel that it can't compute, or that a card would refuse."""
    yield
    assert not (soft_gpu.COMPUTES and soft_gpu.take_faults())
