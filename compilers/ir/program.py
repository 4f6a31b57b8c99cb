"""A graph of torch operators as plain JSON. It holds no weights, paths or example sizes.

Tensors are numbered, the inputs first. An argument is plain data, a list of arguments, or one of
`{"value": number}`, `{"size": expression}`, `{"device": type}` and `{"torch": name}`.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..support.digests import digest
from .sizes import Expr, Shapes, evaluate


class Operation(NamedTuple):
    """One call of an operator. It is stored as a JSON list of these four fields."""

    #: The operator's name under `torch.ops`, such as "aten.add.Tensor", or "constant".
    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    #: The numbers of the tensors that it returns.
    results: list[int]


class View(NamedTuple):
    """An output that is a view of another tensor. Places count a call's inputs, then its outputs, then its weights."""

    place: int
    source: int
    #: The operators that lead from the source to it. Each takes the view so far, and picks one of its results.
    steps: list[Operation]

    @classmethod
    def read(cls, fields: Sequence[Any]) -> "View":
        """Return the view that a stored JSON list describes."""
        place, source, steps = fields
        return cls(place, source, [Operation(*step) for step in steps])


VIEW_AS_DTYPE = "aten.view.dtype"
#: Ends the name of a package that writes into its inputs.
IN_PLACE = "-in-place"
#: By the number of axes.
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Program:
    """The operators that a block runs, in order, with the inputs that they take and the outputs that they give."""

    #: The dtype and shape of each input, with None for a size that may vary. The weights come last.
    inputs: list[tuple[str, list[int | None]]]
    first_weight: int
    steps: list[Operation]
    outputs: list[int]
    #: Inputs that the block writes into. Unless it `writes_in_place`, the program returns their new values last.
    written: list[int]
    #: Modules that register the program's custom operators.
    imports: list[str]
    #: The shape of every tensor, by its number. A tuned program keeps only those of the inputs.
    shapes: list[list[Expr]]
    #: The inputs and outputs that are channels-last. All others are contiguous.
    channels_last: list[int] = field(default_factory=list)
    #: The host's operators that must run as they are, because their code is not the one that our passes know.
    kept: list[str] = field(default_factory=list)
    #: A way to build the program, which its package's name states. The digest does not.
    writes_in_place: bool = False

    def __post_init__(self) -> None:
        """Turn steps that were read from JSON, as lists, into operations."""
        object.__setattr__(self, "steps", [Operation(*step) for step in self.steps])

    @functools.cached_property
    def digest(self) -> str:
        """The hash of what the program computes. Its imports, inner shapes and layouts have no part in it.

        Nor has `writes_in_place`.
        """
        return digest([self.inputs, self.first_weight, self.steps, self.outputs, self.written, *self.kept])

    @functools.cached_property
    def in_place(self) -> "Program":
        """The same program, writing into its inputs as the block does.

        It is this very object if nothing is written.
        """
        return replace(self, writes_in_place=True) if self.written else self

    @property
    def cloned_inputs(self) -> list[int]:
        """The inputs that the program copies before it writes into them, and returns after its outputs."""
        return [] if self.writes_in_place else self.written

    @functools.cached_property
    def operators_digest(self) -> str:
        """The hash of the operators' names alone, which is the same whatever the sizes and constants."""
        return digest([step.op for step in self.steps])

    @functools.cached_property
    def takes_any_width(self) -> bool:
        """Whether the sizes of weights vary too."""
        return any(None in shape for _, shape in self.inputs[self.first_weight :])

    @functools.cached_property
    def used_inputs(self) -> set[int]:
        """The numbers of the tensors whose values or sizes it reads. Intermediate tensors are among them."""
        measured = re.findall(r"'dim', (\d+)", repr(self.steps))
        return {*operands(*self.steps), *self.outputs, *map(int, measured)}

    @functools.cached_property
    def weight_casts(self) -> dict[int, torch.dtype]:
        """The dtype of each weight that is only used through casts, all to one float dtype of 16 bits or more.

        The keys are tensor numbers, which start at `first_weight`. The dtype is the one that it is cast to.
        """
        targets: dict[int, set[torch.dtype | None]] = {}
        for step in self.steps:
            for number in operands(step):
                if self.first_weight <= number < len(self.inputs):
                    targets.setdefault(number, set()).add(cast_target(step))
        only = {number: dtypes.pop() for number, dtypes in targets.items() if len(dtypes) == 1}
        return {
            number: dtype for number, dtype in only.items() if dtype and dtype.is_floating_point and dtype.itemsize > 1
        }

    @property
    def keeps_layout(self) -> bool:
        """Whether activations come and go channels-last.

        Only the first input is looked at.
        """
        return 0 in self.channels_last

    def example(self, shapes: Shapes, device: torch.device) -> list[Tensor]:
        """Make uninitialised inputs, of the given sizes where they may vary.

        The weights are among them. `shapes` is indexed by input, and a shape with any free size is taken from it whole.
        """
        sizes: Any = [shapes[i] if None in shape else shape for i, (_, shape) in enumerate(self.inputs)]
        return [
            torch.empty(size, dtype=getattr(torch, dtype), device=device, memory_format=self.layout(i, len(size)))
            for i, (size, (dtype, _)) in enumerate(zip(sizes, self.inputs, strict=True))
        ]

    def layout(self, number: int, axes: int) -> torch.memory_format:
        """Return the memory format of the input or output with this number, which has `axes` dimensions.

        Raise KeyError for a channels-last one that has neither 4 nor 5 axes.
        """
        return CHANNELS_LAST[axes] if number in self.channels_last else torch.contiguous_format

    def run(self, inputs: Sequence[Tensor], decomposed: Mapping[str, Any] | None = None) -> tuple[Tensor, ...]:
        """Run the operators one by one, and return the outputs, followed by the new values of `cloned_inputs`.

        `inputs` include the weights. `decomposed` has functions to run in place of some operators, by name. With
        `writes_in_place` it changes `inputs`, and gives one empty tensor if there are no outputs. Each result is made
        contiguous in its `layout`. All intermediate tensors stay alive until it returns.
        """
        values = {i: tensor.clone() if i in self.cloned_inputs else tensor for i, tensor in enumerate(inputs)}
        shapes = [tensor.shape for tensor in inputs]
        for step in self.steps:
            results = _apply(step, values, shapes, inputs[0].device, (decomposed or {}).get(step.op))
            values.update(zip(step.results, results, strict=True))
        returned = self.outputs + self.cloned_inputs
        if self.writes_in_place and not returned:
            return (inputs[0].new_empty(0),)  # compilers need a result
        return tuple(values[i].contiguous(memory_format=self.layout(i, values[i].ndim)) for i in returned)

    def view(self, source: Tensor, steps: list[Operation], shapes: Shapes) -> Tensor:
        """Take a view of `source` by the steps of a `View`. `shapes` are those of the program's inputs."""
        for step in steps:
            viewed, *others = values_in(step.args)  # `view_as` and the like take only the others' sizes
            blanks = {n: torch.empty([evaluate(s, shapes) for s in self.shapes[n]], device="meta") for n in others}
            picked = step.results[0]
            source = _apply(step, blanks | {viewed: source}, shapes, source.device)[picked]
        return source


