"""The operators of `passes/pointwise.py`, as kernels that NVRTC compiles. torch's wheels include it.

torch's jiterator puts a formula into its own loop, which takes any size and layout and computes in fp32. TorchScript's
own fuser would compile again for each size, and give another result on a block's first call than on its later ones.
"""

import functools
import json
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.cuda import jiterator

from ..ir.program import Program
from ..passes.pointwise import formula
from ..support.digests import digest
from ..support.errors import is_out_of_memory, summary
from ..support.reporter import log

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_NORM = "T v5 = (v0 - v1) / sqrtf(v2 * v2 + {eps!r}f) * v3 + v4; return "


class Kernel:
    def __init__(self, inputs: int, body: str) -> None:
        parameters = ", ".join(f"T v{number}" for number in range(inputs))
        self.source = f"template <typename T> T quickstep_{digest([inputs, body])[:12]}({parameters}) {{ {body} }}"
        self._function: Callable[..., Tensor] | None = None
        self.fault: str | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """Return None if the caller must compute the result with torch's own operators."""
        dtype = tensors[0].dtype
        # Among mixed types, a tensor without axes may decide a step's type and yet not that of the whole.
        if self.fault or not all(t.is_cuda and t.dtype in _FLOATS and (t.ndim or t.dtype == dtype) for t in tensors):
            return None
        try:
            self._function = self._function or jiterator._create_jit_fn(self.source)
            return self._function(*tensors)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.fault = summary(error)
            log.warning("Quickstep runs some operators one by one, because NVRTC failed (%s).", self.fault)
            return None


@functools.cache
def fault_on(device: torch.device) -> str | None:
    """Say why NVRTC can't make kernels for this card, if it can't."""
    (kernel := Kernel(1, "return v0 + v0;"))([torch.ones(8, device=device)])
    return kernel.fault


@functools.cache
def fused_kernel(inputs: int, text: str) -> tuple[Kernel, Program]:
    steps = json.loads(text)
    lines = [f"T v{step[3][0]} = {formula(step)};" for step in steps]
    kernel = Kernel(inputs, f"{' '.join(lines)} return v{steps[-1][3][0]};")
    return kernel, Program([], 0, steps, steps[-1][3], [], [], [])


@functools.cache
def norm_kernel(eps: float, then_silu: bool) -> Kernel:
    return Kernel(5, _NORM.format(eps=eps) + ("v5 / (1.0f + expf(-v5));" if then_silu else "v5;"))


def _fused(tensors: list[Tensor], text: str) -> Tensor:
    kernel, program = fused_kernel(len(tensors), text)
    return program.run(tensors)[0] if (result := kernel(tensors)) is None else result


def _group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, then_silu: bool) -> Tensor:
    """torch's own would copy channels-last data to channels-first, and the next convolution would copy it back."""
    if x.dtype == weight.dtype == bias.dtype:
        grouped, shape = torch.unflatten(x, 1, (groups, -1)), (groups, -1, *[1] * (x.ndim - 2))
        # The variance could overflow in half precision.
        deviation, mean = torch.std_mean(grouped, list(range(2, grouped.ndim)), correction=0, keepdim=True)
        result = norm_kernel(eps, then_silu)([grouped, mean, deviation, weight.reshape(shape), bias.reshape(shape)])
        if result is not None:
            return result.flatten(1, 2)
    result = torch.nn.functional.group_norm(x, groups, weight, bias, eps)
    return torch.nn.functional.silu(result, inplace=True) if then_silu else result


_library = torch.library.Library("quickstep", "FRAGMENT")  # `custom_op` would cost more than the launches that it saves
for _schema, _function in (
    ("fused(Tensor[] tensors, str steps) -> Tensor", _fused),
    ("group_norm(Tensor x, int groups, Tensor weight, Tensor bias, float eps, bool then_silu) -> Tensor", _group_norm),
):
    if not hasattr(torch.ops.quickstep, _name := _schema.partition("(")[0]):
        _library.define(_schema)
        _library.impl(_name, _function, "CompositeExplicitAutograd")
