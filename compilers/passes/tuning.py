"""Device-specific forms of a program's convolutions and matrix products.

On a CPU the gain is in oneDNN with prepacked weights; on a GPU, in channels-last convolutions.
"""

import itertools
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from ..ir.program import Operation, Program, values_in
from ..ir.sizes import Expr
from ..support.machine import has_fast_blas
from .cpu import ONE_BY_ONE
from .recipes import Recipe

_CONV, _LINEAR, _GROUP_NORM = "aten.conv2d.default", "aten.linear.default", "aten.group_norm.default"
_ONEDNN = "mkldnn._convolution_pointwise.default"
_LARGE = 1536
_CONV_DEFAULTS = [None, None, None, [1, 1], [0, 0], [1, 1], 1]
_GROUP_NORM_DEFAULTS = [None, None, None, None, 1e-5, True]
#: What a program declares for a weight that it only hands on, in a form that is chosen later.
_ANY_KERNEL = [1, 1, 1, 1]


def for_any_width(program: Program) -> Program:
    """Let the widths of a convolutional block vary like its other sizes. On a CPU that costs no speed."""
    tuner = _Tuner(program, torch.device("cpu"))
    steps = [step for step in program.steps if tuner.is_tunable(step)]
    convolutions = [_with_defaults(args, _CONV_DEFAULTS) for name, args, *_ in steps if name == _CONV]
    is_plain = all(bias and max(dilation) == groups == 1 for _, _, bias, _, _, dilation, groups in convolutions)
    kernels = [program.shapes[weight["value"]][2:] for _, weight, *_ in convolutions]
    if len(convolutions) < len(steps) or not is_plain or [3, 3] not in kernels:
        return program
    inputs = [
        (dtype, [None if axis < 2 and size and size > 1 else size for axis, size in enumerate(shape)])
        for dtype, shape in program.inputs
    ]
    return replace(program, inputs=inputs)


def tune(program: Program, device: torch.device) -> tuple[Program, list[Recipe]]:
    """Return the program to build for this device, and how to make the weights that it takes."""
    tuner = _Tuner(program, device)
    for step in program.steps:
        tuner.add(step)
    inputs = list(program.inputs)
    for recipe in tuner.recipes:
        dtype, shape = inputs[recipe.input]
        inputs[recipe.input] = (dtype, list(_ANY_KERNEL) if recipe.is_adaptive else [*shape, 1, 1][:4])
    layouts = [recipe.input for recipe in tuner.recipes]
    shapes = program.shapes[: program.first_weight]
    return replace(program, inputs=inputs, steps=tuner.steps, shapes=shapes, channels_last=layouts), tuner.recipes


def _with_defaults(args: list[Any], defaults: list[Any]) -> list[Any]:
    return args + defaults[len(args) :]


