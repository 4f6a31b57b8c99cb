"""A tiny seeded model of each of ComfyUI's remaining networks. Each runs with `families.sample` at any even size."""

import math
from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.audio.embedders import NumberConditioner

from .families import COSMOS, FAMILIES, Family, Size, seeded, still
from .seeded import seeded_weights


def _line(channels: int) -> Callable[[Size], list[Size]]:
    return lambda size: [(channels, math.prod(size))]


def _enlarged(channels: int, scale: int) -> Callable[[Size], list[Size]]:
    return lambda size: [(channels, size[0] * scale, size[1] * scale)]


def _mask(tokens: int) -> dict[str, Any]:
    return {"attention_mask": torch.ones(1, tokens, dtype=torch.long)}


def _hunyuan_dit_texts(tokens: int) -> dict[str, Any]:
    return _mask(tokens) | {"conditioning_mt5xl": seeded(1, 16, 64), "attention_mask_mt5xl": torch.ones(1, 16)}


def _seconds_embedders() -> dict[str, torch.Tensor]:
    shapes = NumberConditioner(768).state_dict().items()
    prefixes = [f"conditioner.conditioners.seconds_{end}" for end in ("start", "total")]
    return seeded_weights([(f"{prefix}.{name}", like) for prefix in prefixes for name, like in shapes], 0)


def _wan(config_class: str, required: Callable[[Size], dict[str, Any]] | None = None, **config: Any) -> Family:
    return Family(config_class, _WAN | config, 64, required=required)


def _frame(shape: Size) -> torch.Tensor:
    return seeded(1, 16, 1, *shape[3:])


def _speech(shape: Size) -> dict[str, Any]:
    return {"audio_embed": seeded(1, 25, 64, 4 * shape[2]), "reference_latents": [_frame(shape)]}


def _pose(shape: Size) -> dict[str, Any]:
    return {"pose_video_latent": seeded(1, *shape[1:]), "reference_latents": [_frame(shape)]}


def _camera(shape: Size) -> dict[str, Any]:
    return {"camera_conditions": seeded(1, 24, shape[2], shape[3] * 8, shape[4] * 8)}


def _prior(shape: Size) -> dict[str, Any]:
    return {"stable_cascade_prior": seeded(1, 16, 4, 4)}


