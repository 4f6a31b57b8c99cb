"""The ways in which each recent family is used: from text, from pictures and to edit, as ComfyUI's nodes set up."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from comfy.ldm.lightricks.symmetric_patchifier import SymmetricPatchifier, latent_to_pixel_coords

from .families import FAMILIES, RECENT, Family, Size, denoise, latent_shapes, prompt, seeded

#: From the latent's shape, and the prompt's tokens, to what the prompts hold.
Conditions = Callable[[Size, int], dict[str, Any]]
#: Fills in parts of the latent's streams, and clears or lowers their denoise masks.
Keep = Callable[[list[torch.Tensor], list[torch.Tensor]], None]

_PICTURE = ((8, 8), (10, 14))
_VIDEO = ((3, 4, 6), (4, 6, 10))
_AUDIO = ((40,), (75,))


@dataclass(frozen=True)
class Mode:
    family: Family
    #: Two latent sizes to run at.
    sizes: tuple[Size, Size]
    conditions: Conditions | None = None
    keep: Keep | None = None
    #: False keeps the conditions out of the negative prompt, where ComfyUI can't run the two as one batch.
    is_for_both: bool = True

    def sample(
        self, patcher: Any, size: Size | None = None, tokens: int = 9, steps: int = 2, cfg: float = 3.0
    ) -> torch.Tensor:
        family = self.family
        shapes = latent_shapes(patcher, size or self.sizes[0], family=family)
        latents, masks = [torch.zeros(shape) for shape in shapes], None
        if self.keep:
            self.keep(latents, masks := [torch.ones(1, 1, *shape[2:]) for shape in shapes])
        required = family.required(shapes[0]) if family.required else {}
        positive = required | (self.conditions(shapes[0], tokens) if self.conditions else {})
        negative = positive if self.is_for_both else required
        prompts = prompt(family, 1, tokens, **positive), prompt(family, 2, tokens, **negative)
        return denoise(patcher, prompts, latents, steps, cfg, masks)


def _frame(shape: Size, seed: int = 3) -> torch.Tensor:
    return seeded(*shape[:2], 1, *shape[3:], seed=seed)


def _first_frame_mask(shape: Size) -> torch.Tensor:
    return torch.ones(1, 1, *shape[2:]).index_fill(2, torch.tensor(0), 0)


def _keep_frame(index: int, strength: float = 1.0) -> Keep:
    def keep(latents: list[torch.Tensor], masks: list[torch.Tensor]) -> None:
        latents[0][:, :, index] = _frame(latents[0].shape)[:, :, 0]
        masks[0][:, :, index] = 1 - strength

    return keep


def _keep_left(latents: list[torch.Tensor], masks: list[torch.Tensor]) -> None:
    latents[0] += seeded(*latents[0].shape)
    masks[0][..., : masks[0].shape[-1] // 2] = 0


def _keep_audio(latents: list[torch.Tensor], masks: list[torch.Tensor]) -> None:
    latents[1] += seeded(*latents[1].shape)
    masks[1].zero_()


def _references(method: str | None = None, count: int = 1) -> Conditions:
    """The first has the latent's size, and each later one is wider."""

    def conditions(shape: Size, tokens: int) -> dict[str, Any]:
        latents = [seeded(*shape[:-1], shape[-1] + 2 * index, seed=7 + index) for index in range(count)]
        return {"reference_latents": latents} | ({"reference_latents_method": method} if method else {})

    return conditions


def _vision(tokens: int, width: int, **more: Any) -> Any:
    states = seeded(1, tokens, width)
    return SimpleNamespace(last_hidden_state=states, penultimate_hidden_states=states, **more)


def _start_picture(vision_width: int | None) -> Conditions:
    def conditions(shape: Size, tokens: int) -> dict[str, Any]:
        vision = {"clip_vision_output": _vision(257, vision_width)} if vision_width else {}
        return {"concat_latent_image": seeded(*shape), "concat_mask": _first_frame_mask(shape)} | vision

    return conditions


