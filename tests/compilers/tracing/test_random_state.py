"""Blocks that read Python state by a random route, which changes at a random call. `--long` runs 5,000 of them."""

import contextlib
import os
import sys
import types
from collections import Counter
from unittest import mock

import pytest
import torch
from state_routes import PRELUDE, make_case

from quickstep.compilers.blocks.host import Host, HostOptions
from quickstep.compilers.runtime.catalogue import Catalogue
from support import Compiled, counting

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
    with mock.patch.dict(os.environ), mock.patch.object(torch.nn.functional, "softsign", torch.nn.functional.softsign):
        try:
            exec(case.source, vars(module))  # noqa: S102
            yield module
        finally:
            del sys.modules["random_case"]
            with contextlib.suppress(AttributeError):
                del torch.Tensor.sinc


def results(case, module, call):
    found = []
    for change in case.changes:
        exec(change, vars(module))  # noqa: S102
        found.append(call(torch.linspace(-1, 1, 8).view(2, 4)))
    return torch.stack(found), module.left_behind()


def fault_of(case, folder):
    with loaded(case) as module, torch.inference_mode():
        expected, traces = results(case, module, module.model)
    assert not torch.allclose(expected[0], expected[1]) or not torch.allclose(expected[1], expected[2])
    with loaded(case) as module, counting() as moved:
        model = Compiled(module.model, host=Host(options=PassedOptions()))
        model.catalogue = Catalogue(folder)
        model.new_run()
        actual, ours = results(case, module, model)
    if not torch.allclose(actual, expected):
        return "a stale result"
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
            lines = [line for line in case.source.removeprefix(PRELUDE).splitlines() if "gain" in line]
            print(f"Seed {seed}: {fault}", *lines, *filter(None, case.changes), sep="\n")
    # Where a value may be one of several, the reader assumes the worst, and now and then leaves a block to Python.
    assert faults.pop("not compiled", 0) <= size // 100 and not faults
