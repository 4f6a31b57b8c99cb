"""Models in GGUF's formats, with the layers of the pack ComfyUI-GGUF. QUICKSTEP_GGUF_PACK names a copy of it."""

import functools
import importlib
import os
import sys
import types
from typing import Any

import comfy.model_management
import gguf
import numpy as np
import torch

from .families import Family, make_model, skeleton

FOLDER = os.environ.get("QUICKSTEP_GGUF_PACK")
#: Where a block of each format keeps its fp16 scales, with the factors that centre its values.
_SCALES = {
    "Q8_0": {0: 1},
    "Q4_0": {0: 1},
    "Q5_1": {0: 1, 2: -15.5},
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
}
FORMATS = list(_SCALES)


@functools.cache
def real_pack() -> Any:
    """Import the pack's classes, without registering its nodes."""
    package = sys.modules["gguf_pack"] = types.ModuleType("gguf_pack")
    package.__path__ = [FOLDER]
    ops, nodes = (importlib.import_module(f"gguf_pack.{name}") for name in ("ops", "nodes"))
    return types.SimpleNamespace(ops=ops.GGMLOps, tensor=ops.GGMLTensor, patcher=nodes.GGUFModelPatcher)


def packed_model(family: Family, name: str, pack: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Return a ModelPatcher whose blocks have seeded matrices in this format."""
    weights, types_ = make_model(family, dtype=dtype).model.diffusion_model.state_dict(), gguf.GGMLQuantizationType
    for seed, (key, weight) in enumerate(list(weights.items())):
        if key.startswith("blocks.") and key.endswith(".weight") and weight.ndim == 2:
            weights[key] = pack.tensor(_blocks(weight, name, seed), tensor_type=types_[name], tensor_shape=weight.shape)
    device, offload = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    model = skeleton(family, offload, dtype, None, pack.ops())
    model.diffusion_model.load_state_dict(weights)
    model.family = family
    return pack.patcher(model, device, offload)


def _blocks(like: torch.Tensor, name: str, seed: int) -> torch.Tensor:
    """Return random blocks whose values spread as widely as the weight's. gguf can't quantise to the K formats."""
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(0, 256, (like.numel() // values, size), dtype=np.uint8)

    def set_scales(scale: float) -> None:
        for place, factor in _SCALES[name].items():
            blocks[:, place : place + 2] = np.array([scale * factor], dtype=np.float16).view(np.uint8)

    set_scales(1)
    set_scales(float(like.std()) / gguf.quants.dequantize(blocks[:64], kind).std())
    return torch.from_numpy(blocks.reshape(len(like), -1))
