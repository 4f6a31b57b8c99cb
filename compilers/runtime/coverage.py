"""What can differ between the sizes of one package's calls, and the smallest part of a call that still shows it."""

import math
from collections.abc import Hashable

from ..blocks.arguments import Call
from ..ir.program import values_in
from ..ir.rounding import has_step_function
from ..ir.sizes import Shapes, evaluate
from .plan import Plan

#: Kernels work on groups of elements, and have other code for those that are left over.
_GROUP = 8
_MIN_TOKENS = 16
#: With fewer rows, 8-bit matmuls take other kernels.
_MIN_TOKENS_IN_8_BITS = 64
#: A crop is run on both sides, so it must be this many times smaller to save time.
_MIN_SAVING = 4
#: With more elements than this in an input, an index within the block may need more than 32 bits.
_HUGE = 2**27
_RESAMPLING = ("upsample", "adaptive_", "fractional_")


def size_class(plan: Plan, call: Call) -> Hashable:
    """Return a value that is equal for calls which run the same native code on the same kind of data.

    Sizes count only by their remainders by 8 and by being 1, unless the program rounds sizes.
    """
    shapes = [shape for index, shape in enumerate(plan.shapes) if index in plan.trace.program.used_inputs]
    # Where sizes are rounded, each size is a class of its own.
    sizes = shapes if _rounds_sizes(plan) else [[(n == 1, n % _GROUP) for n in shape] for shape in shapes]
    layouts = [tensor.is_contiguous() for tensor in call.tensors]
    code = plan.kind, plan.package.name, plan.weights.is_fully_prepacked
    return *code, repr(sizes), plan.broken_assumptions, *layouts, is_huge(call)


def is_huge(call: Call) -> bool:
    """Say whether an input has so many elements that an index within the block may need more than 32 bits."""
    return any(tensor.numel() > _HUGE for tensor in call.tensors)


def crop_of(plan: Plan, call: Call, may_drop_tokens: bool) -> Shapes | None:
    """Return much smaller sizes of the same class, or None if the call must be compared whole.

    Only a convolution's pixels are cut, or with `may_drop_tokens`, the tokens of a 3-D first input. A call with a
    tensor that is not floating-point gets None: an integer could be a position, which a crop would make wrong.
    """
    first = plan.shapes[0]
    if plan.is_foreign or _rounds_sizes(plan):
        return None
    if not all(tensor.is_floating_point() and tensor.numel() for tensor in call.tensors):
        return None
    if len(first) > 3 and any(step.op.startswith("aten.conv") for step in plan.trace.program.steps):
        crop = _with_fewer_pixels(plan.shapes)
    elif len(first) == 3 and may_drop_tokens:
        crop = _with_fewer_tokens(plan)
    else:
        return None
    saves_time = _MIN_SAVING * math.prod(crop[0]) <= math.prod(first)
    return crop if saves_time and plan.accepts(crop) else None


def _with_fewer_pixels(shapes: Shapes) -> Shapes:
    """Return the shapes with the first input's height and width cut to under 16, keeping their remainders by 8.

    Other inputs that have four or more axes and the same two sides are cut too.
    """
    sides = shapes[0][-2:]
    smaller = [min(side, _GROUP + side % _GROUP) for side in sides]
    return [(*shape[:-2], *smaller) if len(shape) > 3 and shape[-2:] == sides else shape for shape in shapes]


def _with_fewer_tokens(plan: Plan) -> Shapes:
    """Return the plan's shapes with few tokens, keeping the remainders by 8.

    As many are dropped from each axis that could hold the first input's tokens, with or without a prompt's. Last axes
    hold channels and stay: an 8-bit matmul doesn't tell a trace their size, so no guard might keep it.
    """
    first = plan.shapes[0]
    tokens = first[1]
    least = _MIN_TOKENS_IN_8_BITS if plan.block.rounds_inputs else _MIN_TOKENS
    dropped = max(0, tokens - least - tokens % _GROUP)
    crop = []
    for shape, (_, declared) in zip(plan.shapes, plan.trace.program.inputs, strict=False):
        is_long = [fixed is None and size >= tokens for size, fixed in zip(shape, declared, strict=True)]
        if is_long:
            is_long[-1] = False
        crop.append(tuple(size - dropped if cut else size for size, cut in zip(shape, is_long, strict=True)))
    return crop


def _rounds_sizes(plan: Plan) -> bool:
    """Say whether the program may round a ratio of sizes to a position.

    A compiler can get that wrong at any one size.
    """
    program = plan.trace.program
    for step in program.steps:
        if any(word in step.op for word in _RESAMPLING):
            source, result = next(values_in(step.args)), step.results[0]
            before = [evaluate(size, plan.shapes) for size in program.shapes[source]]
            after = [evaluate(size, plan.shapes) for size in program.shapes[result]]
            ratios = [new / max(1, old) for old, new in zip(before, after, strict=True)]
            if not all(map(_is_power_of_two, ratios)):  # those are exact
                return True
    makes_positions = any(step.op.startswith(("aten.arange", "aten.linspace")) for step in program.steps)
    return makes_positions and has_step_function(program)


def _is_power_of_two(ratio: float) -> bool:
    """Say whether a ratio is 2**n for an integer n, which may be negative."""
    mantissa, _ = math.frexp(ratio)
    return mantissa == 0.5
