"""A traced call: its program, and every condition under which the program may stand for the block."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..blocks.arguments import Call, Spec, flatten, is_complete, unflatten
from ..blocks.block import Block
from ..blocks.callouts import CallOut
from ..blocks.host import Host, HostOptions
from ..blocks.routing import IS_IN_TWIN
from ..blocks.values import ALL_NAMES, NeedsPython, describe_data, seal
from ..ir.program import Program
from ..ir.sizes import FreeAxes, ShapeGuards, Shapes
from ..passes.onednn import for_any_width
from ..support.digests import STORED_NAMES, as_document, digest
from ..support.errors import Untraceable, is_out_of_memory, summary
from .sources import Recorder, Sources
from .twin import Twin


@dataclass(frozen=True)
class Guards:
    """What a trace depends on beyond its key and its sizes."""

    sources: Sources
    attributes: str
    options: str

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.sources.names)

    @classmethod
    def of(cls, sources: Sources, block: Block, call: Call, options: HostOptions) -> "Guards":
        names = frozenset(sources.names)
        visible = describe_data(options.visible(block.module, call.options, names))
        return cls(sources, block.attribute_digest(names), visible)

    def attributes_hold(self, block: Block) -> bool:
        return block.attribute_digest(self._names) == self.attributes

    def options_hold(self, block: Block, call: Call, options: HostOptions) -> bool:
        return describe_data(options.visible(block.module, call.options, self._names)) == self.options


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

    @functools.cached_property
    def digest(self) -> str:
        return digest(as_document(self))

    @functools.cached_property
    def shared_program(self) -> Program:
        return for_any_width(self.program)

    @classmethod
    def read(cls, document: dict[str, Any]) -> "Trace":
        fields: Any = dict(document) | {"program": Program(**document["program"])}
        guards, shape_guards = fields.pop(STORED_NAMES["guards"]), fields.pop(STORED_NAMES["shape_guards"])
        guards = Guards(**guards | {"sources": Sources(**guards["sources"])})
        return cls(guards, ShapeGuards(**shape_guards), **fields)


class TwinRun:
    """One run of a block's twin, on fake tensors for a trace or on real ones for a check."""

    def __init__(
        self, block: Block, call: Call, options: HostOptions, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> None:
        self.call_out = CallOut()
        self.twin = Twin(block, weights, self.call_out)
        visible = options.visible(block.module, call.options, ALL_NAMES)
        self.options = options.traced(block.module, seal(visible, "an option"), self.call_out)
        self._given = dict(self.options)
        self.args, self.kwargs = unflatten(call.spec, inputs, self.options)

    def run(self) -> Any:
        token = IS_IN_TWIN.set(True)
        try:
            return self.twin.module.forward(*self.args, **self.kwargs)
        finally:
            IS_IN_TWIN.reset(token)

    def option_writes(self) -> dict[str, Any]:
        given = self._given
        return {name: value for name, value in self.options.items() if name not in given or given[name] is not value}


def trace_call(block: Block, call: Call, host: Host, example: Shapes, free: FreeAxes) -> Trace | Refusal:
    """Trace the call as if its tensors had the example's sizes, of which those on the free axes may vary."""
    recorder = Recorder(lambda filename: host.blocks.may_trace(filename, block.classes))
    try:
        return _trace(block, call, host, example, free, recorder)
    except NeedsPython as needed:
        reason = f"it uses {needed}, which must run as Python"
    except Untraceable as error:
        reason = str(error)
    except Exception as error:
        if host.user.must_propagate(error) or is_out_of_memory(error):
            raise
        reason = f"tracing it failed ({summary(error)})"
    return Refusal(Guards.of(recorder.sources(), block, call, host.options), reason)


def _trace(block: Block, call: Call, host: Host, example: Shapes, free: FreeAxes, recorder: Recorder) -> Trace:
    from .tracer import Tracer  # takes seconds to import, and a warm cache never needs it

    inputs = [(shape, tensor.dtype) for shape, tensor in zip(example, call.tensors, strict=True)]
    tracer = Tracer(inputs, [(weight.shape, weight.dtype) for weight in block.weights], call.device, free)
    twin_run = TwinRun(block, call, host.options, tracer.inputs, tracer.weights)

    def size(number: Any) -> Spec:
        return ("size", tracer.symbols.expr(number))

    def arguments() -> Spec:
        given = [*twin_run.args, *twin_run.kwargs.values()]
        return flatten([v for v in given if v is not twin_run.options], list(tracer.inputs), lambda n: ("int", id(n)))

    before = arguments()
    with tracer.recording(), recorder.recording():
        output = twin_run.run()
    if attribute := twin_run.twin.changed_attribute():
        raise Untraceable(f"it keeps state between calls, in {attribute}")
    if arguments() != before:
        raise Untraceable("it changes a list or dictionary that it is given")

    tensors, written = list(tracer.inputs), list[Tensor]()
    result = flatten(output, tensors, size)
    option_writes = flatten(twin_run.option_writes(), written, size)
    if written or not is_complete(option_writes) or not is_complete(result):
        raise Untraceable("it returns or stores something that a graph can't produce")
    program = tracer.program(tensors[len(inputs) :])
    guards = Guards.of(recorder.sources(), block, call, host.options)
    sizes = [list(shape) for shape in example]
    return Trace(
        guards, tracer.symbols.shape_guards(), program, sizes, result, option_writes, twin_run.call_out.entries
    )
