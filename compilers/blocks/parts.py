"""The parts of a block: its modules, their weights, and how a host describes a layer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Layer:
    """How a module that manages its own weights appears in a graph."""

    traced_as: type[nn.Module]
    # Attributes that the traced copy has in place of the module's own.
    attributes: dict[str, Any] = field(default_factory=dict)
    # When the stored weights are not the ones to compute with: the shape of each real one, and a
    # function that produces them in that order, valid until the stack closes.
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    fetch: Callable[[ExitStack], Sequence[Tensor]] | None = None
    # Keeps the stored weights on the device until the stack closes, and returns them. It returns None,
    # or is None, if `fetch` does more than launch the same kernels on them each time.
    pin: Callable[[ExitStack], Sequence[Tensor] | None] | None = None
    # The types of those weights that don't have the block's.
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    # It rounds its input to 8 bits or fewer, which turns a last digit into a whole step.
    rounds_input: bool = False
    # Its matmul is an operator of the program, but one that runs the host's Python.
    multiplies_in_python: bool = False
    # Its traced copy gets the attribute `call_out`, through which it runs some Python of its own.
    calls_out: bool = False
    # The layer's own Python must run on every call.
    opaque: bool = False
    # The methods of its class on which this reading rests.
    methods: tuple[str, ...] = ()


@dataclass(frozen=True)
class Weight:
    """One weight input of the graph."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    owner: nn.Module
    name: str
    # The tensor to pass as it is, or None if it must be produced for each call.
    resident: Tensor | None


@dataclass
class Part:
    """One of a block's modules."""

    path: str
    module: nn.Module
    layer: Layer
    attributes: dict[str, Any]
    #: Its parameters and buffers, and any other tensor of its own that the block's classes know by name.
    tensors: dict[str, Any]
    #: Why its Python must run, if it must.
    patch: str | None = None
    #: The program calls out to that Python, which is known to share no state with the block.
    called_out: bool = False
    #: The indices of its weights in `Block.weights`.
    weights: list[int] = field(default_factory=list)
