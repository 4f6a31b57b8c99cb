"""ComfyUI's blocks in the terms of diffusers, from whose blocks `spaces` packages are made."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...compilers.blocks.host import Adapter, FixedSizes, ForeignCall
from ...compilers.support.errors import BuildError

#: The axis of a stream's tokens.
_TOKENS = 1
#: The length to which diffusers pads Flux's prompts.
_FLUX_TEXT_TOKENS = 512
#: A Wan block has a shift, a scale and a gate for its self-attention, and the same for its MLP.
_WAN_MODULATIONS = 6


class _Diffusers(Adapter):
    """Fits one of ComfyUI's blocks to a package of diffusers' block. Each subclass knows one pair of them."""

    casts = True
    diffusers_class: str
    #: A pattern for the start of ComfyUI's name, and diffusers' name. Several names share a merged weight.
    renames: dict[str, str | list[str]] = {}
    #: diffusers' name for a list of blocks, by ComfyUI's.
    lists: dict[str, str] = {}

    def __init__(self, module: nn.Module, path: str) -> None:
        head, dot, rest = path.partition(".")
        self.module = module
        self.kind = self.diffusers_class
        self.path = self.lists.get(head, head) + dot + rest

    def weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights under diffusers' names, with the merged ones split."""
        renamed = {}
        for name, weight in weights.items():
            name = re.sub(r"norm\.scale$", "norm.weight", name)
            pattern = next((pattern for pattern in self.renames if re.match(rf"{pattern}(\.|$)", name)), "")
            targets = self.renames.get(pattern, "")
            if isinstance(targets, str):
                targets, parts = [targets], [weight]
            else:
                parts = self._split(weight)
            for target, part in zip(targets, parts, strict=True):
                renamed[re.sub(f"^{pattern}", target, name)] = part
        return renamed

    def calls(self, args: Any, kwargs: dict[str, Any], keywords: list[str], sizes: FixedSizes) -> Iterator[ForeignCall]:
        """Yield the package's calls that together stand for one call of the block.

        Most public packages are fixed at batch 1, and so are called once for each image. Each is a pair of the
        package's arguments and a function that turns its result back. Raise BuildError if the package has no place for
        an argument.
        """
        named = self._named(args, kwargs)
        batch = len(next(iter(named.values())))
        takes_one_image = sizes[0].get(0) == 1
        slices = [slice(i, i + 1) for i in range(batch)] if takes_one_image else [slice(None)]
        for rows in slices:
            part = {name: v[rows] if isinstance(v, Tensor) and len(v) == batch else v for name, v in named.items()}
            yield self._convert(part, sizes)

    def _split(self, weight: Tensor) -> list[Tensor]:
        """Split a merged weight into diffusers' parts, which by default are equal thirds for q, k and v."""
        return list(weight.chunk(3))

    def _convert(self, given: dict[str, Any], sizes: FixedSizes) -> ForeignCall:
        """Turn ComfyUI's arguments into the package's, and add a function that turns its result back.

        Raise BuildError if the package has no place for one of them.
        """
        raise NotImplementedError


def _refuse(given: dict[str, Any], *names: str) -> None:
    """Raise BuildError if the call gives any of these arguments a value other than None.

    The comparison would catch these too, but not under a lossy variant's tolerance.
    """
    for name in names:
        if given.get(name) is not None:
            raise BuildError(f"its package has no place for this call's {name}")


