"""A traced call: its program, and every condition under which the program may stand for the block."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..blocks.arguments import DEPTH, Call, Spec, flatten, is_complete, unflatten
from ..blocks.block import Block
from ..blocks.callouts import CallOut
from ..blocks.host import Host, HostOptions
from ..blocks.routing import IS_IN_TWIN
from ..blocks.values import NeedsPython, seal
from ..ir.program import Program, View
from ..ir.sizes import FreeAxes, ShapeGuards, Shapes
from ..passes.onednn import for_any_width
from ..support.digests import STORED_NAMES, as_document, digest
from ..support.errors import Untraceable, is_out_of_memory, summary
from .guards import Guards
from .reader import Reader
from .reads import Reads
from .twin import Twin

if TYPE_CHECKING:
    from .tracer import Tracer

_ON_VALUES = ("GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException")


@dataclass(frozen=True)
class Refusal:
    """A call that could not be traced."""

    guards: Guards
    reason: str


@dataclass(frozen=True)
class Trace:
    guards: Guards
    shape_guards: ShapeGuards
    program: Program
    example: list[list[int]]
    #: The block's result, over the call's tensors followed by the program's outputs.
    result: Spec
    #: Entries that the block sets in the host's options.
    option_writes: Spec
    call_outs: list[tuple[str, str, Spec]]
    #: The outputs that are views of other tensors. See `Tracer.views`.
    views: list[View]

    @functools.cached_property
    def digest(self) -> str:
        """Tell apart traces that behave differently, whatever led to them."""
        return digest(as_document(replace(self, guards=Guards([], []), example=[])))

    @functools.cached_property
    def shared_program(self) -> Program:
        return for_any_width(self.program)

    @classmethod
    def read(cls, document: dict[str, Any]) -> "Trace":
        fields: Any = dict(document) | {"program": Program(**document["program"])}
        guards, shape_guards = fields.pop(STORED_NAMES["guards"]), fields.pop(STORED_NAMES["shape_guards"])
        return cls(Guards(**guards), ShapeGuards(**shape_guards), **fields)


class TwinRun:
    """One run of a block's twin, on fake tensors for a trace or on real ones for a check."""

    def __init__(
        self, block: Block, call: Call, options: HostOptions, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> None:
        self.call_out = CallOut()
        self.twin = Twin(block, weights, self.call_out)
        self.options = options.traced(seal(options.view(block.module, call.options), "an option"), self.call_out)
        self.copies: list[Any] = []
        self.args, self.kwargs = unflatten(call.spec, inputs, self.options, self.copies)

    def run(self, reader: Reader | None = None) -> Any:
        token, module = IS_IN_TWIN.set(True), self.twin.module
        try:
            if reader is None:
                return module.forward(*self.args, **self.kwargs)
            return reader.run(module, self.args, self.kwargs)
        finally:
            IS_IN_TWIN.reset(token)


def trace_call(block: Block, call: Call, host: Host, example: Shapes, free: FreeAxes) -> Trace | Refusal:
    """Trace the call as if its tensors had the example's sizes, of which those on the free axes may vary."""
    from .tracer import Tracer  # takes seconds to import, and a warm cache never needs it

    inputs = [(shape, tensor.dtype) for shape, tensor in zip(example, call.tensors, strict=True)]
    tracer = Tracer(inputs, [(weight.shape, weight.dtype) for weight in block.weights], call.device, free)
    twin_run = TwinRun(block, call, host.options, tracer.inputs, tracer.weights)
    reads = Reads(twin_run.twin.roots, twin_run.options, twin_run.copies)
    try:
        return _trace(tracer, twin_run, reads, host, example)
    except NeedsPython as needed:
        reason = needed.reason
    except Untraceable as error:
        reason = str(error)
    except Exception as error:
        if host.user.must_propagate(error) or is_out_of_memory(error):
            raise
        reason = f"tracing it failed ({summary(error)})"
        if type(error).__name__ in _ON_VALUES:
            reason = "what it does depends on the values in a tensor, which only its Python can see"
    return Refusal(reads.guards(), reason)


def _trace(tracer: "Tracer", twin_run: TwinRun, reads: Reads, host: Host, example: Shapes) -> Trace:
    def size(number: Any) -> Spec:
        return ("size", tracer.symbols.expr(number))

    def arguments() -> Spec:
        given = (twin_run.args, twin_run.kwargs)
        return flatten(given, list(tracer.inputs), lambda n: ("int", id(n)), DEPTH, twin_run.options)

    before = arguments()
    with tracer.recording():
        output = twin_run.run(Reader(reads, host))
    if arguments() != before:
        raise Untraceable("it changes a list, dictionary or object that it is given")

    tensors, written = list(tracer.inputs), list[Tensor]()
    writes = {name: twin_run.options[name] for name in reads.written}
    reads.use(reads.within([output, writes]))
    result, option_writes = flatten(output, tensors, size), flatten(writes, written, size)
    if written or not is_complete(option_writes) or not is_complete(result):
        raise Untraceable("it returns or stores something that a graph can't produce")
    outputs = tensors[len(tracer.inputs) :]
    program, views = tracer.program(outputs), tracer.views(outputs)
    sizes, call_outs = [list(shape) for shape in example], twin_run.call_out.entries
    return Trace(reads.guards(), tracer.symbols.shape_guards(), program, sizes, result, option_writes, call_outs, views)