def _apply(
    step: Operation, values: dict[int, Tensor], shapes: Shapes, device: torch.device, function: Any = None
) -> list[Tensor]:
    """Run one step on `values`, and return the tensors that it gives. `function` replaces its operator, if given.

    `shapes` are those of the program's inputs. `device` stands for any device of its type that the step names.
    """

    def decode(item: Any) -> Any:
        """Turn an argument from its JSON form into the value that the operator takes."""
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
            return device if content == device.type else torch.device(content)
        return getattr(torch, content)

    name, args, kwargs, _ = step
    function = function or operator(name)
    return tensors_in(function(*decode(args), **{key: decode(value) for key, value in kwargs.items()}))


def operator(name: str) -> Any:
    """Return the function that an `Operation.op` names.

    "constant" gives `torch.tensor`. Raise AttributeError if the operator is not registered.
    """
    return torch.tensor if name == "constant" else functools.reduce(getattr, name.split("."), torch.ops)


def named_dtypes(step: Operation) -> list[torch.dtype]:
    """List the dtypes among a step's arguments.

    Nested lists are not looked into.
    """
    _, args, kwargs, _ = step
    named = [
        getattr(torch, item["torch"])
        for item in (*args, *kwargs.values())
        if isinstance(item, dict) and "torch" in item
    ]
    return [item for item in named if isinstance(item, torch.dtype)]


def cast_target(step: Operation) -> torch.dtype | None:
    """Return the dtype that a step casts to, or None if it is no cast.

    Only `to` and `_to_copy` with an explicit dtype count, and so `type_as` doesn't.
    """
    if not step.op.startswith(("aten.to.", "aten._to_copy.")):
        return None
    return next(iter(named_dtypes(step)), None)


def is_random(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Say whether an operator draws random numbers when it is given these arguments.

    Attention and dropout are tagged as random, even where they are told to drop nothing.
    """
    if torch.Tag.nondeterministic_seeded not in function.tags:
        return False
    named = dict(zip((parameter.name for parameter in function._schema.arguments), args, strict=False)) | kwargs
    if "attention" in str(function):
        return bool(named.get("dropout_p"))
    return bool(named.get("train", True) and ("dropout" not in str(function) or named.get("p", True)))


def written_by(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors among an operator's arguments that its schema says it writes into."""
    return [
        tensor
        for position, parameter in enumerate(function._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
        for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(parameter.name))
    ]


def tensors_in(result: Any) -> list[Tensor]:
    """Return the tensors in a value, looking into nested lists and tuples."""
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [result] if isinstance(result, Tensor) else []


def operands(*steps: Operation) -> Iterator[int]:
    """Yield the number of each tensor that these steps take. A keyword may be named `value` too."""
    return values_in([[args, list(kwargs.values())] for _, args, kwargs, _ in steps])


def values_in(item: Any) -> Iterator[int]:
    """Yield the number of each tensor that some arguments refer to."""
    if isinstance(item, dict) and type(item.get("value")) is int:
        yield item["value"]
    elif isinstance(item, list | tuple | dict):
        members = item.values() if isinstance(item, dict) else item
        for member in members:
            yield from values_in(member)
