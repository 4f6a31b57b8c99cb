"""Blocks that read Python state by a random route, amid random hazards. `--long` runs 5,000 of them."""

import contextlib
import os
import sys
import types
from collections import Counter
from unittest import mock

import pytest
import torch
from state_routes import make_case

from quickstep.compilers.blocks.host import Host, HostOptions
from quickstep.compilers.runtime.catalogue import Catalogue
from support import Compiled, counting, switch_guards_off

BATCHES = 10


class PassedOptions(HostOptions):
    """Options as ComfyUI passes them. The tracer's tests also run on Pythons that can't import ComfyUI."""

    name = "transformer_options"

    def view(self, module, options):
        return dict(options)


@contextlib.contextmanager
def loaded(case):
    """Run the case's source as a module, and afterwards undo what it has done to the process."""
    module = sys.modules["random_case"] = types.ModuleType("random_case")
    softsign = mock.patch.object(torch.nn.functional, "softsign", torch.nn.functional.softsign)
    with mock.patch.dict(os.environ), softsign, mock.patch.object(torch.nn.PReLU, "forward", torch.nn.PReLU.forward):
        try:
            exec(case.source, vars(module))  # noqa: S102
            yield module
        finally:
            del sys.modules["random_case"]
            with contextlib.suppress(AttributeError):
                del torch.Tensor.sinc


def results(case, module, run):
    found = []
    for change in case.changes:
        exec(change, vars(module))  # noqa: S102
        with torch.inference_mode():
            found.append(module.call(run))
    return found, module.left_behind()


def is_close(a, b):
    return a.shape == b.shape and torch.allclose(a, b, atol=1e-6)


def fault_of(case, folder, is_one_run=True):
    def run(*args):
        if not is_one_run:
            model.new_run()
        return model(*args)

    with loaded(case) as module:
        expected, traces = results(case, module, module.model)
    assert not is_close(expected[0], expected[1]) or not is_close(expected[1], expected[2])
    with loaded(case) as module, counting() as moved:
        model = Compiled(module.model, host=Host(options=PassedOptions()))
        model.catalogue = Catalogue(folder)
        model.new_run()
        actual, ours = results(case, module, run)
    if not all(map(is_close, actual, expected)):
        return f"a wrong result, amid the hazard {case.hazard}"
    if ours != traces:
        return f"other side effects: {ours} against {traces}"
    if case.is_plain and moved["eager_calls"]:
        return f"not compiled: {moved.fallbacks}"
    return None if moved.fallbacks or not moved["eager_calls"] else "no reason was given"


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize("batch", [pytest.param(0, marks=pytest.mark.quick), *range(1, BATCHES)])
def test_the_result_and_the_side_effects_are_eagers(batch, is_long, tmp_path):
    """Ten cases share a cache, and so meet one another's traces."""
    size, faults = 500 if is_long else 20, Counter()
    for seed in range(batch * size, (batch + 1) * size):
        if fault := fault_of(case := make_case(seed), tmp_path / str(seed // 10)):
            faults[fault.partition(":")[0]] += 1
            lines = [line for line in case.source.splitlines() if "gain" in line or "returned =" in line]
            print(f"Seed {seed}: {fault}", *lines, *filter(None, case.changes), sep="\n")
    # Where a value may be one of several, the reader assumes the worst, and now and then leaves a block to Python.
    assert faults.pop("not compiled", 0) <= size // 100 and not faults


@pytest.mark.usefixtures("interpreter")
def test_with_no_guards_the_comparison_catches_each_change_between_two_runs(is_long, tmp_path, monkeypatch):
    switch_guards_off(monkeypatch)
    cases = [make_case(seed, first_gate=1) for seed in range(1000 if is_long else 60)]
    uniform = {seed: case for seed, case in enumerate(cases) if case.is_uniform}
    faults = {seed: fault_of(case, tmp_path / str(seed), is_one_run=False) for seed, case in uniform.items()}
    assert not {seed: fault for seed, fault in faults.items() if fault and not fault.startswith("not compiled")}
    assert sum("differs from the eager one" in (fault or "") for fault in faults.values()) > len(faults) / 5
