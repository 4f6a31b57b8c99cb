"""A copy of a block to trace or to check."""

import copy
import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.block import MACHINERY, Block, Part, describe_attribute, is_own_method
from ..blocks.callouts import CallOut, layer_stand_in
from ..blocks.values import UNKNOWN, Sealed, is_record, sealed_record


class Twin:
    """A copy of a block that computes with the given weights, and leaves the real block untouched."""

    def __init__(self, block: Block, weights: Sequence[Tensor], call_out: CallOut) -> None:
        self._copies = {part.path: self._copy(block, part, weights, call_out) for part in block.parts}
        for path, twin in self._copies.items():
            if path:
                parent, _, name = path.rpartition(".")
                self._copies[parent]._modules[name] = twin
        self.module = self._copies[""]
        self._initial = self._state()

    def changed_attribute(self) -> str | None:
        """Name an attribute that running the copy has written."""
        changed = self._state().items() ^ self._initial.items()
        return min(changed)[0] if changed else None

    def _state(self) -> dict[str, tuple[int, str]]:
        return {
            f"{path}.{name}".lstrip("."): (id(value), describe_attribute(twin, value))
            for path, twin in self._copies.items()
            for name, value in (vars(twin) | twin._parameters | twin._buffers).items()
            if name not in MACHINERY
        }

    @staticmethod
    def _copy(block: Block, part: Part, weights: Sequence[Tensor], call_out: CallOut) -> nn.Module:
        twin = object.__new__(part.layer.traced_as)
        nn.Module.__init__(twin)
        twin._modules.update(part.module._modules)
        for name, value in part.attributes.items():
            if is_record(value):
                value = sealed_record(value, f"the attribute {part.path}.{name}")
            elif UNKNOWN in part.descriptions[name]:
                value = Sealed(f"the attribute {part.path}.{name}")
            elif is_own_method(part.module, value):
                value = types.MethodType(value.__func__, twin)
            vars(twin)[name] = copy.copy(value) if type(value) in (list, dict, set) else value
        for name, tensor in (part.module._parameters | part.module._buffers).items():
            # A layer that is called out keeps its weights, and its parent may only ask what they are like.
            blank: Any = None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            twin._parameters[name] = blank
        for index in part.weights:
            name = block.weights[index].name
            (twin._parameters if name in twin._parameters else twin._buffers)[name] = weights[index]  # type: ignore[assignment]
        if part.called_out:
            vars(twin)["forward"] = functools.partial(layer_stand_in, call_out, part.path, part.module)
        return twin
