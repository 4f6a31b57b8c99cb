"""fp32 on a CPU: convolutions and matmuls through oneDNN, with prepacked weights."""

from dataclasses import replace
from typing import Any

import torch

from ..ir.program import Operation, Program
from ..ir.sizes import Expr
from ..support.machine import has_fast_blas
from .cpu import ONE_BY_ONE
from .device_pass import CONV, CONV_DEFAULTS, DevicePass, with_defaults
from .recipes import Recipe

_LINEAR = "aten.linear.default"
_GROUP_NORM = "aten.group_norm.default"
_ONEDNN = "mkldnn._convolution_pointwise.default"
#: Where both sides of a matrix are this long, a fast BLAS is at its peak without prepacking.
_LARGE = 1536
#: For the input, groups, weight, bias, eps and cudnn_enabled.
_GROUP_NORM_DEFAULTS = [None, None, None, None, 1e-5, True]


def for_any_width(program: Program) -> Program:
    """Return a convolutional block's program with widths that vary like its other sizes, and any other as it is.

    On a CPU that costs no speed. A width is a number of channels: each fixed size over 1 on an input's first two axes
    becomes variable. The tunable steps must all be convolutions with a bias and no groups or dilation, and one must be
    3x3.
    """
    device_pass = OneDnnPass(program)
    steps = [step for step in program.steps if device_pass.is_tunable(step)]
    convolutions = [with_defaults(args, CONV_DEFAULTS) for name, args, *_ in steps if name == CONV]
    is_plain = all(bias and max(dilation) == groups == 1 for _, _, bias, _, _, dilation, groups in convolutions)
    kernels = [program.shapes[weight["value"]][2:] for _, weight, *_ in convolutions]
    if len(convolutions) < len(steps) or not is_plain or [3, 3] not in kernels:
        return program
    inputs = [
        (dtype, [None if axis < 2 and size and size > 1 else size for axis, size in enumerate(shape)])
        for dtype, shape in program.inputs
    ]
    return replace(program, inputs=inputs)


class OneDnnPass(DevicePass):
    """Runs fp32 convolutions and linear layers through oneDNN, on prepacked weights."""

    def is_tunable(self, step: Operation) -> bool:
        """Say whether the step is the only user of a weight that has a faster form here.

        Only fp32 2D convolutions and linear layers can be, and only with oneDNN. Left out are empty inputs, and linear
        layers with one row per sample, or with a large matrix where BLAS is fast.
        """
        if not (self._owns_weight(step, CONV, 4) or self._owns_weight(step, _LINEAR, 2)):
            return False
        program = self._program
        name, args, _, _ = step
        x, weight = args[:2]
        is_one_row = name == _LINEAR and all(size == 1 for size in program.shapes[x["value"]][1:-1])  # bound by memory
        is_at_peak = name == _LINEAR and min(program.shapes[weight["value"]]) >= _LARGE and has_fast_blas()
        dtype, _ = program.inputs[weight["value"]]
        is_worth_it = not is_one_row and not is_at_peak and 0 not in program.shapes[x["value"]]
        return torch.backends.mkldnn.is_available() and dtype == "float32" and is_worth_it

    def _rewrite(self, step: Operation) -> None:
        """Emit the faster form of a tunable step, or of a GroupNorm in a program that takes any width."""
        name, args, *_ = step
        if self.is_tunable(step):
            size = self._program.shapes[args[0]["value"]]
            if name == CONV:
                self._convolve(args, size)
            else:
                self._multiply(args, size)
        elif name == _GROUP_NORM and self._program.takes_any_width and self._is_affine_on_images(step):
            x, groups, weight, bias, eps = with_defaults(args, _GROUP_NORM_DEFAULTS)[:5]
            self._normalise(x, groups, weight, bias, eps)
        else:
            super()._rewrite(step)

    def _is_affine_on_images(self, step: Operation) -> bool:
        """Say whether a GroupNorm step has a weight, a bias and an input of four axes, all given by position."""
        _, args, kwargs, _ = step
        return not kwargs and len(args) > 3 and all(args[2:4]) and len(self._program.shapes[args[0]["value"]]) == 4

    def _convolve(self, args: list[Any], size: list[Expr]) -> None:
        """Emit a channels-last convolution of an input of this size, and add its weight's recipe."""
        x, weight, bias, stride, padding, dilation, groups = with_defaults(args, CONV_DEFAULTS)
        x = self._channels_last(x)
        padding, stride, dilation = map(_for_both_axes, (padding, stride, dilation))
        geometry = [padding, stride, dilation, groups]
        if self._program.takes_any_width:
            self._recipes.append(Recipe(weight["value"], geometry, [size[0], 0, *size[2:]], is_adaptive=True))
            kernel = self._program.shapes[weight["value"]][2:]
            self._emit("quickstep.convolve.default", x, weight, bias, kernel, padding, stride)
        else:
            self._recipes.append(Recipe(weight["value"], geometry, size))
            self._emit(_ONEDNN, x, weight, bias, *geometry, "none", [], "")

    def _normalise(self, x: Any, groups: int, weight: Any, bias: Any, eps: float) -> None:
        """Emit GroupNorm as its moments, and then a scale and a shift.

        That leaves only a multiply and an add for each pixel, which a compiler fuses with the activation.
        """
        emit = self._emit
        mean, variance = {"value": next(self._numbers)}, {"value": next(self._numbers)}
        self._steps.append(
            Operation("quickstep.group_moments.default", [x, groups], {}, [mean["value"], variance["value"]])
        )
        scale = emit("aten.mul.Tensor", emit("aten.rsqrt.default", emit("aten.add.Scalar", variance, eps)), weight)
        shift = emit("aten.sub.Tensor", bias, emit("aten.mul.Tensor", mean, scale))
        scale, shift = (emit("aten.unsqueeze.default", emit("aten.unsqueeze.default", t, 2), 3) for t in (scale, shift))
        emit("aten.addcmul.default", shift, x, scale)

    def _multiply(self, args: list[Any], size: list[Expr]) -> None:
        """Emit a linear layer on an input of this size as a 1x1 convolution, and add its weight's recipe.

        Inductor lowers oneDNN's own linear only with a constant weight.
        """
        x, weight, bias = with_defaults(args, [None] * 3)
        outputs, inputs = self._program.shapes[weight["value"]]
        count = ["Mul", 1, *size[:-1]]
        geometry = [*ONE_BY_ONE, 1]
        self._recipes.append(Recipe(weight["value"], geometry, [1, inputs, count, 1]))
        rows = self._emit("aten.reshape.default", x, [1, {"size": count}, 1, inputs])
        rows = self._channels_last(self._emit("aten.permute.default", rows, [0, 3, 1, 2]))
        result = self._emit(_ONEDNN, rows, weight, bias, *geometry, "none", [], "")
        result = self._emit("aten.permute.default", result, [0, 2, 3, 1])
        leading = [{"size": item} if isinstance(item, list) else item for item in size[:-1]]
        self._emit("aten.reshape.default", result, [*leading, outputs])


def _for_both_axes(values: list[int]) -> list[int]:
    """Return a convolution's setting for height and width. torch lets a single value stand for both."""
    return (values * 2)[:2]
