"""Small seeded models of each family, built from ComfyUI's own classes, and sampling with them in this process."""

import contextlib
import copy
import functools
import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import comfy.model_management
import comfy.nested_tensor
import comfy.sample
import comfy.sd
import comfy.supported_models
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher

from .seeded import UNETS, lora_weights, seeded_weights

Size = tuple[int, ...]
_DEPTHS = ("depth", "num_layers", "n_layers", "layers", "num_blocks", "num_dit_layers")


@dataclass(frozen=True)
class Family:
    config_class: str
    config: dict[str, Any]
    context_width: int
    pooled_width: int = 32
    #: From a size to the shape of each stream of the latent, without the batch. None follows the latent format.
    streams: Callable[[Size], list[Size]] | None = None
    #: From a number of tokens to what the text encoder gives besides the context.
    extras: Callable[[int], dict[str, Any]] | None = None
    #: From the latent's shape to what both prompts must hold for the model to run at all.
    required: Callable[[Size], dict[str, Any]] | None = None
    #: Arguments for parts whose size the network fixes, by the name within comfy.ldm that it calls them by.
    parts: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: Makes the weights from outside the network that ComfyUI needs to build the model.
    outer_weights: Callable[[], dict[str, torch.Tensor]] = dict

    @property
    def is_available(self) -> bool:
        """Say whether this ComfyUI has the family."""
        return hasattr(comfy.supported_models, self.config_class)

    def changed(self, **config: Any) -> "Family":
        return replace(self, config=self.config | config)

    def with_depth(self, count: int) -> "Family":
        """Keep `count` main blocks, of each kind where there are two."""
        if self.config_class == "SD3" or not (names := [name for name in _DEPTHS if name in self.config]):
            raise ValueError(f"{self.config_class} has no depth that can be set alone.")
        singles = [name for name in ("depth_single_blocks", "num_single_layers") if name in self.config]
        return self.changed(**dict.fromkeys([names[0], *singles], count))


def seeded(*shape: int, seed: int = 3) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def still(size: Size) -> list[Size]:
    """The latent of a picture model that uses Wan's VAE."""
    return [(16, *(1, *size)[-3:])]


def _minimax_streams(size: Size) -> list[Size]:
    """Five latent frames hold 17 pictures, the first of them one. There are 40 audio frames to 24 pictures."""
    frames, height, width = (2, *size)[-3:]
    pictures = 4 * frames - 3 * len(range(0, frames, 5))
    return [(24, frames, height, width), (32, 2, round(pictures * 40 / 24))]


def _ltx_streams(size: Size) -> list[Size]:
    """At 25 pictures a second, there is one audio frame to a picture."""
    frames, height, width = (2, *size)[-3:]
    return [(128, frames, height, width), (8, 8 * frames - 7, 16)]


def _unet(config_class: str, name: str) -> Family:
    return Family(
        config_class, {"out_channels": 4, "adm_in_channels": None} | UNETS[name], UNETS[name]["context_dim"], 1280
    )


_FLUX = {
    "in_channels": 16,
    "out_channels": 16,
    "vec_in_dim": 32,
    "context_in_dim": 48,
    "hidden_size": 64,
    "mlp_ratio": 4.0,
    "num_heads": 2,
    "depth": 2,
    "depth_single_blocks": 2,
    "axes_dim": [8, 12, 12],
    "theta": 10000,
    "patch_size": 2,
    "qkv_bias": True,
    "guidance_embed": True,
}
_CHROMA = {name: value for name, value in _FLUX.items() if name not in ("vec_in_dim", "guidance_embed")}
_CHROMA |= {"in_channels": 64, "out_channels": 64, "in_dim": 64, "out_dim": 64, "hidden_dim": 96, "n_layers": 2}
_HUNYUAN = _FLUX | {"patch_size": [1, 2, 2], "byt5": False, "meanflow": False}
_HUNYUAN |= {"use_cond_type_embedding": False, "vision_in_dim": None}
if hasattr(comfy.supported_models, "LTXAV"):  # later versions of ComfyUI require these, and earlier ones refuse them
    _FLUX |= {"txt_ids_dims": []}
    _CHROMA |= {"txt_ids_dims": [], "vec_in_dim": None}
    _HUNYUAN |= {"meanflow_sum": False}
