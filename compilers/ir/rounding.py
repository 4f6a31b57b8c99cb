"""Find the places where a program's result depends on how its intermediate values are rounded."""

import torch

from .program import Operation, Program, cast_target, named_dtypes

HALF = (torch.float16, torch.bfloat16)
#: Division with a whole quotient, and its remainder.
WHOLE_DIVISIONS = ("floor_divide", "remainder", "fmod")
DIVISIONS = ("div", "divide", "true_divide", "reciprocal")
_STEP_FUNCTIONS = ("floor", "ceil", "round", "trunc", "fix", "frac")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def has_half_precision(program: Program) -> bool:
    """Say whether the program holds fp16 or bf16 tensors, which eager rounds after each operator.

    It goes by the inputs, the weights and the dtypes that steps name.
    """
    dtypes = [getattr(torch, dtype) for dtype, _ in program.inputs]
    dtypes += [dtype for step in program.steps for dtype in named_dtypes(step)]
    return any(dtype in HALF for dtype in dtypes)


def has_step_function(program: Program) -> bool:
    """Say whether the last digit of a value can change the program's result by a whole step, as under `floor`.

    It goes by operators, not by data flow: any comparison counts if the program also divides anywhere.
    """
    names = {base_name(step.op) for step in program.steps}
    has_integers = any("int" in dtype for dtype, _ in program.inputs)
    steps_on_quotients = bool(names.intersection(_COMPARISONS)) or ("type_as" in names and has_integers)
    return (steps_on_quotients and bool(names.intersection(DIVISIONS))) or any(map(_is_step_function, program.steps))


def _is_step_function(step: Operation) -> bool:
    """Say whether a step rounds to whole values, as `floor`, a whole division or a cast to integers does."""
    dtype = cast_target(step)
    if dtype is not None:
        return not (dtype.is_floating_point or dtype.is_complex) and dtype != torch.bool
    return base_name(step.op) in (*WHOLE_DIVISIONS, *_STEP_FUNCTIONS) or bool(step.kwargs.get("rounding_mode"))


def base_name(name: str) -> str:
    """Return an operator's name without its namespace, its overload, and the mark of one that works in place.

    Only `aten.` is removed: an operator of any other namespace gives that namespace, such as "prims".
    """
    return name.removeprefix("aten.").partition(".")[0].strip("_")
