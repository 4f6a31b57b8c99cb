"""Make Inductor round where eager rounds.

Left alone, Inductor keeps fp32 between fused operators. A value that overflows fp16 in eager then stays finite until
it is stored, which is after the clamp that was meant to catch it. Inductor also divides in its own way, which moves an
exact multiple to the other side of a `floor`.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..ir.program import Program, operator
from ..ir.rounding import has_half_precision, has_step_function

_aten = torch.ops.aten
#: Inductor stores a value that takes more than 30 operations. The casts around each operator count too, and are free.
_MAX_INLINED_OPERATIONS = 4 * 30
#: Under a step function, these run torch's own kernel. Each comes with its overload for a number as second operand.
_DIVIDING = {
    _aten.div.Tensor_mode: _aten.div.Scalar_mode,
    _aten.floor_divide.default: _aten.floor_divide.Scalar,
    _aten.remainder.Tensor: _aten.remainder.Scalar,
    _aten.fmod.Tensor: _aten.fmod.Scalar,
}
_OWN_KERNELS_FOR_STEPS = (*_DIVIDING, *_DIVIDING.values(), _aten.round.decimals)
#: In half precision this one does. Inductor would move a scale into it, past the place where eager overflows.
_OWN_KERNELS_FOR_HALF = (_aten._softmax.default,)
_SUMS = ("aten.add.", "aten.add_.", "aten.sub.", "aten.sub_.")
#: Even when it emulates eager, Inductor rounds these too often or not at all. For a sum, that takes an `alpha`.
_COMPOUND = (*_SUMS, *[f"aten.{name}{mark}." for name in ("addcmul", "addcdiv", "lerp", "pow") for mark in ("", "_")])
#: A program's own divisions take the overload with a rounding mode. Those that Inductor makes stay fused.
_DIVISIONS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("aten.div.Tensor", "aten.div.Scalar"), functools.partial(Tensor.div, rounding_mode=None)),
    **dict.fromkeys(("aten.div_.Tensor", "aten.div_.Scalar"), functools.partial(Tensor.div_, rounding_mode=None)),
    "aten.reciprocal.default": lambda x: torch.ones_like(x).div(x, rounding_mode=None),
}


def _rounded_once(name: str, *args: Any, **kwargs: Any) -> Any:
    """Compute an operator in fp32 and round its result, as eager does in half precision."""
    functional = operator(name.replace("_.", "."))
    is_plain_sum = name.startswith(_SUMS) and kwargs.get("alpha", 1) == 1
    if is_plain_sum or (dtype := functional(*args, **kwargs).dtype) not in (torch.float16, torch.bfloat16):
        return operator(name)(*args, **kwargs)
    result = functional(*[each.float() if isinstance(each, Tensor) else each for each in args], **kwargs)
    return args[0].copy_(result.to(dtype)) if "_." in name else result.to(dtype)


def depends_on_rounding(program: Program) -> bool:
    """Say whether anything in this module changes what Inductor makes of the program."""
    return has_half_precision(program) or has_step_function(program)


def replacements(program: Program) -> dict[str, Callable[..., Tensor]]:
    """Return the functions to export in place of some of the program's operators."""
    names = [name for name, *_ in program.steps if name.startswith(_COMPOUND)] if has_half_precision(program) else []
    compound = {name: functools.partial(_rounded_once, name) for name in names}
    return {**compound, **(_DIVISIONS if has_step_function(program) else {})}


@contextlib.contextmanager
def rounding_as_eager(program: Program) -> Iterator[None]:
    """Within this, Inductor compiles the program with eager's rounding. It changes the whole process, a worker."""
    config = importlib.import_module("torch._inductor.config")
    with contextlib.ExitStack() as stack:
        if depends_on_rounding(program):
            stack.enter_context(config.patch(emulate_precision_casts=True))
        if has_half_precision(program):
            stack.enter_context(config.patch(realize_opcount_threshold=_MAX_INLINED_OPERATIONS))
            stack.enter_context(_own_kernels(_OWN_KERNELS_FOR_HALF))
        if has_step_function(program):
            stack.enter_context(_own_kernels(_OWN_KERNELS_FOR_STEPS))
        yield


@contextlib.contextmanager
def _own_kernels(overloads: Sequence[Any]) -> Iterator[None]:
    """Have Inductor call torch's kernels for these operators, and neither decompose nor lower them."""
    lowering = importlib.import_module("torch._inductor.lowering")
    decomposition = importlib.import_module("torch._inductor.decomposition")

    def fall_back(overload: Any, *args: Any, **kwargs: Any) -> Any:
        if overload in _DIVIDING and isinstance(args[1], int | float):  # AOTInductor can't pass a number as a tensor
            overload = _DIVIDING[overload]
        return lowering.fallback_handler(overload, add_to_fallback_set=False)(*args, **kwargs)

    lowerings = {overload: functools.partial(fall_back, overload) for overload in overloads}
    with mock.patch.dict(lowering.lowerings, lowerings), mock.patch.dict(decomposition.decompositions):
        for overload in overloads:
            decomposition.decompositions.pop(overload, None)
        decomposition.fast_random_decomps.cache_clear()  # it holds a copy of the table
        try:
            yield
        finally:
            decomposition.fast_random_decomps.cache_clear()
