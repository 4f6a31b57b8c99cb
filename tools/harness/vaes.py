"""Seeded VAEs of each family, narrow or at the released size, in ComfyUI's own wrapper."""

import functools
import importlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import comfy.model_management
import comfy.sd
import comfy.supported_models
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL, AutoencodingEngine

from .families import Size, seeded
from .seeded import seeded_weights


@dataclass(frozen=True)
class Vae:
    #: A class of supported_models that shows that this ComfyUI has the VAE.
    config_class: str
    #: Makes the network, at full size or not.
    network: Callable[[bool], torch.nn.Module]
    #: A small latent, which decodes in a moment.
    size: Size
    metadata: dict[str, str] | None = None

    @property
    def is_available(self) -> bool:
        return hasattr(comfy.supported_models, self.config_class)


def _module(name: str) -> Any:
    return importlib.import_module(f"comfy.ldm.{name}")


def _wan(is_full_size: bool) -> torch.nn.Module:
    return _module("wan.vae").WanVAE(96 if is_full_size else 16, 16, temperal_downsample=[False, True, True])


def _wan22(is_full_size: bool) -> torch.nn.Module:
    widths = {} if is_full_size else {"dim": 16, "dec_dim": 16}
    return _module("wan.vae2_2").WanVAE(z_dim=48, temperal_downsample=[False, True, True], **widths)


def _ltx_config(is_full_size: bool) -> dict[str, Any]:
    def layers(count: int) -> list[Any]:
        return ["res_x", {"num_layers": count if is_full_size else 2}]

    encoder = [layers(4)]
    for axes, count in (("space", 6), ("time", 6), ("all", 2), ("all", 2)):
        encoder += [[f"compress_{axes}_res", {"multiplier": 2}], layers(count)]
    decoder = [layers(5), *[["compress_all", {"residual": True, "multiplier": 2}], layers(5)] * 3]
    config = {"dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm"}
    config |= {"latent_log_var": "uniform", "encoder_blocks": encoder, "decoder_blocks": decoder}
    return config | ({} if is_full_size else {"encoder_base_channels": 16, "decoder_base_channels": 16})


def _ltx(is_full_size: bool) -> torch.nn.Module:
    return _module("lightricks.vae.causal_video_autoencoder").VideoVAE(config=_ltx_config(is_full_size))


def _kl(is_full_size: bool, **config: Any) -> torch.nn.Module:
    config |= {"double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "attn_resolutions": []}
    if is_full_size:
        config |= {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2}
    else:
        config |= {"ch": 32, "ch_mult": [1, 1, 2, 2], "num_res_blocks": 1}
    return AutoencoderKL(ddconfig=config, embed_dim=config["z_channels"])


def _hunyuan15(is_full_size: bool) -> torch.nn.Module:
    config = {"in_channels": 3, "out_channels": 3, "z_channels": 32, "ffactor_spatial": 16, "ffactor_temporal": 4}
    if is_full_size:
        config |= {"block_out_channels": [128, 256, 512, 1024, 1024], "num_res_blocks": 2}
    else:
        config |= {"block_out_channels": [16, 32, 32, 64, 64], "num_res_blocks": 1}
    return AutoencodingEngine(
        regularizer_config={"target": "comfy.ldm.models.autoencoder.EmptyRegularizer"},
        encoder_config={"target": "comfy.ldm.hunyuan_video.vae_refiner.Encoder", "params": config},
        decoder_config={"target": "comfy.ldm.hunyuan_video.vae_refiner.Decoder", "params": config},
    )


def _minimax(is_full_size: bool) -> torch.nn.Module:
    module = _module("minimax.vae")
    if is_full_size:
        return module.MiniMaxH3VideoVAE()
    with mock.patch.object(module, "ViT3DDecoder", functools.partial(module.ViT3DDecoder, num_layers=2, heads=2)):
        return module.MiniMaxH3VideoVAE(ch=32, ch_mult=(1, 1, 1, 2, 2, 2), num_res_blocks=1)


VAES = {
    "Wan": Vae("WAN21_T2V", _wan, (5, 6, 8)),
    "Wan 2.2": Vae("WAN22_T2V", _wan22, (4, 4, 6)),
    "Qwen-Image": Vae("QwenImage", _wan, (1, 6, 8)),  # Wan's architecture, on one frame
    "LTX-2": Vae("LTXAV", _ltx, (2, 3, 4), {"config": json.dumps({"vae": _ltx_config(True)})}),
    "HunyuanVideo": Vae("HunyuanVideo", functools.partial(_kl, z_channels=16, conv3d=True, time_compress=4), (5, 6, 8)),
    "HunyuanVideo 1.5": Vae("LTXAV", _hunyuan15, (5, 3, 4)),  # older releases keep its frames in another way
    "MiniMax H3": Vae("MiniMaxH3", _minimax, (7, 3, 4)),
    "Flux 2": Vae("Flux2", functools.partial(_kl, z_channels=32, batch_norm_latent=True), (4, 6)),
}


def _weight(name: str, like: torch.Tensor, seed: int, device: torch.device) -> torch.Tensor:
    """Scales stay near 1 and means near 0. A small last layer keeps the picture from being clipped."""
    if name.endswith("gamma"):
        return seeded_weights([(name, like.flatten())], seed, device)[name].view(like.shape)
    weight = seeded_weights([(name, like)], seed, device)[name]
    if name.endswith(("_mean", "mean-of-means")):
        return weight - 1
    return weight / 2 if name.startswith(("decoder.conv_out.", "decoder.head.2.", "decoder.proj_out.")) else weight


def _network(name: str, is_full_size: bool) -> torch.nn.Module:
    """Under dynamic VRAM, a linear layer would have no weights to seed."""
    with mock.patch.object(getattr(comfy, "memory_management", mock.Mock()), "aimdo_enabled", False):
        return VAES[name].network(is_full_size).eval()


def make_vae(name: str, is_full_size: bool = False, dtype: torch.dtype = torch.float32, seed: int = 0) -> Any:
    """Return a comfy.sd.VAE. Its loader fixes the widths, so it loads an empty network, and ours takes that place."""
    with torch.device("meta"):
        vae = comfy.sd.VAE(_network(name, True).state_dict(), dtype=dtype, metadata=VAES[name].metadata)
    network, offload = _network(name, is_full_size), vae.patcher.offload_device
    weights = {
        key: _weight(key, like, seed, vae.device).to(offload, dtype) if like.is_floating_point() else like
        for key, like in network.state_dict().items()
    }
    network.load_state_dict(weights, assign=True)
    network.to(dtype)
    if hasattr(comfy.model_management, "archive_model_dtypes"):
        comfy.model_management.archive_model_dtypes(network)
    vae.first_stage_model, vae.size = network, None
    vae.patcher = type(vae.patcher)(network, vae.device, offload)
    vae.small_size = VAES[name].size
    return vae


def seeded_latent(vae: Any, size: Size | None = None, batch: int = 1, seed: int = 0) -> torch.Tensor:
    """`size` is (frames, height, width), or (height, width) for one picture."""
    return seeded(batch, vae.latent_channels, *(1, *(size or vae.small_size))[-vae.latent_dim :], seed=seed)


def seeded_pixels(vae: Any, size: Size | None = None, seed: int = 0) -> torch.Tensor:
    """Return pictures, as (count, height, width, 3), that encode to a latent of this size."""
    frames, height, width = (1, *(size or vae.small_size))[-3:]
    count, scale = vae.upscale_ratio[0](frames) if vae.latent_dim == 3 else 1, vae.spacial_compression_decode()
    return seeded(count, height * scale, width * scale, 3, seed=seed).sigmoid()
