"""Count what one workflow does on the null GPU, through a real server."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import null_gpu
from null_gpu import Measurement

from . import hollow
from .families import FULL_SIZE, Family
from .host import PROJECT, comfyui_path
from .server import Server, wait_for
from .workflows import Node, afresh, load_unet, quickstep, sample, seeded_prompt

HAS_DYNAMIC_VRAM = (comfyui_path() / "comfy" / "model_prefetch.py").is_file()
HAS_INT8 = "int8_tensorwise" in (comfyui_path() / "comfy" / "quant_ops.py").read_text(encoding="utf-8")
STEPS = 3
# The names by which each attention kernel shows among the launches.
_ATTENTION = {"flash": "flash_fwd", "cuDNN": "cudnn attention", "efficient": "fmha_cutlass"}

Patch = Callable[[Node], Node]


@dataclass(frozen=True)
class Case:
    #: None stands for Wan's VAE, which decodes the latent.
    family: Family | None
    latent: tuple[int, ...]
    tokens: int = 512
    cfg: float = 1.0
    weights: str = "fp16"
    #: The card's memory.
    gib: int = 24
    flags: tuple[str, ...] = ()

    def workflow(self, patch: Patch, steps: int = STEPS) -> Node:
        latent = afresh("BlankLatent", shape=json.dumps([1, *self.latent]))
        if (family := self.family) is None:
            vae = patch(Node("VAELoader", vae_name=hollow.wan_vae_file().name))
            return Node("Discard", images=Node("VAEDecode", samples=latent, vae=vae))
        model = patch(load_unet(hollow.model_file(family.config_class, family, self.weights)))
        more = {"pooled_width": family.pooled_width, "masked": family.config_class == "LTXV"}
        prompts = tuple(seeded_prompt(seed, self.tokens, family.context_width, **more) for seed in (1, 2))
        counted = Node("CountSteps", model=model)
        return Node("Discard", samples=sample(counted, steps=steps, cfg=self.cfg, prompts=prompts, latent=latent))


_WAN_14B = Case(FULL_SIZE["Wan 14B"].changed(num_layers=12), (16, 21, 60, 104))
_SHORT = replace(_WAN_14B, latent=(16, 3, 60, 104), gib=5)
CASES = {
    "SD1.5": Case(FULL_SIZE["SD1.5"], (4, 64, 64), 77, 7.0),
    "SDXL": Case(FULL_SIZE["SDXL"], (4, 128, 128), 77, 7.0),
    "Flux": Case(FULL_SIZE["Flux"].changed(depth=4, depth_single_blocks=8), (16, 128, 128), weights="bf16"),
    "LTX": Case(FULL_SIZE["LTX"], (128, 13, 16, 24), 128, weights="bf16"),
    "Wan VAE": Case(None, _WAN_14B.latent),
    "Wan 1.3B": Case(FULL_SIZE["Wan"], (16, 5, 60, 104)),
    "Wan 14B fp16": _WAN_14B,
    "Wan 14B fp8": replace(_WAN_14B, weights="fp8"),
    "Wan 14B int8": replace(_WAN_14B, weights="int8"),
    "Wan 14B fp16, offloaded": replace(_WAN_14B, gib=8),
    "Wan 14B fp8, offloaded": replace(_WAN_14B, weights="fp8", gib=6),
    "Wan 14B int8, offloaded": replace(_WAN_14B, weights="int8", gib=6),
    "Wan 14B fp16, short, offloaded": _SHORT,
    "Wan 14B fp16, short, static offload": replace(_SHORT, gib=8, flags=("--disable-dynamic-vram",) * HAS_DYNAMIC_VRAM),
}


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
    """A server with ComfyUI's default flags, on the case's card."""

    def __init__(self, folder: Path, cache: Path, case: Case, differ: bool = False, **more: object) -> None:
        paths = os.pathsep.join([str(PROJECT / "tools"), os.environ["PYTHONPATH"]])
        env = {"NULL_GB": str(case.gib), "NULL_DIFFER": str(int(differ)), "PYTHONPATH": paths}
        shutil.rmtree(cache / "v1" / "verdicts", ignore_errors=True)  # so that a first run checks its blocks
        super().__init__(folder, cache, case.flags, env, **more)
        self.case = case

    def count(self, patch: Patch, steps: int = STEPS) -> Count:
        (start,), before = self._readings()[-1:], self.status()
        self.run(self.case.workflow(patch, steps))
        (*marks, end), after = self._readings(), self.status()
        moved = Counter({name: after[name] - before[name] for name in after if type(after[name]) is int})
        return Count(null_gpu.difference(*(marks[-2:] or (start, end))), end.peak_memory, moved)

    def unload(self) -> None:
        self.post("/free", {"unload_models": True, "free_memory": True})
        wait_for(lambda: self._readings()[-1].memory < 2**28, 60, "the card to empty")

    def _readings(self) -> list[Measurement]:
        readings = self.run(afresh("ReadCounters"))["readings"]
        return [Measurement(**reading | {"names": Counter(reading["names"])}) for reading in readings]
