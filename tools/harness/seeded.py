"""ComfyUI's real UNet architectures with seeded weights, as files that its stock loaders accept."""

import os
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from .host import import_comfyui, work_folder

_COMMON = {
    "image_size": 32,
    "in_channels": 4,
    "model_channels": 320,
    "use_spatial_transformer": True,
    "legacy": False,
    "transformer_depth_middle": 1,
}
_SD15 = _COMMON | {"context_dim": 768, "num_heads": 8}
_SMALL = {
    "channel_mult": [1, 2],
    "num_res_blocks": [1, 1],
    "transformer_depth": [1, 1],
    "transformer_depth_output": [1] * 4,
}
# One width throughout: the fewest kinds of block, and so of builds, that ComfyUI still detects.
_TINY = _SMALL | {"channel_mult": [1, 1]}
# Too narrow for ComfyUI to detect in a file, but quick, and with every level that patches look for.
_NARROW = {
    "model_channels": 32,
    "channel_mult": [1, 2, 4],
    "num_res_blocks": [1, 1, 1],
    "transformer_depth": [1, 1, 1],
    "transformer_depth_output": [1] * 6,
}
_SDXL = _COMMON | {
    "context_dim": 2048,
    "num_head_channels": 64,
    "use_linear_in_transformer": True,
    "num_classes": "sequential",
    "adm_in_channels": 2816,
    "channel_mult": [1, 2, 4],
    "num_res_blocks": [2, 2, 2],
}
UNETS: dict[str, dict[str, Any]] = {
    "sd15-tiny": _SD15 | _TINY,
    "sd15-narrow": _SD15 | _NARROW,
    "sd2-tiny": _COMMON | _TINY | {"context_dim": 1024, "num_head_channels": 64, "use_linear_in_transformer": True},
    "sdxl-tiny": _SDXL
    | _TINY
    | {"transformer_depth": [0, 2], "transformer_depth_output": [0, 0, 2, 2], "transformer_depth_middle": 3},
    "sd15-small": _SD15 | _SMALL,
    "sd15": _SD15
    | {
        "channel_mult": [1, 2, 4, 4],
        "num_res_blocks": [2] * 4,
        "transformer_depth": [1] * 6 + [0] * 2,
        "transformer_depth_output": [1] * 9 + [0] * 3,
    },
    "sdxl": _SDXL
    | {
        "transformer_depth": [0, 0, 2, 2, 10, 10],
        "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10],
        "transformer_depth_middle": 10,
    },
}
# Vectors that are added to something. Krea 2 adds its norms' scales to 1.
_OFFSETS = ("bias", "qnorm.scale", "knorm.scale", "prenorm.scale", "postnorm.scale", "mod.lin")


def seeded_weights(
    shapes: Iterable[tuple[str, torch.Tensor]], seed: int, device: Any = "cpu"
) -> dict[str, torch.Tensor]:
    """Scale matrices by fan-in and keep norm scales near 1, so that every layer, and so every patch, shows."""
    weights = {}
    for name, like in shapes:
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed}{name}".encode()))
        noise = torch.randn(like.shape, generator=generator, device=device)
        if like.ndim > 1:
            weights[name] = noise * like[0].numel() ** -0.5
        else:
            weights[name] = noise * 0.05 + (not name.endswith(_OFFSETS))
    return weights


def _skeleton(name: str, control: bool = False) -> torch.nn.Module:
    import_comfyui("--cpu")
    from comfy.cldm.cldm import ControlNet
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

    config = {key: list(value) if isinstance(value, list) else value for key, value in UNETS[name].items()}
    if control:
        return ControlNet(hint_channels=3, device="meta", **config)
    return UNetModel(out_channels=4, device="meta", **config)


def _file(kind: str, name: str, make: Callable[[], dict[str, torch.Tensor]]) -> Path:
    path = work_folder() / "models" / kind / f"{name}.safetensors"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(
            {key: tensor.half() for key, tensor in make().items()}, partial := path.with_suffix(f".{os.getpid()}")
        )
        partial.replace(path)
    return path


def unet_file(name: str, seed: int = 0) -> Path:
    return _file("diffusion_models", f"{name}-{seed}", lambda: seeded_weights(_skeleton(name).named_parameters(), seed))


def controlnet_file(name: str) -> Path:
    return _file("controlnet", name, lambda: seeded_weights(_skeleton(name, control=True).named_parameters(), 7))


def lora_weights(model: torch.nn.Module, seed: int, rank: int = 4) -> dict[str, torch.Tensor]:
    """Make a LoRA for every matrix and convolution of a diffusion model."""
    shapes = []
    for name, weight in model.named_parameters():
        if name.endswith(".weight") and weight.ndim in (2, 4):
            layer = f"diffusion_model.{name.removesuffix('.weight')}"
            up = (weight.shape[0], rank, *[1] * (weight.ndim - 2))
            shapes += [(f"{layer}.lora_down.weight", (rank, *weight.shape[1:])), (f"{layer}.lora_up.weight", up)]
    weights = seeded_weights([(name, torch.empty(shape, device="meta")) for name, shape in shapes], seed)
    return {name: weight * 0.5 for name, weight in weights.items()}


def lora_file(name: str, seed: int = 0, network: Callable[[], torch.nn.Module] | None = None) -> Path:
    """Make a LoRA for the UNet of this name, or for the network that a function makes."""
    return _file("loras", f"{name}-{seed}", lambda: lora_weights(network() if network else _skeleton(name), seed))


def vae_weights() -> dict[str, torch.Tensor]:
    """Make the weights of SD1.5's VAE, at full size."""
    import_comfyui("--cpu")
    from comfy.ldm.models.autoencoder import AutoencoderKL

    config = {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128}
    config |= {"ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [], "dropout": 0.0}
    return seeded_weights(AutoencoderKL(ddconfig=config, embed_dim=4).named_parameters(), 3)


def vae_file() -> Path:
    return _file("vae", "sd15", vae_weights)


def wan_vae_weights(width: int = 96) -> dict[str, torch.Tensor]:
    import_comfyui("--cpu")
    from comfy.ldm.wan.vae import WanVAE

    weights = seeded_weights(WanVAE(width, 16, temperal_downsample=[False, True, True]).named_parameters(), 4)
    return {name: weight * 0.05 + 1 if name.endswith("gamma") else weight for name, weight in weights.items()}


def wan_vae_file(width: int) -> Path:
    return _file("vae", f"wan-{width}", lambda: wan_vae_weights(width))


def checkpoint_file(name: str) -> Path:
    """Make an SD1.5 checkpoint: a UNet with a text encoder and a VAE."""

    def make() -> dict[str, torch.Tensor]:
        unet = seeded_weights(_skeleton(name).named_parameters(), 0)
        from comfy.sd1_clip import SDClipModel

        text = seeded_weights(SDClipModel().transformer.named_parameters(), 2)
        parts = {
            "model.diffusion_model": unet,
            "cond_stage_model.transformer": text,
            "first_stage_model": vae_weights(),
        }
        return {f"{prefix}.{key}": weight for prefix, weights in parts.items() for key, weight in weights.items()}

    return _file("checkpoints", name, make)
