"""Linear layers of the pack ComfyUI-GGUF. Their packed bytes are inputs of the program, which unpacks them.

The pack's own code is traced. It adds a LoRA to the unpacked weight, so such a layer's matmul is a call-out to it.
That way one build serves every LoRA.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...compilers.blocks.parts import Layer
from ...compilers.blocks.values import describe, qualified_name
from ...compilers.support.digests import digest
from ...compilers.support.errors import Fallback
from .unfollowed import unfollowed

_PACKED, _BIAS = "weight:packed", "bias"
#: The other formats look their values up in a constant tensor, which is no input of the program.
_FORMATS = frozenset("BF16 Q8_0 Q5_1 Q5_0 Q4_1 Q4_0 Q6_K Q5_K Q4_K Q3_K Q2_K".split())


@dataclass(frozen=True)
class Format:
    """All that it takes to unpack one GGUF weight from its bytes."""

    #: The pack's method that turns a stored weight into a dense one.
    get_weight: Callable[..., Tensor]
    tensor_type: Any
    shape: tuple[int, ...]
    dequant_dtype: Any

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the dense weight in `dtype`, which the pack's own code makes from the packed bytes."""
        layer = SimpleNamespace(dequant_dtype=self.dequant_dtype, patch_dtype=None)
        sizes = {"shape": self.shape, "tensor_shape": self.shape}
        stored = SimpleNamespace(data=packed, device=packed.device, tensor_type=self.tensor_type, **sizes)
        with _CountingInPlaceOfLists():
            return self.get_weight(layer, stored, dtype).to(dtype)


class UnpackingLinear(nn.Module):
    """What a trace sees in the layer's place."""

    format: Format
    #: A guard on this stands for the pack's code and the layer's settings, which `multiply` reads unseen.
    identity: str
    has_patches: bool

    def forward(self, x: Tensor) -> Tensor:
        """Unpack the weight and multiply `x` by it, as the real layer would."""
        return multiply(self, self.identity, x)


@unfollowed
def multiply(twin: Any, identity: str, x: Tensor) -> Tensor:
    """Unpack a twin's weight and apply the layer to `x`, through a call-out if it has LoRAs.

    `identity` is passed only so that the caller reads it, which makes it a guard.
    """
    weight = twin.format.unpack(getattr(twin, _PACKED), x.dtype)
    bias = None if twin.bias is None else twin.bias.to(x.dtype)
    if not twin.has_patches:
        return nn.functional.linear(x, weight, bias)
    size = [*x.shape[:-1], weight.shape[0]]
    return twin.call_out("weight", qualified_name(patch_and_multiply), (x, weight, bias), {"layer": twin}, size)  # type: ignore[no-any-return]


def patch_and_multiply(x: Tensor, weight: Tensor, bias: Tensor | None, layer: Any) -> Tensor:
    """Have the pack add the layer's LoRAs to a dense weight, which nothing else uses, and multiply by it."""
    dense: Any = weight.view(weight.shape)
    dense.patches = layer.weight.patches
    return nn.functional.linear(x, layer.get_weight(dense, x.dtype).to(x.dtype), bias)


def can_unpack_in_graph(layer: Any) -> bool:
    """Say whether a GGUF layer is a linear one whose weight a program can unpack, with a plain bias or none.

    Its type must be in `_FORMATS`. A LoRA on the weight is allowed, but none on the bias, and no weight or bias
    function.
    """
    if not isinstance(layer, nn.Linear) or _format_name(layer.weight) not in _FORMATS:
        return False
    is_bias_dense = layer.bias is None or _format_name(layer.bias) in ("", "F32", "F16")
    if getattr(layer.bias, "patches", None) or layer.weight_function or layer.bias_function:
        return False
    return is_bias_dense and _is_traceable(_format_of(layer), tuple(layer.weight.size()), layer.weight.dtype)


