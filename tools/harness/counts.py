"""Count what one workflow does on the null GPU, through a real server."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from soft_gpu import counters
from soft_gpu.counters import Measurement
from soft_gpu.launch import mode_variables

from .cases import STEPS, Case, Patch
from .server import Server
from .workflows import Node, afresh, quickstep

# The names by which each attention kernel shows among the launches.
_ATTENTION = {"flash": "flash_fwd", "cuDNN": "cudnn attention", "efficient": "fmha_cutlass"}


def plain(source: Node) -> Node:
    return source


def ours(backend: str, cuda_graph: bool = True) -> Patch:
    def patch(source: Node) -> Node:
        if source.kind == "VAELoader":
            return Node("ApplyStableFastVAE", vae=source, backend=backend)
        return quickstep(source, backend, cuda_graph)

    return patch


@dataclass(frozen=True)
class Count:
    """One run. `step` is its last step, or the whole of a decode."""

    step: Measurement
    peak_memory: float
    #: How far Quickstep's own counters moved.
    moved: Counter[str]

    @property
    def attention(self) -> Counter[str]:
        launches = self.step.names.items()
        return +Counter({title: sum(n for name, n in launches if part in name) for title, part in _ATTENTION.items()})


class CountedServer(Server):
    """A server with ComfyUI's default flags, on a null GPU with the case's memory."""

    def __init__(self, folder: Path, cache: Path, case: Case, differ: bool = False, **more: object) -> None:
        env = mode_variables(Path(os.environ["SOFT_GPU"]), "counts") | {"QUICKSTEP_CACHE": str(cache)}
        env |= {"SOFT_GPU_MIB": str(case.gib << 10), "SOFT_GPU_DIFFER": str(int(differ))}
        shutil.rmtree(cache / "v1" / "verdicts", ignore_errors=True)  # so that a first run times its blocks
        super().__init__(folder, cache, case.flags, env, **more)
        self.case = case

    def count(self, patch: Patch, steps: int = STEPS) -> Count:
        (start,), before = self._readings()[-1:], self.status()
        self.run(self.case.workflow(patch, steps))
        (*marks, end), after = self._readings(), self.status()
        moved = Counter({name: after[name] - before[name] for name in after if type(after[name]) is int})
        return Count(counters.difference(*(marks[-2:] or (start, end))), end.peak_memory, moved)

    def change(self, case: Case) -> None:
        """Go on with another case, on the same card."""
        self.unload()
        self.case = case

    def unload(self) -> None:
        self.post("/free", {"unload_models": True, "free_memory": True})
        *_, memory = (
            self._readings(keep_model=False)[-1].memory for _ in range(3)
        )  # the server unloads between two prompts
        assert memory < 2**28, f"{memory / 2**20:.0f} MiB stayed on the card"

    def _readings(self, keep_model: bool = True) -> list[Measurement]:
        kept = {"model" if self.case.family else "vae": self.case.loader} if keep_model else {}
        readings = self.run(afresh("ReadCounters", **kept))["readings"]
        return [Measurement(**reading | {"names": Counter(reading["names"])}) for reading in readings]
