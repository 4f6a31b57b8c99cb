"""Try the attention kernels that could crash in a worker, before the server runs them."""

import functools
import inspect
import sys
from pathlib import Path
from typing import Any

import torch

from ....compilers.blocks.arguments import dtype_name
from ....compilers.blocks.host import Host
from ....compilers.building.builder import Builder
from ....compilers.devices import device_for
from ....compilers.runtime.backlog import BACKLOG
from ....compilers.runtime.progress import Progress
from ....compilers.runtime.status import STATUS
from ....compilers.support.errors import BuildError, TransientBuildError, summary
from ....compilers.support.pace import TRIAL_SECONDS, Pace, Postponed
from ....compilers.support.tasks import Poll
from ..attention import Attention
from .ledger import Finding, Ledger
from .offer import AttentionKernel

NO_ROOM = Finding("there was too little memory for it in this run", is_passing=True)
WAITING = Finding("it is tried once the work in the background is done", is_passing=True)
_TRIAL_TOKENS = 4096
_CPU_TRIAL_TOKENS = 256
# Not the builds' workers: ComfyUI changes torch's settings as it is imported, and nobody should wait behind a build.
_workers = Builder(STATUS)


def first_trials(
    kernels: list[AttentionKernel], call: Attention, ledger: Ledger, host: Host, pace: Pace, progress: Progress
) -> dict[str, Finding]:
    """Try each kernel that may crash in a worker, unless its finding is stored.

    Return a finding for each kernel that may not run in the server, by its name. A trial that `pace` postpones goes on
    the backlog, and its kernel gets `WAITING`.
    """
    inputs = _made_up_inputs(call)
    device = call.q.device
    findings = {}
    try:
        for kernel in kernels:
            if not kernel.may_crash:
                continue
            trial = functools.partial(_trial, kernel, inputs, device, ledger)
            try:
                if (finding := ledger.finding(kernel.identity, inputs)) is None:
                    with pace.work(TRIAL_SECONDS):
                        finding = trial(host.user.poll)
            except Postponed:
                chore = functools.partial(_trial_when_idle, trial)
                progress.follow(BACKLOG.add(_workers, (kernel.identity, repr(inputs)), chore))
                finding = WAITING
            if finding.fault:
                findings[kernel.name] = finding
    finally:
        _workers.stop(only_idle=True)  # it holds some of the GPU's memory
    return findings


def _trial_when_idle(trial: "functools.partial[Finding]", pace: Pace) -> None:
    """Run a postponed trial from the backlog, and then stop the idle workers."""
    try:
        with pace.work(TRIAL_SECONDS):
            trial(pace.poll)
    finally:
        _workers.stop(only_idle=True)


def _made_up_inputs(call: Attention) -> dict[str, Any]:
    """Describe a call of a modest size. A crash comes from the GPU, the type or the width, so it stands for all.

    It has the call's heads, width and dtypes, but batch 1 and 4096 tokens (256 off a CUDA device).
    """
    q, k, v, mask = call.by_heads()
    tokens = _TRIAL_TOKENS if q.is_cuda else _CPU_TRIAL_TOKENS
    tensors = [([1, each.shape[1], tokens, each.shape[3]], each.dtype) for each in (q, k, v)]
    if mask is not None:
        tensors.append(([1, 1, 1, tokens], mask.dtype))
    return {
        "tensors": [(size, dtype_name(dtype)) for size, dtype in tensors],
        "keywords": {"heads": call.heads, "skip_reshape": True, **call.extras},
    }


def _trial(
    kernel: AttentionKernel, inputs: dict[str, Any], device: torch.device, ledger: Ledger, poll: Poll
) -> Finding:
    """Return a kernel's stored finding for these inputs, or else try it in a worker and store the finding.

    `NO_ROOM`, which is not stored, means that the worker could not make the trial now. A trial first empties torch's
    cache on the device. It shows only that the kernel runs, not that its result is right.
    """
    if (finding := ledger.finding(kernel.identity, inputs)) is not None:
        return finding
    device_for(device).empty_cache()
    script = {"task": "script", "file": str(Path(__file__).with_name("trial.py")), "device": str(device)}
    try:
        reply, _ = _workers.ask(script | inputs | {"name": kernel.name, "modules": _way_to(kernel)}, poll)
        fault = reply["fault"] and summary(reply["fault"])
    except OSError:
        return NO_ROOM
    except BuildError as error:
        _workers.stop(only_idle=True)  # after some errors, a GPU answers that process no more
        if isinstance(error, TransientBuildError) and not error.is_crash:
            return NO_ROOM
        outcome = "crashed its process" if isinstance(error, TransientBuildError) else "raised an error"
        fault = f"it {outcome} in a first trial: {error.complaint}".rstrip(".")
    finding = Finding(fault)
    ledger.keep(finding, kernel.identity, inputs)
    return finding


def _way_to(kernel: AttentionKernel) -> list[Any]:
    """Return what a worker needs to import a kernel.

    That is the name and folders of each parent package, and last the module's name, its file and the function's name.
    """
    function = inspect.unwrap(kernel.function)
    name = str(getattr(function, "__module__", ""))
    parents = [name[:end] for end, letter in enumerate(name) if letter == "."]
    packages = [(parent, list(getattr(sys.modules.get(parent), "__path__", []))) for parent in parents]
    return [*packages, (name, getattr(sys.modules.get(name), "__file__", None), getattr(function, "__name__", ""))]
