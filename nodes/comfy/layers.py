"""ComfyUI's layers, whose stored weights are often not the ones that they compute with.

Offloaded, cast and LoRA-patched weights are produced by ComfyUI's own code just before a block runs. They are passed
in packed where the GPU multiplies in their format, and else dense, so that all such formats run on the same builds.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor, nn

from ...compilers.blocks.parts import Layer
from ...compilers.support.errors import Fallback
from ..boundary.names import Feature, require
from . import frames, gguf, packed, patched_weights, vram
from .substitutions import CAST, CAST_PATH, is_known

Fetch = Callable[[Any, torch.dtype, torch.device, ExitStack], Sequence[Tensor]]

# Traced layers always cast, which is free when there is nothing to cast, so all weight routes share one trace.
_TRACED = {"comfy_cast_weights": True, "weight_function": [], "bias_function": [], "comfy_force_forward": True}
_REQUANTISES = "want_requant" in inspect.signature(comfy.ops.cast_bias_weight).parameters
_COMPUTING = ("forward", "_conv_forward", "forward_comfy_cast_weights")
METHODS = (*_COMPUTING, "_forward")


def read_layer(module: Any, dtype: torch.dtype, device: torch.device) -> Layer:
    """Return how a module appears in a trace, and where its weights come from when it computes in `dtype`.

    It is opaque if its own Python must run: for an embedding, a class or cast that we don't know, or a pack's weight
    functions. It has no `fetch` if its stored weights serve as they are.
    """
    if not isinstance(module, comfy.ops.CastWeightBiasOp):
        return Layer(type(module), frames.traced_attributes(module))
    casts = bool(module.comfy_cast_weights or module.weight_function or module.bias_function)
    base, fetch = _route(module, device)
    needs_cast = casts or fetch is not _cast or base is packed.PackedLinear
    if base is None or has_foreign_functions(module) or (needs_cast and not is_known(CAST)):
        return Layer(type(module), opaque=True, methods=METHODS)
    pin = functools.partial(_pin, module, device)
    if base is packed.PackedLinear:
        stored = packed.tensors_of(module, module.weight, module.bias)
        shapes = {name: tensor.shape for name, tensor in stored.items()}
        dtypes = {name: tensor.dtype for name, tensor in stored.items() if name != "bias"}
        attributes: dict[str, Any] = _TRACED | packed.twin_attributes(module)
        form = attributes["format"]
        get = functools.partial(_cast_packed, module, form, shapes, dtypes, dtype, device)
        is_widened = "FP8" in form.settings.get("layout_type", "") and form.settings.get("_full_precision_mm")
        return Layer(
            base,
            attributes,
            shapes=shapes,
            fetch=get,
            pin=pin,
            dtypes=dtypes,
            rounds_input=not is_widened,
            multiplies_in_python=not form.is_traceable,
            methods=METHODS,
        )
    if fetch is _dequantise_gguf and gguf.can_unpack_in_graph(module):
        return gguf.layer_for(module, dtype, device, _TRACED, pin, METHODS)
    attributes = _TRACED if is_known(CAST) and is_known(CAST_PATH) else _TRACED | {"comfy_cast_weights": casts}
    if module.weight is None or (fetch is _cast and _is_ready(module, dtype, device)):
        return Layer(base, attributes, methods=METHODS)
    dense = {"weight": module.weight, "bias": module.bias}
    shapes = {name: tensor.shape for name, tensor in dense.items() if tensor is not None}
    return Layer(base, attributes, shapes, functools.partial(fetch, module, dtype, device), pin, methods=METHODS)


def format_name(layer: Any) -> str:
    """Name the format of a layer's stored weight, such as "int8_tensorwise", "Q4_K" or "bfloat16"."""
    gguf_type = getattr(getattr(layer.weight, "tensor_type", None), "name", None)
    return str(getattr(layer, "quant_format", None) or gguf_type or str(layer.weight.dtype).removeprefix("torch."))


def has_foreign_functions(layer: Any) -> bool:
    """Say whether another pack changes a layer's weights at each call. Its code may count on the order of the calls."""
    functions = [*getattr(layer, "weight_function", ()), *getattr(layer, "bias_function", ())]
    return any(type(function).__module__ != "comfy.model_patcher" for function in functions)


