"""A clock that a test controls. Only blocks move it."""

import time
from types import SimpleNamespace

from quickstep.compilers.devices import Cpu
from quickstep.compilers.runtime import referee, report, session, verifier
from quickstep.compilers.runtime.trial import Trial


def use_clock(interpreter, monkeypatch):
    """A block takes 10 ms a token: times `clock.eager` if it is eager, and else times `clock.ratio(tokens)`."""
    clock = SimpleNamespace(now=0.0, eager=1.0, ratio=lambda tokens: 0.5, eager_trials=0)
    trial, uncompiled = Trial.eager, session.Session._run_uncompiled

    def in_a_trial(self, inputs, options):
        clock.now += 0.01 * inputs[0].shape[1] * clock.eager
        clock.eager_trials += 1
        return trial(self, inputs, options)

    def live(self, plain, site, module, outcome, call, answer):
        clock.now += 0.01 * call.tensors[0].shape[1] * clock.eager
        return uncompiled(self, plain, site, module, outcome, call, answer)

    def compiled(outputs):
        clock.now += 0.01 * outputs[0].shape[1] * clock.ratio(outputs[0].shape[1])
        return outputs

    interpreter.spoil = compiled
    monkeypatch.setattr(Trial, "eager", in_a_trial)
    monkeypatch.setattr(session.Session, "_run_uncompiled", live)
    monkeypatch.setattr(Cpu, "clock", lambda self: clock.now)
    for module in (referee, report, verifier):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now, monotonic=time.monotonic))
    return clock
