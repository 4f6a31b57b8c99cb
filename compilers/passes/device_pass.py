"""Rewrite a program's convolutions and matmuls into the forms that a device runs fastest."""

import itertools
from collections import Counter
from dataclasses import replace
from typing import Any

from ..ir.program import CHANNELS_LAST, Operation, Program, operands
from .recipes import Recipe

CONV = "aten.conv2d.default"
_CONV_3D = "aten.conv3d.default"
#: For the input, weight, bias, stride, padding, dilation and groups.
CONV_DEFAULTS = [None, None, None, [1, 1], [0, 0], [1, 1], 1]
#: What a program declares for a weight that it only hands on, in a form that is chosen later.
_ANY_KERNEL = [1, 1, 1, 1]


def with_defaults(args: list[Any], defaults: list[Any]) -> list[Any]:
    """Return the positional arguments, with those that are left off filled in from `defaults`."""
    return args + defaults[len(args) :]


class DevicePass:
    """Rewrites one program for a device. This one leaves the weights as they are; subclasses override `_rewrite`."""

    def __init__(self, program: Program, may_keep_layout: bool = False) -> None:
        self._program = program
        self._may_keep_layout = may_keep_layout
        self._steps: list[Operation] = []
        self._recipes: list[Recipe] = []
        self._uses = Counter([*operands(*program.steps), *program.outputs])
        self._numbers = itertools.count(len(program.shapes))

    def rewrite(self) -> tuple[Program, list[Recipe]]:
        """Return the program to build, and how to make the weights that it takes.

        Call it only once. The recipes may also name activations, which must be channels-last. The new program's
        `shapes` cover only the inputs before the weights.
        """
        program = self._program
        inputs = list(program.inputs)
        for step in program.steps:
            self._rewrite(step)
            self._steps[-1] = self._steps[-1]._replace(results=step.results)
        for recipe in self._recipes:
            dtype, shape = inputs[recipe.input]
            # A linear layer's matrix becomes a 1x1 kernel.
            inputs[recipe.input] = (dtype, list(_ANY_KERNEL) if recipe.is_adaptive else [*shape, 1, 1][:4])
        kept = self._kept_channels_last()
        shapes = program.shapes[: program.first_weight]
        layouts = [recipe.input for recipe in self._recipes] + kept
        recipes = self._recipes + [Recipe(number, [], []) for number in kept if number < program.first_weight]
        return replace(program, inputs=inputs, steps=self._steps, shapes=shapes, channels_last=layouts), recipes

    def _kept_channels_last(self) -> list[int]:
        """Return the numbers of the inputs and outputs that go from block to block channels-last. Here, none."""
        return []

    def _rewrite(self, step: Operation) -> None:
        """Emit operations of which the last gives the step's results. Here, only a view changes, to a reshape."""
        name, args, kwargs, _ = step
        if name == "aten.view.default":  # channels-last results can't always be viewed as the trace's were
            name = "aten.reshape.default"
        self._steps.append(Operation(name, args, kwargs, []))

    def _owns_weight(self, step: Operation, operator: str, axes: int) -> bool:
        """Say whether the step is this operator, and the only user of a weight with so many axes.

        A step with keyword arguments never counts, nor does a convolution of an input with no batch axis.
        """
        program = self._program
        name, args, kwargs, _ = step
        if name != operator or kwargs or (name == CONV and len(program.shapes[args[0]["value"]]) < axes):
            return False
        weight = args[1]["value"]
        is_weight = program.first_weight <= weight < len(program.inputs)
        return is_weight and self._uses[weight] == 1 and len(program.shapes[weight]) == axes

    def _emit(self, name: str, *args: Any, **kwargs: Any) -> dict[str, int]:
        """Append an operation with one result, and return the argument that refers to that result."""
        number = next(self._numbers)
        self._steps.append(Operation(name, list(args), kwargs, [number]))
        return {"value": number}

    def _channels_last(self, x: Any, layout: str = "channels_last") -> dict[str, int]:
        """Emit a conversion of `x` to a channels-last memory format, and return its result."""
        return self._emit("aten.contiguous.default", x, memory_format={"torch": layout})


class ChannelsLastPass(DevicePass):
    """Runs convolutions channels-last, as a GPU does fastest."""

    def _rewrite(self, step: Operation) -> None:
        """Make a convolution's input and weight channels-last: a 2D weight by a recipe, a 3D one in the program.

        A 2D convolution that doesn't own its weight is left as it is, and so is any whose input has no batch axis.
        """
        name, args, kwargs, _ = step
        if self._owns_weight(step, CONV, 4):
            x, weight, *others = with_defaults(args, CONV_DEFAULTS)
            self._recipes.append(Recipe(weight["value"], [], []))
            self._emit(CONV, self._channels_last(x), weight, *others)
        elif name == _CONV_3D and len(self._program.shapes[args[0]["value"]]) == 5:
            x, weight, *others = args
            x = self._channels_last(x, "channels_last_3d")
            weight = self._channels_last(weight, "channels_last_3d")
            self._emit(_CONV_3D, x, weight, *others, **kwargs)
        else:
            super()._rewrite(step)

    def _kept_channels_last(self) -> list[int]:
        """Return the numbers of activations and outputs with as many axes as the first input, if layout may be kept."""
        program = self._program
        axes = len(program.shapes[0])
        if not self._may_keep_layout or axes not in CHANNELS_LAST:
            return []
        candidates = (*range(program.first_weight), *program.outputs)
        return [number for number in candidates if len(program.shapes[number]) == axes]
