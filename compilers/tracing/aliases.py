"""Find which inputs must be contiguous for a trace to hold.

Stage: recording the operators. Fed by `tracer.py`, with each operator that has run.

`contiguous`, `reshape` and the like give a view for some strides, and a copy for others. The values are the same. But
a write through the result, in the block or after it, reaches the input only in the first case.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..ir.program import tensors_in

_VIEW_OR_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")


class _Origin(NamedTuple):
    """The input whose memory a tensor shares, or might share."""

    input: int
    #: With other strides, it might share the input's memory where it now doesn't, or the other way round.
    is_uncertain: bool


class Aliases:
    """Follows the tensors that share an input's memory, or might."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._origins = {id(tensor): _Origin(index, False) for index, tensor in enumerate(inputs)}
        self._written: set[int] = set()
        self._tensors: list[Tensor] = []  # so that no id is used again

    def note(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Record whether an operator that has run wrote into an input, or returned a possible view of one.

        Only its first argument is considered, and only results of that argument's dtype.
        """
        origin = self._origins.get(id(args[0])) if args else None
        if origin is None:
            return
        alias = operator._schema.arguments[0].alias_info
        if alias is None:
            return
        if alias.is_write:
            self._written.add(origin.input)
        name = operator.overloadpacket.__name__
        is_uncertain = origin.is_uncertain or name in _VIEW_OR_COPY or (name == "to" and "memory_format" in kwargs)
        for tensor in tensors_in(result):
            if tensor.dtype == args[0].dtype and tensor is not args[0]:
                self._origins[id(tensor)] = _Origin(origin.input, is_uncertain)
                self._tensors.append(tensor)

    def layout_dependent(
        self, returned: Sequence[Tensor], made_contiguous: Sequence[Tensor | None], written: Sequence[int]
    ) -> list[int]:
        """Return the indices of the inputs whose strides decide where a write lands.

        `contiguous` runs no operator where it has nothing to do, so the tensors that it was called on are given too.
        None among them stands for one that is not known. `returned` are the block's results, and `written` the indices
        of the inputs that it writes into.
        """
        origins = self._origins
        uncertain = {origin.input for origin in origins.values() if origin.is_uncertain}
        asked = {origins[id(tensor)].input for tensor in made_contiguous if id(tensor) in origins}
        may_be_any = any(tensor is None for tensor in made_contiguous)
        found = {index for index in {*written, *self._written} if may_be_any or index in uncertain | asked}
        for tensor in returned:
            if origin := origins.get(id(tensor)):
                is_view = any(tensor is each for each in self._tensors)
                if origin.is_uncertain or origin.input in asked or (may_be_any and is_view):
                    found.add(origin.input)
        return sorted(found)
