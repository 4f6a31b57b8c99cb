"""Operators that Inductor can't see into, or compiles badly, written out so that it can fuse them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ir.program import VIEW_AS_DTYPE, Program, operator

_FP8 = {5: torch.float8_e4m3fn, 6: torch.float8_e5m2}


def _quantise_fp8(x: Tensor, scale: Tensor, code: int) -> Tensor:
    most = torch.finfo(_FP8[code]).max
    return (x.float() * scale.reciprocal()).clamp(-most, most).to(_FP8[code])


def _rotate(x: Tensor, table: Tensor) -> Tensor:
    """The table has a rotation matrix for each pair of neighbouring channels."""
    pairs = torch.unflatten(x.float(), -1, (-1, 1, 2))
    if x.ndim > 2 and 1 < x.shape[2] < table.shape[2]:  # it may be longer than the sequence
        table = table[:, :, : x.shape[2]]
    return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).flatten(-2).to(x.dtype)


def _rotate_halves(x: Tensor, table: Tensor) -> Tensor:
    """Here a channel's partner is in the other half."""
    halves, columns = torch.unflatten(x.float(), -1, (2, 1, -1)), table.movedim(-3, -1)
    return (
        (columns[..., 0, :] * halves[..., 0, :, :] + columns[..., 1, :] * halves[..., 1, :, :]).flatten(-2).to(x.dtype)
    )


def _rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    return (torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=eps) * (1 + scale.float()) + shift).to(x.dtype)


def _adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    return (torch.nn.functional.layer_norm(x.float(), x.shape[-1:], eps=eps) * (1 + scale.float()) + shift).to(x.dtype)


def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    """In channels-last data a group's numbers are scattered. Summing each row of pixels first reads them in order."""
    if x.ndim < 4:
        return torch.nn.functional.group_norm(x, groups, weight, bias, eps)
    rows = x.movedim(1, -1).flatten(1, -3).float()
    centred = rows - rows[:, :, :1]  # so that a large mean doesn't swamp the variance
    offset, square = centred.mean(2), centred.square().mean(2)
    of_rows = (rows[:, :, 0] + offset, square - offset.square())
    means, variances = (each.unflatten(2, (groups, -1)).transpose(1, 2) for each in of_rows)
    mean = means.mean((2, 3), keepdim=True)
    scale = ((variances + (means - mean).square()).mean((2, 3), keepdim=True) + eps).rsqrt()
    shape = (x.shape[0], -1, *[1] * (x.ndim - 2))
    mean, scale = (each.expand(-1, -1, -1, means.shape[3]).reshape(shape) for each in (mean, scale))
    result: Tensor = (x - mean) * (scale if weight is None else scale * weight.view(shape[1:]))
    return (result if bias is None else result + bias.view(shape[1:])).to(x.dtype)


def _view_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """View a tensor as another dtype. Pairs of bytes are joined by shifts, which fuse where a view takes a kernel."""
    if x.dtype != torch.uint8 or dtype.itemsize != 2:
        return x.view(dtype)
    return (x[..., 0::2].to(torch.int16) | (x[..., 1::2].to(torch.int16) << 8)).view(dtype)


def fusible_dtype_views(program: Program) -> dict[str, Callable[..., Any]]:
    """Return a replacement for `view(dtype)`, if the program views only weights so. Nothing writes into those."""
    weights = set(range(program.first_weight, len(program.inputs)))
    for name, args, _, results in program.steps:
        if name != "constant" and operator(name).is_view and args[0]["value"] in weights:
            weights.update(results)
        elif name == VIEW_AS_DTYPE:
            return {}
    return {VIEW_AS_DTYPE: _view_as}


WRITTEN_OUT: dict[str, Callable[..., Any]] = {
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
    "aten.group_norm.default": _group_norm,
}
