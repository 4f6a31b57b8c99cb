"""With builds in the background, a run only notes what it needs. A user who waits sees how far it has come."""

import gc
import re
import threading
import weakref
from concurrent.futures import Future

import comfy.model_management
import pytest
import torch
from host_support import same_picture
from plain_models import Net
from torch import nn

from harness.families import FAMILIES, make_model, sample
from harness.server import wait_for
from quickstep.compilers.blocks.host import Host, HostUser
from quickstep.compilers.runtime import backlog
from quickstep.compilers.runtime.backlog import BACKLOG
from quickstep.compilers.runtime.progress import Progress
from quickstep.compilers.runtime.report import Report
from quickstep.compilers.runtime.status import STATUS
from quickstep.compilers.support.errors import TransientBuildError
from quickstep.compilers.support.pace import Pace
from quickstep.compilers.support.reasons import Code
from quickstep.compilers.support.tasks import Task
from quickstep.compilers.tracing.tracer import Tracer
from quickstep.nodes import ApplyStableFastUnet
from support import Compiled, Stack, counting

pytestmark = pytest.mark.quick
X = torch.randn(2, 5, 8)


@pytest.fixture(autouse=True)
def threads(interpreter, monkeypatch):
    """The threads that have traced, built and loaded."""
    seen = {}

    def noting(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args: seen.setdefault(name, set()).add(threading.get_ident()) or real(*args)
        )

    for owner, name in ((Tracer, "_record"), (interpreter, "build"), (interpreter, "load")):
        noting(owner, name)
    monkeypatch.setattr(backlog, "_IDLE_SECONDS", 0.02)
    BACKLOG.forget_savings()
    yield seen
    BACKLOG.stop()


def until_prepared():
    wait_for(lambda: not BACKLOG.size, 60, "the backlog")


def codes(model):
    return [reason.code for reason in model.session.report.reasons]


def test_a_run_only_notes_its_needs_and_a_later_one_is_compiled(threads):
    model = Compiled(Net(), background=True)
    for is_restart in (False, True):
        with BACKLOG.busy():
            moved = model.check(X)
            report = model.session.report
            assert (moved["compiled_calls"], moved.fallbacks, codes(model), threads) == (0, "", [Code.PREPARING], {})
            assert report.is_preparing
        until_prepared()
        assert set(threads) == ({"load"} if is_restart else {"_record", "build", "load"})
        assert not report.is_preparing and report.counts["builds"] == (not is_restart)
        model.new_run()
        model.check_compiled(torch.randn(2, 7, 8), builds=0)
        assert threading.get_ident() not in set().union(*threads.values())
        threads.clear()
        model.restart()


def test_packages_that_were_loaded_ahead_serve_the_first_run_after_a_restart():
    Compiled(network := Net()).check_compiled(X, builds=1)
    model = Compiled(network, background=True)
    model.restart()
    model.catalogue.packages.preload(X.device, Pace())
    model.check_compiled(X, builds=0)


def test_a_host_that_is_never_idle_gets_there_in_a_twentieth_of_its_time(threads, interpreter, monkeypatch):
    now, record = [BACKLOG._clock()], Tracer.program
    monkeypatch.setattr(BACKLOG, "_clock", lambda: now[0])
    monkeypatch.setattr(Tracer, "program", lambda *args: now.__setitem__(0, now[0] + 2) or record(*args))
    model, seconds = Compiled(Net(), background=True), 0
    with BACKLOG.busy():
        while model.check(X)["eager_calls"] and seconds < 200:
            now[0], seconds = now[0] + 1, seconds + 1
            model.new_run()
    assert 40 <= seconds < 100 and set().union(*threads.values()) == {threading.get_ident()}
    monkeypatch.undo()
    BACKLOG._count_job(0)


def test_a_long_run_is_compiled_before_it_ends(monkeypatch):
    now = [BACKLOG._clock()]
    monkeypatch.setattr(BACKLOG, "_clock", lambda: now[0])
    model, compiled = Compiled(Net(), background=True), []
    with BACKLOG.busy():
        for _ in range(6):
            compiled.append(model.check(X)["compiled_calls"])
            now[0] += 60
    assert compiled[0] == 0 and compiled[-1] == 2
    monkeypatch.undo()
    BACKLOG._count_job(0)


def test_a_job_breaks_off_a_trace_and_it_is_made_again(monkeypatch):
    model, job, record = Compiled(Net(), background=True), BACKLOG.busy(), Tracer._record
    records = []

    def starting_a_job(*args):
        records.append(args[1])
        if len(records) == 2:
            job.__enter__()
        return record(*args)

    monkeypatch.setattr(Tracer, "_record", starting_a_job)
    model(X)
    wait_for(lambda: len(records) == 2, 60, "the trace")
    model.new_run()
    assert model.check(X)["eager_calls"] == 2 == len(records)
    job.__exit__(None, None, None)
    until_prepared()
    model.new_run()
    model.check_compiled(X)