def _route(module: Any, device: torch.device) -> tuple[type[nn.Module] | None, Fetch]:
    """Return the class to trace in this layer's place, and the source of its dense weights.

    None for the class means that the layer's own Python must run.
    """
    kind: Any = type(module)
    base = _stock_base(kind)
    if base is not None and _same_methods(kind, base, _COMPUTING):
        return (None if base is comfy.ops.disable_weight_init.Embedding else base), _cast
    if base is not None and kind.__module__.startswith("comfy.ldm.") and _same_methods(kind, base, _COMPUTING[1:]):
        return kind, _cast  # it only prepares the input, as a causal convolution does
    if base is not None and hasattr(module, "is_ggml_quantized") and _same_methods(kind, base, _COMPUTING[:2]):
        return base, _dequantise_gguf
    if kind.__module__ != "comfy.ops" or kind.__name__ != "Linear" or not packed.is_stock(module):
        return None, _cast
    return _route_quantised(module, device)


def _route_quantised(module: Any, device: torch.device) -> tuple[type[nn.Module] | None, Fetch]:
    """Return what `_route` does, for one of ComfyUI's quantised linear layers.

    ComfyUI multiplies in the weight's own format where the GPU can, unless it patches the weight at each call.
    """
    require(Feature.EIGHT_BITS)
    linear = comfy.ops.disable_weight_init.Linear
    is_patched = bool(module.weight_function or module.bias_function)
    if hasattr(module, "_full_precision_mm"):
        is_emulated = module._full_precision_mm and "INT8" not in str(getattr(module, "layout_type", ""))
        if not is_patched and packed.is_wrapper(module.weight) and (not is_emulated or _can_widen_in_graph(module)):
            return packed.PackedLinear, _cast
        return (linear if getattr(module, "pre_quant_scale", None) is None else None), _cast
    is_scaled = getattr(module, "scale_weight", None) is not None
    if is_scaled and (module.scale_input is None or not comfy.model_management.supports_fp8_compute(device)):
        return linear, _cast_and_scale
    if not hasattr(module, "scale_input") and not type(module).__qualname__.startswith("fp8_ops"):
        return None, _cast
    if not is_patched and module.weight.dtype == torch.float8_e4m3fn:
        return packed.PackedLinear, _cast
    return (linear if _REQUANTISES else None), _cast  # older releases round a patched weight at each call


def _can_widen_in_graph(module: Any) -> bool:
    """Say whether an fp8 weight may go in as it is stored, to be widened just before its matmul.

    Under dynamic VRAM, ComfyUI adds a LoRA to the widened weight, and multiplies by the sum without rounding it. So a
    layer with such a LoRA may not, and nor may MXFP8.
    """
    has_paged_lora = any(getattr(module, f"{name}_lowvram_function", None) for name in ("weight", "bias"))
    return "FP8" in module.layout_type and "MXFP8" not in module.layout_type and not has_paged_lora


@functools.cache
def _stock_base(kind: Any) -> type[nn.Module] | None:
    """Return the nearest of ComfyUI's plain layer classes that `kind` is or derives from, or None."""
    stock = vars(comfy.ops.disable_weight_init).values()
    return next((base for base in kind.__mro__ if base in stock), None)


def _same_methods(kind: type, base: type, names: Sequence[str]) -> bool:
    """Say whether a class overrides none of these methods of its base."""
    return all(getattr(kind, name, None) is getattr(base, name, None) for name in names)


