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
        self.host = Host(
            blocks or ComfyBlocks(), self._weights, self._options, ComfyMemory(), user or ComfyUser(), UNFOLLOWED
        )
        self._session: Session | None = None

    @contextmanager
    def running(self, network: nn.Module, device: torch.device, patcher: Any = None) -> Iterator[Session]:
        """Within this, the network's blocks run compiled. `patcher` is the one that loaded its weights, if any."""
        memory = memory_of(network)
        if self._session is None:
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
            self.host.user.progress("\n".join([_summary(session), *(chooser.close() if chooser else [])]))


def _summary(session: Session) -> str:
    if (tally := session.tally).compiled_calls:
        graphs = _GRAPHS[session.replays.level if session.replays else None]
        lines = [f"{' and '.join(tally.backends)}: {int(tally.share * 100)}% of the blocks' work compiled, {graphs}"]
    else:
        lines = ["Not compiled in this run"]
    if gain := tally.gain():
        outcome = "saved" if gain.seconds_saved >= 0 else "lost to preparing" if gain.ratio >= 1 else "lost"
        lines.append(
            f"Estimate: each step {gain.ratio:.2f}× as fast, {abs(gain.seconds_saved):.1f} s {outcome} in this run"
        )
    if session.progress.is_building:
        lines.append("Building the rest in the background")
    if reasons := list(tally.reasons):
        more = f" The Quickstep panel lists {len(reasons) - 1} more." if len(reasons) > 1 else ""
        lines.append(f"Some blocks run as before, because {reasons[0]}.{more}")
    return "\n".join(lines + tally.notes)
