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
    def __init__(self, evidence: Evidence, builder: Builder) -> None:
        self._evidence, self._builder = evidence, builder
        self._lock = threading.Lock()

    def known_fault(self, backend: Backend, device: torch.device) -> str | None:
        return next(iter(self._answers(_key(backend, device))), None)

    def fault(self, backend: Backend, device: torch.device, poll: Poll, afresh: bool = False) -> str | None:
        """Say why the backend can't build here. The answer is kept until torch, the machine or a tool changes."""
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
        return self._evidence.read(PROBE, key, lambda document: document["fault"])


def _key(backend: Backend, device: torch.device) -> str:
    here = device_for(device)
    tools = toolchain.fingerprint([*here.tools, here.driver_program], here.variables)
    return digest([backend.name, here.description, tools])
