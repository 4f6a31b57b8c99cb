"""Attention inside a trace: SDPA in the graph where that is what ComfyUI would run, else a call-out to its kernel."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention
import comfy.ops
import torch
from comfy.cli_args import args as flags
from torch import Tensor
from torch.nn.attention import SDPBackend

from ...compilers.blocks.arguments import OPTIONS
from ...compilers.blocks.callouts import CallOut, taken_by_caller
from ...compilers.blocks.values import qualified_name
from ...compilers.support.errors import Untraceable
from ...compilers.support.torch_state import disabled_attention
from .substitutions import is_known, is_stock

OVERRIDE = "optimized_attention_override"
#: This entry of a trace's options says who attends: DEFAULT, PATCH, CHOOSER, or the name of one of ComfyUI's kernels.
ATTENDER = "quickstep_attender"
DEFAULT, PATCH, CHOOSER = "", "patch", "chooser"
TAKEN_FOR_OVERRIDES = ("transformer_options", OVERRIDE)
_MODULE = "comfy.ldm.modules.attention"
_SLICING = ("attention_basic", "attention_sub_quad", "attention_split")
_HALF = (torch.float16, torch.bfloat16)


def traced(call_out: CallOut, kernel: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Stand for one attention call in a trace: torch's SDPA where that is what would run, and else a call-out.

    It is installed as the trace's own attention override, which spares ComfyUI's globals. Raise Untraceable if a
    call-out could not find the kernel again, or would give a patch other options than the block does.
    """
    del kwargs["_inside_attn_wrapper"]
    options = kwargs.pop("transformer_options")
    attender = options[ATTENDER]
    if getattr(kernel.__globals__.get(kernel.__name__), "__wrapped__", None) is not kernel:
        raise Untraceable(f"its attention, {kernel.__name__}(), has been replaced or can't be found by its name")
    taken = preferences(taken_by_caller(TAKEN_FOR_OVERRIDES))
    name, attention = qualified_name(kernel), Attention(*args, **kwargs)
    if attender in (DEFAULT, CHOOSER) and taken:
        attender = kernel_name(getattr(next(iter(taken.values())), "function", None)) if len(taken) == 1 else PATCH
    if is_sdpa_replaced() or (attender in (DEFAULT, CHOOSER) and not is_stock(kernel)):
        attender = PATCH
    if attender == DEFAULT and attention.is_sdpa(kernel):
        return attention.sdpa()
    if attender == PATCH and not call_out.has_options(options):
        raise Untraceable("it gives another node's attention a copy of the options")
    kind, keywords = "patch" if attender == PATCH else "kernel", kwargs | taken | {"transformer_options": OPTIONS}
    return call_out(kind, name, args, keywords, attention.result_size(), attender or name)


def kernel_name(function: Any) -> str:
    """Return the qualified name of one of ComfyUI's own kernels, or PATCH for any other function."""
    function = function.func if type(function) is functools.partial else function
    kernel = getattr(function, "__wrapped__", function)
    return qualified_name(kernel) if is_stock(function) and is_stock(kernel) else PATCH


def selected_by(override: Any) -> str:
    """Name the kernel that an override stands for, if all it does is pick one, as ComfyUI's own does. Else PATCH.

    The name is the qualified one, as from `kernel_name`.
    """
    if getattr(override, "__module__", None) != "comfy.model_patcher" or not inspect.isfunction(override):
        return PATCH
    cells = override.__closure__ or ()
    return kernel_name(cells[0].cell_contents) if len(cells) == 1 else PATCH