def _is_ready(module: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Say whether a layer's stored weights can be used as they are: plain, unpatched, on the device, and not cast."""
    if module.weight_function or module.bias_function or hasattr(module, "_v"):
        return False
    tensors = [tensor for tensor in (module.weight, module.bias) if tensor is not None]
    is_here = all(type(tensor) in (Tensor, nn.Parameter) and tensor.device == device for tensor in tensors)
    return is_here and (not module.comfy_cast_weights or all(tensor.dtype == dtype for tensor in tensors))


def _cast(module: Any, dtype: torch.dtype, device: torch.device, stack: ExitStack) -> Sequence[Tensor]:
    """Return the dense weight, and any bias, as ComfyUI's cast produces them. They are valid until the stack closes."""
    return _borrow(module, stack, lambda *pair: _all_dense(pair, dtype), dtype, device, dtype)


def _cast_packed(
    module: Any,
    form: packed.Format,
    shapes: dict[str, torch.Size],
    dtypes: dict[str, torch.dtype],
    dtype: torch.dtype,
    device: torch.device,
    stack: ExitStack,
) -> Sequence[Tensor]:
    """Return the packed weight's inner tensors, the scales and any bias, in the order of `shapes`.

    Raise Fallback if ComfyUI's cast gives another format than the one that was traced.
    """

    def plain(weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        """Take the cast weight and bias apart into the program's inputs."""
        found = packed.tensors_of(module, weight, bias)
        has_parts = found.keys() == shapes.keys() and all(found[name].dtype == each for name, each in dtypes.items())
        if not has_parts or packed.wrapper_of(weight) != form.wrapper:
            raise Fallback("a quantised weight changes its format when it is loaded")
        return [_as_declared(found[name], shape, device) for name, shape in shapes.items()]

    keywords = {"compute_dtype": _lora_dtype(module, device), "want_requant": True} if _REQUANTISES else {}
    return _borrow(module, stack, plain, module.weight.dtype, device, dtype, **keywords)


def _lora_dtype(module: Any, device: torch.device) -> torch.dtype:
    """Return the dtype in which ComfyUI adds a LoRA to a packed weight, before it packs the sum again."""
    is_quantised = packed.is_wrapper(module.weight)  # then its dtype is the one that the layer computes in
    return module.weight.dtype if is_quantised else comfy.model_management.lora_compute_dtype(device)  # type: ignore[no-any-return]


def _as_declared(tensor: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    """Return a tensor with this shape and on this device, which is the tensor itself if it has both."""
    return tensor if tensor.shape == shape and tensor.device == device else tensor.to(device).view(shape)


def _borrow(module: Any, stack: ExitStack, plain: Callable[..., list[Tensor]], *how: Any, **more: Any) -> list[Tensor]:
    """Have ComfyUI produce the weight and the bias, and `plain` turn them into the program's inputs.

    `how` is the weight's dtype, the device and the bias's dtype. It goes to `cast_bias_weight`, as does `more`. The
    results are valid until the stack closes. Weights that `patched_weights` has kept are used in place of a cast, and a
    new cast is offered to it.
    """
    cast = (*how, *more.items())
    device = how[1]
    if (kept := patched_weights.take(module, device, cast)) is not None:
        return plain(*kept)
    if vram.IS_ON_UPLOAD_STREAM.get():  # each tensor gets memory of its own there
        weight, bias = comfy.ops.cast_bias_weight(module, None, *how, **more)
        patched_weights.keep(module, weight, bias, cast)
        return plain(weight, bias)
    weight, bias, loan = comfy.ops.cast_bias_weight(module, None, *how, offloadable=True, **more)
    patched_weights.keep(module, weight, bias, cast)
    stream = loan[0] if isinstance(loan, tuple) else loan
    if stream is None:  # the weights stay where they are, and dynamic VRAM keeps them there until the loan ends
        stack.callback(comfy.ops.uncast_bias_weight, module, weight, bias, loan)
        return plain(weight, bias)
    try:  # they came through one of two rotating buffers, which the next layer but one would overwrite
        return [tensor.clone() for tensor in plain(weight, bias)]
    finally:
        comfy.ops.uncast_bias_weight(module, weight, bias, loan)


def _cast_and_scale(module: Any, dtype: torch.dtype, device: torch.device, stack: ExitStack) -> Sequence[Tensor]:
    """Return a scaled fp8 layer's dense weight, multiplied by its scale, and any bias."""
    weight, *bias = _cast(module, dtype, device, stack)
    return [weight * module.scale_weight.to(device, dtype), *bias]


def _dequantise_gguf(module: Any, dtype: torch.dtype, device: torch.device, stack: ExitStack) -> Sequence[Tensor]:
    """Return a GGUF layer's dense weight and any bias, which the pack's own code unpacks."""
    if not module.is_ggml_quantized():
        return _cast(module, dtype, device, stack)
    return _all_dense(module.cast_bias_weight(None, dtype, device, dtype), dtype)


def _pin(module: Any, device: torch.device, stack: ExitStack) -> Sequence[Tensor] | None:
    """Keep a layer's stored tensors in place until the stack closes, and return them in `packed.tensors_of`'s order.

    None means that they are paged out, or are patched at each call.
    """
    if module.weight_function or module.bias_function or getattr(module.weight, "patches", None):
        return None
    if (stored := vram.pinned(module, device, stack)) is None:
        return None
    return list(packed.tensors_of(module, *stored).values())


def _all_dense(tensors: Sequence[Any], dtype: torch.dtype) -> list[Tensor]:
    """Return the tensors as plain, dequantised ones in `dtype`, and leave out any None."""
    plain = [t.dequantize() if packed.is_wrapper(t) else t for t in tensors if t is not None]
    return [tensor.as_subclass(Tensor).to(dtype) for tensor in plain]
