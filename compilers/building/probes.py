"""Whether a backend really works on this machine. Tools can be present and still be broken."""

import threading

import torch

from ..backends.base import Backend
from ..cache.evidence import PROBE, Evidence
from ..devices import device_for, toolchain
from ..support.digests import digest
from ..support.errors import BuildError, TransientBuildError
from ..support.tasks import Poll
from .builder import Builder


class Probes:
    """Has a worker build and run a test program with a backend, and stores the outcome."""

    def __init__(self, evidence: Evidence, builder: Builder) -> None:
        self._evidence = evidence
        self._builder = builder
        self._lock = threading.Lock()

    def known_fault(self, backend: Backend, device: torch.device) -> str | None:
        """Return why an earlier probe failed, or None if it passed or there was none. This runs no probe."""
        return next(iter(self._answers(_key(backend, device))), None)

    def fault(self, backend: Backend, device: torch.device, poll: Poll, afresh: bool = False) -> str | None:
        """Return why the backend can't build here, or None if it can. Probe it if no answer is stored, or `afresh`.

        The answer is kept until torch, the machine or a tool changes. Raise TransientBuildError if the worker was
        killed, or lacked memory or space. A crash counts as a fault. The call blocks, and calls `poll` while the worker
        runs.
        """
        key = _key(backend, device)
        with self._lock:
            if afresh:
                self._evidence.forget(PROBE, key)
            if answers := self._answers(key):
                return answers[0]
            fault = None
            try:
                self._builder.ask({"task": "probe", "backend": backend.name, "device": str(device)}, poll)
            except BuildError as error:  # a crash too: that is what the probe is for
                fault = f"in a test, {error}. `quickstep doctor` tests it again"
                if isinstance(error, TransientBuildError) and not error.is_crash:
                    raise
            self._evidence.keep(PROBE, key, {"fault": fault})
            return fault

    def _answers(self, key: str) -> list[str | None]:
        """Return the stored faults, with None for a probe that passed."""
        return self._evidence.read(PROBE, key, lambda document: document["fault"])


def _key(backend: Backend, device: torch.device) -> str:
    """Return the key of a probe's answer, which covers the backend, the machine and its tools."""
    here = device_for(device)
    tools = toolchain.fingerprint([*here.tools, here.driver_program], here.variables)
    return digest([backend.name, here.description, tools])