def layer_for(
    layer: Any, dtype: torch.dtype, device: torch.device, attributes: dict[str, Any], pin: Any, methods: tuple[str, ...]
) -> Layer:
    """Return how a GGUF layer appears in a trace: as an `UnpackingLinear`, whose input is the packed bytes.

    `attributes` are added to that module's. `pin` and `methods` go into the `Layer`, and `dtype` is not used.
    """
    form = _format_of(layer)
    has_patches = bool(getattr(layer.weight, "patches", None))
    stored = _stored(layer)
    settings = [_format_name(layer.weight), form.shape, str(form.dequant_dtype), has_patches]
    identity = digest([settings, _code_digest(form.get_weight)])

    def fetch(stack: ExitStack) -> Sequence[Tensor]:
        """Move the stored tensors to the device. Raise Fallback if the weight has gained or lost its LoRAs."""
        if bool(getattr(layer.weight, "patches", None)) != has_patches:
            raise Fallback("a GGUF weight's LoRAs change while it runs")
        non_blocking = comfy.model_management.device_supports_non_blocking(device)
        return [tensor.to(device, non_blocking=non_blocking) for tensor in _stored(layer).values()]

    return Layer(
        UnpackingLinear,
        attributes | {"format": form, "identity": identity, "has_patches": has_patches},
        shapes={name: tensor.shape for name, tensor in stored.items()},
        fetch=fetch,
        pin=pin,
        dtypes={name: tensor.dtype for name, tensor in stored.items()},
        calls_out=has_patches,
        methods=(*methods, "get_weight", "cast_bias_weight", "forward_ggml_cast_weights"),
    )


def _stored(layer: Any) -> dict[str, Tensor]:
    """Return the layer's tensors as plain ones. The pack's class gives a weight's unpacked shape."""
    named = {_PACKED: layer.weight, _BIAS: layer.bias}
    return {name: tensor.as_subclass(Tensor) for name, tensor in named.items() if tensor is not None}


def _format_name(tensor: Any) -> str:
    """Return the name of a tensor's GGUF type, such as "Q4_K", or "" if it has none."""
    return str(getattr(getattr(tensor, "tensor_type", None), "name", ""))


def _format_of(layer: Any) -> Format:
    """Return the format of a GGUF layer's weight."""
    weight = layer.weight
    return Format(type(layer).get_weight, weight.tensor_type, tuple(weight.shape), layer.dequant_dtype)


@functools.lru_cache(maxsize=1024)
def _is_traceable(form: Format, size: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Say whether the pack unpacks with torch's operators alone. A fork may launch kernels of its own.

    It is tried on a meta tensor of the packed `size` and `dtype`, and any error means no.
    """
    try:
        return form.unpack(torch.empty(size, dtype=dtype, device="meta"), torch.float32).shape == form.shape
    except Exception:
        return False


@functools.lru_cache(maxsize=16)
def _code_digest(get_weight: Any) -> str:
    """Hash the functions of the pack's module for layers, and of those that it takes functions from."""
    pack = str(get_weight.__module__).rpartition(".")[0]
    used = [each for each in get_weight.__globals__.values() if inspect.isfunction(each)]
    namespaces = [each.__globals__ for each in used if str(each.__module__).startswith(pack)]
    functions = [get_weight]
    for namespace in namespaces:
        functions += [each for each in namespace.values() if inspect.isfunction(each)]
    return digest(sorted({describe(function).rpartition(":")[2] for function in functions}))


class _CountingInPlaceOfLists(TorchFunctionMode):
    """Makes `torch.tensor([0, 2, 4, 6])` an `arange`, which needs no upload and so fits into a CUDA graph."""

    is_observer = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and len(args) == 1 and type(numbers := args[0]) is list and len(numbers) > 1:
            steps = {b - a for a, b in itertools.pairwise(numbers)} if {*map(type, numbers)} == {int} else ()
            if len(steps) == 1 and (step := min(steps)) > 0:
                return torch.arange(numbers[0], numbers[-1] + 1, step, **kwargs)
        return func(*args, **kwargs)