def _minimax_tags(tokens: int) -> dict[str, Any]:
    """The text encoder marks the tokens of a picture with 0."""
    tags = torch.ones(tokens, dtype=torch.long)
    tags[2 : tokens // 2 + 1] = 0
    return {"minimax_token_tags": tags}


def _minimax_keyframes(*indices: int) -> Conditions:
    def conditions(shape: Size, tokens: int) -> dict[str, Any]:
        frames = [{"resolved_frame_index": index, "latent": _frame(shape, index)} for index in indices]
        return {"minimax_keyframes": frames} | _minimax_tags(tokens)

    return conditions


def _minimax_references(shape: Size, tokens: int) -> dict[str, Any]:
    grid = {"latent_h": shape[3], "latent_w": shape[4]}
    sound = {"ref_audio_t": 8, "audio_latent": seeded(1, 32, 2, 8)}
    references = [
        {"kind": "image", "latent": _frame(shape)} | grid,
        {"kind": "video_audio", "latent_t": 2, "latent": seeded(1, 24, 2, *shape[3:], seed=4)} | grid | sound,
        {"kind": "audio"} | sound,
    ]
    return {"minimax_refs": references} | _minimax_tags(tokens)


def _ltx_guide(strength: float) -> tuple[Conditions, Keep]:
    """The last frame of the latent is the guide, which stands for the eighth picture."""

    def conditions(shape: Size, tokens: int) -> dict[str, Any]:
        corners = SymmetricPatchifier(1, start_end=True).patchify(_frame(shape))[1]
        places = latent_to_pixel_coords(corners, (8, 32, 32), causal_fix=True)
        places[:, 0] += 8
        entry = {"pre_filter_count": places.shape[2], "latent_shape": [1, *shape[3:]], "pixel_mask": None}
        return {"keyframe_idxs": places, "guide_attention_entries": [entry | {"strength": strength}]}

    return conditions, _keep_frame(-1, strength)


def _padded(shape: Size, tokens: int) -> dict[str, Any]:
    return {"attention_mask": (torch.arange(tokens) < tokens - 2).long()[None]}


def _z_image_omni(shape: Size, tokens: int) -> dict[str, Any]:
    texts = {"reference_latents_text_embeds": [seeded(1, 4, 64), seeded(1, 2, 64)]}
    return _references()(shape, tokens) | texts | {"clip_vision_outputs": [_vision(12, 64, image_sizes=[(3, 48, 64)])]}


def _vace(shape: Size, tokens: int) -> dict[str, Any]:
    mask = _first_frame_mask(shape).expand(-1, 64, -1, -1, -1)
    return {"vace_frames": [seeded(1, 32, *shape[2:])], "vace_mask": [mask], "vace_strength": [0.8]}


def _given(**values: Any) -> Conditions:
    return lambda shape, tokens: values


def _modes(name: str, family: Family, sizes: tuple[Size, Size], uses: dict[str, Any]) -> dict[str, Mode]:
    """Each use gives Mode's last arguments."""
    return {f"{name}: {use}": Mode(family, sizes, *rest) for use, rest in uses.items()}


def _recent(name: str, sizes: tuple[Size, Size], uses: dict[str, Any]) -> dict[str, Mode]:
    return _modes(name, RECENT[name], sizes, {"text": ()} | uses)


def _wan(config_class: str, **config: Any) -> Family:
    return Family(config_class, FAMILIES["Wan"].config | {"num_layers": 2, "text_dim": 64} | config, 64)


_ZERO = "index_timestep_zero"
_INPAINT = {"inpaint": (None, _keep_left)}
_FIRST_FRAME = (None, _keep_frame(0))
_QWEN = FAMILIES["Qwen-Image"].changed(attention_head_dim=64, axes_dims_rope=(16, 24, 24))
_Z_IMAGE = Family("ZImage", FAMILIES["Z-Image"].config | {"cap_feat_dim": 64}, 64)
_OMNI = _Z_IMAGE.changed(siglip_feat_dim=64)
_LTX23 = RECENT["LTX-2"].changed(apply_gated_attention=True, cross_attention_adaln=True)
_MINIMAX_USES = {
    "first frame": (_minimax_keyframes(0),),
    "first and last frame": (_minimax_keyframes(0, 8),),
    "references": (_minimax_references,),
    "to audio": (None, _keep_audio),
}
_LTX_USES = {
    "picture": _FIRST_FRAME,
    "guide": _ltx_guide(1.0),
    "weak guide": _ltx_guide(0.7),
    "to audio": (None, _keep_audio),
    "reference audio": (_given(ref_audio={"tokens": seeded(1, 6, 128)}),),
}
_QWEN_USES = {
    "text": (),
    "padded text": (_padded,),
    "edit": (_references(),),
    "edit of two": (_references(count=2),),
    "edit at timestep zero": (_references(_ZERO, 2),),
}
_HUNYUAN_USES = {"picture": (_start_picture(64),), "glyphs": (_given(conditioning_byt5small=seeded(1, 5, 1472)),)}
_ACE15_USES = {
    "codes": (lambda shape, tokens: {"audio_codes": [list(range(0, 97 * (shape[-1] // 5), 97))]},),
    "cover": (lambda shape, tokens: {"reference_audio_timbre_latents": [seeded(*shape)]},),
}

#: By "family: use". The uses under one name share a family, and so can share a model.
MODES: dict[str, Mode] = {
    **_recent("MiniMax H3", _VIDEO, _MINIMAX_USES | _INPAINT),
    **_modes("MiniMax H3 with curves", RECENT["MiniMax H3"].changed(adaln_curve_grid=33), _VIDEO, {"text": ()}),
    **_recent("LTX-2", _VIDEO, _LTX_USES | _INPAINT),
    **_modes("LTX-2.3", _LTX23, _VIDEO, {"text": (), "picture": _FIRST_FRAME}),
    **_modes("Qwen-Image", _QWEN, _PICTURE, _QWEN_USES),
    **_modes("Z-Image", _Z_IMAGE, _PICTURE, {"text": (), "references": (_references(count=2),)}),
    **_modes("Z-Image Omni", _OMNI, _PICTURE, {"edit": (_z_image_omni, None, False)}),
    **_modes("Wan", _wan("WAN21_T2V"), _VIDEO, {"text": ()}),
    **_modes("Wan I2V", _wan("WAN21_I2V", model_type="i2v", in_dim=36), _VIDEO, {"picture": (_start_picture(1280),)}),
    **_modes("Wan 2.2 I2V", _wan("WAN21_T2V", in_dim=36), _VIDEO, {"picture": (_start_picture(None),)}),
    **_modes("Wan VACE", _wan("WAN21_Vace", num_layers=4, vace_layers=2, vace_in_dim=96), _VIDEO, {"edit": (_vace,)}),
    **_modes("Wan 2.2 5B", _wan("WAN22_T2V", in_dim=48, out_dim=48), _VIDEO, {"text": (), "picture": _FIRST_FRAME}),
    **_recent("Krea 2", _PICTURE, {"edit": (_references("index"),), "edit at timestep zero": (_references(_ZERO, 2),)}),
    **_recent("Flux 2", _PICTURE, {"edit": (_references(),), "edit of two": (_references(count=2),)}),
    **_recent("Anima", _PICTURE, _INPAINT),
    **_recent("HunyuanVideo 1.5", _VIDEO, _HUNYUAN_USES),
    **_recent("HiDream", _PICTURE, {"edit": (lambda shape, tokens: {"concat_latent_image": seeded(*shape)},)}),
    **_recent("ACE-Step", _AUDIO, _INPAINT),
    **_recent("ACE-Step 1.5", _AUDIO, _ACE15_USES),
    **_modes("SeedVR2", RECENT["SeedVR2"], _VIDEO, {"video": ()}),
    **_modes("SeedVR2", RECENT["SeedVR2"], ((1, 8, 8), (1, 10, 14)), {"picture": ()}),
}
#: ComfyUI 0.3.75 has the families of these, and ignores their conditions.
NEWER_USES = (
    "Qwen-Image: padded text",
    "Qwen-Image: edit at timestep zero",
    "Z-Image: references",
    "Z-Image Omni: edit",
)
