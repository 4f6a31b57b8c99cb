"""Try the attention kernels on copies of a real call, and race those that pass."""

import contextlib
import copy
import functools
import logging
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ....compilers.blocks.host import Host
from ....compilers.devices import device_for
from ....compilers.runtime.progress import Progress
from ....compilers.runtime.race import Races, Standing, race
from ....compilers.runtime.report import Report
from ....compilers.support.errors import is_out_of_memory, summary
from ....compilers.support.pace import Pace
from ..attention import Attention
from .exact import Exact, is_finite
from .first_trials import NO_ROOM, WAITING, first_trials
from .ledger import Finding, Ledger
from .offer import AttentionKernel, Unsuited

#: What a mask takes from the score of a hidden key.
_HIDDEN = 1e4
#: An error that only passing over the mask explains.
_WITHOUT_MASK = 0.25
#: In a first race, another kernel must take less than this share of the default's time.
_CLEARLY_FASTER = 0.97

Run = Callable[[AttentionKernel, Attention], Tensor]


@dataclass(frozen=True)
class Contest:
    """What one run's choice of kernels works with."""

    host: Host
    races: Races
    report: Report
    pace: Pace
    progress: Progress

    def hold(
        self, kernels: list[AttentionKernel], call: Attention, kind: str, run: Run, ledger: Ledger
    ) -> tuple[dict[str, Finding], Standing | None]:
        """Try the kernels that are new to this kind of call, and race those without a fault if a race is due.

        Return each kernel's finding by its name, and the race's standing, which is None if there is none yet. New
        findings go into `ledger`. A job that only prepares holds no race, and screens only the default.
        """
        findings: dict[str, Finding] = {}
        for kernel in kernels:
            if found := ledger.finding(kernel.identity, kind):
                findings[kernel.name] = found
        unknown = [each for each in kernels if each.name not in findings]
        findings |= first_trials(unknown, call, ledger, self.host, self.pace, self.progress)
        if self.report.is_preparing:  # such a job only notes what it needs
            findings = {each.name: WAITING for each in unknown if not each.is_default} | findings
        call = _with_hidden_keys(call)
        for kernel in unknown:
            if kernel.name not in findings:
                self.host.user.poll()
                findings[kernel.name] = self._screen(kernel, call, run)
                ledger.keep(findings[kernel.name], kernel.identity, kind)
        entrants = [each for each in kernels if not findings[each.name].fault]
        key = Races.key(call.q.device, "attention", kind, sorted(each.identity for each in entrants))
        if entrants and not self.report.is_preparing and self.races.enter(key):
            self._race(key, entrants, call, run, findings)
        return findings, self.races.standing(key)

    def fault_of(self, error: Exception) -> Finding:
        """Return the finding for a kernel's error. Raise the error again if the host must see it, as for Cancel.

        A shortage of memory is never raised. It gives `NO_ROOM`, which is not stored.
        """
        if is_out_of_memory(error):
            return NO_ROOM
        if self.host.user.must_propagate(error):
            raise error
        if isinstance(error, Unsuited):
            return Finding("it does not take this kind of call, on this card and with this torch")
        return Finding(f"it raised an error ({summary(error, 200)})")

    def _screen(self, kernel: AttentionKernel, call: Attention, run: Run) -> Finding:
        """Run a kernel once on copies of the call, and return its fault or else its error.

        The faults are raising and, except for the default, writing into the inputs or ignoring the mask. A large or
        infinite error is no fault here.
        """
        try:
            with _complaints_as_errors():
                # In this order, the copies are made once the exact result's working memory is free again.
                error = Exact(call).error_of(run(kernel, given := _on_copies(call)))
        except Exception as failure:
            return self.fault_of(failure)
        if not kernel.is_default and _edits_inputs(kernel, call, given):
            return Finding("it writes into its inputs")
        ignores_mask = call.mask is not None and _WITHOUT_MASK < (error or 0) < math.inf and not kernel.is_default
        return Finding("it does not follow this kind of mask") if ignores_mask else Finding(None, error)

    def _race(
        self, key: str, kernels: list[AttentionKernel], call: Attention, run: Run, findings: dict[str, Finding]
    ) -> None:
        """Race the kernels, each time on new copies. One that fails gets a finding, and then no times are kept.

        That finding goes into `findings`. Otherwise the result is recorded under `key`, with a 3% start for the
        default.
        """
        device = device_for(call.q.device)
        standing = self.races.standing(key)

        def as_in_use(kernel: AttentionKernel, given: Attention) -> None:
            """Run a kernel, with the test for overflow that an inexact one gets at each call."""
            result = run(kernel, given)
            if not kernel.is_exact:
                is_finite(result)

        def timed(kernel: AttentionKernel) -> float:
            """Return the seconds that one call of a kernel takes, or infinity if it has a fault."""
            try:
                with _complaints_as_errors():
                    if not findings[kernel.name].fault:
                        return device.timed(functools.partial(as_in_use, kernel, _on_copies(call)))[1]
            except Exception as error:
                findings[kernel.name] = self.fault_of(error)
            return math.inf

        self.report.count("timed_kernels", len(kernels))
        entrants = {kernel.name: functools.partial(timed, kernel) for kernel in kernels}
        times = race(entrants, self.host.user.poll, standing.ranking if standing else ())
        if not any(findings[kernel.name].fault for kernel in kernels):
            ranked = sorted(kernels, key=lambda each: times[each.name] * (_CLEARLY_FASTER if each.is_default else 1))
            self.races.record(key, times, amount_of(call), [kernel.name for kernel in ranked])