_SD3 = {"input_size": None, "in_channels": 16, "depth": 3, "adm_in_channels": 32, "qk_norm": "rms"}
_SD3 |= {"num_patches": 32 * 32, "pos_embed_max_size": 32}
_SD3 |= {"context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 48, "out_features": 192}}}
_LUMINA = {"in_channels": 16, "dim": 128, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "qk_norm": True}
_LUMINA |= {"cap_feat_dim": 48, "axes_dims": [8, 12, 12], "axes_lens": [300, 512, 512]}
_HEADS = {"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2}

FAMILIES = {
    "SD1.5": _unet("SD15", "sd15-tiny"),
    "SD2": _unet("SD20", "sd2-tiny"),
    "SDXL": _unet("SDXL", "sdxl-tiny"),
    "SD3": Family("SD3", _SD3, 48),
    "Flux": Family("Flux", _FLUX, 48),
    "Chroma": Family("Chroma", _CHROMA, 48),
    "Wan": Family("WAN21_T2V", {"dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 3, "text_dim": 48}, 48),
    "HunyuanVideo": Family("HunyuanVideo", _HUNYUAN, 48),
    "LTX": Family("LTXV", _HEADS | {"cross_attention_dim": 64, "caption_channels": 48}, 48),
    "Qwen-Image": Family("QwenImage", _HEADS | {"joint_attention_dim": 48, "axes_dims_rope": (8, 12, 12)}, 48),
    "Lumina": Family("Lumina2", _LUMINA, 48),
    "Z-Image": Family(
        "ZImage",
        _LUMINA | {"dim": 256, "n_heads": 8, "n_kv_heads": 8, "z_image_modulation": True, "pad_tokens_multiple": 32},
        48,
    ),
}

_MINIMAX = {"hidden_size": 128, "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 128, "text_dim": 64}
_MINIMAX |= {"ffn_hidden_size": 256, "time_embed_hidden_size": 128, "time_embed_dim": 64}
# The released files give these in their metadata.
_LTX2_FILE = {"rope_type": "split", "frequencies_precision": "float64", "use_middle_indices_grid": True}
_LTX2_FILE |= {"causal_temporal_positioning": True, "av_ca_timestep_scale_multiplier": 1000.0}
_LTX2 = _LTX2_FILE | {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 64, "cross_attention_dim": 128}
_LTX2 |= {"audio_num_attention_heads": 2, "audio_attention_head_dim": 32, "audio_cross_attention_dim": 64}
_LTX2 |= {"caption_channels": 64, "connector_num_attention_heads": 2, "connector_attention_head_dim": 32}
_KREA = {"features": 256, "heads": 4, "kvheads": 2, "layers": 2, "multiplier": 2}
_KREA |= {"txtdim": 64, "txtlayers": 3, "txtheads": 2, "txtkvheads": 2}
_FLUX2 = _FLUX | {"in_channels": 128, "out_channels": 128, "patch_size": 1, "vec_in_dim": None, "context_in_dim": 64}
_FLUX2 |= {"hidden_size": 128, "axes_dim": [16] * 4, "mlp_ratio": 3.0, "theta": 2000}
_FLUX2 |= {"global_modulation": True, "mlp_silu_act": True, "qkv_bias": False, "ops_bias": False}
_FLUX2 |= {"default_ref_method": "index", "ref_index_scale": 10.0, "guidance_embed": False}
if "txt_ids_dims" in _FLUX:
    _FLUX2 |= {"txt_ids_dims": [3]}
COSMOS = {"max_img_h": 240, "max_img_w": 240, "max_frames": 128, "in_channels": 16, "out_channels": 16}
COSMOS |= {"patch_spatial": 2, "patch_temporal": 1, "model_channels": 128, "num_heads": 2, "num_blocks": 2}
COSMOS |= {"crossattn_emb_channels": 64, "pos_emb_cls": "rope3d", "use_adaln_lora": True, "adaln_lora_dim": 64}
_ANIMA_ADAPTER = {"source_dim": 64, "target_dim": 64, "model_dim": 64, "num_layers": 2, "num_heads": 2}
_HUNYUAN15 = _HUNYUAN | {"in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "context_in_dim": 64}
_HUNYUAN15 |= {"hidden_size": 128, "axes_dim": [16, 24, 24], "vec_in_dim": None, "guidance_embed": False}
_HUNYUAN15 |= {"byt5": True, "use_cond_type_embedding": True, "vision_in_dim": 64, "depth_single_blocks": 0}
_HIDREAM = {"patch_size": 2, "in_channels": 16, "num_layers": 2, "num_single_layers": 2, "llama_layers": [0, 1, 2, 2]}
_HIDREAM |= {"num_attention_heads": 2, "attention_head_dim": 64, "axes_dims_rope": [32, 16, 16]}
_HIDREAM |= {"caption_channels": [64, 64], "text_emb_dim": 32}
_ACE = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 64, "mlp_ratio": 2.5}
_ACE |= {"text_embedding_dim": 64, "lyric_hidden_size": 64, "lyric_encoder_vocab_size": 100}
_ACE_LYRICS = {"output_size": 64, "attention_heads": 2, "linear_units": 128, "num_blocks": 2}
_ACE15 = {"num_dit_layers": 4, "num_lyric_layers": 2, "num_timbre_layers": 2, "sliding_window": 16}
_ACE15 |= {"hidden_size": 128, "intermediate_size": 256, "num_heads": 4, "num_kv_heads": 2, "head_dim": 32}
_ACE15 |= {"encoder_hidden_size": 128, "encoder_intermediate_size": 256, "encoder_num_heads": 4}
_ACE15 |= {"text_hidden_dim": 64, "fsq_dim": 128}
_SEEDVR = {"vid_dim": 128, "heads": 2, "head_dim": 64, "rope_dim": 64, "txt_in_dim": 64, "num_layers": 4}
_SEEDVR |= {"mm_layers": 2, "norm_eps": 1e-5, "mlp_type": "swiglu", "vid_out_norm": True}


def _ids(count: int) -> torch.Tensor:
    return torch.arange(count) * 7 % 100


#: The matrices of their blocks can be rotated in groups of 64 and quantised.
RECENT = {
    "MiniMax H3": Family("MiniMaxH3", _MINIMAX, 64, streams=_minimax_streams),
    "LTX-2": Family("LTXAV", _LTX2, 2 * 64, streams=_ltx_streams),
    "Krea 2": Family("Krea2", _KREA, 3 * 64, streams=still),
    "Flux 2": Family("Flux2", _FLUX2, 64),
    "Anima": Family(
        "Anima",
        COSMOS | {"rope_enable_fps_modulation": False},
        64,
        streams=still,
        extras=lambda tokens: {"t5xxl_ids": _ids(tokens + 2), "t5xxl_weights": torch.ones(tokens + 2)},
        parts={"anima.model.LLMAdapter": _ANIMA_ADAPTER},
    ),
    "HunyuanVideo 1.5": Family("HunyuanVideo15", _HUNYUAN15, 64),
    "HiDream": Family(
        "HiDream", _HIDREAM, 64, extras=lambda tokens: {"conditioning_llama3": seeded(1, 3, tokens + 2, 64)}
    ),
    "ACE-Step": Family(
        "ACEStep",
        _ACE,
        64,
        streams=lambda size: [(8, 16, math.prod(size))],
        extras=lambda tokens: {"conditioning_lyrics": _ids(tokens + 2)[None]},
        parts={"ace.model.LyricEncoder": _ACE_LYRICS},
    ),
    "ACE-Step 1.5": Family(
        "ACEStep15",
        _ACE15,
        64,
        streams=lambda size: [(64, math.prod(size))],
        extras=lambda tokens: {"conditioning_lyrics": seeded(1, tokens + 2, 64)},
    ),
    "SeedVR2": Family("SeedVR2", _SEEDVR, 64, required=lambda shape: {"condition": seeded(1, 17, *shape[2:])}),
}

NARROW_UNET = _unet("SD15", "sd15-narrow")
_FLUX_DEV = {"vec_in_dim": 768, "context_in_dim": 4096, "hidden_size": 3072, "num_heads": 24, "axes_dim": [16, 56, 56]}
FULL_SIZE = {
    "SD1.5": _unet("SD15", "sd15"),
    "SDXL": _unet("SDXL", "sdxl"),
    "Flux": Family("Flux", _FLUX | _FLUX_DEV | {"depth": 19, "depth_single_blocks": 38}, 4096, 768),
    "Wan": Family("WAN21_T2V", {"dim": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 30}, 4096),
    "Wan 14B": Family("WAN21_T2V", {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40}, 4096),
    "LTX": Family("LTXV", {"num_layers": 28}, 4096),
}
_Z_IMAGE = {"in_channels": 16, "dim": 3840, "n_layers": 30, "n_heads": 30, "n_kv_heads": 30, "cap_feat_dim": 2560}
_Z_IMAGE |= {"axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "rope_theta": 256.0, "time_scale": 1000.0}
_Z_IMAGE |= {"ffn_dim_multiplier": 8 / 3, "qk_norm": True, "z_image_modulation": True, "pad_tokens_multiple": 32}
# The classes' defaults are the released widths. Prompts as wide as these skip MiniMax's refiner and LTX's connectors.
FULL_SIZE |= {
    "MiniMax H3": Family("MiniMaxH3", {"num_layers": 50}, 5376, streams=_minimax_streams),
    "LTX-2": Family("LTXAV", _LTX2_FILE | {"num_layers": 48}, 2 * 3840, streams=_ltx_streams),
    "Qwen-Image": Family("QwenImage", {"num_layers": 60}, 3584),
    "Z-Image": Family("ZImage", _Z_IMAGE, 2560),
    "Krea 2": Family("Krea2", {"layers": 28}, 12 * 2560, streams=still),
}


def skeleton(
    family: Family,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    stored: torch.dtype | None = None,
    operations: Any = None,
) -> Any:
    """Return ComfyUI's model with uninitialised weights."""
    settings = getattr(comfy.supported_models, family.config_class)(copy.deepcopy(family.config))
    settings.unet_config |= copy.deepcopy(family.config)  # some classes overwrite the widths
    settings.set_inference_dtype(stored or dtype, dtype if stored else None)
    settings.custom_operations = operations
    with contextlib.ExitStack() as patches:
        for name, arguments in family.parts.items():
            part = functools.partial(pkgutil.resolve_name(f"comfy.ldm.{name}"), **arguments)
            patches.enter_context(mock.patch(f"comfy.ldm.{name}", part))
        return settings.get_model(family.outer_weights(), device=device)


def make_model(
    family: Family,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    stored: torch.dtype | None = None,
    operations: Any = None,
) -> Any:
    """Return a ModelPatcher that computes in `dtype`, with weights kept in `stored`."""
    device, offload = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    model = skeleton(family, offload, dtype, stored, operations)
    network = model.diffusion_model
    for name, weight in network.state_dict().items():
        weight.copy_(seeded_weights([(name, weight)], seed, offload)[name])
    model.family = family
    return ModelPatcher(model, device, offload)


def first_call(patcher: Any, **settings: Any) -> tuple[Any, dict[str, Any]]:
    """Return the arguments with which `sample` calls the network, which does not run."""

    class Seen(Exception):
        pass

    def stop(network: Any, args: Any, kwargs: dict[str, Any]) -> None:
        raise Seen(args, kwargs)

    with patcher.model.diffusion_model.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            sample(patcher, **settings)
        except Seen as seen:
            return seen.args
    raise RuntimeError("Sampling did not call the network.")


def with_lora(patcher: Any, seed: int = 0, strength: float = 1.0) -> Any:
    lora = lora_weights(patcher.model.diffusion_model, seed)
    return comfy.sd.load_lora_for_models(patcher, None, lora, strength, 0)[0]


def prompt(family: Family, seed: int, tokens: int = 9, **extras: Any) -> Any:
    generator = torch.Generator().manual_seed(seed)
    context = torch.randn(1, tokens, family.context_width, generator=generator)
    if family.config_class == "LTXV":
        extras["attention_mask"] = torch.ones(1, tokens, dtype=torch.long)
    if family.extras:
        extras = family.extras(tokens) | extras
    return [[context, {"pooled_output": torch.randn(1, family.pooled_width, generator=generator), **extras}]]


def latent_shapes(patcher: Any, size: Size, batch: int = 1, family: Family | None = None) -> list[Size]:
    """Return the shape of each stream: one, or video and audio."""
    family, latent = family or patcher.model.family, patcher.model.latent_format
    if family.streams:
        return [(batch, *shape) for shape in family.streams(size)]
    frames = [2] * (latent.latent_dimensions - 2) if family.config_class != "QwenImage" else [1]
    return [(batch, latent.latent_channels, *frames[: latent.latent_dimensions - len(size)], *size)]


def _joined(streams: list[torch.Tensor]) -> Any:
    return comfy.nested_tensor.NestedTensor(streams) if len(streams) > 1 else streams[0]


def denoise(
    patcher: Any,
    prompts: tuple[Any, Any],
    latents: list[torch.Tensor],
    steps: int,
    cfg: float,
    masks: list[torch.Tensor] | None = None,
) -> torch.Tensor:
    """Run ComfyUI's sampler on a latent's streams. Video with audio comes back packed, as (batch, 1, values)."""
    noise = _joined([seeded(*latent.shape, seed=5 + index) for index, latent in enumerate(latents)])
    settings = {"noise_mask": _joined(masks) if masks else None, "disable_pbar": True, "seed": 0}
    torch.manual_seed(0)  # some patches draw from the global generator
    with torch.inference_mode():
        result = comfy.sample.sample(
            patcher, noise, steps, cfg, "euler", "simple", *prompts, _joined(latents), **settings
        )
        return comfy.utils.pack_latents(result.unbind())[0] if result.is_nested else result


def sample(
    patcher: Any,
    size: tuple[int, ...] = (8, 8),
    batch: int = 1,
    tokens: int = 9,
    steps: int = 2,
    cfg: float = 3.0,
    family: Family | None = None,
    **extras: Any,
) -> torch.Tensor:
    """Run ComfyUI's sampler. `size` is the latent's, and `extras` go into the positive prompt."""
    family = family or patcher.model.family
    latents = [torch.zeros(shape) for shape in latent_shapes(patcher, size, batch, family)]
    required = family.required(latents[0].shape) if family.required else {}
    prompts = prompt(family, 1, tokens, **required | extras), prompt(family, 2, tokens, **required)
    return denoise(patcher, prompts, latents, steps, cfg)
