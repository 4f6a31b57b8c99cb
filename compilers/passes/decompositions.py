"""Operators that Inductor can't see into, or compiles badly, written out so that it can fuse them."""

import runpy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ir.program import VIEW_AS_DTYPE, Program, operator


def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    """Compute `aten.group_norm` from the mean and variance of each row of pixels.

    In channels-last data a group's elements are scattered. Summing each row of pixels first reads them in order.
    """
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
    """View a tensor as another dtype. Pairs of bytes are joined by shifts, which fuse where a view takes a kernel.

    That case, from uint8 to a type of two bytes, gives a copy and no view.
    """
    if x.dtype != torch.uint8 or dtype.itemsize != 2:
        return x.view(dtype)
    return (x[..., 0::2].to(torch.int16) | (x[..., 1::2].to(torch.int16) << 8)).view(dtype)


def fusible_dtype_views(program: Program) -> dict[str, Callable[..., Any]]:
    """Return the decomposition of `view(dtype)` by its name, or {} if the program views more than weights so.

    Nothing writes into weights, so a copy is as good as a view.
    """
    weights = set(range(program.first_weight, len(program.inputs)))
    for name, args, _, results in program.steps:
        if name != "constant" and operator(name).is_view and args[0]["value"] in weights:
            weights.update(results)
        elif name == VIEW_AS_DTYPE:
            return {}
    return {VIEW_AS_DTYPE: _view_as}


def decompositions(host_file: str | None) -> dict[str, Callable[..., Any]]:
    """Return our decompositions by operator name, with the `DECOMPOSITIONS` that a file of the host's defines.

    That file is run in each call, and its entries win over ours. With None, there are only ours.
    """
    hosts = runpy.run_path(host_file)["DECOMPOSITIONS"] if host_file else {}
    return {"aten.group_norm.default": _group_norm, **hosts}