def _cos_sin(table: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's cosine and sine, from ComfyUI's rotation matrix for each pair of channels."""
    return table[..., 0, 0].repeat_interleave(2, -1), table[..., 1, 0].repeat_interleave(2, -1)


def _complex(table: Tensor) -> Tensor:
    """Return ComfyUI's rotation matrices as complex numbers."""
    return torch.complex(table[..., 0, 0].float(), table[..., 1, 0].float())


def _all_of(tokens: Tensor) -> Tensor:
    """Return a mask that hides none of these tokens."""
    return tokens.new_ones(tokens.shape[:2], dtype=torch.bool)


class _FluxDouble(_Diffusers):
    """Flux's block with one stream for the image and one for the text."""

    diffusers_class = "FluxTransformerBlock"
    lists = {"double_blocks": "transformer_blocks"}
    renames = {
        "img_mod.lin": "norm1.linear",
        "txt_mod.lin": "norm1_context.linear",
        "img_attn.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
        "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
        "img_attn.norm.(q|k)[a-z]+_norm": r"attn.norm_\1",
        "txt_attn.norm.(q|k)[a-z]+_norm": r"attn.norm_added_\1",
        "img_attn.proj": "attn.to_out.0",
        "txt_attn.proj": "attn.to_add_out",
        "img_mlp.0": "ff.net.0.proj",
        "img_mlp.2": "ff.net.2",
        "txt_mlp.0": "ff_context.net.0.proj",
        "txt_mlp.2": "ff_context.net.2",
    }

    def _convert(self, given: dict[str, Any], sizes: FixedSizes) -> ForeignCall:
        """Rename the arguments, and swap the results, since diffusers returns the text first."""
        _refuse(given, "attn_mask", "modulation_dims_img", "modulation_dims_txt")
        streams = {"hidden_states": given["img"], "encoder_hidden_states": given["txt"]}
        rest = {"temb": given["vec"], "image_rotary_emb": _cos_sin(given["pe"][0, 0])}
        return streams | rest, lambda pair: (pair[1], pair[0])


class _FluxSingle(_Diffusers):
    """Flux's block with the text and the image in one stream."""

    diffusers_class = "FluxSingleTransformerBlock"
    lists = {"single_blocks": "single_transformer_blocks"}
    renames = {
        "modulation.lin": "norm.linear",
        "linear1": ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"],
        "linear2": "proj_out",
        "norm.(q|k)[a-z]+_norm": r"attn.norm_\1",
    }

    def _split(self, weight: Tensor) -> list[Tensor]:
        """Split the first linear layer's weight into q, k, v and the MLP's part."""
        width: Any = self.module.hidden_size
        return list(weight.tensor_split([width, 2 * width, 3 * width]))

    def _convert(self, given: dict[str, Any], sizes: FixedSizes) -> ForeignCall:
        """Rename the arguments. For a package that takes two streams, cut the tokens in two and join the results."""
        _refuse(given, "attn_mask", "modulation_dims")
        x = given["x"]
        rest = {"temb": given["vec"], "image_rotary_emb": _cos_sin(given["pe"][0, 0])}
        if len(sizes) == 4:  # before diffusers 0.35, the block took one stream
            return {"hidden_states": x} | rest, lambda result: result
        # The block joins its streams at once, so any cut gives the same result.
        image_sizes, text_sizes = sizes[0], sizes[1]
        if text_sizes.get(_TOKENS):
            cut = text_sizes[_TOKENS]
        elif _TOKENS in image_sizes:
            cut = x.shape[_TOKENS] - image_sizes[_TOKENS]
        else:
            cut = min(_FLUX_TEXT_TOKENS, x.shape[_TOKENS] // 2)
        streams = {"hidden_states": x[:, cut:], "encoder_hidden_states": x[:, :cut]}
        return streams | rest, lambda pair: torch.cat(pair, 1)


class _Wan(_Diffusers):
    """Wan's transformer block."""

    diffusers_class = "WanTransformerBlock"
    renames = {
        "self_attn.(q|k|v)": r"attn1.to_\1",
        "cross_attn.(q|k|v)": r"attn2.to_\1",
        "cross_attn.(k|v)_img": r"attn2.add_\1_proj",
        "cross_attn.norm_k_img": "attn2.norm_added_k",
        "self_attn.o": "attn1.to_out.0",
        "cross_attn.o": "attn2.to_out.0",
        "self_attn": "attn1",
        "cross_attn": "attn2",
        "norm3": "norm2",
        "ffn.0": "ffn.net.0.proj",
        "ffn.2": "ffn.net.2",
        "modulation": "scale_shift_table",
    }

    def _convert(self, given: dict[str, Any], sizes: FixedSizes) -> ForeignCall:
        """Rename the arguments, and give the time embedding the shape that the package takes."""
        x, time = given["x"], given["e"]
        if time.ndim == 4:  # by frame here; diffusers has it once, or by token
            is_shared = time.shape[1] == 1 and sizes[2].get(1) == _WAN_MODULATIONS
            time = time[:, 0] if is_shared else time.repeat_interleave(x.shape[1] // time.shape[1], 1)
        named = {"hidden_states": x, "encoder_hidden_states": given["context"], "temb": time}
        return named | {"rotary_emb": _cos_sin(given["freqs"][:1])}, lambda result: result


class _Qwen(_Diffusers):
    """Qwen-Image's transformer block."""

    diffusers_class = "QwenImageTransformerBlock"
    optional = ("encoder_hidden_states_mask",)

    def _convert(self, given: dict[str, Any], sizes: FixedSizes) -> ForeignCall:
        """Add a mask that hides no text, and split the rotary embedding into the image's and the text's."""
        _refuse(given, "encoder_hidden_states_mask", "timestep_zero_index")
        text = given["encoder_hidden_states"]
        rotations = _complex(given["image_rotary_emb"][0, 0])
        named = {"hidden_states": given["hidden_states"], "encoder_hidden_states": text}
        named |= {"encoder_hidden_states_mask": _all_of(text), "temb": given["temb"]}
        return named | {"image_rotary_emb": (rotations[text.shape[1] :], rotations[: text.shape[1]])}, tuple


class _ZImage(_Diffusers):
    """Z-Image's transformer block, which in ComfyUI is Lumina's."""

    diffusers_class = "ZImageTransformerBlock"
    optional = ("attn_mask",)
    renames = {
        "attention.qkv": ["attention.to_q", "attention.to_k", "attention.to_v"],
        "attention.out": "attention.to_out.0",
        "attention.(q|k)_norm": r"attention.norm_\1",
    }

    def _convert(self, given: dict[str, Any], sizes: FixedSizes) -> ForeignCall:
        """Add a mask that hides nothing, and give the rotary embedding as complex numbers."""
        _refuse(given, "x_mask", "timestep_zero_index")
        x = given["x"]
        rotations = _complex(given["freqs_cis"][:, :, 0]).expand(len(x), -1, -1)
        named = {"x": x, "attn_mask": _all_of(x), "freqs_cis": rotations, "adaln_input": given["adaln_input"]}
        return named, lambda result: result


_ADAPTERS = {
    "comfy.ldm.flux.layers.DoubleStreamBlock": _FluxDouble,
    "comfy.ldm.flux.layers.SingleStreamBlock": _FluxSingle,
    "comfy.ldm.wan.model.WanAttentionBlock": _Wan,
    "comfy.ldm.qwen_image.model.QwenImageTransformerBlock": _Qwen,
    "comfy.ldm.lumina.model.JointTransformerBlock": _ZImage,
}


def adapter_for(module: nn.Module, path: str) -> Adapter | None:
    """Return the adapter from a block to its counterpart in diffusers, or None if we know of none.

    Only the exact classes of Flux, Wan, Qwen-Image and Lumina match, not subclasses. `path` is the block's in its
    model.
    """
    kind = _ADAPTERS.get(f"{type(module).__module__}.{type(module).__name__}")
    return None if kind is None else kind(module, path)
