"""comfy_kitchen's operators in terms of torch's, so that Inductor can fuse them with their neighbours.

A worker runs this file by its path, so it imports nothing of ours.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_FP8 = {5: torch.float8_e4m3fn, 6: torch.float8_e5m2}


def _quantise_fp8(x: Tensor, scale: Tensor, code: int) -> Tensor:
    """Divide `x` by `scale`, and clamp and round it to the fp8 dtype that comfy_kitchen's `code` stands for."""
    most = torch.finfo(_FP8[code]).max
    return (x.float() * scale.reciprocal()).clamp(-most, most).to(_FP8[code])


def _rotate(x: Tensor, table: Tensor) -> Tensor:
    """Apply a rotary embedding. `table` has a rotation matrix for each pair of neighbouring channels.

    A table that is longer than `x` on axis 2 is cut to fit, unless `x` has size 1 there.
    """
    pairs = torch.unflatten(x.float(), -1, (-1, 1, 2))
    if x.ndim > 2 and 1 < x.shape[2] < table.shape[2]:  # it may be longer than the sequence
        table = table[:, :, : x.shape[2]]
    return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).flatten(-2).to(x.dtype)


def _rotate_halves(x: Tensor, table: Tensor) -> Tensor:
    """Apply a rotary embedding in which a channel's partner is in the other half of the channels."""
    halves, columns = torch.unflatten(x.float(), -1, (2, 1, -1)), table.movedim(-3, -1)
    return (
        (columns[..., 0, :] * halves[..., 0, :, :] + columns[..., 1, :] * halves[..., 1, :, :]).flatten(-2).to(x.dtype)
    )


def _rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """Return `rms_norm(x) * (1 + scale) + shift`, computed in fp32."""
    return (torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=eps) * (1 + scale.float()) + shift).to(x.dtype)


def _adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """Return `layer_norm(x) * (1 + scale) + shift`, computed in fp32."""
    return (torch.nn.functional.layer_norm(x.float(), x.shape[-1:], eps=eps) * (1 + scale.float()) + shift).to(x.dtype)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "comfy_kitchen.quantize_fp8.default": _quantise_fp8,
    "comfy_kitchen.apply_rope1.default": _rotate,
    "comfy_kitchen.apply_rope.default": lambda q, k, table: (_rotate(q, table), _rotate(k, table)),
    "comfy_kitchen.apply_rope_split_half1.default": _rotate_halves,
    "comfy_kitchen.apply_rope_split_half.default": lambda q, k, table: (
        _rotate_halves(q, table),
        _rotate_halves(k, table),
    ),
    "comfy_kitchen.rms_adaln.default": _rms_adaln,
    "comfy_kitchen.adaln.default": _adaln,
}
