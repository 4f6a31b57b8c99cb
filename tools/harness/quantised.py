"""Models whose blocks' matrices have 8 or 4 bits, and are multiplied in that format on any device."""

import json
import math
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.quant_ops
import torch
from comfy.model_patcher import ModelPatcher

from .families import Family, skeleton
from .seeded import seeded_weights

#: By our name: what ComfyUI is told of a layer, and how its weight is made.
FORMATS = {
    "fp8": ({"format": "float8_e4m3fn"}, {"scale": "recalculate"}),
    "int8": ({"format": "int8_tensorwise"}, {"is_weight": True, "per_channel": True}),
    "int8 convrot": ({"format": "int8_tensorwise", "convrot": True}, {"is_weight": True, "per_channel": True}),
    "nvfp4": ({"format": "nvfp4"}, {}),
    "mxfp8": ({"format": "mxfp8"}, {}),
    "w4a4": ({"format": "convrot_w4a4"}, {}),
    "w4a8": ({"format": "asym_w4a8_int8"}, {}),
}


@torch.inference_mode()  # as in a server. ComfyUI can move a quantised weight only within the mode that it was made in.
def quantised_model(family: Family, name: str, dtype: torch.dtype = torch.float32, seed: int = 0) -> Any:
    """Return a ModelPatcher with the weights of `make_model`, rounded. "dense" rounds none."""
    device, offload = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    operations = None if name == "dense" else comfy.ops.mixed_precision_ops({}, dtype)
    template = skeleton(family, offload, dtype).diffusion_model
    state = {}
    for key, like in template.state_dict().items():
        weight = seeded_weights([(key, like)], seed, device)[key].to(like.dtype)
        layer = template.get_submodule(path := key.rpartition(".")[0])
        is_in_block = any(word.isdecimal() for word in path.split(".")[:2])
        is_matrix = isinstance(layer, torch.nn.Linear) and weight.ndim == 2 and not any(n % 16 for n in weight.shape)
        tensors = _packed(weight.cpu(), name) if name != "dense" and is_matrix and is_in_block else None
        state |= {f"{path}.{part}": tensor for part, tensor in tensors.items()} if tensors else {key: weight}
    model = skeleton(family, offload, dtype, operations=operations)
    state = {key: tensor.to(offload) for key, tensor in state.items()}
    model.diffusion_model.load_state_dict(state, strict=False, assign=True)
    model.family = family
    return getattr(comfy.model_patcher, "CoreModelPatcher", ModelPatcher)(model, device, offload)


def _packed(weight: torch.Tensor, name: str) -> dict[str, torch.Tensor] | None:
    told, how = FORMATS[name]
    if name in ("int8 convrot", "w4a4", "w4a8"):
        if (group := math.gcd(weight.shape[1], 256)) < 64:
            return None
        rotation = {"convrot_groupsize": 256 if group == 256 else 64}
        told, how = told | rotation, how | rotation | ({"convrot": True} if "convrot" in told else {})
    layout = comfy.quant_ops.QUANT_ALGOS[told["format"]]["comfy_tensor_layout"]
    tensors = comfy.quant_ops.QuantizedTensor.from_float(weight, layout, **how).state_dict("weight")
    if name == "fp8":
        tensors["input_scale"] = torch.tensor(0.05)
    return tensors | {"comfy_quant": torch.tensor(list(json.dumps(told).encode()), dtype=torch.uint8)}