def _low_quality(shape: Size) -> dict[str, Any]:
    return {"lq_latent": seeded(1, 16, shape[2] // 32, shape[3] // 32), "degrade_sigma": torch.zeros(1)}


_HEADS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 64}
_DIT = {"hidden_size": 128, "depth": 2, "num_heads": 2}
_ROPE = (16, 24, 24)
_WAN = FAMILIES["Wan"].config | {"num_layers": 2, "text_dim": 64}
_CASCADE_C = {"c_cond": 64, "c_hidden": [64, 64], "nhead": [2, 2], "blocks": [[2, 2], [2, 2]]}
_CASCADE_C |= {"c_clip_text": 64, "c_clip_text_pooled": 32}
_CASCADE_B = {"c_cond": 64, "c_hidden": [64, 128], "nhead": [-1, 2], "blocks": [[2, 2], [2, 2]], "c_clip": 32}
_CASCADE_B |= {"block_repeat": [[1, 1], [2, 2]], "level_config": ["CT", "CTA"], "dropout": [0, 0], "patch_size": 1}
_AUDIO = {"embed_dim": 768, "depth": 2, "num_heads": 12}
_AUDIO3 = {"embed_dim": 128, "depth": 2, "num_heads": 2, "io_channels": 256, "global_cond_dim": 768}
_AUDIO3 |= {"project_cond_tokens": True, "local_add_cond_dim": 257, "num_memory_tokens": 4, "norm_type": "rms_norm"}
_AUDIO3 |= {"global_cond_shared_embed": True, "global_cond_type": "adaLN", "timestep_features_type": "learned"}
_AUDIO3 |= {"attn_kwargs": {"qk_norm": "rms", "differential": True}}
_AURA = {"dim": 128, "global_conddim": 128, "n_heads": 2, "n_layers": 4, "n_double_layers": 2, "cond_seq_dim": 64}
_PIXART = _DIT | {"caption_channels": 64, "micro_condition": False, "pe_interpolation": 1}
_HUNYUAN_DIT = _DIT | {"depth": 6, "text_states_dim": 64, "text_states_dim_t5": 64, "text_len": 8, "text_len_t5": 16}
_MOCHI = {"depth": 3, "num_heads": 2, "hidden_size_x": 128, "hidden_size_y": 64, "in_channels": 12}
_MOCHI |= {"learn_sigma": False, "qk_norm": True, "qkv_bias": False, "use_t5": True, "t5_feat_dim": 64}
_MOCHI |= {"posenc_preserve_area": True, "timestep_scale": 1000.0, "mlp_ratio_x": 96}  # it insists on a width of 12,288
_COSMOS1 = COSMOS | {"block_x_format": "THWBD", "affline_emb_norm": True}
_COSMOS1 |= {"extra_per_block_abs_pos_emb": True, "extra_per_block_abs_pos_emb_type": "learnable"}
_Z_PIXELS = FAMILIES["Z-Image"].config | {"in_channels": 3, "patch_size": 4, "cap_feat_dim": 64}
_Z_PIXELS |= {"decoder_in_channels": 48, "decoder_hidden_size": 64, "decoder_num_res_blocks": 2}
_PIXEL_DIT = {"hidden_size": 128, "num_groups": 2, "patch_depth": 2, "txt_embed_dim": 64}
_PIXEL_DIT |= {"pixel_attn_hidden_size": 128, "pixel_num_groups": 2, "pixel_hidden_size": 4}
_PID = _PIXEL_DIT | {"lq_hidden_dim": 64, "lq_num_res_blocks": 2}
_HUNYUAN3D = _DIT | {"depth_single_blocks": 2, "context_in_dim": 64}
_HUNYUAN3D21 = _DIT | {"depth": 7, "context_dim": 64, "num_moe_layers": 2, "num_experts": 4}
_HUNYUAN3D21 |= {"guidance_cond_proj_dim": None}
_SPLAT = {"q_token_length": 64, "model_channels": 128, "cond_channels": 64, "num_blocks": 2}
_O1_TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_O1_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_O1_VISION = {"hidden_size": 64, "num_heads": 2, "intermediate_size": 128, "depth": 2, "deepstack_visual_indexes": ()}
_O1 = {"text_config_overrides": _O1_TEXT, "vision_config_overrides": _O1_VISION}
_RADIANCE = FAMILIES["Chroma"].config | {"in_channels": 3, "out_channels": 3, "patch_size": 4, "nerf_depth": 2}
_RADIANCE |= {"nerf_hidden_size": 16, "nerf_mlp_ratio": 4, "nerf_max_freqs": 8, "nerf_tile_size": 512}
_RADIANCE |= {"nerf_final_head_type": "conv", "nerf_embedder_dtype": torch.float32}
if "txt_ids_dims" in _RADIANCE:
    _RADIANCE |= {"use_x0": False, "use_sequential_txt_ids": False}
_OMNIGEN = {"hidden_size": 256, "num_layers": 2, "num_attention_heads": 4, "num_kv_heads": 2, "axes_dim_rope": _ROPE}
_BOOGU = _OMNIGEN | {"num_double_stream_layers": 2, "instruction_feat_dim": 64}
_JOY = {"hidden_size": 128, "num_attention_heads": 2, "num_layers": 2, "text_dim": 64, "rope_dim_list": _ROPE}
_IDEOGRAM = _HEADS | {"intermediate_size": 256, "adaln_dim": 64, "llm_features_dim": 64, "mrope_section": [12, 10, 10]}
_KANDINSKY = {"model_dim": 128, "ff_dim": 256, "time_dim": 64, "num_visual_blocks": 2}
_KANDINSKY |= {"in_text_dim": 64, "in_text_dim2": 32}
_ERNIE = {"hidden_size": 128, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 256}
_ERNIE |= {"text_in_dim": 64, "rope_axes_dim": _ROPE}
_COG = _HEADS | {"time_embed_dim": 64, "text_embed_dim": 64, "use_rotary_positional_embeddings": True}

OTHERS = {
    "Stable Cascade C": Family("Stable_Cascade_C", _CASCADE_C, 64),
    "Stable Cascade B": Family("Stable_Cascade_B", _CASCADE_B, 64, required=_prior),
    "Stable Audio": Family("StableAudio", _AUDIO, 768, streams=_line(64), outer_weights=_seconds_embedders),
    "Stable Audio 3": Family("StableAudio3", _AUDIO3, 768, streams=_line(256), outer_weights=_seconds_embedders),
    "AuraFlow": Family("AuraFlow", _AURA, 64),
    "PixArt": Family("PixArtSigma", _PIXART, 64, streams=_enlarged(4, 5)),  # it fails below 33 by 33
    "HunyuanDiT": Family("HunyuanDiT", _HUNYUAN_DIT, 64, extras=_hunyuan_dit_texts),
    "Mochi": Family("GenmoMochi", _MOCHI, 64, extras=_mask),
    "Cosmos": Family("CosmosT2V", _COSMOS1, 64),
    "Cosmos Predict2": Family("CosmosT2IPredict2", COSMOS | {"rope_enable_fps_modulation": False}, 64),
    "Z-Image in pixels": Family("ZImagePixelSpace", _Z_PIXELS, 64, streams=_enlarged(3, 2)),
    "PixelDiT": Family("PixelDiTT2I", _PIXEL_DIT, 64, streams=_enlarged(3, 8)),
    "PiD": Family("PiD", _PID, 64, streams=_enlarged(3, 16), required=_low_quality),
    "Chroma Radiance": Family("ChromaRadiance", _RADIANCE, 48, streams=_enlarged(3, 2)),
    "HiDream O1": Family(
        "HiDreamO1", _O1, 64, streams=_enlarged(3, 16), extras=lambda n: {"text_input_ids": torch.arange(n)[None]}
    ),
    "Hunyuan3D 2": Family("Hunyuan3Dv2", _HUNYUAN3D, 64, streams=_line(64)),
    "Hunyuan3D 2.1": Family("Hunyuan3Dv2_1", _HUNYUAN3D21, 64, streams=_line(64)),
    "TripoSplat": Family("TripoSplat", _SPLAT, 64, streams=lambda size: [(64, 16), (1, 5)]),
    "OmniGen2": Family("Omnigen2", _OMNIGEN | {"text_feat_dim": 64}, 64, extras=_mask),
    "Boogu": Family("Boogu", _BOOGU, 64, extras=_mask),
    "Mage-Flow": Family("MageFlow", _HEADS | {"joint_attention_dim": 64, "axes_dims_rope": _ROPE}, 64),
    "JoyImage": Family("JoyImage", _JOY, 64, streams=still),
    "Ideogram 4": Family("Ideogram4", _IDEOGRAM, 64),
    "Lens": Family("Lens", _HEADS | {"enc_hidden_dim": 64}, 4 * 64),
    "Kandinsky 5": Family("Kandinsky5", _KANDINSKY, 64),
    "Ernie": Family("ErnieImage", _ERNIE, 64),
    "CogVideoX": Family("CogVideoX_T2V", _COG, 64),
    "Wan causal": _wan("WAN21_CausalAR_T2V"),
    "Wan Camera": _wan("WAN21_Camera", _camera, in_dim=32),
    "Wan S2V": _wan("WAN22_S2V", _speech, audio_dim=64, audio_inject_layers=[0, 1]),
    "Wan HuMo": _wan("WAN21_HuMo"),
    "Wan Animate": _wan("WAN22_Animate", in_dim=36, num_layers=5),
    "Wan Animate 2": _wan("WAN_Animate2"),
    "Wan SCAIL": _wan("WAN21_SCAIL", _pose),
    "Wan SCAIL 2": _wan("WAN21_SCAIL2", _pose),
    "WanDancer": _wan("WAN22_WanDancer", in_dim=36, audio_inject_layers=[0, 1]),
}
