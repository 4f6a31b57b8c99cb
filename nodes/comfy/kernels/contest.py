"""Time the attention kernels on a real call, after a first trial in a worker of those that could crash."""

import contextlib
import copy
import inspect
import itertools
import logging
import math
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....compilers.blocks.arguments import dtype_name
from ....compilers.blocks.host import Host
from ....compilers.building.builder import Builder
from ....compilers.devices import device_for
from ....compilers.runtime.status import STATUS
from ....compilers.support.errors import BuildError, TransientBuildError, is_out_of_memory, summary
from ..attention import Attention
from .exact import Exact, is_finite
from .ledger import Finding, Ledger
from .offer import Kernel, Unsuited

_MOST_ROUNDS, _ENOUGH_MS = 10, 100
#: What a mask takes from the score of a hidden key, and an error that only passing over the mask explains.
_HIDDEN, _WITHOUT_MASK = 1e4, 0.25
_TRIAL_TOKENS = 4096
_NO_ROOM = "there was too little memory for it in this run"
# Not the builds' workers: ComfyUI changes torch's settings as it is imported, and nobody should wait behind a build.
_workers = Builder(STATUS)

Run = Callable[[Kernel, Attention], Tensor]


def find_out(
    kernels: list[Kernel], call: Attention, kind: str, run: Run, ledger: Ledger, host: Host
) -> dict[str, Finding]:
    """Return each kernel's finding, by its name."""
    findings = {each.name: found for each in kernels if (found := ledger.finding(each.identity, kind))}
    unknown = [each for each in kernels if each.name not in findings]
    try:
        faults = {each.name: _trial_fault(each, call, ledger, host) for each in unknown if each.may_crash}
    finally:
        _workers.stop(only_idle=True)  # it holds some of the card's memory
    findings |= {name: Finding(fault=fault) for name, fault in faults.items() if fault}
    if timed := [each for each in unknown if each.name not in findings]:
        findings |= _race(timed, _with_hidden_keys(call), run, host)
    for kernel in timed:
        if findings[kernel.name].fault != _NO_ROOM:
            ledger.keep(findings[kernel.name], kernel.identity, kind)
    return findings


def fault_of(error: Exception, host: Host) -> str:
    if is_out_of_memory(error):
        return _NO_ROOM
    if host.user.must_propagate(error):
        raise error
    if isinstance(error, Unsuited):
        return "it does not take this kind of call, on this card and with this torch"
    return f"it raised an error ({summary(error, 200)})"


def _with_hidden_keys(call: Attention) -> Attention:
    """Today's mask may hide nothing, and so let a kernel that misreads it pass."""
    call = copy.copy(call)
    if call.mask is not None:
        call.mask = call.mask.clone(memory_format=torch.contiguous_format)
        call.mask[..., 1::2] = False if call.mask.dtype == torch.bool else -_HIDDEN
    return call


def _on_copies(call: Attention) -> Attention:
    call = copy.copy(call)
    call.q, call.k, call.v = (tensor.clone() for tensor in (call.q, call.k, call.v))
    call.mask = None if call.mask is None else call.mask.clone()
    return call


def _edits_inputs(kernel: Kernel, call: Attention, used: Attention) -> bool:
    """A block may use its tensors again. SageAttention 3 only centres the keys, which changes no attention."""
    names = ("q", "v", "mask") if kernel.is_approximate else ("q", "k", "v", "mask")
    pairs = [(getattr(call, name), getattr(used, name)) for name in names if getattr(call, name) is not None]
    return any(not torch.equal(before, after) and not before.isnan().any() for before, after in pairs)


