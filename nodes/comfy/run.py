"""One use of one network in ComfyUI: a sampling run, a decode or an encode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ...compilers.runtime.catalogue import shared_catalogue
from ...compilers.runtime.session import Session
from ...compilers.settings import Settings
from .host import ComfyHost
from .memory import memory_of

_GRAPHS = {"model": "CUDA graphs on", "blocks": "CUDA graphs on, block by block", None: "CUDA graphs off"}


class Run:
    """Holds the network's weights strongly, so drop it when it has ended."""

    def __init__(self, network: nn.Module, host: ComfyHost, settings: Settings) -> None:
        self.memory, self._host = memory_of(network), host
        self._session = Session(network, host, shared_catalogue(), self.memory, settings)
        self.memory.sessions.add(self._session)

    @contextmanager
    def compiled(self, device: torch.device) -> Iterator[None]:
        try:
            with self._session.routing():
                yield
        finally:
            self.memory.list_as_loaded(device)

    def end(self) -> None:
        self._session.close()
        self._host.layouts.restore()
        self._host.progress(self._summary())

    def _summary(self) -> str:
        session, tally = self._session, self._session.tally
        if tally.compiled_calls:
            graphs = _GRAPHS[session.replays.level if session.replays else None]
            lines = [f"{' and '.join(tally.backends)}: {int(tally.share * 100)}% of blocks compiled, {graphs}"]
        else:
            lines = ["Not compiled in this run"]
        if gain := tally.gain:
            lines.append(f"Compiled blocks measured {gain:.1f}× as fast")
        if session.progress.is_building:
            lines.append("Building the rest in the background")
        if reasons := list(tally.reasons):
            more = f" The Quickstep panel lists {len(reasons) - 1} more." if len(reasons) > 1 else ""
            lines.append(f"Some blocks run as before, because {reasons[0]}.{more}")
        return "\n".join(lines + tally.notes)
