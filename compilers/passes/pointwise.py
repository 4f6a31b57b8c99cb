"""Gather each run of pointwise operators into one step, for a backend that has no compiler to fuse them."""

import json
import math
from collections import Counter
from dataclasses import replace
from typing import Any

from ..ir.program import Operation, Program, operands, operator

FUSED = "quickstep.fused.default"
#: Takes the input, groups, weight, bias, eps, and whether a SiLU follows.
GROUP_NORM = "quickstep.group_norm.default"
_DEFAULT_EPS = 1e-5
#: The most tensors that a kernel of torch's jiterator takes.
_MAX_INPUTS = 8
#: A scalar below this fits a C++ float.
_MAX_SCALAR = 1e38
#: Each operator in C++, over the names of its arguments.
_FORMULAS = {
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "div": "{self} / {other}",
    "neg": "-{self}",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "rsqrt": "1.0f / sqrtf({self})",
    "tanh": "tanhf({self})",
    "sigmoid": "1.0f / (1.0f + expf(-{self}))",
    "silu": "{self} / (1.0f + expf(-{self}))",
    "gelu none": "0.5f * {self} * (1.0f + erff({self} * 0.70710678f))",
    "gelu tanh": "0.5f * {self} * (1.0f + tanhf(0.79788456f * ({self} + 0.044715f * {self} * {self} * {self})))",
}


def with_pointwise_fused(program: Program) -> Program:
    """Return the program with each run of pointwise steps, and each GroupNorm with its SiLU, as one step.

    A step moves into its only user, unless something between them may write into a tensor. Only steps that `formula`
    knows are fused, with at most `_MAX_INPUTS` tensors to a run. A GroupNorm must have a weight and a bias, and is
    replaced even without a SiLU.
    """
    uses = Counter([*operands(*program.steps), *program.outputs])
    runs: dict[int, list[Operation]] = {}
    #: The results that may still move, and the places of their runs.
    movable: dict[int, int] = {}
    for place, step in enumerate(program.steps):
        name, args, kwargs, results = step
        source = movable.get(args[0]["value"]) if name in ("aten.silu.default", "aten.silu_.default") else None
        if source is not None:  # nothing else sees that tensor, so it need not be written
            step = step._replace(op="aten.silu.default")
        if source is not None and _is_group_norm_without_silu(runs[source][-1]):
            norm = runs.pop(source)[-1]
            runs[place] = [Operation(GROUP_NORM, [*norm.args[:-1], True], {}, results)]
        elif name == "aten.group_norm.default" and len(args) >= 4 and None not in args[:4] and not kwargs:
            x, groups, weight, bias, eps = [*args, _DEFAULT_EPS][:5]
            runs[place] = [Operation(GROUP_NORM, [x, groups, weight, bias, eps, False], {}, results)]
        elif formula(step) is None:
            runs[place] = [step]
            if name.startswith("quickstep.call_out") or (name != "constant" and operator(name)._schema.is_mutable):
                movable.clear()
            continue
        else:
            runs[place] = [step]
            for earlier in [movable[number] for number in operands(step) if number in movable]:
                producer = runs[earlier][-1]
                if producer.op != GROUP_NORM and len(_inputs(runs[earlier] + runs[place])) <= _MAX_INPUTS:
                    runs[place] = runs.pop(earlier) + runs[place]
        if uses[results[0]] == 1:
            movable[results[0]] = place
    return replace(program, steps=[run[0] if len(run) == 1 else _as_one(run) for run in runs.values()])


def _is_group_norm_without_silu(step: Operation) -> bool:
    """Say whether a step is our GroupNorm, and has yet to take in a SiLU."""
    return step.op == GROUP_NORM and not step.args[-1]


def formula(step: Operation) -> str | None:
    """Write a pointwise step in C++, with `v3` for the tensor number 3. None means that it is not one that we know.

    The result is one expression. In-place and `out=` forms give None, as does an argument that is neither a tensor nor
    a finite fp32 number, such as a symbolic size or a rounding mode.
    """
    name, args, kwargs, _ = step
    namespace, _, kind = name.rpartition(".")[0].partition(".")
    if namespace != "aten" or kind not in {*_FORMULAS, "gelu"}:
        return None
    parameters = operator(name)._schema.arguments
    named = {each.name: each.default_value for each in parameters} | kwargs
    named |= dict(zip([each.name for each in parameters], args, strict=False))
    if kind == "gelu":
        kind = f"gelu {named.pop('approximate')}"
    terms = {key: _term(value) for key, value in named.items()}
    return None if None in terms.values() or "out" in terms else _FORMULAS[kind].format(**terms)


def _term(value: Any) -> str | None:
    """Write a tensor or a scalar argument in C++. None means that it is neither, or is no finite fp32 value."""
    if isinstance(value, dict):
        return f"v{value['value']}" if "value" in value else None
    if type(value) in (int, float) and math.isfinite(value) and abs(value) < _MAX_SCALAR:
        return f"({float(value)!r}f)"
    return None


def _inputs(run: list[Operation]) -> list[int]:
    """Return the numbers of the tensors that a run takes from outside, each once.

    They go from left to right in the whole formula, since the first of them decides the result's layout.
    """
    leaves: dict[int, list[int]] = {}
    for step in run:
        leaves[step.results[0]] = [each for number in operands(step) for each in leaves.get(number, [number])]
    last = run[-1]
    return list(dict.fromkeys(leaves[last.results[0]]))


def _as_one(run: list[Operation]) -> Operation:
    """Return the `FUSED` step that holds a run's steps as JSON.

    The run is numbered anew, so that equal runs share their kernel.
    """
    inputs = _inputs(run)
    numbers = {old: new for new, old in enumerate([*inputs, *[step.results[0] for step in run]])}

    def anew(item: Any) -> Any:
        return {"value": numbers[item["value"]]} if isinstance(item, dict) else item

    steps = [
        (name, list(map(anew, args)), {key: anew(value) for key, value in kwargs.items()}, [numbers[results[0]]])
        for name, args, kwargs, results in run
    ]
    return Operation(FUSED, [[{"value": number} for number in inputs], json.dumps(steps)], {}, run[-1].results)