def _race(kernels: list[Kernel], call: Attention, run: Run, host: Host) -> dict[str, Finding]:
    """They take turns, and each one's best time counts. The first round warms them up, and measures their error.

    Each run gets new copies of the call's tensors.
    """
    device, exact = device_for(call.q.device), Exact(call)
    findings: dict[str, Finding] = {}
    spent = Counter[str]()

    def as_in_use(kernel: Kernel, given: Attention) -> None:
        result = run(kernel, given)
        if not kernel.is_exact:
            is_finite(result)

    def go_on(kernel: Kernel, so_far: Finding | None) -> Finding:
        given = _on_copies(call)
        if so_far is None:
            error = exact.error_of(run(kernel, given))
            if not kernel.is_default and _edits_inputs(kernel, call, given):
                return Finding(fault="it writes into its inputs")
            is_deaf = call.mask is not None and _WITHOUT_MASK < (error or 0) < math.inf and not kernel.is_default
            return Finding(fault="it does not follow this kind of mask") if is_deaf else Finding(math.inf, None, error)
        seconds = device.timed(lambda: as_in_use(kernel, given))[1]
        spent[kernel.name] += round(seconds * 1000)
        return so_far._replace(seconds=min(so_far.seconds or math.inf, seconds))

    STATUS.count("timed_kernels", len(kernels))
    for round_number, kernel in itertools.product(range(_MOST_ROUNDS + 1), kernels):
        so_far = findings.get(kernel.name)
        if so_far is None or not (so_far.fault or (round_number > 2 and spent[kernel.name] > _ENOUGH_MS)):
            host.user.poll()
            try:
                with _complaints_as_errors():
                    findings[kernel.name] = go_on(kernel, so_far)
            except Exception as error:
                findings[kernel.name] = Finding(fault=fault_of(error, host))
    return findings


@contextlib.contextmanager
def _complaints_as_errors() -> Iterator[None]:
    """Where SageAttention or FlashAttention fails, ComfyUI logs that and runs torch's kernel under their name."""
    complaints, thread = list[str](), threading.get_ident()

    def keep_back(record: logging.LogRecord) -> bool:
        is_complaint = record.thread == thread and record.levelno >= logging.WARNING and record.module == "attention"
        complaints.extend([record.getMessage()] * is_complaint)
        return not is_complaint

    logging.root.addFilter(keep_back)
    try:
        yield
    finally:
        logging.root.removeFilter(keep_back)
    if complaints:
        raise RuntimeError(complaints[0])


def _trial_fault(kernel: Kernel, call: Attention, ledger: Ledger, host: Host) -> str | None:
    """A crash comes from the card, the type or the width, so one trial at a modest size stands for all sizes."""
    q, k, v, mask = call.by_heads()
    tensors = [
        ([1, each.shape[1], _TRIAL_TOKENS if q.is_cuda else 256, each.shape[3]], each.dtype) for each in (q, k, v)
    ]
    tensors += [([1, 1, 1, tensors[1][0][2]], mask.dtype)] if mask is not None else []
    job: dict[str, Any] = {
        "tensors": [(size, dtype_name(dtype)) for size, dtype in tensors],
        "keywords": {"heads": call.heads, "skip_reshape": True, **call.extras},
    }
    if (finding := ledger.finding(kernel.identity, job)) is None:
        host.user.progress(f"Trying the attention kernel {kernel.name}")
        device_for(q.device).empty_cache()
        script = {"task": "script", "file": str(Path(__file__).with_name("trial.py")), "device": str(q.device)}
        try:
            reply, _ = _workers.ask(script | job | {"name": kernel.name, "modules": _way_to(kernel)}, host.user.poll)
            fault = reply["fault"] and summary(reply["fault"])
        except (BuildError, OSError) as error:
            _workers.stop(only_idle=True)  # after some errors, a card answers that process no more
            if isinstance(error, OSError) or (isinstance(error, TransientBuildError) and not error.is_crash):
                return _NO_ROOM
            outcome = "crashed its process" if isinstance(error, TransientBuildError) else "raised an error"
            details = str(error).removeprefix("the build died").removeprefix("the build failed:").strip()
            fault = f"it {outcome} in a first trial: {details}".rstrip(".")
        finally:
            host.user.progress("")
        ledger.keep(finding := Finding(0.0, fault), kernel.identity, job)
    return finding.fault


def _way_to(kernel: Kernel) -> list[Any]:
    function = inspect.unwrap(kernel.function)
    name = str(getattr(function, "__module__", ""))
    parents = [name[:end] for end, letter in enumerate(name) if letter == "."]
    packages = [(parent, list(getattr(sys.modules.get(parent), "__path__", []))) for parent in parents]
    return [*packages, (name, getattr(sys.modules.get(name), "__file__", None), getattr(function, "__name__", ""))]
