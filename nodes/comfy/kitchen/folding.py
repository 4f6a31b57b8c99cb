"""Let ComfyUI's int8 matmul apply the activation that comes before it, which saves a pass over the widest tensor."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from ....compilers.ir.program import Operation, Program, operands

_INT8 = "comfy_kitchen.int8_linear.default"
_INT8_DEFAULTS = [None, None, None, None, None, False, 256]
#: The matmul's arguments from this position on pick its kernel.
_FIRST_SETTING = 5
#: Only the kernel that rotates groups of 256 has the activation built in.
_ROTATING_KERNEL = [True, 256]
_SWIGLU = ["aten.chunk", "aten.silu", "aten.mul"]


class _Activation(NamedTuple):
    """An activation at the end of a list of steps."""

    #: What comfy_kitchen calls it.
    name: str
    #: How many steps it takes.
    length: int


def with_activations_folded(program: Program) -> Program:
    """Return the program with each GELU or SwiGLU before an int8 matmul moved into that matmul.

    Only the steps just before a matmul are looked at, so nothing can have written into their tensors since. Only tanh
    GELU is folded, and only into the kernel that rotates groups of 256. Nothing is if the matmul is in `program.kept`.
    """
    if _INT8 in program.kept:
        return program
    uses = Counter([*operands(*program.steps), *program.outputs])
    steps: list[Operation] = []
    for step in program.steps:
        if _is_rotating_matmul(step) and steps and _is_only_reader(step, steps[-1], uses):
            activation = _activation(steps, program, uses)
            if activation is not None:
                source = steps[-activation.length].args[0]
                args = [source, *step.args[1:_FIRST_SETTING], *_ROTATING_KERNEL, activation.name]
                step = Operation(step.op, args, {}, step.results)
                del steps[-activation.length :]
        steps.append(step)
    return replace(program, steps=steps)


def _is_rotating_matmul(step: Operation) -> bool:
    """Say whether a step is an int8 matmul whose kernel can apply an activation, and has been given none."""
    if step.op != _INT8 or step.kwargs:
        return False
    settings = step.args[_FIRST_SETTING:] + _INT8_DEFAULTS[len(step.args) :]
    return settings == _ROTATING_KERNEL


def _is_only_reader(step: Operation, producer: Operation, uses: Counter[int]) -> bool:
    """Say whether a step's first argument is the producer's first result, and nothing else uses that."""
    operand = step.args[0]
    return operand == {"value": next(iter(producer.results), None)} and uses[operand["value"]] == 1


def _activation(steps: list[Operation], program: Program, uses: Counter[int]) -> _Activation | None:
    """Return the activation with which the steps end, or None if there is none that the matmul can take over.

    That is a tanh GELU, or a SwiGLU whose intermediate values nothing else uses. `uses` counts each value's readers.
    """
    last = steps[-1]
    if last.op == "aten.gelu.default" and last.kwargs == {"approximate": "tanh"}:
        return _Activation("gelu_tanh", 1)
    tail = steps[-len(_SWIGLU) :]
    if [step.op.rpartition(".")[0].removesuffix("_") for step in tail] != _SWIGLU:
        return None
    chunk, silu, mul = tail
    if len(chunk.results) != 2:
        return None
    source, *cut = chunk.args
    gate, up = chunk.results
    (activated,) = silu.results
    is_halved = cut in ([2, -1], [2, len(program.shapes[source["value"]]) - 1])
    is_gated = silu.args == [{"value": gate}] and mul.args == [{"value": activated}, {"value": up}]
    is_in_place = silu.op == "aten.silu_.default"  # that would write into the source
    if is_halved and is_gated and not is_in_place and uses[gate] == uses[up] == uses[activated] == 1:
        return _Activation("swiglu", len(_SWIGLU))
    return None
