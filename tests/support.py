"""Helpers for tests that run the compiler in this process."""

import contextlib
import dataclasses
import json
import shutil
from collections import Counter

import pytest
import torch
from torch import nn

from harness.host import TOO_OLD, comfyui_path, is_recent
from harness.server import distance
from quickstep.compilers.backends import BACKENDS
from quickstep.compilers.backends.base import Backend
from quickstep.compilers.blocks.host import Host
from quickstep.compilers.blocks.watch import Watch
from quickstep.compilers.cache.evidence import FAILED_BUILD
from quickstep.compilers.cache.store import Store
from quickstep.compilers.ir.program import Program
from quickstep.compilers.ir.sizes import ShapeGuards
from quickstep.compilers.runtime.catalogue import Catalogue, shared_catalogue
from quickstep.compilers.runtime.model_state import ModelState
from quickstep.compilers.runtime.session import Session
from quickstep.compilers.runtime.status import STATUS
from quickstep.compilers.settings import Settings
from quickstep.compilers.tracing.guards import Guards

#: Tests take the compiler away by naming a missing one in CXX.
COMPILER_REMEDY = "Correct or unset CXX"
IS_RECENT = is_recent(comfyui_path())
needs_recent = pytest.mark.skipif(not IS_RECENT, reason=TOO_OLD)


def case(*values, is_swept=False, is_available=True):
    """One case of a test. It is skipped, and counted, if this ComfyUI is too old for it."""
    marks = [pytest.mark.sweep] if is_swept else []
    return pytest.param(*values, marks=[*marks, pytest.mark.skipif(not is_available, reason=TOO_OLD)])


def swept(*values):
    """A case that runs with `-m sweep`. Its builds are slow, and another case of its test stays in CI."""
    return case(*values, is_swept=True)


class Interpreter(Backend):
    """A backend that builds instantly. It runs only the traced operators, so whatever a trace freezes stays frozen."""

    name, suffix, uses_worker = "interpreter", ".program", False

    def __init__(self):
        self.spoil = lambda outputs: outputs

    def build(self, job):
        return json.dumps(dataclasses.asdict(job.program)).encode(), ShapeGuards([], [])

    def load(self, file, device):
        program = Program(**json.loads(file.read_text()))
        return lambda inputs: self.spoil(program.run(inputs))


def use_interpreter(monkeypatch, folder):
    """Make the interpreter the only backend, on an empty cache."""
    backend = Interpreter()
    monkeypatch.setenv("QUICKSTEP_CACHE", str(folder))
    for name in reversed(list(BACKENDS)):  # undoing puts the last back first, and `auto` goes by their order
        monkeypatch.delitem(BACKENDS, name)
    monkeypatch.setitem(BACKENDS, backend.name, backend)
    return backend


@contextlib.contextmanager
def counting():
    """Yield how far the counters move within the context. Its `fallbacks` are those met within it."""
    moved = Counter()
    STATUS._fallbacks.clear()
    STATUS._notes.clear()
    before = STATUS.report()
    try:
        yield moved
    finally:
        after = STATUS.report()
        moved.update({name: after[name] - before[name] for name in after if type(after[name]) is int})
        moved.notes = " | ".join(after["notes"])
        moved.reasons = {entry["reason"] for entry in after["fallbacks"]}
        moved.fallbacks = " | ".join(f"{entry['block']}: {entry['reason']}" for entry in after["fallbacks"])


def failed_builds(model):
    evidence = model.catalogue.evidence
    return [key for topic, key in evidence._table(FAILED_BUILD, None) if topic is FAILED_BUILD]


def switch_guards_off(monkeypatch):
    """Let every stored trace of a block hold, whatever has changed since."""
    monkeypatch.setattr(Guards, "watch", lambda *args: Watch())
    monkeypatch.setattr(Guards, "options_hold", lambda *args: True)


def copy_without(cache, folder, *blocks):
    """Copy a cache, leaving out the packages of some kinds of block. Return the copy, and the keys that it lacks."""
    store = Store(folder)
    for kind in ("traces", "packages", "verdicts", "probes"):
        with contextlib.suppress(OSError):  # other tests may be writing to it
            shutil.copytree(Store(cache).root / kind, store.root / kind, ignore=shutil.ignore_patterns("*.partial"))
    return store, forget(store, *blocks)


def share_builds(folder, cache):
    """Give the run's cache the builds of a test that had to start with none."""
    for kind in ("traces", "packages"):
        with contextlib.suppress(OSError):
            shutil.copytree(Store(folder).root / kind, Store(cache).root / kind, dirs_exist_ok=True)


def forget(store, *blocks):
    keys = [key for key in store.keys("packages") for m in store.documents("packages", key) if m["block"] in blocks]
    for key in keys:
        store.forget("packages", key)
    return set(keys)


class Stack(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x, *args):
        for block in self.blocks:
            x = block(x, *args)
        return x


class Compiled:
    """A model under one session. `restart()` forgets all that isn't in the cache folder."""

    def __init__(self, model, backend="interpreter", host=None, **settings):
        self.model, self.settings, self.host = model.eval(), Settings(backend, **settings), host or Host()
        self.catalogue, self.memory = shared_catalogue(), ModelState()
        self.new_run()

    def new_run(self):
        self.session = Session(self.model, self.host, self.catalogue, self.memory, self.settings)

    def restart(self):
        self.catalogue = Catalogue(self.catalogue.store.root.parent)
        self.new_run()

    def __call__(self, *args):
        with torch.inference_mode(), self.session.routing():
            return self.model(*args)

    def eager(self, *args):
        with torch.inference_mode():
            return self.model(*[arg.clone() if torch.is_tensor(arg) else arg for arg in args])

    def check(self, *args):
        """Assert that the result equals the eager one, and return how the counters moved."""
        expected = self.eager(*args)
        with counting() as moved:
            moved.result = self(*args)
        assert distance(moved.result, expected) < 1e-4
        return moved

    def check_compiled(self, *args, builds=None):
        moved = self.check(*args)
        assert moved["compiled_calls"] > 0 == moved["eager_calls"], moved.fallbacks
        assert builds in (None, moved["builds"])
        return moved.result
