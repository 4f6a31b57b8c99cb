"""Find the places where a program's result depends on how its intermediate values are rounded."""

from .program import Operation, Program, cast_target, named_dtypes

_HALF = ("float16", "bfloat16")
#: Division with a whole quotient, its remainder, and rounding to decimal places. Each divides before it rounds.
_WHOLE_DIVISIONS = ("floor_divide", "remainder", "fmod")
_STEP_FUNCTIONS = ("floor", "ceil", "round", "trunc", "fix", "frac")
_DIVISIONS = ("div", "divide", "true_divide", "reciprocal")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def has_half_precision(program: Program) -> bool:
    """Say whether the program holds fp16 or bf16 tensors, which eager rounds after each operator."""
    dtypes = [dtype for dtype, _ in program.inputs]
    dtypes += [str(dtype).removeprefix("torch.") for step in program.steps for dtype in named_dtypes(step)]
    return any(dtype in _HALF for dtype in dtypes)


def has_step_function(program: Program) -> bool:
    """Say whether the last digit of a value can change the program's result by a whole step, as under `floor`."""
    names = {_name(step) for step in program.steps}
    compares_quotients = bool(names.intersection(_DIVISIONS) and names.intersection(_COMPARISONS))
    return compares_quotients or any(map(_is_step_function, program.steps))


def _is_step_function(step: Operation) -> bool:
    if (dtype := cast_target(step)) is not None:
        return not (dtype.is_floating_point or dtype.is_complex) and str(dtype) != "torch.bool"
    return _name(step) in (*_WHOLE_DIVISIONS, *_STEP_FUNCTIONS) or bool(step[2].get("rounding_mode"))


def _name(step: Operation) -> str:
    """Return an operator's name without its namespace, its overload, and the mark of one that works in place."""
    return step[0].removeprefix("aten.").partition(".")[0].strip("_")
