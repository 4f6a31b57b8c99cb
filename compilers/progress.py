"""Tell the user how far the builds have come."""

import logging
import time
from collections.abc import Iterable

from torch import nn

from .host import Host

log = logging.getLogger("quickstep")


class Progress:
    def __init__(self, blocks: Iterable[nn.Module], host: Host) -> None:
        self._blocks, self._host = list(blocks), host
        self._met: set[nn.Module] = set()
        self._starts: list[float] = []

    def meet(self, module: nn.Module) -> None:
        self._met.add(module)

    def announce(self, label: str) -> None:
        """Say that a build starts. Each kind of block that has not run yet is expected to need one too."""
        self._starts.append(time.monotonic())
        number = len(self._starts)
        to_come = len(set(map(_kind, self._blocks)) - set(map(_kind, self._met)))
        text = f"Building {number} of {number + to_come}"
        if number > 2:  # the first build also starts the worker, so it is no guide
            pace = (self._starts[-1] - self._starts[1]) / (number - 2)
            text += f", about {max(1, round(pace * (to_come + 1) / 60))} min left"
        log.info("Quickstep: %s (%s)", text, label)
        self._host.progress(text)


def _kind(module: nn.Module) -> tuple[object, ...]:
    return (type(module), *[parameter.shape for parameter in module.parameters()])
