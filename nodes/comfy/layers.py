"""ComfyUI's layers, whose stored weights are often not the ones that they compute with.

Offloaded, quantised and LoRA-patched weights are produced by ComfyUI's own code just before a block
runs, and passed in as dense tensors. So every storage format runs on the same builds.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor, nn

from ...compilers.blocks.host import Layer
from . import vram

Fetch = Callable[[Any, torch.dtype, torch.device, ExitStack], Sequence[Tensor]]

# Traced layers always cast, which is free when there is nothing to cast, so all weight routes share one trace.
_TRACED = {"comfy_cast_weights": True, "weight_function": [], "bias_function": []}
_COMPUTING = ("forward", "_conv_forward", "forward_comfy_cast_weights")


def read_layer(module: Any, dtype: torch.dtype, device: torch.device) -> Layer:
    if not isinstance(module, comfy.ops.CastWeightBiasOp):
        return Layer(type(module))
    base, fetch = _route(module, device)
    if base is None:
        return Layer(type(module), opaque=True, is_pure=type(module).forward.__module__ == "comfy.ops")
    if module.weight is None or (fetch is _cast and _is_ready(module, dtype, device)):
        return Layer(base, _TRACED)
    shapes = {name: tensor.shape for name in ("weight", "bias") if (tensor := getattr(module, name)) is not None}
    pin = functools.partial(_pin, module, device)
    return Layer(base, _TRACED, shapes, functools.partial(fetch, module, dtype, device), pin)


def _route(module: Any, device: torch.device) -> tuple[type[nn.Module] | None, Fetch]:
    """Return the layer that computes the same from dense weights, if any does, and their source."""
    kind: Any = type(module)
    base = _stock_base(kind)
    if base is not None and _same_methods(kind, base, _COMPUTING):
        return (None if base is comfy.ops.disable_weight_init.Embedding else base), _cast
    if base is not None and kind.__module__.startswith("comfy.ldm.") and _same_methods(kind, base, _COMPUTING[1:]):
        return kind, _cast  # it only prepares the input, as a causal convolution does
    if base is not None and hasattr(module, "is_ggml_quantized") and _same_methods(kind, base, _COMPUTING[:2]):
        return base, _dequantise_gguf
    if kind.__module__ != "comfy.ops" or kind.__name__ != "Linear":
        return None, _cast
    # The rest multiply in 8 or 4 bits where the card can, which is faster than any dense graph.
    linear = comfy.ops.disable_weight_init.Linear
    if hasattr(module, "_full_precision_mm"):
        is_dense = module._full_precision_mm or getattr(module, "layout_type", None) is None
        return (linear if is_dense and getattr(module, "pre_quant_scale", None) is None else None), _cast
    if getattr(module, "scale_weight", None) is not None:
        is_dense = module.scale_input is None or not comfy.model_management.supports_fp8_compute(device)
        return (linear if is_dense else None), _cast_and_scale
    return None, _cast


@functools.cache
def _stock_base(kind: Any) -> type[nn.Module] | None:
    stock = vars(comfy.ops.disable_weight_init).values()
    return next((base for base in kind.__mro__ if base in stock), None)


def _same_methods(kind: type, base: type, names: Sequence[str]) -> bool:
    return all(getattr(kind, name, None) is getattr(base, name, None) for name in names)


def _is_ready(module: Any, dtype: torch.dtype, device: torch.device) -> bool:
    if module.weight_function or module.bias_function or hasattr(module, "_v"):
        return False
    tensors = [tensor for tensor in (module.weight, module.bias) if tensor is not None]
    is_here = all(type(tensor) in (Tensor, nn.Parameter) and tensor.device == device for tensor in tensors)
    return is_here and (not module.comfy_cast_weights or all(tensor.dtype == dtype for tensor in tensors))


def _cast(module: Any, dtype: torch.dtype, device: torch.device, stack: ExitStack) -> Sequence[Tensor]:
    if vram.IS_ON_UPLOAD_STREAM.get():  # each tensor gets memory of its own there
        return _all_dense(comfy.ops.cast_bias_weight(module, None, dtype, device, dtype), dtype)
    weight, bias, loan = comfy.ops.cast_bias_weight(module, None, dtype, device, dtype, offloadable=True)
    tensors = _all_dense([weight, bias], dtype)
    stream = loan[0] if isinstance(loan, tuple) else loan
    if stream is None:  # the weights stay where they are, and dynamic VRAM keeps them there until the loan ends
        stack.callback(comfy.ops.uncast_bias_weight, module, weight, bias, loan)
        return tensors
    # They came through one of two rotating buffers, which the next layer but one would overwrite.
    tensors = [tensor.clone() for tensor in tensors]
    comfy.ops.uncast_bias_weight(module, weight, bias, loan)
    return tensors


def _cast_and_scale(module: Any, dtype: torch.dtype, device: torch.device, stack: ExitStack) -> Sequence[Tensor]:
    weight, *bias = _cast(module, dtype, device, stack)
    return [weight * module.scale_weight.to(device, dtype), *bias]


def _dequantise_gguf(module: Any, dtype: torch.dtype, device: torch.device, stack: ExitStack) -> Sequence[Tensor]:
    if not module.is_ggml_quantized():
        return _cast(module, dtype, device, stack)
    return _all_dense(module.cast_bias_weight(None, dtype, device, dtype), dtype)


def _pin(module: Any, device: torch.device, stack: ExitStack) -> Sequence[Tensor] | None:
    if module.weight_function or module.bias_function or getattr(module.weight, "patches", None):
        return None
    if (stored := vram.pinned(module, device, stack)) is None:
        return None
    tensors = [*stored, getattr(module, "scale_weight", None)]
    return [part for tensor in tensors if tensor is not None for part in _parts(tensor)]


def _parts(tensor: Any) -> list[Tensor]:
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    scales = [value for value in getattr(tensor, "_layout_params", {}).values() if isinstance(value, Tensor)]
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]] + scales


def _all_dense(tensors: Sequence[Any], dtype: torch.dtype) -> list[Tensor]:
    plain = [t.dequantize() if hasattr(t, "__tensor_flatten__") else t for t in tensors if t is not None]
    return [tensor.as_subclass(Tensor).to(dtype) for tensor in plain]
