"""Ten times the input takes at most about ten times the work. Work is counted in calls, so a busy machine can't err."""

import importlib
import sys
import threading
import types

import pytest
import torch
from plain_models import Net

from quickstep.compilers.cache import upkeep
from quickstep.compilers.cache.store import Store
from quickstep.nodes import NODE_CLASS_MAPPINGS, jobs, sources
from support import Compiled

pytestmark = pytest.mark.quick


def calls_made(function):
    count = 0

    def tick(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(tick)
    try:
        result = function()
    finally:
        sys.setprofile(None)
    return count, result


@pytest.fixture(autouse=True)
def classes(monkeypatch):
    class Merge:
        RETURN_TYPES = ("MODEL",)
        INPUT_TYPES = staticmethod(lambda: {"required": {"model1": ("MODEL",), "model2": ("MODEL",)}})

    known = importlib.import_module("nodes").NODE_CLASS_MAPPINGS | NODE_CLASS_MAPPINGS | {"Merge": Merge}
    monkeypatch.setattr(sources, "node_classes", lambda: known | {"PackCompiler": Merge})


def chain(count, ours=False):
    """Merge alike loaders one after another. With `ours`, our node follows each loader."""
    prompt, last = {}, None
    for n in range(count):
        prompt[source := f"loader{n}"] = {"class_type": "UNETLoader", "inputs": {"unet_name": "a"}}
        if ours:
            prompt[source := f"ours{n}"] = {"class_type": "ApplyStableFastUnet", "inputs": {"model": [f"loader{n}", 0]}}
        inputs = {"model1": [last or source, 0], "model2": [source, 0]}
        prompt[last := f"merge{n}"] = {"class_type": "Merge", "inputs": inputs}
    return prompt, last


def assert_linear(work, small=30):
    few, many = work(small), work(10 * small)
    assert many < 11 * few, (few, many)


def test_finding_the_sources():
    def work(count):
        prompt, last = chain(count)
        prompt["end"] = {"class_type": "PackCompiler", "inputs": {"model1": [last, 0]}}
        calls, found = calls_made(lambda: sources.find_sources(prompt))
        assert [source.is_already_compiled for source in found] == [True] * count
        return calls

    assert_linear(work)


def test_the_switch():
    def work(count):
        prompt, last = chain(count)
        prompt["merge0"]["class_type"] = "PackCompiler"
        calls, kinds = calls_made(lambda: sources.kinds_with_another_compiler(prompt))
        assert kinds == {"MODEL"} and not sources.kinds_with_another_compiler(chain(count)[0])
        return calls

    assert_linear(work)


@pytest.mark.parametrize("growing", ["nodes", "jobs"])
def test_the_jobs_route(growing, monkeypatch):
    def work(count):
        prompt, last = chain(count if growing == "nodes" else 5, ours=True)
        status = {"messages": [("execution_cached", {"nodes": list(prompt), "timestamp": 1})]}
        history = {n: {"prompt": (n, str(n), prompt, {}, [last]), "status": status} for n in range(count)}
        history = history if growing == "jobs" else {0: history[0]}
        queue = types.SimpleNamespace(mutex=threading.RLock(), currently_running={}, get_history=lambda **_: history)
        monkeypatch.setattr(jobs, "job_queue", lambda: queue)
        calls, answer = calls_made(jobs.recent_jobs)
        assert all("ComfyUI reused" in node["lines"][0] for node in answer["jobs"][0]["nodes"].values())
        return calls

    assert_linear(work)


def test_a_new_trace_reads_no_other(interpreter, tmp_path, monkeypatch):
    def work(count):
        monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / str(count)))
        for number in range(count):
            Store(tmp_path / str(count)).add_document("traces", f"key{number}", {"example": [[2]]})
        stamps = {file: file.stat().st_mtime_ns for file in tmp_path.glob(f"{count}/v1/traces/*/*")}
        Compiled(Net()).check_compiled(torch.randn(1, 5, 8))
        assert len(stamps) == count and stamps == {file: file.stat().st_mtime_ns for file in stamps}
        store = Store(tmp_path / str(count))
        return calls_made(lambda: (upkeep.prune(store), upkeep.survey(store)))[0]

    assert_linear(work, small=100)
