"""Let ComfyUI's int8 product apply the activation that comes before it, which saves a pass over the widest tensor."""

from collections import Counter
from dataclasses import replace

from ....compilers.ir.program import Operation, Program, operands

_INT8 = "comfy_kitchen.int8_linear.default"
_INT8_DEFAULTS = [None, None, None, None, None, False, 256]
_SWIGLU = ["aten.chunk", "aten.silu", "aten.mul"]


def with_activations_folded(program: Program) -> Program:
    """Return the program with each GELU or SwiGLU before an int8 matmul moved into that matmul.

    Only the steps just before a product are looked at, so nothing can have written into their tensors since.
    """
    if _INT8 in program.kept:
        return program
    uses = Counter([*operands(*program.steps), *program.outputs])
    steps: list[Operation] = []
    for step in program.steps:
        name, args, kwargs, results = step
        # Only the kernel that rotates groups of 256 has the activation built in.
        if name == _INT8 and not kwargs and args[5:] + _INT8_DEFAULTS[len(args) :] == [True, 256] and steps:
            is_private = args[0] == {"value": next(iter(steps[-1][3]), None)} and uses[args[0]["value"]] == 1
            if is_private and (found := _activation(steps, program, uses)):
                activation, length = found
                step = Operation(name, [steps[-length].args[0], *args[1:5], True, 256, activation], {}, results)
                del steps[-length:]
        steps.append(step)
    return replace(program, steps=steps)


def _activation(steps: list[Operation], program: Program, uses: Counter[int]) -> tuple[str, int] | None:
    """Name the activation with which the steps end, and say how many of them it takes."""
    if steps[-1][0] == "aten.gelu.default" and steps[-1][2] == {"approximate": "tanh"}:
        return "gelu_tanh", 1
    if [name.rpartition(".")[0].removesuffix("_") for name, *_ in steps[-3:]] != _SWIGLU or len(steps[-3][3]) != 2:
        return None
    (_, (source, *cut), _, (gate, up)), (_, activated, _, (silu,)), (_, factors, _, _) = steps[-3:]
    is_halved = cut in ([2, -1], [2, len(program.shapes[source["value"]]) - 1])
    is_gated = activated == [{"value": gate}] and factors == [{"value": silu}, {"value": up}]
    is_in_place = steps[-2][0] == "aten.silu_.default"  # that would write into the source
    return (
        ("swiglu", 3)
        if is_halved and is_gated and not is_in_place and uses[gate] == uses[up] == uses[silu] == 1
        else None
    )
