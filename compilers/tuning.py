"""Device-specific forms of a program's convolutions and matrix products, and the weights that they want.

On a CPU the gain is in oneDNN with prepacked weights; on a GPU, in channels-last convolutions.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .program import Program, call_operator
from .sizes import Expr, Symbols

_CONV, _LINEAR = "aten.conv2d.default", "aten.linear.default"
_CONV_DEFAULTS = [None, None, None, [1, 1], [0, 0], [1, 1], 1]


@dataclass(frozen=True)
class Recipe:
    """How to turn a stored weight into the one that a package takes."""

    input: int
    #: Padding, stride, dilation and groups of a oneDNN convolution; empty for plain channels-last.
    geometry: list[Any]
    #: The size of the convolution's input, by which oneDNN picks the weight's layout.
    size: list[Expr]

    def stand_in(self, weight: Tensor) -> Tensor:
        """Return a form that needs no preparation, and is right but slower."""
        # The strides must say channels-last even along axes of size 1: oneDNN picks its output layout by them.
        rows = (weight if weight.ndim == 4 else weight[:, :, None, None]).permute(0, 2, 3, 1).contiguous()
        return rows.view(-1).view(rows.shape).permute(0, 3, 1, 2)

    def prepare(self, weight: Tensor, size: Sequence[int]) -> tuple[Tensor, bytes]:
        """Return the fast form, and a name for its layout."""
        if not self.geometry:
            return self.stand_in(weight), b""
        dense = weight if weight.ndim == 4 else weight[:, :, None, None]
        packed = torch.ops.mkldnn._reorder_convolution_weight(dense, *self.geometry, list(size))
        return packed, bytes(torch.ops.mkldnn._get_mkldnn_serialized_md(packed).tolist())


class Tuned(torch.nn.Module):
    """A program as a module that a backend can export."""

    def __init__(self, program: Program, device: torch.device, tune: bool) -> None:
        super().__init__()
        self.program, self.device = program, device
        self._weight_of_step = dict(self._tunable_steps()) if tune else {}
        self._convolutions: list[tuple[int, list[Any], Sequence[Any]]] = []
        self.symbols = Symbols([])

    def example(self, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Make inputs of the given sizes, followed by weights, in the layouts that `forward` takes."""
        tensors = []
        for index, (dtype, declared) in enumerate(self.program.inputs):
            shape: Any = shapes[index] if index < len(shapes) else declared
            is_tuned = index in self._weight_of_step.values()
            tensors.append(
                torch.empty(
                    [*shape, 1, 1][:4] if is_tuned else shape,
                    dtype=getattr(torch, dtype),
                    device=self.device,
                    memory_format=torch.channels_last if is_tuned else torch.contiguous_format,
                )
            )
        return tensors

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        self.symbols = Symbols(inputs[: self.program.first_weight])
        self._convolutions = []
        return self.program.run(inputs, self._execute)

    def recipes(self) -> list[Recipe]:
        return [Recipe(i, geometry, list(map(self.symbols.expr, size))) for i, geometry, size in self._convolutions]

    def _tunable_steps(self) -> Iterator[tuple[int, int]]:
        """Yield each step that is the only user of a weight that has a faster form here, with that weight."""
        program = self.program
        uses = Counter([*_values_in([step[1:] for step in program.steps]), *program.outputs])
        has_onednn = self.device.type == "cpu" and torch.backends.mkldnn.is_available()
        for index, (name, args, kwargs) in enumerate(program.steps):
            weight = args[1]["value"] if name in (_CONV, _LINEAR) and not kwargs else -1
            if program.first_weight <= weight < len(program.inputs) and uses[weight] == 1:
                dtype = program.inputs[weight][0]
                if (has_onednn and dtype == "float32") or (self.device.type == "cuda" and name == _CONV):
                    yield index, weight

    def _execute(self, index: int, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if index in self._weight_of_step:
            return (self._convolve if name == _CONV else self._multiply)(self._weight_of_step[index], args)
        if name == "aten.view.default":  # channels-last results can't always be viewed as the trace's were
            return args[0].reshape(args[1])
        return call_operator(name, args, kwargs)

    def _convolve(self, weight_index: int, args: list[Any]) -> Any:
        x, weight, bias, stride, padding, dilation, groups = args + _CONV_DEFAULTS[len(args) :]
        x = x.contiguous(memory_format=torch.channels_last)
        if self.device.type != "cpu":
            self._convolutions.append((weight_index, [], []))
            return torch.conv2d(x, weight, bias, stride, padding, dilation, groups)
        geometry = [(padding * 2)[:2], (stride * 2)[:2], (dilation * 2)[:2], groups]
        self._convolutions.append((weight_index, geometry, x.shape))
        return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, *geometry, "none", [], "")

    def _multiply(self, weight_index: int, args: list[Any]) -> Any:
        """Inductor lowers oneDNN's own linear only with a constant weight, so use a 1x1 convolution."""
        x, weight, *bias = args
        rows = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
        result = self._convolve(weight_index, [rows, weight, *bias])
        return result.permute(0, 2, 3, 1).reshape(*x.shape[:-1], weight.shape[0])


def _values_in(item: Any) -> Iterator[int]:
    if isinstance(item, dict) and "value" in item and isinstance(item["value"], int):
        yield item["value"]
    elif isinstance(item, list | tuple | dict):
        for member in item.values() if isinstance(item, dict) else item:
            yield from _values_in(member)
