"""Device-specific forms of a program's convolutions and matrix products, and the weights that they want.

On a CPU the gain is in oneDNN with prepacked weights; on a GPU, in channels-last convolutions.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .program import Program, Step, values_in
from .sizes import Expr

_CONV, _LINEAR = "aten.conv2d.default", "aten.linear.default"
_ONEDNN = "mkldnn._convolution_pointwise.default"
_WIDE = 1024
_CONV_DEFAULTS = [None, None, None, [1, 1], [0, 0], [1, 1], 1]


@dataclass(frozen=True)
class Recipe:
    """How to turn a stored weight into the one that a package takes."""

    input: int
    #: Padding, stride, dilation and groups of a oneDNN convolution; empty for plain channels-last.
    geometry: list[Any]
    #: The size of the convolution's input, by which oneDNN picks the weight's layout.
    size: list[Expr]
    #: The kernel's positions are folded into its input channels, which makes it 1x1.
    is_folded: bool = False

    def as_kernel(self, weight: Tensor) -> Tensor:
        if self.is_folded:
            weight = weight.permute(0, 2, 3, 1).flatten(1)
        return weight if weight.ndim == 4 else weight[:, :, None, None]

    def stand_in(self, weight: Tensor) -> Tensor:
        """Return a form that needs no preparation, and is right but slower."""
        # The strides must say channels-last even along axes of size 1: oneDNN picks its output layout by them.
        rows = self.as_kernel(weight).permute(0, 2, 3, 1).contiguous()
        return rows.view(-1).view(rows.shape).permute(0, 3, 1, 2)

    def prepare(self, weight: Tensor, size: Sequence[int]) -> tuple[Tensor, bytes]:
        """Return the fast form, and a name for its layout."""
        if not self.geometry:
            return self.stand_in(weight), b""
        packed = torch.ops.mkldnn._reorder_convolution_weight(self.as_kernel(weight), *self.geometry, list(size))
        return packed, bytes(torch.ops.mkldnn._get_mkldnn_serialized_md(packed).tolist())


def tune(program: Program, device: torch.device) -> tuple[Program, list[Recipe]]:
    """Return the program to build for this device, and how to make the weights that it takes."""
    tuner = _Tuner(program, device)
    for step in program.steps:
        tuner.add(step)
    inputs = list(program.inputs)
    for recipe in tuner.recipes:
        dtype = inputs[recipe.input][0]
        inputs[recipe.input] = (
            dtype,
            list(recipe.as_kernel(torch.empty(program.shapes[recipe.input], device="meta")).shape),
        )
    layouts = [recipe.input for recipe in tuner.recipes]
    return replace(
        program, inputs=inputs, steps=tuner.steps, shapes=program.shapes[: program.first_weight], channels_last=layouts
    ), tuner.recipes


class _Tuner:
    def __init__(self, program: Program, device: torch.device) -> None:
        self.steps: list[Step] = []
        self.recipes: list[Recipe] = []
        self._program, self._device = program, device
        self._uses = Counter([*values_in([step[1:3] for step in program.steps]), *program.outputs])
        self._numbers = itertools.count(len(program.shapes))

    def add(self, step: Step) -> None:
        name, args, kwargs, results = step
        if name in (_CONV, _LINEAR) and not kwargs and self._is_tunable(name, args[0]["value"], args[1]["value"]):
            (self._convolve if name == _CONV else self._multiply)(args, self._program.shapes[args[0]["value"]])
            self.steps[-1] = (*self.steps[-1][:3], results)
        elif name == "aten.view.default":  # channels-last results can't always be viewed as the trace's were
            self.steps.append(("aten.reshape.default", args, kwargs, results))
        else:
            self.steps.append(step)

    def _is_tunable(self, name: str, x: int, weight: int) -> bool:
        """Say whether the step is the only user of a weight that has a faster form here."""
        program = self._program
        if not program.first_weight <= weight < len(program.inputs) or self._uses[weight] > 1:
            return False
        if len(program.shapes[weight]) != (4 if name == _CONV else 2) or (name == _CONV and len(program.shapes[x]) < 4):
            return False
        if self._device.type == "cpu":
            is_one_row = name == _LINEAR and all(size == 1 for size in program.shapes[x][1:-1])  # bound by memory
            return torch.backends.mkldnn.is_available() and program.inputs[weight][0] == "float32" and not is_one_row
        return self._device.type == "cuda" and name == _CONV

    def _emit(self, name: str, *args: Any, **kwargs: Any) -> dict[str, int]:
        number = next(self._numbers)
        self.steps.append((name, list(args), kwargs, [number]))
        return {"value": number}

    def _convolve(self, args: list[Any], size: list[Expr]) -> Any:
        x, weight, bias, stride, padding, dilation, groups = args + _CONV_DEFAULTS[len(args) :]
        outputs, _, *kernel = self._program.shapes[weight["value"]]
        if self._device.type == "cpu" and outputs >= _WIDE and kernel == [3, 3] and groups == max(dilation) == 1:
            return self._convolve_patches(x, weight, bias, (stride * 2)[:2], (padding * 2)[:2], size)
        x = self._emit("aten.contiguous.default", x, memory_format={"torch": "channels_last"})
        if self._device.type != "cpu":
            self.recipes.append(Recipe(weight["value"], [], []))
            return self._emit(_CONV, x, weight, bias, stride, padding, dilation, groups)
        geometry = [(padding * 2)[:2], (stride * 2)[:2], (dilation * 2)[:2], groups]
        self.recipes.append(Recipe(weight["value"], geometry, size))
        return self._emit(_ONEDNN, x, weight, bias, *geometry, "none", [], "")

    def _convolve_patches(
        self, x: Any, weight: Any, bias: Any, stride: list[int], pad: list[int], size: list[Expr]
    ) -> Any:
        """Wide layers work on small pictures, whose short rows starve oneDNN's direct convolution."""
        x = self._emit("aten.permute.default", x, [0, 2, 3, 1])
        x = self._emit("aten.constant_pad_nd.default", x, [0, 0, pad[1], pad[1], pad[0], pad[0]])
        x = self._emit("aten.unfold.default", self._emit("aten.unfold.default", x, 1, 3, stride[0]), 2, 3, stride[1])
        x = self._emit("aten.contiguous.default", self._emit("aten.permute.default", x, [0, 1, 2, 4, 5, 3]))
        sides = [
            ["Add", ["FloorDiv", ["Add", n, 2 * p - 3], s], 1] for n, p, s in zip(size[2:], pad, stride, strict=True)
        ]
        result = self._multiply([x, weight, bias], [size[0], *sides, None], is_folded=True)
        return self._emit("aten.permute.default", result, [0, 3, 1, 2])

    def _multiply(self, args: list[Any], size: list[Expr], is_folded: bool = False) -> Any:
        """Inductor lowers oneDNN's own linear only with a constant weight, so use a 1x1 convolution."""
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        outputs, *rest = self._program.shapes[weight["value"]]
        count = ["Mul", 1, *size[:-1]]
        inputs, geometry = math.prod(rest), [[0, 0], [1, 1], [1, 1], 1]
        self.recipes.append(Recipe(weight["value"], geometry, [1, inputs, count, 1], is_folded))
        rows = self._emit(
            "aten.permute.default", self._emit("aten.reshape.default", x, [1, {"size": count}, 1, inputs]), [0, 3, 1, 2]
        )
        rows = self._emit("aten.contiguous.default", rows, memory_format={"torch": "channels_last"})
        result = self._emit(_ONEDNN, rows, weight, bias, *geometry, "none", [], "")
        leading = [{"size": item} if isinstance(item, list) else item for item in size[:-1]]
        return self._emit(
            "aten.reshape.default", self._emit("aten.permute.default", result, [0, 2, 3, 1]), [*leading, outputs]
        )
