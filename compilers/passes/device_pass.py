"""Rewrite a program's convolutions and matrix products into the forms that a device runs fastest."""

import itertools
from collections import Counter
from dataclasses import replace
from typing import Any

from ..ir.program import CHANNELS_LAST, Operation, Program, operands
from .recipes import Recipe

CONV, _CONV_3D = "aten.conv2d.default", "aten.conv3d.default"
CONV_DEFAULTS = [None, None, None, [1, 1], [0, 0], [1, 1], 1]
#: What a program declares for a weight that it only hands on, in a form that is chosen later.
_ANY_KERNEL = [1, 1, 1, 1]


def with_defaults(args: list[Any], defaults: list[Any]) -> list[Any]:
    return args + defaults[len(args) :]


class DevicePass:
    """Leaves the weights as they are. A subclass overrides `_rewrite`."""

    def __init__(self, program: Program, may_keep_layout: bool = False) -> None:
        self._program, self._may_keep_layout = program, may_keep_layout
        self._steps: list[Operation] = []
        self._recipes: list[Recipe] = []
        self._uses = Counter([*operands(*program.steps), *program.outputs])
        self._numbers = itertools.count(len(program.shapes))

    def tune(self) -> tuple[Program, list[Recipe]]:
        """Return the program to build, and how to make the weights that it takes."""
        program, inputs = self._program, list(self._program.inputs)
        for step in program.steps:
            self._rewrite(step)
            self._steps[-1] = self._steps[-1]._replace(results=step.results)
        for recipe in self._recipes:
            dtype, shape = inputs[recipe.input]
            inputs[recipe.input] = (dtype, list(_ANY_KERNEL) if recipe.is_adaptive else [*shape, 1, 1][:4])
        kept, shapes = self._kept_channels_last(), program.shapes[: program.first_weight]
        layouts = [recipe.input for recipe in self._recipes] + kept
        recipes = self._recipes + [Recipe(number, [], []) for number in kept if number < program.first_weight]
        return replace(program, inputs=inputs, steps=self._steps, shapes=shapes, channels_last=layouts), recipes

    def _kept_channels_last(self) -> list[int]:
        """Name the inputs and outputs that go from block to block channels-last."""
        return []

    def _rewrite(self, step: Operation) -> None:
        """Emit operations of which the last gives the step's results."""
        name, args, kwargs, _ = step  # channels-last results can't always be viewed as the trace's were
        self._steps.append(Operation("aten.reshape.default" if name == "aten.view.default" else name, args, kwargs, []))

    def _owns_weight(self, step: Operation, operator: str, axes: int) -> bool:
        """Say whether the step is this operator, and the only user of a weight with so many axes."""
        program, (name, args, kwargs, _) = self._program, step
        if name != operator or kwargs or (name == CONV and len(program.shapes[args[0]["value"]]) < axes):
            return False
        is_weight = program.first_weight <= (weight := args[1]["value"]) < len(program.inputs)
        return is_weight and self._uses[weight] == 1 and len(program.shapes[weight]) == axes

    def _emit(self, name: str, *args: Any, **kwargs: Any) -> dict[str, int]:
        number = next(self._numbers)
        self._steps.append(Operation(name, list(args), kwargs, [number]))
        return {"value": number}

    def _channels_last(self, x: Any, layout: str = "channels_last") -> dict[str, int]:
        return self._emit("aten.contiguous.default", x, memory_format={"torch": layout})


class ChannelsLastPass(DevicePass):
    def _rewrite(self, step: Operation) -> None:
        if self._owns_weight(step, CONV, 4):
            x, weight, *others = with_defaults(step[1], CONV_DEFAULTS)
            self._recipes.append(Recipe(weight["value"], [], []))
            self._emit(CONV, self._channels_last(x), weight, *others)
        elif step[0] == _CONV_3D and len(self._program.shapes[step[1][0]["value"]]) == 5:
            x, weight, *others = step[1]
            self._emit(
                _CONV_3D, *[self._channels_last(each, "channels_last_3d") for each in (x, weight)], *others, **step[2]
            )
        else:
            super()._rewrite(step)

    def _kept_channels_last(self) -> list[int]:
        program, axes = self._program, len(self._program.shapes[0])
        if not self._may_keep_layout or axes not in CHANNELS_LAST:
            return []
        return [
            number for number in (*range(program.first_weight), *program.outputs) if len(program.shapes[number]) == axes
        ]