class _Tuner:
    def __init__(self, program: Program, device: torch.device) -> None:
        self.steps: list[Operation] = []
        self.recipes: list[Recipe] = []
        self._program, self._device = program, device
        self._uses = Counter([*values_in([step[1:3] for step in program.steps]), *program.outputs])
        self._numbers = itertools.count(len(program.shapes))

    def add(self, step: Operation) -> None:
        name, args, kwargs, results = step
        if self.is_tunable(step):
            (self._convolve if name == _CONV else self._multiply)(args, self._program.shapes[args[0]["value"]])
        elif name == _GROUP_NORM and self._program.takes_any_width and self._is_affine_on_pictures(step):
            self._normalise(*_with_defaults(args, _GROUP_NORM_DEFAULTS)[:5])
        else:  # channels-last results can't always be viewed as the trace's were
            self.steps.append(("aten.reshape.default" if name == "aten.view.default" else name, args, kwargs, []))
        self.steps[-1] = (*self.steps[-1][:3], results)

    def is_tunable(self, step: Operation) -> bool:
        """Say whether the step is the only user of a weight that has a faster form here."""
        program, (name, args, kwargs, _) = self._program, step
        if name not in (_CONV, _LINEAR) or kwargs:
            return False
        x, weight = args[0]["value"], args[1]["value"]
        if not program.first_weight <= weight < len(program.inputs) or self._uses[weight] > 1:
            return False
        if len(program.shapes[weight]) != (4 if name == _CONV else 2) or (name == _CONV and len(program.shapes[x]) < 4):
            return False
        if self._device.type == "cpu":
            is_one_row = name == _LINEAR and all(size == 1 for size in program.shapes[x][1:-1])  # bound by memory
            is_at_peak = name == _LINEAR and min(program.shapes[weight]) >= _LARGE and has_fast_blas()
            is_float = program.inputs[weight][0] == "float32"
            return torch.backends.mkldnn.is_available() and is_float and not is_one_row and not is_at_peak
        return self._device.type == "cuda" and name == _CONV

    def _is_affine_on_pictures(self, step: Operation) -> bool:
        _, args, kwargs, _ = step
        return not kwargs and len(args) > 3 and all(args[2:4]) and len(self._program.shapes[args[0]["value"]]) == 4

    def _emit(self, name: str, *args: Any, **kwargs: Any) -> dict[str, int]:
        number = next(self._numbers)
        self.steps.append((name, list(args), kwargs, [number]))
        return {"value": number}

    def _convolve(self, args: list[Any], size: list[Expr]) -> None:
        x, weight, bias, stride, padding, dilation, groups = _with_defaults(args, _CONV_DEFAULTS)
        x = self._emit("aten.contiguous.default", x, memory_format={"torch": "channels_last"})
        geometry = [(padding * 2)[:2], (stride * 2)[:2], (dilation * 2)[:2], groups]
        if self._device.type != "cpu":
            self.recipes.append(Recipe(weight["value"], [], []))
            self._emit(_CONV, x, weight, bias, stride, padding, dilation, groups)
        elif self._program.takes_any_width:
            self.recipes.append(Recipe(weight["value"], geometry, [size[0], 0, *size[2:]], is_adaptive=True))
            kernel = self._program.shapes[weight["value"]][2:]
            self._emit("quickstep.convolve.default", x, weight, bias, kernel, *geometry[:2])
        else:
            self.recipes.append(Recipe(weight["value"], geometry, size))
            self._emit(_ONEDNN, x, weight, bias, *geometry, "none", [], "")

    def _normalise(self, x: Any, groups: int, weight: Any, bias: Any, eps: float) -> None:
        """Leave only a product and a sum for each pixel, which a compiler fuses with the activation."""
        emit = self._emit
        mean, variance = {"value": next(self._numbers)}, {"value": next(self._numbers)}
        self.steps.append(("quickstep.group_moments.default", [x, groups], {}, [mean["value"], variance["value"]]))
        scale = emit("aten.mul.Tensor", emit("aten.rsqrt.default", emit("aten.add.Scalar", variance, eps)), weight)
        shift = emit("aten.sub.Tensor", bias, emit("aten.mul.Tensor", mean, scale))
        scale, shift = (emit("aten.unsqueeze.default", emit("aten.unsqueeze.default", t, 2), 3) for t in (scale, shift))
        emit("aten.add.Tensor", emit("aten.mul.Tensor", x, scale), shift)

    def _multiply(self, args: list[Any], size: list[Expr]) -> None:
        """Inductor lowers oneDNN's own linear only with a constant weight, so use a 1x1 convolution."""
        x, weight, bias = _with_defaults(args, [None] * 3)
        outputs, inputs = self._program.shapes[weight["value"]]
        count, geometry = ["Mul", 1, *size[:-1]], [*ONE_BY_ONE, 1]
        self.recipes.append(Recipe(weight["value"], geometry, [1, inputs, count, 1]))
        rows = self._emit("aten.reshape.default", x, [1, {"size": count}, 1, inputs])
        rows = self._emit("aten.permute.default", rows, [0, 3, 1, 2])
        rows = self._emit("aten.contiguous.default", rows, memory_format={"torch": "channels_last"})
        result = self._emit(_ONEDNN, rows, weight, bias, *geometry, "none", [], "")
        leading = [{"size": item} if isinstance(item, list) else item for item in size[:-1]]
        self._emit(
            "aten.reshape.default", self._emit("aten.permute.default", result, [0, 2, 3, 1]), [*leading, outputs]
        )
