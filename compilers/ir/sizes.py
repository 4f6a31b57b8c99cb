"""Size expressions as JSON, and shape guards: the input sizes for which a graph is valid.

An expression is a number, `["dim", input, axis]` or `[operator, *operands]`. Native code checks
no size, so every call is matched against the shape guards first.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..support.errors import MALFORMED, Untraceable

Expr = Any
Shapes = Sequence[Sequence[Any]]
#: For each input, the axes whose sizes may vary.
FreeAxes = list[list[int]]
_MAX_BITS = 1024


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Extend a function of two operands to any count of them."""
    return lambda *operands: functools.reduce(function, operands)


def _power(base: Any, exponent: Any) -> Any:
    """Return `base ** exponent`. Raise OverflowError if that would be a huge integer.

    A repository's index may come from anyone, and Python would work out an integer of any length.
    """
    if type(base) is type(exponent) is int and base.bit_length() * exponent > _MAX_BITS:
        raise OverflowError("a size is too large")
    return base**exponent


# Keyed by the class names of sympy and of torch's additions to it.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "Max": _folding(torch.sym_max),
    "Min": _folding(torch.sym_min),
    "And": _folding(operator.and_),
    "Or": _folding(operator.or_),
    "Not": operator.not_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "ToFloat": torch.sym_float,
    "TruncToInt": torch.sym_int,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
}


_INEQUALITIES = ("Unequality", "StrictLessThan", "StrictGreaterThan")
#: How `spell` writes the operators that stand between their operands.
_SIGNS = {"Add": "+", "Mul": "*", "And": "and", "Or": "or", "Equality": "==", "Unequality": "!="}
_SIGNS |= {"LessThan": "<=", "StrictLessThan": "<", "GreaterThan": ">=", "StrictGreaterThan": ">"}
_SIGNS |= {"FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%", "IntTrueDiv": "/", "FloatTrueDiv": "/"}
#: How it writes the others.
_FORMS = {"Max": "max([{}])", "Min": "min([{}])", "Not": "(not {})", "ToFloat": "float({})", "TruncToInt": "int({})"}
_FORMS |= {"FloorToInt": "math.floor({})", "CeilToInt": "math.ceil({})", "FloatPow": "math.pow({})"}
_FORMS |= dict.fromkeys(("Pow", "PowByNatural"), "int(math.pow({}))")


def spell(expr: Expr, dim: str) -> str:
    """Write an expression as Python. `dim` is the format of an input's size, given its number and the axis.

    The text may need `math` to be imported.
    """
    if not isinstance(expr, list | tuple):
        return repr(expr)
    if expr[0] == "dim":
        return dim.format(*expr[1:])
    operands = [spell(operand, dim) for operand in expr[1:]]
    if expr[0] in _SIGNS:
        return "(" + f" {_SIGNS[expr[0]]} ".join(operands) + ")"
    return _FORMS[expr[0]].format(", ".join(operands))


def is_expression(expr: Any) -> bool:
    """Say whether some JSON has the form of a size expression, with known operators only."""
    if not isinstance(expr, list):
        return type(expr) in (int, float, bool)
    if expr[:1] == ["dim"]:
        return list(map(type, expr)) == [str, int, int]
    return len(expr) > 1 and expr[0] in _OPERATORS and all(map(is_expression, expr[1:]))


def mentions_axis(expr: Expr, axis: int) -> bool:
    """Say whether an expression depends on this axis of any input."""
    if not isinstance(expr, list | tuple):
        return False
    if expr[0] == "dim":
        return bool(expr[2] == axis)
    return any(mentions_axis(operand, axis) for operand in expr[1:])


def evaluate(expr: Expr, shapes: Shapes) -> Any:
    """Return the value of an expression for inputs of these shapes.

    Sizes may be symbolic. Errors, such as a division by zero or an unknown operator, are not caught.
    """
    if not isinstance(expr, list | tuple):
        return expr
    if expr[0] == "dim":
        return shapes[expr[1]][expr[2]]
    return _OPERATORS[expr[0]](*[evaluate(operand, shapes) for operand in expr[1:]])


