"""Linear layers that multiply in 8 or 4 bits. Their packed weights and scales are inputs of the program.

ComfyUI's own code for the layer is traced, on a copy that holds those inputs, so the matmul is the one that it would
use on this GPU. A format whose kernels torch can't see into becomes one operator, which runs that same code.
"""

import functools
import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import comfy.ops
import comfy.quant_ops
import torch
from torch import Tensor, nn

from ...compilers.blocks.callouts import MATMULS
from ...compilers.blocks.values import describe, is_constant
from ...compilers.support.digests import digest
from ...compilers.support.errors import Untraceable
from .unfollowed import unfollowed

#: All of these formats' kernels are operators. The others' also keep caches, in which a trace would leave fake tensors.
_TRACEABLE = ("TensorCoreFP8", "TensorCoreMXFP8", "TensorCoreNVFP4", "TensorWiseINT8")
#: These formats take their input's rows in multiples of `_PADDING`.
_PADDED = ("TensorCoreMXFP8", "TensorCoreNVFP4")
_PADDING = 32
_METHODS = ("forward", "forward_comfy_cast_weights", "_forward")
_SETTINGS = ("layout_type", "quant_format", "_full_precision_mm", "comfy_force_cast_weights")


@dataclass(frozen=True)
class Format:
    """All that it takes to make a layer again from its tensors."""

    kind: Any
    settings: dict[str, Any]
    #: The class of the weight, and what that needs beside its inner tensors.
    wrapper: tuple[Any, Any] | None
    names: tuple[str, ...]

    @classmethod
    def of(cls, layer: Any) -> "Format":
        """Return the format of one of ComfyUI's quantised linear layers."""
        names = [*_SETTINGS, "in_features", "out_features", *layer._parameters, "scale_weight", "scale_input"]
        if hasattr(layer, "_full_precision_mm") and "comfy_cast_weights" in type(layer).forward.__code__.co_names:
            names.append("comfy_cast_weights")  # in older releases, a layer that casts doesn't multiply in 8 bits
        settings = {name: getattr(layer, name) for name in names if is_constant(getattr(layer, name, layer))}
        return cls(type(layer), settings, wrapper_of(layer.weight), tuple(tensors_of(layer, layer.weight, layer.bias)))

    @functools.cached_property
    def name(self) -> str:
        """A hash of the format, under which `quickstep::product` finds its matmul."""
        return digest([self.kind.__qualname__, repr(self.settings), repr(self.wrapper), self.names])

    @property
    def is_traceable(self) -> bool:
        """Whether all of its kernels are torch operators, so that a trace can follow the layer's code.

        On AMD's GPUs none is traceable: there the fp8 matmul is a kernel of ComfyUI's own, too.
        """
        return str(self.settings.get("layout_type", _TRACEABLE[0])).startswith(_TRACEABLE) and not torch.version.hip

    def multiply(self, x: Tensor, tensors: Sequence[Tensor], **keywords: Any) -> Tensor:
        """Make the layer again from `tensors`, which are in the order of `names`, and run its `forward` on `x`."""
        layer, given = object.__new__(self.kind), dict(zip(self.names, tensors, strict=True))
        inner = {name.removeprefix("weight:"): given.pop(name) for name in self.names if name.startswith("weight:")}
        if self.wrapper is None:
            given["weight"] = inner[""]
        else:
            given["weight"] = self.wrapper[0].__tensor_unflatten__(inner, self.wrapper[1], None, None)
        vars(layer).update({"comfy_cast_weights": True} | self.settings, **given)
        if not str(self.settings.get("layout_type")).startswith(_PADDED):
            return layer.forward(x, **keywords)  # type: ignore[no-any-return]
        # These formats pad the rows only where they must, and a trace would hold for only one of the two cases.
        count = (rows := x.reshape(-1, x.shape[-1])).shape[0]
        padded = nn.functional.pad(rows, (0, 0, 0, (count // _PADDING + 1) * _PADDING - count))
        return layer.forward(padded, **keywords)[:count].reshape(*x.shape[:-1], -1)  # type: ignore[no-any-return]


class PackedLinear(nn.Module):
    """What a trace sees in the layer's place."""

    format: Format
    #: A guard on this stands for the code and settings that `multiply` reads unseen.
    identity: str

    def forward(self, x: Tensor, **keywords: Any) -> Tensor:
        """Multiply `x` by the packed weight, as the real layer would."""
        return multiply(self, self.identity, x, keywords)


@unfollowed
def multiply(twin: PackedLinear, identity: str, x: Tensor, keywords: dict[str, Any]) -> Tensor:
    """Run a twin's matmul: ComfyUI's own code if that can be traced, and else the operator `quickstep::product`.

    `identity` is passed only so that the caller reads it, which makes it a guard. Raise Untraceable for keywords that
    can't be passed on.
    """
    form, tensors = twin.format, [getattr(twin, name) for name in twin.format.names]
    # What code does with an object here is in no guard, and a tensor would not be padded with the rows.
    takes_tensors = not str(form.settings.get("layout_type")).startswith(_PADDED)
    are_plain = all(is_constant(each) or (takes_tensors and isinstance(each, Tensor)) for each in keywords.values())
    if keywords and not (form.is_traceable and are_plain):
        raise Untraceable(f"it passes {' and '.join(keywords)} to a quantised layer")
    if form.is_traceable:
        return form.multiply(x, tensors, **keywords)
    return torch.ops.quickstep.product(x, tensors, form.name, twin.out_features)  # type: ignore[no-any-return]


def twin_attributes(layer: Any) -> dict[str, Any]:
    """Return the attributes of the `PackedLinear` that stands for a layer, and register its format's matmul."""
    form = Format.of(layer)
    MATMULS[form.name] = form.multiply
    settings = getattr(comfy.quant_ops, "QUANT_ALGOS", {}).get(form.settings.get("quant_format"), {})
    layout = getattr(layer.weight, "layout_cls", None)
    code = [*[getattr(form.kind, name, None) for name in _METHODS], comfy.ops.fp8_linear]
    code += [getattr(getattr(layout, name, None), "__func__", None) for name in ("quantize", "dequantize")]
    return {"format": form, "identity": digest([form.name, repr(settings), _library(), *map(describe, code)])}


@functools.cache
def _library() -> list[str]:
    """Return the installed versions of comfy_kitchen."""
    return [found.version for found in importlib.metadata.distributions(name="comfy-kitchen")]


def is_stock(layer: Any) -> bool:
    """Say whether the methods with which a layer computes are all from `comfy.ops`."""
    methods = [getattr(type(layer), name) for name in _METHODS if hasattr(type(layer), name)]
    return all(getattr(method, "__globals__", None) is vars(comfy.ops) for method in methods)


def is_wrapper(tensor: Any) -> bool:
    """Say whether a tensor is a subclass that wraps inner tensors, as a quantised weight is."""
    return hasattr(tensor, "__tensor_flatten__")


def wrapper_of(weight: Any) -> tuple[Any, Any] | None:
    """Return a weight's class and all its settings, such as the order of its elements. None means a plain tensor."""
    return (type(weight), weight.__tensor_flatten__()[1]) if is_wrapper(weight) else None


def tensors_of(layer: Any, weight: Any, bias: Tensor | None) -> dict[str, Tensor]:
    """Return by name the plain tensors of a layer that has this weight and bias: the weight's parts, scales, bias.

    A part is named "weight:" and its attribute, and a plain weight "weight:" alone. All the layer's other parameters
    count as scales. Any that is None is left out.
    """
    inner = {name: getattr(weight, name) for name in weight.__tensor_flatten__()[0]} if is_wrapper(weight) else None
    scales = {name: getattr(layer, name, None) for name in (*layer._parameters, "scale_weight", "scale_input")}
    named = {f"weight:{name}": tensor for name, tensor in (inner or {"": weight}).items()} | scales | {"bias": bias}
    return {name: tensor for name, tensor in named.items() if tensor is not None and name != "weight"}
