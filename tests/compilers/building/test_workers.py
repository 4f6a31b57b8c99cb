"""Build workers: their pauses, the headers that they share, and the tools that they look for."""

import ctypes
import os
import shutil
import sys
import tempfile
import time

import filelock
import psutil
import pytest
import torch
from torch import nn

from harness.portable import write_program
from harness.server import is_gone, wait_for
from quickstep.compilers.backends import headers
from quickstep.compilers.building import builder as building
from quickstep.compilers.devices import toolchain
from quickstep.compilers.runtime.backlog import BACKLOG
from quickstep.compilers.support import scratch
from support import Compiled, Stack, failed_builds

posix = pytest.mark.skipif(sys.platform == "win32", reason="Inductor precompiles no headers on Windows")


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x * self.linear(x)


@pytest.mark.compiler
def test_a_pause_ends_a_background_build_and_it_starts_again(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path))
    model, x = Compiled(Stack(Gate()), "aoti", background=True), torch.ones(3, 4)
    builder = model.catalogue.packages.builder
    assert model.check(x)["eager_calls"] == 1
    worker = psutil.Process(wait_for(lambda: list(builder._busy), 60, "a worker")[0].process.pid)
    builder.pause(model)
    wait_for(lambda: is_gone(worker) and not builder.has_workers, 20, "the worker to end")
    time.sleep(0.5)
    assert model.session.progress.is_building and not builder.has_workers
    builder.resume(model)
    wait_for(lambda: not model.session.report.is_preparing, 300, "the build")
    model.new_run()
    model.check_compiled(x)
    builder.stop()


def test_a_worker_ends_together_with_its_compiler(tmp_path, monkeypatch):
    script = f"import os, time; open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid())); time.sleep(600)"
    monkeypatch.setenv("CXX", str(write_program(tmp_path / "c++", script)))
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))
    model = Compiled(Stack(Gate()), "aoti", background=True)
    assert model.check(torch.ones(3, 4))["eager_calls"] == 1
    pid = wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text(), 300, "the compiler")
    (worker,) = model.catalogue.packages.builder._busy
    processes = [psutil.Process(int(pid)), psutil.Process(worker.process.pid)]
    BACKLOG.stop()
    model.session.progress.cancel()
    wait_for(lambda: all(map(is_gone, processes)) and not worker.scratch.path.exists(), 60, "both to end")


@posix
@pytest.mark.quick
def test_unfinished_and_old_headers_are_removed(tmp_path):
    def write(name, start, age=0):
        (file := tmp_path / f"{name}.h.gch").write_bytes(start)
        os.utime(file, (0, time.time() - age))

    for age in range(1, 9):
        write(f"done{age}", b"gpch+014", age)
    for name in ("killed", "underway"):
        write(name, b"gpcWrite")
    with filelock.FileLock(tmp_path / "locks" / "underway.lock"):
        headers.tidy(tmp_path)
    assert {file.name[:-6] for file in tmp_path.glob("*.gch")} == {"underway", *[f"done{age}" for age in range(1, 7)]}


@posix
@pytest.mark.quick
@pytest.mark.parametrize("flaw", [None, "open to all", "a link"])
def test_headers_are_shared_only_through_a_private_folder(flaw, tmp_path, monkeypatch):
    from torch._inductor import codecache

    for name in ("_HEADER_DIR", "_HEADER_LOCK_DIR"):
        monkeypatch.setattr(codecache, name, "its own")
    folder = tmp_path / f"quickstep-headers-{os.getuid()}"
    if flaw == "a link":
        folder.symlink_to(tmp_path)
    elif flaw:
        folder.mkdir()
        folder.chmod(0o777)
    headers.share(tmp_path)
    assert ("its own" if flaw else str(folder)) == codecache._HEADER_DIR


@pytest.mark.quick
def test_a_toolkit_is_looked_for_where_torch_will_look(tmp_path, monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    for name in ("bin", "include"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("PATH", str(write_program(tmp_path / "bin" / "nvcc", "").parent))
    assert "CUDA_HOME" in toolchain.missing_cuda_toolkit()
    (tmp_path / "include" / "cuda.h").touch()
    assert toolchain.missing_cuda_toolkit() is None
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "gone"))
    assert "CUDA_HOME" in toolchain.missing_cuda_toolkit()


@pytest.fixture
def broken_compiler(tmp_path, monkeypatch):
    """It says that the disk is full, in German unless it is asked for English. It notes each time that it runs."""
    words = "'No space left on device' if os.environ.get('LANGUAGE') == 'en' else 'Kein Speicherplatz'"
    script = f"import os; open({str(tmp_path / 'runs')!r}, 'a').write('.'); sys.exit('error: ' + ({words}))"
    version = "if {'--version', '-v'} & {*sys.argv}: print('g++ (GCC) 12.2.0'); sys.exit()\n"
    monkeypatch.setenv("CXX", str(write_program(tmp_path / "g++", version + script)))
    monkeypatch.setenv("LANGUAGE", "de")
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))
    model = Compiled(Stack(Gate()), "auto")
    yield model
    model.catalogue.packages.builder.stop()


@pytest.mark.compiler
def test_a_full_disk_costs_one_build_and_is_tried_again_when_it_has_room(broken_compiler, tmp_path, monkeypatch):
    model, x, runs = broken_compiler, torch.ones(3, 4), []
    for free in [2**20] * 5 + [2**40]:
        monkeypatch.setattr(building, "free_space", lambda free=free: free)
        model.new_run()
        moved = model.check(x)
        runs.append((tmp_path / "runs").stat().st_size)
        assert ("1 MB free" in moved.fallbacks and "TMPDIR" in moved.fallbacks) == (free == 2**20)
    assert runs[0] == runs[4] < runs[5]
    # With room again, only the compiler's words told of a shortage.
    assert not failed_builds(model) and not list((tmp_path / "cache").glob("v1/probes/*/*"))


@pytest.mark.quick
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which file a process has loaded")
def test_another_programs_temporary_folder_is_not_adopted(tmp_path, monkeypatch):
    scratch.own_folder()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch.adopting("data/model.so"):
        for name in ("theirs", "ourown"):
            (tmp_path / name / "data").mkdir(parents=True)
            shutil.copy(psutil._psutil_linux.__file__, tmp_path / name / "data" / "model.so")
        ctypes.CDLL(str(tmp_path / "ourown" / "data" / "model.so"))
    assert [(scratch.own_folder() / f"{name}.adopted").exists() for name in ("theirs", "ourown")] == [False, True]