def test_waiting_work_keeps_no_model_and_no_input_alive():
    gc.disable()
    try:
        with BACKLOG.busy():
            model, x = Compiled(Net(), background=True), X.clone()
            model(x)
            report, held = model.session.report, [weakref.ref(x), weakref.ref(model.model.blocks[0].up.weight)]
            del x
            assert held[0]() is None and BACKLOG.size == 2
            del model
            assert held[1]() is None and BACKLOG.size == 0 and not report.is_preparing
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("error", "code"),
    [(TransientBuildError("it is full", Code.DISK_FULL), Code.DISK_FULL), (KeyError("it is full"), Code.OWN_ERROR)],
)
def test_a_failure_in_the_background_reaches_the_report_and_the_status(error, code, interpreter, monkeypatch):
    def fail(job):
        raise error

    monkeypatch.setattr(interpreter, "build", fail)
    model, before = Compiled(Net(), background=True), STATUS.report()["codes"].get(code.value, 0)
    with counting() as moved:
        with BACKLOG.busy():
            model(X)
            model.session.report.finish()
        until_prepared()
    assert codes(model) == [Code.PREPARING, code] and "it is full" in moved.fallbacks
    assert STATUS.report()["codes"][code.value] == before + 1


def test_a_run_is_preparing_until_the_work_is_done_whoever_does_it():
    model = Compiled(Net(), background=True)
    with BACKLOG.busy():
        model(X)
        first = model.session.report
        model.new_run()
        model(X)
        assert first.is_preparing
        Compiled(model.model).check_compiled(X)
        assert not first.is_preparing and not BACKLOG.size


def test_a_late_cancel_loses_no_work():
    model = make_model(FAMILIES["Wan"])
    node = ApplyStableFastUnet().apply(model, False, "interpreter", None, True)[0]
    with BACKLOG.busy():
        sample(node)
        comfy.model_management.interrupt_current_processing()
    until_prepared()
    comfy.model_management.interrupt_current_processing(False)
    assert same_picture(model, compiled=node)["eager_calls"] == 0


def test_no_job_waits_for_a_load_in_the_background(interpreter, monkeypatch):
    is_loading, may_end, load = threading.Event(), threading.Event(), interpreter.load
    monkeypatch.setattr(interpreter, "load", lambda *args: is_loading.set() or (may_end.wait(30) and load(*args)))
    (model := Compiled(Net(), background=True))(X)
    assert is_loading.wait(60)
    model.new_run()
    assert model.check(X)["eager_calls"] == 2
    may_end.set()
    until_prepared()
    model.new_run()
    model.check_compiled(X)


def test_the_backend_none_uses_the_cache_and_builds_nothing():
    model = Compiled(Net(), "none")
    assert model.check(X)["builds"] == 0 and codes(model) == [Code.NOT_LOADED]
    Compiled(model.model).check_compiled(X, builds=1)
    model.restart()
    model.check_compiled(X, builds=0)


def percents(said):
    assert said[-1] == "" and all(re.fullmatch(r"Preparing: \d+%, about \d+ (s|min) left", text) for text in said[:-1])
    return [int(re.search(r"\d+", text)[0]) for text in said[:-1]]


def test_a_backend_without_workers_shows_progress_too():
    said, user = [], HostUser()
    user.progress = said.append
    blocks = [nn.Sequential(nn.Linear(8, width), nn.Linear(width, 8)) for width in (3, 4, 5, 6)]
    network = Stack(*[Wrapping(block) for block in blocks])
    Compiled(network, host=Host(user=user)).check_compiled(X)
    assert percents(said) == [0, 25, 50, 75]


class Wrapping(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


def test_progress_only_rises_when_more_builds_turn_up():
    said, user, blocks = [], HostUser(), [nn.Linear(width, 1) for width in range(1, 6)]
    user.progress, progress = said.append, Progress(blocks, user, Report(), is_waited_for=True)
    for block, builds in zip(blocks, [1, 0, 0, 4], strict=False):  # the last block is never met
        progress.meet(block)
        progress.begin_work()
        for _ in range(builds):
            gate = Future()
            progress.follow(task := Task(lambda poll, gate=gate: gate.result()))
            gate.set_result(None)
            task.wait(lambda: None)
    progress.expect_no_more()
    shown = percents(said)
    assert shown == sorted(shown) and shown[0] == 0 and 50 < shown[-1] < 100
