"""A cache that is damaged, foreign, unwritable, stale or too large."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from plain_models import Net
from torch import nn

from harness.host import PROJECT
from harness.portable import link_folder, write_program
from quickstep.compilers.backends import BACKENDS
from quickstep.compilers.cache import upkeep
from quickstep.compilers.cache.store import Store
from quickstep.compilers.devices import Cpu, device_for
from quickstep.compilers.runtime import catalogue
from quickstep.compilers.support.digests import digest_bytes
from quickstep.compilers.support.errors import BuildError
from support import Compiled, Stack, swept

quick = pytest.mark.quick
X = torch.linspace(-1, 1, 80).view(2, 5, 8).sin()
DAMAGE = {
    "truncated": lambda content: content[: len(content) // 2],
    "flipped": lambda content: content[:5] + bytes([content[5] ^ 1]) + content[6:],
    "emptied": lambda content: b"",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def restarted(model, builds):
    model.catalogue.packages.builder.stop()
    model.restart()
    return model.check_compiled(X, builds=builds)


@pytest.mark.parametrize("backend", [pytest.param("torchscript", marks=quick), swept("aoti")])
def test_damaged_code_is_never_loaded_and_is_rebuilt(backend, folder, monkeypatch):
    loaded, load = [], BACKENDS[backend].load
    monkeypatch.setattr(
        BACKENDS[backend], "load", lambda file, device: loaded.append(file.read_bytes()) or load(file, device)
    )
    model = Compiled(Net(), backend)
    model.check_compiled(X, builds=1)
    for damage in DAMAGE.values():
        (package,) = folder.glob(f"v1/packages/*/*{BACKENDS[backend].suffix}")
        assert digest_bytes(loaded[-1]) == package.stem
        package.write_bytes(damaged := damage(package.read_bytes()))
        model.catalogue.packages._known.clear()  # as a restart would, but the worker stays warm
        model.new_run()
        model.check_compiled(X, builds=1)
        assert damaged not in loaded
    restarted(model, builds=0)


@quick
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("kind", ["traces", "packages", "verdicts"])
def test_a_damaged_document_is_made_again(kind, damage, folder):
    (model := Compiled(Net(), "torchscript")).check_compiled(X, builds=1)
    for file in (files := list(folder.glob(f"v1/{kind}/*/*.json"))):
        file.write_bytes(damage(file.read_bytes()))
    restarted(model, builds=int(kind == "packages"))
    restarted(model, builds=0)
    assert [digest_bytes(file.read_bytes()) == file.stem for file in folder.glob(f"v1/{kind}/*/*.json")] == [
        True
    ] * len(files)


@quick
def test_a_newer_format_is_passed_over_and_left_alone(folder):
    (model := Compiled(Net(), "torchscript")).check_compiled(X, builds=1)
    store, newer = model.catalogue.store, [folder / "v2" / "packages" / "key" / "file"]
    newer[0].parent.mkdir(parents=True)
    newer[0].touch()
    for file in list(folder.glob("v1/*/*/*.json")):
        file.unlink()
        newer.append(file.with_name(store.add_file(*file.parts[-3:-1], b'{"format": 2}', ".json")))
    restarted(model, builds=1)
    assert len(upkeep.survey(store)["packages"]) == 1 and all(map(Path.exists, newer))
    upkeep.clear(store)
    assert newer[0].exists()


@quick
@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_an_unwritable_folder_still_serves_and_builds(code, folder, monkeypatch):
    """Permissions don't bind an administrator, so the refusals are imitated."""
    (model := Compiled(Net(), "torchscript")).check_compiled(X, builds=1)

    def refusing(name):
        def method(path, *args, **kwargs):
            if folder not in path.parents:
                return real(path, *args, **kwargs)
            if code == errno.ENOSPC:
                real(path, args[0][:5])
            raise OSError(code, os.strerror(code))

        real = getattr(Path, name)
        return method

    before = set(folder.glob("v1/*/*/*"))
    for name in ["write_bytes"] + ["mkdir", "touch", "unlink"] * (code == errno.EROFS):
        monkeypatch.setattr(Path, name, refusing(name))
    restarted(model, builds=0)
    for block in model.model.blocks:
        block.config.scale = 2.0
    moved = model.check(X)
    assert (moved["builds"], moved["compiled_calls"]) == (1, 2) and os.strerror(code) in moved.notes
    model.new_run()
    model.check_compiled(X, builds=0)
    assert set(folder.glob("v1/*/*/*")) == before


@quick
def test_what_a_killed_writer_left_is_removed_at_the_next_start(folder):
    (left := folder / "v1" / "packages" / "key" / "a.partial").parent.mkdir(parents=True)
    left.touch()
    os.utime(left, (0, 0))
    (being_written := left.with_name("b.partial")).touch()
    catalogue.Catalogue(folder)
    assert not left.exists() and being_written.exists()


@quick
@pytest.mark.parametrize("change", ["torch", "driver"])
def test_a_slow_build_is_timed_again_after_a_change(change, interpreter, tmp_path, monkeypatch, request):
    clock = SimpleNamespace(now=0.0, compiled=1.0)
    interpreter.spoil = lambda outputs: setattr(clock, "now", clock.now + clock.compiled) or outputs
    monkeypatch.setattr(Cpu, "clock", lambda self: clock.now)
    monkeypatch.setattr(Cpu, "driver_program", "nvidia-smi")
    model = Compiled(Net(), "auto")
    for _ in range(3):
        model.new_run()
        model.check(X)
    clock.compiled = 0.0
    model.restart()
    assert "slower" in model.check(X).fallbacks
    if change == "torch":
        monkeypatch.setattr(torch, "__version__", "2.99.0")
        device_for.cache_clear()
        request.addfinalizer(device_for.cache_clear)
    else:
        monkeypatch.setenv("PATH", str(write_program(tmp_path / "nvidia-smi", "").parent))
    restarted(model, builds=int(change == "torch"))


