"""What can differ between the sizes of one package's calls, and the smallest part of a call that still shows it."""

import math
from collections.abc import Hashable

from ..blocks.arguments import Call
from ..ir.program import values_in
from ..ir.rounding import has_step_function
from ..ir.sizes import Shapes, evaluate
from .plan import Plan

#: Kernels work on groups of numbers, and have other code for those that are left over.
_GROUP = 8
_MIN_TOKENS = 16
#: With fewer rows, 8-bit products take other kernels.
_MIN_TOKENS_IN_8_BITS = 64
#: A crop is run on both sides, so it must be this many times smaller to save time.
_MIN_SAVING = 4
#: With more numbers than this in an input, an index within the block may need more than 32 bits.
_HUGE = 2**27
_RESAMPLING = ("upsample", "adaptive_", "fractional_")


def size_class(plan: Plan, call: Call) -> Hashable:
    """Return a value that is equal for calls which run the same native code on the same kind of data."""
    shapes = [shape for index, shape in enumerate(plan.shapes) if index in plan.trace.program.used_inputs]
    sizes = shapes if _rounds_sizes(plan) else [[(n == 1, n % _GROUP) for n in shape] for shape in shapes]
    layouts = [tensor.is_contiguous() for tensor in call.tensors]
    code = plan.kind, plan.package.name, plan.weights.is_fully_prepacked
    return *code, repr(sizes), plan.broken_assumptions, *layouts, is_huge(call)


def is_huge(call: Call) -> bool:
    return any(tensor.numel() > _HUGE for tensor in call.tensors)


def crop_of(plan: Plan, call: Call, may_drop_tokens: bool) -> Shapes | None:
    """Return much smaller sizes of the same class, or None if the call must be compared whole.

    A whole number among the arguments could be a position, which a crop would make wrong.
    """
    first = plan.shapes[0]
    if plan.is_foreign or _rounds_sizes(plan) or not all(t.is_floating_point() and t.numel() for t in call.tensors):
        return None
    if len(first) > 3 and any(name.startswith("aten.conv") for name, *_ in plan.trace.program.steps):
        crop = _with_fewer_pixels(plan.shapes)
    elif len(first) == 3 and may_drop_tokens:
        crop = _with_fewer_tokens(plan)
    else:
        return None
    return crop if _MIN_SAVING * math.prod(crop[0]) <= math.prod(first) and plan.accepts(crop) else None


def _with_fewer_pixels(shapes: Shapes) -> Shapes:
    sides = shapes[0][-2:]
    smaller = [min(side, _GROUP + side % _GROUP) for side in sides]
    return [(*shape[:-2], *smaller) if len(shape) > 3 and shape[-2:] == sides else shape for shape in shapes]


def _with_fewer_tokens(plan: Plan) -> Shapes:
    """Drop as many from each axis that could hold the first input's tokens, with or without a prompt's.

    Last axes hold channels. An 8-bit product doesn't tell a trace their number, so no guard might keep it.
    """
    tokens = plan.shapes[0][1]
    least = _MIN_TOKENS_IN_8_BITS if plan.block.rounds_inputs else _MIN_TOKENS
    dropped = max(0, tokens - least - tokens % _GROUP)
    crop = []
    for shape, (_, declared) in zip(plan.shapes, plan.trace.program.inputs, strict=False):
        is_long = [fixed is None and size >= tokens for size, fixed in zip(shape, declared, strict=True)]
        is_long[-1:] = [False] * len(shape[-1:])
        crop.append(tuple(size - dropped if cut else size for size, cut in zip(shape, is_long, strict=True)))
    return crop


def _rounds_sizes(plan: Plan) -> bool:
    """Say whether it may round a ratio of sizes to a position. A compiler can get that wrong at any one size."""
    program = plan.trace.program
    for name, args, _, results in program.steps:
        if any(word in name for word in _RESAMPLING):
            numbers = next(values_in(args)), results[0]
            before, after = ([evaluate(size, plan.shapes) for size in program.shapes[number]] for number in numbers)
            ratios = [new / max(1, old) for old, new in zip(before, after, strict=True)]
            if any(math.frexp(ratio)[0] != 0.5 for ratio in ratios):  # powers of two are exact
                return True
    makes_positions = any(name.startswith(("aten.arange", "aten.linspace")) for name, *_ in program.steps)
    return makes_positions and has_step_function(program)
