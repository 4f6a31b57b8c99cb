"""Time the attention kernels on a real call, after a first trial in a worker of those that could crash."""

import contextlib
import inspect
import logging
import math
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ....compilers.blocks.arguments import dtype_name
from ....compilers.blocks.host import Host
from ....compilers.building.builder import Builder
from ....compilers.devices import device_for
from ....compilers.runtime.status import STATUS
from ....compilers.support.errors import SHORTAGE, BuildError, TransientBuildError, is_out_of_memory, summary
from ..attention import Attention
from .exact import is_finite
from .ledger import Finding, Ledger
from .offer import Kernel, Unsuited

_MOST_ROUNDS, _ENOUGH_SECONDS = 10, 0.1
_TRIAL_TOKENS = 4096
_KILLED = "exit code -9"
_NO_ROOM = "there was too little memory for it in this run"
# Not the builds' workers: ComfyUI changes torch's settings as it is imported, and nobody should wait behind a build.
_workers = Builder(STATUS)

#: Runs a kernel on the call at hand.
Run = Callable[[Kernel], Tensor]


def find_out(
    kernels: list[Kernel], call: Attention, kind: str, run: Run, ledger: Ledger, host: Host
) -> tuple[dict[str, Finding], list[Kernel]]:
    """Return each kernel's finding by its name, and the kernels that had to be timed for that."""
    findings = {each.name: found for each in kernels if (found := ledger.finding(each.identity, kind))}
    unknown = [each for each in kernels if each.name not in findings]
    try:
        faults = {each.name: _trial_fault(each, call, ledger, host) for each in unknown if each.may_crash}
    finally:
        _workers.stop(only_idle=True)  # it holds some of the card's memory
    findings |= {name: Finding(fault=fault) for name, fault in faults.items() if fault}
    timed = [each for each in unknown if each.name not in findings]
    findings |= _race(timed, call, run, host)
    for kernel in timed:
        if findings[kernel.name].fault != _NO_ROOM:
            ledger.keep(findings[kernel.name], kernel.identity, kind)
    return findings, [each for each in timed if not findings[each.name].fault]


def fault_of(error: Exception, host: Host) -> tuple[str, bool]:
    """Put a kernel's error in words, and say whether it would happen again."""
    if is_out_of_memory(error):
        return _NO_ROOM, False
    if host.user.must_propagate(error):
        raise error
    if isinstance(error, Unsuited):
        return "it does not take this kind of call, on this card and with this torch", True
    return f"it raised an error ({summary(error, 200)})", True


def _race(kernels: list[Kernel], call: Attention, run: Run, host: Host) -> dict[str, Finding]:
    """They take turns, and each one's best time counts. The first round only warms them up."""
    device, findings = device_for(call.q.device), dict.fromkeys([each.name for each in kernels], Finding(math.inf))
    spent = dict.fromkeys(findings, 0.0)

    def as_in_use(kernel: Kernel) -> None:
        with _complaints_as_errors():
            result = run(kernel)
        if not kernel.is_exact:
            is_finite(result)

    STATUS.count("timed_kernels", len(kernels))
    for round_number in range(_MOST_ROUNDS + 1):
        for kernel in kernels:
            best = findings[kernel.name].seconds
            if best is None or (round_number > 2 and spent[kernel.name] > _ENOUGH_SECONDS):
                continue
            host.user.poll()
            try:
                seconds = device.timed(lambda kernel=kernel: as_in_use(kernel))[1]  # type: ignore[misc]
            except Exception as error:
                findings[kernel.name] = Finding(fault=fault_of(error, host)[0])
                continue
            if round_number:
                findings[kernel.name], spent[kernel.name] = Finding(min(best, seconds)), spent[kernel.name] + seconds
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
            if isinstance(error, OSError) or SHORTAGE.search(str(error)) or _KILLED in str(error):
                return _NO_ROOM
            outcome = "crashed its process" if isinstance(error, TransientBuildError) else "raised an error"
            details = str(error).removeprefix("the build died").removeprefix("the build failed:").strip()
            fault = f"it {outcome} in a first trial: {details}".rstrip(".")
        ledger.keep(finding := Finding(0.0, fault), kernel.identity, job)
    return finding.fault


def _way_to(kernel: Kernel) -> list[Any]:
    function = inspect.unwrap(kernel.function)
    name = str(getattr(function, "__module__", ""))
    parents = [name[:end] for end, letter in enumerate(name) if letter == "."]
    packages = [(parent, list(getattr(sys.modules.get(parent), "__path__", []))) for parent in parents]
    return [*packages, (name, getattr(sys.modules.get(name), "__file__", None), getattr(function, "__name__", ""))]