@quick
@pytest.mark.parametrize("is_richer", [True, False])
def test_a_cache_from_a_host_with_other_cpu_flags_loads_or_says_why_not(is_richer, interpreter, monkeypatch):
    here = device_for(X.device)
    plain, rich = here.description, here.description | {"cpu": here.description["cpu"] + " amx_fp99"}
    monkeypatch.setitem(vars(here), "description", plain if is_richer else rich)
    (model := Compiled(Net())).check_compiled(X, builds=1)
    monkeypatch.setitem(vars(here), "description", rich if is_richer else plain)
    monkeypatch.setattr(interpreter, "missing", lambda device: "there is no compiler")
    model.restart()
    moved = model.check(X)
    assert (moved["builds"], moved["compiled_calls"]) == (0, 2 * is_richer)
    assert ("One needs a CPU with amx_fp99" in moved.notes) != is_richer


@quick
def test_a_build_that_fails_is_tried_once_until_a_restart(interpreter, monkeypatch):
    def fail(job):
        attempts.append(job)
        raise BuildError("this card has no fp8")

    model, attempts = Compiled(Net()), []
    with monkeypatch.context() as patch:
        patch.setattr(interpreter, "build", fail)
        for _ in range(3):
            assert "no fp8" in model.check(X).fallbacks
            model.new_run()
    assert len(attempts) == 1
    restarted(model, builds=1)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(8, 8), 1.0

    def forward(self, x, scale):
        return self.linear(x) * scale * self.gain


@quick
@pytest.mark.parametrize("changing", ["argument", "attribute"])
def test_ever_new_keys_reach_a_limit_and_the_cache_stays_within_its_own(changing, interpreter, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CACHE_GB", "0.00006")
    model, builds = Compiled(Stack(Scaled())), 0
    for number in range(catalogue.MAX_VARIANTS + 3):
        model.model.blocks[0].gain += changing == "attribute"
        moved = model.check(X, 0.5 + number * (changing == "argument"))
        builds += moved["builds"]
        assert upkeep.survey(model.catalogue.store)["bytes"] < 60_000 + 4 * 4096  # a timing follows each build
    assert builds == catalogue.MAX_VARIANTS and "limit of 32 variants" in moved.fallbacks


@quick
@pytest.mark.skipif(sys.platform == "win32", reason="Inductor precompiles no headers on Windows")
def test_the_cache_counts_the_room_that_it_takes_and_headers_go_first(folder, own_headers):
    for number in range(100):
        (store := Store(folder)).add_document("verdicts", f"key{number}", {"fault": None})
    assert upkeep.survey(store)["bytes"] == 100 * 2 * 4096
    for age, name in enumerate(("new.h.gch", "old.h.gch")):
        (own_headers / name).write_bytes(bytes(2**20))
        os.utime(own_headers / name, (10 - age, 10 - age))
    assert upkeep.survey(store)["bytes"] == 100 * 2 * 4096 + 2**21
    upkeep.prune(store, 2**21)
    assert [file.name for file in own_headers.glob("*.gch")] == ["new.h.gch"] and len(store.keys("verdicts")) == 100
    upkeep.clear(store)
    assert upkeep.survey(store)["bytes"] == 0


BUILD = """
import json, os, torch, quickstep
from plain_models import Net
from quickstep.compilers.runtime.catalogue import shared_catalogue
model = quickstep.build(quickstep.compile(Net().eval(), backend=os.environ["BACKEND"]), torch.randn(2, 5, 8))
scratch = [worker.scratch.path for worker in shared_catalogue().packages.builder._idle]
longest = max([len(str(path.relative_to(top.parent))) for top in scratch for path in top.rglob("*")], default=0)
print(json.dumps(quickstep.status() | {"torch": torch.__file__, "longest": longest}))
"""


@pytest.mark.parametrize("backend", ["aoti", swept("inductor")])
def test_python_the_cache_and_the_temporary_folder_under_an_awkward_name(backend, tmp_path):
    """The second process has never compiled. No path may reach Windows' limit below a folder of 60 characters."""
    (home := tmp_path / "my módels 模型").mkdir()
    link_folder(home / "quickstep", PROJECT)
    python = link_folder(home / "python", Path(sys.prefix)) / Path(sys.executable).relative_to(sys.prefix)
    env = os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(home))
    env |= {"QUICKSTEP_CACHE": str(home / "cache"), "PYTHONPATH": str(PROJECT / "tests"), "BACKEND": backend}
    for builds in (1, 0):
        status = json.loads(subprocess.check_output([python, "-c", BUILD], cwd=home, env=env))
        assert status["torch"].startswith(str(home))
        assert (status["builds"], status["compiled_calls"], status["fallbacks"]) == (builds, 2, []), status["fallbacks"]
        cached = [len(str(path.relative_to(home / "cache"))) for path in home.glob("cache/**/*")]
        assert 61 + max(status["longest"], *cached) < 260
