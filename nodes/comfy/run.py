"""The one way to run a network compiled in ComfyUI: a diffusion model, a ControlNet, a VAE, or a pack's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...compilers.blocks.host import Host
from ...compilers.runtime.catalogue import shared_catalogue
from ...compilers.runtime.session import Session
from ...compilers.settings import Settings
from ...compilers.support.switch import AS_CHOSEN
from ..jobs import running_job
from ..network import Run
from .host import UNFOLLOWED, ComfyBlocks, ComfyUser
from .kernels.chooser import Chooser
from .memory import memory_of
from .options import ComfyOptions
from .vram import ComfyMemory
from .weights import ComfyWeights

#: Our wrappers, callbacks and attachments are kept under this.
KEY = "quickstep"
_GRAPHS = {"model": "CUDA graphs on", "blocks": "CUDA graphs on, block by block", None: "CUDA graphs off"}


class CompiledRun:
    """A run of one network starts with the first use of `running`. It holds the weights until `close`."""

    def __init__(self, settings: Settings, user: ComfyUser | None = None, blocks: ComfyBlocks | None = None) -> None:
        self._settings, self._weights, self._options = settings, ComfyWeights(), ComfyOptions()
        self._user, self.job = user or ComfyUser(), running_job()
        self.host = Host(blocks or ComfyBlocks(), self._weights, self._options, ComfyMemory(), self._user, UNFOLLOWED)
        self._session: Session | None = None

    @contextmanager
    def running(self, network: nn.Module, device: torch.device, patcher: Any = None) -> Iterator[Session]:
        """Within this, the network's blocks run compiled. `patcher` is the one that loaded its weights, if any."""
        memory = memory_of(network)
        if self._session is None:
            self._user.network.begin(type(network).__name__, self._settings.background, self._settings.backend is None)
            if self._settings.attention != AS_CHOSEN:
                self._options.chooser = Chooser(self._settings.attention, self.host, network, patcher)
            self._session = Session(network, self.host, shared_catalogue(), memory, self._settings)
            memory.sessions.add(self._session)
            if self._settings.cuda_graph:
                memory.keep_addresses(patcher)
        memory.notice_hooks(patcher)
        try:
            with self._session.routing():
                yield self._session
        finally:
            memory.list_as_loaded(device)

    def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()
            self._weights.restore_layouts()
            chooser, self._options.chooser = self._options.chooser, None
            self._user.network.end(_summary(session, chooser.close() if chooser else []))


def _summary(session: Session, attention: list[str]) -> Run:
    tally, graphs = session.tally, _GRAPHS[session.replays.level if session.replays else None]
    how = [f"Backend: {' and '.join(tally.backends)}", graphs] if tally.compiled_calls else []
    reasons = {reason: list(blocks) for reason, blocks in tally.reasons.items()}
    return Run(tally.work, tally.share if tally.compiled_calls else 0, tally.gain(), reasons, how + attention)
