"""fp32 on a CPU: convolutions and matrix products through oneDNN, with prepacked weights."""

from dataclasses import replace
from typing import Any

import torch

from ..ir.program import Operation, Program
from ..ir.sizes import Expr
from ..support.machine import has_fast_blas
from .cpu import ONE_BY_ONE
from .device_pass import CONV, CONV_DEFAULTS, DevicePass, with_defaults
from .recipes import Recipe

_LINEAR, _GROUP_NORM = "aten.linear.default", "aten.group_norm.default"
_ONEDNN = "mkldnn._convolution_pointwise.default"
_LARGE = 1536
_GROUP_NORM_DEFAULTS = [None, None, None, None, 1e-5, True]


def for_any_width(program: Program) -> Program:
    """Let the widths of a convolutional block vary like its other sizes. On a CPU that costs no speed."""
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
    def is_tunable(self, step: Operation) -> bool:
        """Say whether the step is the only user of a weight that has a faster form here."""
        if not (self._owns_weight(step, CONV, 4) or self._owns_weight(step, _LINEAR, 2)):
            return False
        program, (name, (x, weight, *_), *_) = self._program, step
        is_one_row = name == _LINEAR and all(size == 1 for size in program.shapes[x["value"]][1:-1])  # bound by memory
        is_at_peak = name == _LINEAR and min(program.shapes[weight["value"]]) >= _LARGE and has_fast_blas()
        is_float = program.inputs[weight["value"]][0] == "float32"
        is_worth_it = not is_one_row and not is_at_peak and 0 not in program.shapes[x["value"]]
        return torch.backends.mkldnn.is_available() and is_float and is_worth_it

    def _rewrite(self, step: Operation) -> None:
        name, args, *_ = step
        if self.is_tunable(step):
            (self._convolve if name == CONV else self._multiply)(args, self._program.shapes[args[0]["value"]])
        elif name == _GROUP_NORM and self._program.takes_any_width and self._is_affine_on_pictures(step):
            self._normalise(*with_defaults(args, _GROUP_NORM_DEFAULTS)[:5])
        else:
            super()._rewrite(step)

    def _is_affine_on_pictures(self, step: Operation) -> bool:
        _, args, kwargs, _ = step
        return not kwargs and len(args) > 3 and all(args[2:4]) and len(self._program.shapes[args[0]["value"]]) == 4

    def _convolve(self, args: list[Any], size: list[Expr]) -> None:
        x, weight, bias, stride, padding, dilation, groups = with_defaults(args, CONV_DEFAULTS)
        x, geometry = self._channels_last(x), [(padding * 2)[:2], (stride * 2)[:2], (dilation * 2)[:2], groups]
        if self._program.takes_any_width:
            self._recipes.append(Recipe(weight["value"], geometry, [size[0], 0, *size[2:]], is_adaptive=True))
            kernel = self._program.shapes[weight["value"]][2:]
            self._emit("quickstep.convolve.default", x, weight, bias, kernel, *geometry[:2])
        else:
            self._recipes.append(Recipe(weight["value"], geometry, size))
            self._emit(_ONEDNN, x, weight, bias, *geometry, "none", [], "")

    def _normalise(self, x: Any, groups: int, weight: Any, bias: Any, eps: float) -> None:
        """Leave only a product and a sum for each pixel, which a compiler fuses with the activation."""
        emit = self._emit
        mean, variance = {"value": next(self._numbers)}, {"value": next(self._numbers)}
        self._steps.append(
            Operation("quickstep.group_moments.default", [x, groups], {}, [mean["value"], variance["value"]])
        )
        scale = emit("aten.mul.Tensor", emit("aten.rsqrt.default", emit("aten.add.Scalar", variance, eps)), weight)
        shift = emit("aten.sub.Tensor", bias, emit("aten.mul.Tensor", mean, scale))
        scale, shift = (emit("aten.unsqueeze.default", emit("aten.unsqueeze.default", t, 2), 3) for t in (scale, shift))
        emit("aten.add.Tensor", emit("aten.mul.Tensor", x, scale), shift)

    def _multiply(self, args: list[Any], size: list[Expr]) -> None:
        """Inductor lowers oneDNN's own linear only with a constant weight, so use a 1x1 convolution."""
        x, weight, bias = with_defaults(args, [None] * 3)
        outputs, inputs = self._program.shapes[weight["value"]]
        count, geometry = ["Mul", 1, *size[:-1]], [*ONE_BY_ONE, 1]
        self._recipes.append(Recipe(weight["value"], geometry, [1, inputs, count, 1]))
        rows = self._emit("aten.reshape.default", x, [1, {"size": count}, 1, inputs])
        rows = self._channels_last(self._emit("aten.permute.default", rows, [0, 3, 1, 2]))
        result = self._emit(_ONEDNN, rows, weight, bias, *geometry, "none", [], "")
        result = self._emit("aten.permute.default", result, [0, 2, 3, 1])
        leading = [{"size": item} if isinstance(item, list) else item for item in size[:-1]]
        self._emit("aten.reshape.default", result, [*leading, outputs])