def without_patch(kernel: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Run ComfyUI's kernel, or torch's SDPA where that would run another pack's code.

    This is the override for a run that the user didn't ask for.
    """
    if is_stock(kernel) and not is_sdpa_replaced():
        return kernel(*args, **kwargs)
    return Attention(*args, **kwargs).sdpa()


def preferences(taken: dict[str, Any]) -> dict[str, Any]:
    """Of the keywords that ComfyUI took from a call, keep those by which the layer asks for a kernel of its own."""
    return {name: value for name, value in taken.items() if getattr(value, "function", value) is not None}


def is_sdpa_replaced() -> bool:
    """Say whether a pack has replaced torch's `scaled_dot_product_attention`, or ComfyUI's wrapper of it.

    SageAttention's manual has users assign to torch's function.
    """
    is_torchs = torch.nn.functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    return not is_torchs or comfy.ops.scaled_dot_product_attention.__globals__ is not vars(comfy.ops)


class Attention:
    """One attention call, with the arguments that all of ComfyUI's kernels take."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: Any = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> None:
        self.q, self.k, self.v, self.heads, self.mask, self.precision = q, k, v, heads, mask, attn_precision
        self.has_heads, self.keeps_heads = skip_reshape, skip_output_reshape
        self.width = q.shape[-1] if skip_reshape else q.shape[-1] // heads
        self.extras: dict[str, Any] = {name: kwargs[name] for name in ("scale", "enable_gqa") if name in kwargs}
        self.has_unknown_arguments = bool(kwargs.keys() - {*self.extras, "low_precision_attention"})
        self.allows_approximation = kwargs.get("low_precision_attention") is not False

    def keywords(self) -> dict[str, Any]:
        """Return what a kernel takes after the number of heads."""
        usual: dict[str, Any] = {"mask": self.mask, "attn_precision": self.precision, **self.extras}
        usual |= {"skip_reshape": self.has_heads, "skip_output_reshape": self.keeps_heads}
        return usual if self.allows_approximation else usual | {"low_precision_attention": False}

    def is_sdpa(self, function: Callable[..., Tensor]) -> bool:
        """Say whether torch's function, built into a package, computes what this kernel of ComfyUI's would.

        Only "attention_pytorch" can pass, and on a CPU the slicing kernels where no flag chose them.
        """
        kernel = function.__name__
        if function.__module__ != _MODULE or not is_known(kernel) or self.has_unknown_arguments or disabled_attention():
            return False
        if kernel == "attention_pytorch":
            return not self.q.is_cuda or self._ranks_kernels_as_torch_does()
        was_chosen = flags.use_split_cross_attention or flags.use_quad_cross_attention
        if kernel not in _SLICING or not self.q.is_cpu or was_chosen:
            return False
        if self.mask is not None and not self.mask.dtype.is_floating_point:  # each of them reads that in its own way
            return False
        # Nobody chose this: it is ComfyUI's default on a CPU, where SDPA is as exact and needs less memory still.
        return not self.is_upcast()

    def is_upcast(self) -> bool:
        """Say whether ComfyUI is asked to compute this call in another dtype than that of its queries."""
        return comfy.ldm.modules.attention.get_attn_precision(self.precision, self.q.dtype) not in (None, self.q.dtype)

    def _ranks_kernels_as_torch_does(self) -> bool:
        """Say whether ComfyUI and torch would pick the same SDPA kernel for this call.

        A graph gets torch's choice of kernel. ComfyUI may have an order of its own, which puts cuDNN's higher.
        """
        order = getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", None)
        if order is None or self.q.dtype not in _HALF:  # cuDNN takes no other types
            return True
        # From compute capability 9 on, torch may itself prefer cuDNN to flash attention.
        has_flash = torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability()[0] == 8
        return has_flash and order[0] == SDPBackend.FLASH_ATTENTION and self.mask is None and self.width <= 256

    def by_heads(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return views of the queries, keys, values and mask as torch's function takes them.

        q, k and v are (batch, heads, tokens, width). The mask has four axes, or is None.
        """
        q, k, v, mask = self.q, self.k, self.v, self.mask
        if not self.has_heads:
            q, k, v = (tensor.flatten(2).unflatten(-1, (-1, self.width)).transpose(1, 2) for tensor in (q, k, v))
        if mask is not None and mask.ndim < 4:
            mask = mask[None, None] if mask.ndim == 2 else mask[:, None]
        return q, k, v, mask

    def sdpa(self) -> Tensor:
        """Compute the call with torch's own SDPA, even if a pack has replaced that function."""
        result = torch._C._nn.scaled_dot_product_attention(*self.by_heads(), **self.extras)
        return result if self.keeps_heads else result.transpose(1, 2).flatten(2)

    def result_size(self) -> list[int]:
        """Return the shape of the call's result."""
        batch, tokens, heads = self.q.shape[0], self.q.shape[-2], self.heads
        return [batch, heads, tokens, self.width] if self.keeps_heads else [batch, tokens, heads * self.width]
