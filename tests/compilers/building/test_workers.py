"""Build workers: their pauses, the headers that they share, and the tools that they look for."""

import os
import sys
import time

import filelock
import psutil
import pytest
import torch
from torch import nn

from harness.portable import write_program
from harness.server import is_gone, wait_for
from quickstep.compilers.backends import headers
from quickstep.compilers.devices import toolchain
from support import Compiled, Stack

posix = pytest.mark.skipif(sys.platform == "win32", reason="Inductor precompiles no headers on Windows")


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x * self.linear(x)


def test_a_pause_ends_a_background_build_and_it_starts_again(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path))
    model, x = Compiled(Stack(Gate()), "aoti", background=True), torch.ones(3, 4)
    builder = model.catalogue.packages.builder
    assert model.check(x)["eager_calls"] == 1
    worker = psutil.Process(wait_for(lambda: list(builder._busy), 20, "a worker")[0].process.pid)
    builder.pause(model)
    wait_for(lambda: is_gone(worker) and not builder.has_workers, 20, "the worker to end")
    time.sleep(0.5)
    assert model.session.progress.is_building and not builder.has_workers
    builder.resume(model)
    model.session.progress.wait()
    model.check_compiled(x)
    builder.stop()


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
