"""A graph of torch operators as plain JSON. It holds no weights, paths or example sizes.

Values are numbered: the inputs first, then each tensor that a step returns, in order.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .digests import digest
from .sizes import evaluate

#: Runs one step, given its index, its operator's name and its arguments.
Executor = Callable[[int, str, list[Any], dict[str, Any]], Any]


@dataclass(frozen=True)
class Program:
    #: The dtype and shape of each input, with None for a size that may vary. The weights come last.
    inputs: list[tuple[str, list[int | None]]]
    first_weight: int
    #: Operator, arguments and keyword arguments.
    steps: list[tuple[str, list[Any], dict[str, Any]]]
    outputs: list[int]
    #: Inputs that the block writes into. The program leaves them alone, and returns their new values last.
    written: list[int]
    #: Modules that register the program's custom operators.
    imports: list[str]

    @functools.cached_property
    def digest(self) -> str:
        return digest([self.inputs, self.first_weight, self.steps, self.outputs, self.written])

    def run(self, inputs: Sequence[Tensor], execute: Executor) -> tuple[Tensor, ...]:
        values = [tensor.clone() if i in self.written else tensor for i, tensor in enumerate(inputs)]
        shapes = [tensor.shape for tensor in inputs]

        def decode(item: Any) -> Any:
            if isinstance(item, list):
                return [decode(member) for member in item]
            if not isinstance(item, dict):
                return item
            ((kind, content),) = item.items()
            if kind == "value":
                return values[content]
            if kind == "size":
                return evaluate(content, shapes)
            if kind == "device":
                return inputs[0].device if content == inputs[0].device.type else torch.device(content)
            return getattr(torch, content)

        for index, (name, args, kwargs) in enumerate(self.steps):
            values += tensors_in(execute(index, name, decode(args), {k: decode(v) for k, v in kwargs.items()}))
        return tuple(values[index].contiguous() for index in self.outputs + self.written)


def call_operator(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name == "constant":
        return torch.tensor(*args, **kwargs)
    return functools.reduce(getattr, name.split("."), torch.ops)(*args, **kwargs)  # type: ignore[operator]


def tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [result] if isinstance(result, Tensor) else []
