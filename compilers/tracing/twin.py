"""A copy of a block to trace, or to test guards on.

Stage: setting up, and again in checking. Fed by `trace.py` with a block and its fake weights, and by
`runtime/catalogue.py` with placeholders for the weights.
"""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..blocks.block import Block, is_own_method
from ..blocks.callouts import CallOut, layer_stand_in
from ..blocks.parts import Part
from .guards import STORED_AS, Roots, own_attribute

_EMPTY_MODULE = vars(nn.Module())  # no twin writes into these dicts


class Twin:
    """A copy of a block that computes with the given weights. It shares all other values with the block."""

    def __init__(self, block: Block, weights: Sequence[Any], call_out: CallOut) -> None:
        parts = {part.path: self._copy(block, part, weights, call_out) for part in block.parts}
        for path, twin in parts.items():
            if path:
                parent, _, name = path.rpartition(".")
                parts[parent]._modules[name] = twin
        self.module = parts[""]
        pairs = [(parts[part.path], vars(part.module)) for part in block.parts]
        attributes = {id(each): real for twin, real in pairs for each in (twin, vars(twin))}
        stored = {
            id(own_attribute(parts[part.path], name)): (parts[part.path], tensor)
            for part in block.parts
            for name, tensor in part.tensors.items()
            if tensor is not None
        }
        originals = {id(part.module) for part in block.parts}
        self.roots = Roots(parts, set(map(id, weights)), originals, attributes, stored)
        call_out.paths = {id(twin): path for path, twin in parts.items()}

    @staticmethod
    def _copy(block: Block, part: Part, weights: Sequence[Any], call_out: CallOut) -> nn.Module:
        """Copy one module of the block, without its hooks and with stand-ins for its tensors.

        Its submodules are still the real ones, until `__init__` links the copies.
        """
        twin = object.__new__(part.layer.traced_as)
        module = part.module
        dicts = {name: dict(vars(module)[name]) for name in ("_modules", "_parameters", "_buffers")}
        vars(twin).update(_EMPTY_MODULE, **dicts)
        for name, value in part.attributes.items():
            vars(twin)[name] = types.MethodType(value.__func__, twin) if is_own_method(module, value) else value
        given = {block.weights[index].name: weights[index] for index in part.weights}
        for name, tensor in part.tensors.items():
            if name not in given and tensor is not None:
                # A layer that is called out keeps its weights, and its parent may only ask what they are like.
                # One in int8 stays itself: a parent may pass the layer by and multiply, which stops the trace.
                is_kept = part.called_out and _holds_int8(tensor)
                given[name] = tensor if is_kept else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, weight in given.items():
            dicts["_parameters" if name in module._parameters else "_buffers"][name] = weight
        stored = [tensor for tensor in part.tensors.values() if tensor is not None]
        forms = [(type(tensor).__qualname__, tensor.dtype, tensor.requires_grad) for tensor in stored]
        vars(twin)[STORED_AS] = tuple(forms)
        if part.layer.calls_out:
            vars(twin)["call_out"] = call_out
        if part.called_out:
            vars(twin)["forward"] = lambda *args, **kwargs: layer_stand_in(call_out, part.path, module, *args, **kwargs)
        return twin


def _holds_int8(tensor: Any) -> bool:
    """Say whether a tensor subclass, such as a quantised weight, wraps an int8 tensor."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    return any(getattr(tensor, name).dtype == torch.int8 for name in names)
