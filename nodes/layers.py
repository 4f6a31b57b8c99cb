"""ComfyUI's layers, whose stored weights are often not the ones that they compute with."""

import functools
from typing import Any

import comfy.ops
import torch
from torch import nn

from ..compilers.host import Layer

_BOOKKEEPING = frozenset(
    "comfy_patched_weights prev_comfy_cast_weights seed_key weight_comfy_model_dtype bias_comfy_model_dtype "
    "comfy_need_lazy_init_bias _prefetch _pin _pins _pin_state _v".split()
)
# Traced layers always cast, which is free when there is nothing to cast, so all weight routes share one trace.
_TRACED = {"comfy_cast_weights": True, "weight_function": [], "bias_function": []}


def is_bookkeeping(attribute: str) -> bool:
    return attribute in _BOOKKEEPING or attribute.startswith("_v_")


def read_layer(module: Any, dtype: torch.dtype, device: torch.device) -> Layer:
    if not isinstance(module, comfy.ops.CastWeightBiasOp):
        return Layer(type(module))
    base = _plain_base(module.__class__)
    if base is None or not _computes_like(type(module), base) or module.weight_function or module.bias_function:
        return Layer(type(module), opaque=True)
    return Layer(base, _TRACED, opaque=hasattr(module, "_v"))


@functools.cache
def _plain_base(kind: Any) -> type[nn.Module] | None:
    plain = vars(comfy.ops.disable_weight_init).values()
    return next((base for base in kind.__mro__ if base in plain), None)


def _computes_like(kind: type, base: type) -> bool:
    methods = ("forward", "forward_comfy_cast_weights", "_conv_forward")
    return all(getattr(kind, name, None) is getattr(base, name, None) for name in methods)