@dataclass(frozen=True)
class ShapeGuards:
    """The conditions on input sizes under which a program is valid."""

    required: list[Expr]
    # Symbolic tracing takes every free size to be at least 2. A graph is usually right at 1 as
    # well, so a call that breaks only these conditions may run, unless the block's own Python asked about them.
    assumed: list[Expr]

    def accept(self, shapes: Shapes) -> bool:
        """Say whether these shapes fit, even if only by breaking assumptions that a size is not 1."""
        return self.broken_assumptions(shapes) is not None

    def broken_assumptions(self, shapes: Shapes) -> list[int] | None:
        """Return the indices of the assumptions that these sizes break, or None if they don't fit at all.

        The indices count through `assumed`, and then on through `required`. An empty list is a full fit. A condition
        that can't be evaluated gives None.
        """
        try:
            broken = [i for i, condition in enumerate(self.assumed) if not evaluate(condition, shapes)]
            for i, condition in enumerate(self.required, len(self.assumed)):
                if not evaluate(condition, shapes):
                    # Conditions on strides, such as rows < batch * rows, are that same assumption in another form.
                    raised = [[2 if size == 1 else size for size in shape] for shape in shapes]
                    if condition[0] not in _INEQUALITIES or not evaluate(condition, raised):
                        return None
                    broken.append(i)
            return broken
        except (ArithmeticError, AssertionError, *MALFORMED):
            return None


class Symbols:
    """The symbolic sizes of a graph's inputs. Create this before any operator has run on them."""

    def __init__(self, inputs: Sequence[torch.Tensor], first_weight: int | None = None) -> None:
        self._fixed: list[Expr] = []
        self._dims: dict[Any, Expr] = {}
        self._environment: Any = None
        for i, tensor in enumerate(inputs):
            for axis, size in enumerate(tensor.shape):
                node = getattr(size, "node", None)
                if node is not None and node.expr.is_Symbol and node.expr not in self._dims:
                    self._dims[node.expr] = ["dim", i, axis]
                    self._environment = node.shape_env
                elif first_weight is None or i < first_weight or node is not None:  # the key fixes the others
                    self._fixed.append(["Equality", ["dim", i, axis], self.expr(size)])

    def expr(self, size: Any) -> Expr:
        """Express a size, symbolic or not, through the inputs' sizes.

        A plain number is returned as it is. Raise Untraceable if the inputs' sizes don't determine it.
        """
        return self._convert(size.node.expr) if hasattr(size, "node") else size

    def shape_guards(self) -> ShapeGuards:
        """State all that has been assumed about the sizes so far.

        That a size is not 1 goes into `assumed`, and all else into `required`. Raise Untraceable as `expr` does.
        """
        # The names are sympy's, in which "GreaterThan" means `>=`.
        required = self._fixed + [["GreaterThan", dim, 1] for dim in self._dims.values()]
        assumed = [["GreaterThan", dim, 2] for dim in self._dims.values()]
        environment = self._environment
        if environment is not None:
            fixed = {symbol: environment.replace(symbol) for symbol in self._dims}  # as by `size <= 2`
            required += [["Equality", self._dims[s], int(value)] for s, value in fixed.items() if value.is_Integer]
            guards = [guard.expr for guard in environment.guards]
            guards += [check.expr for checks in environment.deferred_runtime_asserts.values() for check in checks]
            for condition in map(self._convert, guards):
                is_about_one = isinstance(condition, list) and condition[0] == "Unequality" and 1 in condition[1:]
                if is_about_one:
                    assumed.append(condition)
                else:
                    required.append(condition)
        return ShapeGuards(required, assumed)

    def _convert(self, expr: Any) -> Expr:
        """Turn a sympy expression into JSON. Raise Untraceable at an unknown symbol or function."""
        name = type(expr).__name__
        if expr in self._dims:
            return self._dims[expr]
        if name in _OPERATORS:
            return [name, *map(self._convert, expr.args)]
        if name in ("BooleanTrue", "BooleanFalse"):
            return bool(expr)
        if expr.is_Number:
            return int(expr) if expr.is_Integer else float(expr)
        raise Untraceable(f"its sizes depend on {expr}, which is not known before it runs")
