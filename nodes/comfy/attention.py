"""Attention inside a trace: SDPA in the graph where that is what ComfyUI would run, else a call-out to its kernel."""

from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention
import comfy.ops
import torch
from comfy.cli_args import args as flags
from torch import Tensor
from torch.nn.attention import SDPBackend

from ...compilers.blocks.arguments import OPTIONS
from ...compilers.blocks.callouts import CallOut, Target
from ...compilers.blocks.values import qualified_name

OVERRIDE = "optimized_attention_override"
_PYTORCH, *_SLICING = (
    f"comfy.ldm.modules.attention:attention_{name}" for name in ("pytorch", "basic", "sub_quad", "split")
)
_HALF = (torch.float16, torch.bfloat16)


def traced(call_out: CallOut, is_overridden: bool, kernel: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Installed as the trace's own attention override, which spares ComfyUI's globals."""
    del kwargs["_inside_attn_wrapper"]
    name = qualified_name(kernel)
    if not is_overridden and _is_sdpa(name, *args, **kwargs):
        return _sdpa(*args, **kwargs)
    target = Target("patch" if is_overridden else "kernel", name)
    return call_out(target, args, kwargs | {"transformer_options": OPTIONS}, _result_size(*args, **kwargs))


def _is_sdpa(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: Any = None,
    skip_reshape: bool = False,
    *args: Any,
    **kwargs: Any,
) -> bool:
    if name == _PYTORCH:
        return not q.is_cuda or _ranks_kernels_as_torch_does(q, mask, q.shape[-1] // (1 if skip_reshape else heads))
    if name not in _SLICING or not q.is_cpu or flags.use_split_cross_attention or flags.use_quad_cross_attention:
        return False
    # Nobody chose this: it is ComfyUI's default on a CPU, where SDPA is as exact and needs less memory still.
    return comfy.ldm.modules.attention.get_attn_precision(attn_precision, q.dtype) in (None, q.dtype)


def _ranks_kernels_as_torch_does(q: Tensor, mask: Tensor | None, width: int) -> bool:
    """A graph gets torch's choice of kernel. ComfyUI may have an order of its own, which puts cuDNN's higher."""
    order = getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", None)
    if order is None or q.dtype not in _HALF:  # cuDNN takes no other types
        return True
    # From compute capability 9 on, torch may itself prefer cuDNN to flash attention.
    has_flash = torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability()[0] == 8
    return has_flash and order[0] == SDPBackend.FLASH_ATTENTION and mask is None and width <= 256


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: Any = None,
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
