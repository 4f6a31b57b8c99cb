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

from ..ir.program import Program
from ..ir.rounding import DIVISIONS, HALF, WHOLE_DIVISIONS, base_name, has_half_precision, has_step_function
from ..support.machine import torch_release

_aten = torch.ops.aten
#: Inductor stores a value that takes more than 30 operations. The casts around each operator count too, and are free.
_MAX_INLINED_OPERATIONS = 4 * 30
#: Under a step function, these run torch's own kernel. Each comes with its overload for a scalar as second operand.
_DIVIDING = {
    _aten.div.Tensor_mode: _aten.div.Scalar_mode,
    _aten.remainder.Tensor: _aten.remainder.Scalar,
    _aten.fmod.Tensor: _aten.fmod.Scalar,
}
_OWN_KERNELS_FOR_STEPS = (*_DIVIDING, *_DIVIDING.values(), _aten.round.decimals)
#: In half precision this one does. Inductor would move a scale into it, past the place where eager overflows.
_OWN_KERNELS_FOR_HALF = (_aten._softmax.default,)
#: Earlier releases of torch round after pointwise operators alone, and not after a cast or a norm. There the operators
#: that look for an overflow run torch's own kernels too, whose inputs must first be stored.
_FULL_EMULATION = (2, 13)
_OVERFLOW_TESTS = (_aten.nan_to_num.default, _aten.isinf.default)
#: Even when it emulates eager, Inductor rounds these too often or not at all. For a sum, that takes an `alpha`.
_COMPOUND = ("add", "sub", "addcmul", "addcdiv", "lerp", "pow")


def _stored(name: str, result: Tensor, args: Sequence[Any], out: Tensor | None) -> Tensor:
    """Put a result where the operator of this name puts it: into `out`, into its first operand, or nowhere.

    Return the tensor that was written, or else `result` itself.
    """
    target = args[0] if "_." in name else out
    return result if target is None else target.copy_(result)


def _rounded_once(name: str, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    """Compute an operator in fp32 and round its result, as eager does in half precision."""
    function = getattr(torch, base_name(name))
    result = function(*args, **kwargs)
    if result.dtype in HALF:
        widened = [each.float() if isinstance(each, Tensor) else each for each in args]
        result = function(*widened, **kwargs).to(result.dtype)
    return _stored(name, result, args, out)


def _divided(name: str, *args: Any, out: Tensor | None = None, rounding_mode: str | None = None) -> Tensor:
    """Divide through the overloads that run torch's own kernels. The divisions that Inductor makes stay fused."""
    kind = base_name(name)
    a, b = (1, *args) if kind == "reciprocal" else args
    mode = "floor" if kind == "floor_divide" else rounding_mode
    divide = getattr(torch, kind) if kind in ("remainder", "fmod") else functools.partial(torch.div, rounding_mode=mode)
    result = divide(a, b)
    if not isinstance(a, Tensor) or isinstance(b, torch.SymInt | torch.SymFloat):
        # AOTInductor can pass such an operand to a kernel only as a tensor. Eager would hold it in fp32.
        wide = torch.float32 if result.dtype in HALF else result.dtype
        x, y = (n.to(wide) if isinstance(n, Tensor) else result.new_full((), n, dtype=wide) for n in (a, b))
        is_by_reciprocal = result.is_cuda and not isinstance(b, Tensor) and kind in DIVISIONS and mode is None
        result = (x * divide(torch.ones_like(y), y) if is_by_reciprocal else divide(x, y)).to(result.dtype)
    return _stored(name, result, args, out)


def depends_on_rounding(program: Program) -> bool:
    """Say whether anything in this module changes what Inductor makes of the program."""
    return has_half_precision(program) or has_step_function(program)


def replacements(program: Program) -> dict[str, Callable[..., Tensor]]:
    """Return the functions to export in place of some of the program's operators.

    They are keyed by operator name: compound operators in half precision, and divisions if the program has a step
    function.
    """
    found: dict[str, Callable[..., Tensor]] = {}
    is_half = has_half_precision(program)
    has_steps = has_step_function(program)
    for name, _, kwargs, _ in program.steps:
        kind = base_name(name)
        if is_half and kind in _COMPOUND and (kind not in ("add", "sub") or "alpha" in kwargs):
            found[name] = functools.partial(_rounded_once, name)
        elif has_steps and kind in (*DIVISIONS, *WHOLE_DIVISIONS):
            found[name] = functools.partial(_divided, name)
    return found


@contextlib.contextmanager
def rounding_as_eager(program: Program) -> Iterator[None]:
    """Make Inductor compile the program with eager's rounding, within this context.

    It changes the whole process, so it belongs in a worker.
    """
    config = importlib.import_module("torch._inductor.config")
    with contextlib.ExitStack() as stack:
        if depends_on_rounding(program):
            stack.enter_context(config.patch(emulate_precision_casts=True))
        if has_half_precision(program):
            stack.enter_context(config.patch(realize_opcount_threshold=_MAX_INLINED_OPERATIONS))
            stack.enter_context(_own_kernels(_OWN_KERNELS_FOR_HALF))
            if torch_release() < _FULL_EMULATION:
                stack.enter_context(_own_kernels(_OVERFLOW_TESTS))
                stack.enter_context(_cpp_casts_kept())
        if has_step_function(program):
            stack.enter_context(_own_kernels(_OWN_KERNELS_FOR_STEPS))
        yield


@contextlib.contextmanager
def _cpp_casts_kept() -> Iterator[None]:
    """Mend the C++ generator of earlier releases, which refuses emulation's keyword and drops a cast down and up."""
    cpp = importlib.import_module("torch._inductor.codegen.cpp")
    usual = cpp.CppVecOverrides.to_dtype

    def to_dtype(x: Any, dtype: torch.dtype, src_dtype: torch.dtype | None = None, **ignored: Any) -> Any:
        return usual(x, dtype, src_dtype)

    with (
        mock.patch.object(cpp.CppVecOverrides, "to_dtype", staticmethod(to_dtype)),
        mock.patch.object(cpp.CppKernel, "cache_dtype_convert", lambda *args: None),
    ):
        yield


@contextlib.contextmanager
def _own_kernels(overloads: Sequence[Any]) -> Iterator[None]:
    """Have Inductor call torch's kernels for these operators, and neither decompose nor lower them.

    This patches Inductor for the whole process, within the context.
    """
    lowering = importlib.import_module("torch._inductor.lowering")
    decomposition = importlib.import_module("torch._inductor.decomposition")

    usual = dict(lowering.lowerings)
    tensor = lowering.IRNode

    def fall_back(overload: Any, *args: Any, **kwargs: Any) -> Any:
        """Lower an operator to a call of torch's kernel, where its operands allow.

        AOTInductor can pass a kernel a Python number only as a scalar, and a size not at all.
        """
        if overload in _DIVIDING:
            if not isinstance(args[0], tensor) or not isinstance(args[1], tensor | int | float):
                return usual[overload](*args, **kwargs)  # Inductor's own arithmetic on indices
            overload = overload if isinstance(args[1], tensor) else _DIVIDING[overload]
        return lowering.fallback_handler(overload, add_to_fallback_set=False)(*args, **kwargs)

    lowerings = {overload: functools.partial(fall_back, overload) for overload in overloads}
    with mock.patch.dict(lowering.lowerings, lowerings), mock.patch.dict(decomposition.decompositions):
        for overload in overloads:
            decomposition.decompositions.pop(overload, None)
        decomposition.fast_random_decomps.cache_clear()  # it holds a copy of the dict
        try:
            yield
        finally:
            decomposition.fast_random_decomps.cache_clear()
