"""Attention inside a trace. ComfyUI's exact variants become SDPA; any other kernel is kept, and called out to."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compilers.arguments import OPTIONS
from ..compilers.callouts import CallOut, Target
from ..compilers.values import qualified_name

OVERRIDE = "optimized_attention_override"
_EXACT = frozenset(
    f"comfy.ldm.modules.attention:attention_{name}" for name in ("basic", "sub_quad", "split", "pytorch")
)


def traced(call_out: CallOut, is_overridden: bool, kernel: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Installed as the trace's own attention override, which spares ComfyUI's globals."""
    del kwargs["_inside_attn_wrapper"]
    name = qualified_name(kernel)
    if name in _EXACT and not is_overridden:
        return _sdpa(*args, **kwargs)
    target = Target("patch" if is_overridden else "kernel", name)
    return call_out(target, args, kwargs | {"transformer_options": OPTIONS}, _result_size(*args, **kwargs))


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: Any = None,  # SDPA accumulates in fp32 anyway
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **kwargs: Any,
) -> Tensor:
    if not skip_reshape:
        width = q.shape[-1] // heads
        q, k, v = (tensor.flatten(2).unflatten(-1, (-1, width)).transpose(1, 2) for tensor in (q, k, v))
    if mask is not None and mask.ndim < 4:
        mask = mask[None, None] if mask.ndim == 2 else mask[:, None]
    extras = {name: kwargs[name] for name in ("scale", "enable_gqa") if name in kwargs}
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **extras)
    return result if skip_output_reshape else result.transpose(1, 2).flatten(2)


def _result_size(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: Any = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **kwargs: Any,
) -> list[int]:
    batch, tokens, width = q.shape[0], q.shape[-2], q.shape[-1] if skip_reshape else q.shape[-1] // heads
    return [batch, heads, tokens, width] if skip_output_reshape else [batch, tokens, heads * width]
