"""Full-width workloads for a card, real or null."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from . import hollow
from .families import FULL_SIZE, Family
from .host import comfyui_path, has_dynamic_vram
from .workflows import Node, afresh, load_unet, sample, seeded_prompt

HAS_DYNAMIC_VRAM = has_dynamic_vram()
HAS_INT8 = "int8_tensorwise" in (comfyui_path() / "comfy" / "quant_ops.py").read_text(encoding="utf-8")
STEPS = 3
_ROOMY = 24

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
    gib: int = _ROOMY
    flags: tuple[str, ...] = ()

    @property
    def is_offloaded(self) -> bool:
        return self.gib < _ROOMY

    def with_layers(self, count: int, **changes: Any) -> "Case":
        return replace(self, family=self.family.changed(num_layers=count), **changes)

    @functools.cached_property
    def loader(self) -> Node:
        if self.family is None:
            return Node("VAELoader", vae_name=hollow.wan_vae_file().name)
        return load_unet(hollow.model_file(self.family.config_class, self.family, self.weights))

    def workflow(self, patch: Patch, steps: int = STEPS) -> Node:
        latent, model = afresh("BlankLatent", shape=json.dumps([1, *self.latent])), patch(self.loader)
        if (family := self.family) is None:
            return Node("Discard", images=Node("VAEDecode", samples=latent, vae=model))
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
#: Some blocks of each of today's families, at the size of ComfyUI's template: their number, the latent and the tokens.
_TODAY = {
    "MiniMax H3": (6, (24, 37, 48, 84), 256),
    "LTX-2": (12, (128, 16, 22, 40), 1024),
    "Qwen-Image": (15, (16, 1, 166, 166), 128),
    "Z-Image": (15, (16, 128, 128), 128),
    "Krea 2": (10, (16, 1, 128, 128), 128),
}
CASES |= {
    f"{name} {weights}": Case(FULL_SIZE[name].with_depth(depth), latent, tokens, weights=weights)
    for name, (depth, latent, tokens) in _TODAY.items()
    for weights in ("int8", "fp8")
    if FULL_SIZE[name].is_available
}
