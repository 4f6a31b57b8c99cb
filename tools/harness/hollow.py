"""Full-width checkpoints for the null GPU, as sparse files of zeros that ComfyUI's stock loaders accept."""

import json
import math
import os
import re
import struct
import zlib
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from .families import Family, skeleton
from .host import work_folder
from .seeded import seeded_weights

#: By name: the dtype of a quantised matrix in the file, and what ComfyUI is told of its layer.
QUANTISED = {
    "fp8": ("F8_E4M3", {"format": "float8_e4m3fn"}),
    "int8": ("I8", {"format": "int8_tensorwise", "convrot": True}),
}
_DENSE = {"fp16": "F16", "bf16": "BF16", "fp8 unscaled": "F8_E4M3"}
_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "I8": 1}
_SPREAD = 32
_IN_BLOCK = re.compile(r"\w*(blocks|layers|refiner)\.\d.*\.weight")

Entries = dict[str, tuple[str, list[int]]]


def model_file(name: str, family: Family, weights: str) -> Path:
    """In a quantised file, the matrices of the blocks have 8 bits and the rest has 16."""
    rest = _DENSE.get(weights, "F16" if family.config_class.startswith("WAN") else "BF16")
    entries = _entries(skeleton(family, torch.device("meta")).diffusion_model, rest)
    layers = {}
    for key, (_, shape) in list(entries.items()):
        if weights in QUANTISED and _IN_BLOCK.fullmatch(key) and len(shape) == 2:
            layer = key.removesuffix(".weight")
            dtype, layers[layer] = QUANTISED[weights]
            if weights == "int8" and shape[1] % 256:
                layers[layer] = layers[layer] | {"convrot_groupsize": 64}
            entries[key] = (dtype, shape)
            entries[f"{layer}.weight_scale"] = ("F32", [shape[0], 1] if weights == "int8" else [])
            if weights == "fp8":
                entries[f"{layer}.input_scale"] = ("F32", [])
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})} if layers else {}
    if family.config_class == "LTXAV":
        metadata["config"] = json.dumps({"transformer": family.config})
    return _write("diffusion_models", f"{name}-{weights}", entries, metadata)


def lora_file(family: Family) -> Path:
    """It patches every matrix of every block."""
    entries = {}
    for key, weight in skeleton(family, torch.device("meta")).state_dict().items():
        if "blocks." in key and key.endswith(".weight") and weight.ndim == 2:
            (rows, columns), layer = weight.shape, key.removesuffix(".weight")
            entries |= {
                f"{layer}.lora_up.weight": ("F16", [rows, 16]),
                f"{layer}.lora_down.weight": ("F16", [16, columns]),
            }
    return _write("loras", family.config_class, entries, {})


def wan_vae_file() -> Path:
    from comfy.ldm.wan.vae import WanVAE

    with torch.device("meta"):
        return _write("vae", "wan", _entries(WanVAE(96, 16, temperal_downsample=[False, True, True]), "BF16"), {})


def filled(file: Path, folder: Path, device: str, seed: int = 0) -> Path:
    """Write a copy with seeded weights, for a card that computes: zeros hide wrong results, and multiply faster."""
    if (path := folder / f"{file.stem}-seed-{seed}{file.suffix}").exists():
        return path
    tensors = {}
    with safe_open(file, "pt") as hollow:
        for name in (names := hollow.keys()):
            like = hollow.get_tensor(name)
            values = seeded_weights([(name, like)], seed, device)[name]
            if f"{name}_scale" in names:  # spread over the type's range, and let the scale bring it back
                values = (values * like.shape[1] ** 0.5 * _SPREAD).clamp(-127, 127)
            elif name.endswith(".input_scale"):
                values.fill_(1 / _SPREAD)
            elif name.endswith(".weight_scale"):
                values.fill_(hollow.get_slice(name.removesuffix("_scale")).get_shape()[1] ** -0.5 / _SPREAD)
            tensors[name] = values.to(like.dtype).cpu()
        save_file(tensors, partial := path.with_suffix(f".{os.getpid()}"), hollow.metadata())
    return partial.replace(path)


def _entries(network: torch.nn.Module, dtype: str) -> Entries:
    return {key: (dtype, list(tensor.shape)) for key, tensor in network.state_dict().items()}


def _write(kind: str, name: str, entries: Entries, metadata: dict[str, str]) -> Path:
    """Each ComfyUI gets files of its own, since releases name some weights differently."""
    header, end = {"__metadata__": metadata}, 0
    for key, (dtype, shape) in sorted(entries.items(), key=lambda entry: -_BYTES[entry[1][0]]):  # keeps them aligned
        start, end = end, end + math.prod(shape) * _BYTES[dtype]
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path = work_folder() / "models" / kind / f"hollow-{name}-{zlib.crc32(text):08x}.safetensors"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with (partial := path.with_suffix(f".{os.getpid()}")).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)
        partial.replace(path)
    return path