def amount_of(call: Attention) -> int:
    """Return a number to which the call's work is proportional."""
    return call.q.numel() * call.k.shape[-2]


def _with_hidden_keys(call: Attention) -> Attention:
    """Return a copy of the call whose mask, if it has one, hides every second key.

    Today's mask may hide nothing, and so let a kernel that misreads it pass. A mask that is not boolean gets -10000
    there. q, k and v are shared with the original.
    """
    call = copy.copy(call)
    if call.mask is not None:
        call.mask = call.mask.clone(memory_format=torch.contiguous_format)
        call.mask[..., 1::2] = False if call.mask.dtype == torch.bool else -_HIDDEN
    return call


def _on_copies(call: Attention) -> Attention:
    """Return a copy of the call that has clones of its tensors."""
    call = copy.copy(call)
    call.q, call.k, call.v = (tensor.clone() for tensor in (call.q, call.k, call.v))
    call.mask = None if call.mask is None else call.mask.clone()
    return call


def _edits_inputs(kernel: AttentionKernel, call: Attention, used: Attention) -> bool:
    """Say whether a kernel has written into `used`, its copy of `call`.

    A block may use its tensors again. SageAttention 3 only centres the keys, which changes no attention. So an
    approximate kernel's keys are not compared, and nor is any tensor that had a NaN.
    """
    names = ("q", "v", "mask") if kernel.is_approximate else ("q", "k", "v", "mask")
    pairs = [(getattr(call, name), getattr(used, name)) for name in names if getattr(call, name) is not None]
    return any(not torch.equal(before, after) and not before.isnan().any() for before, after in pairs)


@contextlib.contextmanager
def _complaints_as_errors() -> Iterator[None]:
    """Raise RuntimeError as this context ends, if ComfyUI's attention has logged a warning in this thread.

    Where SageAttention or FlashAttention fails, ComfyUI logs that and runs torch's kernel under their name. Such
    warnings are kept out of the log.
    """
    complaints: list[str] = []
    thread = threading.get_ident()

    def keep_back(record: logging.LogRecord) -> bool:
        """Collect a complaint in place of logging it. Say whether the record is to be logged."""
        is_complaint = record.thread == thread and record.levelno >= logging.WARNING and record.module == "attention"
        if is_complaint:
            complaints.append(record.getMessage())
        return not is_complaint

    logging.root.addFilter(keep_back)
    try:
        yield
    finally:
        logging.root.removeFilter(keep_back)
    if complaints:
        raise RuntimeError(complaints[0])
