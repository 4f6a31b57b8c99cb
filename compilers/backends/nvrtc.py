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

from ..ir.program import Operation, Program, operands
from ..passes.pointwise import formula
from ..support.digests import digest
from ..support.errors import is_out_of_memory, summary
from ..support.reporter import log

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
#: jiterator defines each of these in a kernel that has a tensor of that dtype.
_NARROW_TYPES = {torch.float16: "at::Half", torch.bfloat16: "at::BFloat16"}


class NvrtcKernel:
    """A pointwise kernel, compiled at its first call. `body` is C++ over the inputs `v0`, `v1` and so on."""

    def __init__(self, inputs: int, body: str) -> None:
        parameters = ", ".join(f"T v{number}" for number in range(inputs))
        self.source = f"template <typename T> T quickstep_{digest([inputs, body])[:12]}({parameters}) {{ {body} }}"
        self._function: Callable[..., Tensor] | None = None
        self.fault: str | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """Run the kernel. Return None if the caller must compute the result with torch's own operators.

        That is so unless all tensors are CUDA fp16, bf16 or fp32, and if dtypes are mixed and one tensor has no axes.
        Any failure but a lack of memory is logged and sets `fault`, after which the result is always None.
        """
        # Among mixed types, a tensor without axes has less say in a step's type than the others.
        is_mixed = len({tensor.dtype for tensor in tensors}) > 1
        if self.fault or not all(t.is_cuda and t.dtype in _FLOATS and (t.ndim or not is_mixed) for t in tensors):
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
    """Say why NVRTC can't make kernels for this GPU. None means that it can.

    The first call for a device compiles and runs a test kernel. Its answer lasts until a restart.
    """
    kernel = NvrtcKernel(1, "return v0 + v0;")
    kernel([torch.ones(8, device=device)])
    return kernel.fault


def _rounded(value: str, dtype: torch.dtype) -> str:
    """Return C++ that rounds a value as eager does when it stores it. The kernel itself computes in fp32."""
    return f"T({_NARROW_TYPES[dtype]}({value}))" if dtype in _NARROW_TYPES else value


@functools.cache
def fused_kernel(dtypes: tuple[torch.dtype, ...], text: str) -> tuple[NvrtcKernel, Program]:
    """Return the kernel for the steps in the JSON `text` on inputs of these dtypes, and the steps as a program.

    The result is cached, and nothing is compiled until the kernel is called.
    """
    steps = [Operation(*step) for step in json.loads(text)]
    known = dict(enumerate(dtypes))
    lines = []
    for step in steps:
        (number,) = step.results
        known[number] = functools.reduce(torch.promote_types, [known[each] for each in operands(step)])
        lines.append(f"T v{number} = {_rounded(str(formula(step)), known[number])};")
    kernel = NvrtcKernel(len(dtypes), f"{' '.join(lines)} return v{number};")
    return kernel, Program(inputs=[], first_weight=0, steps=steps, outputs=[number], written=[], imports=[], shapes=[])


@functools.cache
def norm_kernel(eps: float, then_silu: bool, dtype: torch.dtype) -> NvrtcKernel:
    """Return the kernel that normalises, from input, mean, deviation, weight and bias, with SiLU if `then_silu`.

    The deviation is the standard deviation, without `eps`. The norm is rounded to `dtype` before the SiLU.
    """
    norm = _rounded(f"(v0 - v1) / sqrtf(v2 * v2 + {eps!r}f) * v3 + v4", dtype)
    result = "v5 / (1.0f + expf(-v5))" if then_silu else "v5"
    return NvrtcKernel(5, f"T v5 = {norm}; return {result};")


def _fused(tensors: list[Tensor], text: str) -> Tensor:
    """Implement `quickstep::fused`: run the steps in the JSON `text` as one kernel, or else one by one."""
    kernel, program = fused_kernel(tuple(tensor.dtype for tensor in tensors), text)
    return program.run(tensors)[0] if (result := kernel(tensors)) is None else result


def _group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, then_silu: bool) -> Tensor:
    """Implement `quickstep::group_norm`, with SiLU if `then_silu`, keeping the layout where the kernel can run.

    torch's own would copy channels-last data to channels-first, and the next convolution would copy it back.
    """
    if x.dtype == weight.dtype == bias.dtype:
        grouped, shape = torch.unflatten(x, 1, (groups, -1)), (groups, -1, *[1] * (x.ndim - 2))
        # The variance could overflow in half precision.
        deviation, mean = torch.std_mean(grouped, list(range(2, grouped.ndim)), correction=0, keepdim=True)
        kernel = norm_kernel(eps, then_silu, x.dtype)
        result = kernel([grouped, mean, deviation, weight.reshape(shape), bias.reshape(shape)])
        if result is not None:
            return result.flatten(1, 2)
    result = torch.nn.functional.group_norm(x, groups, weight, bias, eps)
    return torch.nn.functional.silu(result, inplace=True) if then_silu else result


_library = torch.library.Library("quickstep", "FRAGMENT")  # `custom_op` would cost more than the launches that it saves
for _schema, _function in (
    ("fused(Tensor[] tensors, str steps) -> Tensor", _fused),
    ("group_norm(Tensor x, int groups, Tensor weight, Tensor bias, float eps, bool then_silu) -> Tensor", _group_norm),
):
    _name = _schema.partition("(")[0]
    if not hasattr(torch.ops.quickstep, _name):
        _library.define(_schema)
        _library.impl(_name, _function, "CompositeExplicitAutograd")
