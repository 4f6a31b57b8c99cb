"""A traced call: its program, and every condition under which the program may stand for the block."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..blocks.arguments import Call, Spec, flatten, is_complete, unflatten
from ..blocks.block import Block
from ..blocks.callouts import Slots
from ..blocks.host import Host
from ..blocks.routing import IS_REHEARSING
from ..blocks.values import ALL_NAMES, Touched, describe_data, seal
from ..ir.program import Program
from ..ir.sizes import Contract, FreeAxes, Shapes
from ..passes.tuning import for_any_width
from ..support.digests import digest
from ..support.errors import Untraceable, is_out_of_memory, summary
from ..support.status import STATUS
from .sources import Recorder, Sources
from .twin import Twin


@dataclass(frozen=True)
class Conditions:
    """What a trace depends on beyond its key and its sizes."""

    sources: Sources
    attributes: str
    options: str

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.sources.names)

    @classmethod
    def of(cls, sources: Sources, block: Block, call: Call, host: Host) -> "Conditions":
        names = frozenset(sources.names)
        options = describe_data(host.visible_options(block.module, call.options, names))
        return cls(sources, block.attribute_digest(names), options)

    def attributes_hold(self, block: Block) -> bool:
        return block.attribute_digest(self._names) == self.attributes

    def options_hold(self, block: Block, call: Call, host: Host) -> bool:
        return describe_data(host.visible_options(block.module, call.options, self._names)) == self.options


@dataclass(frozen=True)
class Refusal:
    """A call that could not be traced."""

    conditions: Conditions
    reason: str


@dataclass(frozen=True)
class Trace:
    conditions: Conditions
    contract: Contract
    program: Program
    example: list[list[int]]
    #: The block's result, over the call's tensors followed by the program's outputs.
    result: Spec
    #: Entries that the block sets in the host's options.
    option_writes: Spec
    call_outs: list[tuple[str, str, Spec]]

    @functools.cached_property
    def document(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.document)

    @functools.cached_property
    def shared_program(self) -> Program:
        return for_any_width(self.program)

    @classmethod
    def read(cls, document: dict[str, Any]) -> "Trace":
        fields, conditions = dict(document), dict(document["conditions"])
        conditions["sources"] = Sources(**conditions["sources"])
        fields["conditions"] = Conditions(**conditions)
        fields["contract"] = Contract(**document["contract"])
        fields["program"] = Program(**document["program"])
        return cls(**fields)


class Rehearsal:
    """One run of a block's twin, on fake tensors for a trace or on real ones for a check."""

    def __init__(
        self, block: Block, call: Call, host: Host, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> None:
        self.slots = Slots()
        self.twin = Twin(block, weights, self.slots)
        visible = host.visible_options(block.module, call.options, ALL_NAMES)
        self.options = host.traced_options(block.module, seal(visible, "an option"), self.slots)
        self._given = dict(self.options)
        self.args, self.kwargs = unflatten(call.spec, inputs, self.options)

    def run(self) -> Any:
        token = IS_REHEARSING.set(True)
        try:
            return self.twin.module.forward(*self.args, **self.kwargs)
        finally:
            IS_REHEARSING.reset(token)

    def option_writes(self) -> dict[str, Any]:
        given = self._given
        return {name: value for name, value in self.options.items() if name not in given or given[name] is not value}


def trace_call(block: Block, call: Call, host: Host, example: Shapes, free: FreeAxes) -> Trace | Refusal:
    """Trace the call as if its tensors had the example's sizes, of which those on the free axes may vary."""
    recorder = Recorder(lambda filename: host.may_trace(filename, block.classes))
    try:
        with STATUS.timing("export"):
            return _trace(block, call, host, example, free, recorder)
    except Touched as touched:
        reason = f"it uses {touched}, which must run as Python"
    except Untraceable as error:
        reason = str(error)
    except Exception as error:
        if host.must_see(error) or is_out_of_memory(error):
            raise
        reason = f"tracing it failed ({summary(error)})"
    return Refusal(Conditions.of(recorder.sources(), block, call, host), reason)


def _trace(block: Block, call: Call, host: Host, example: Shapes, free: FreeAxes, recorder: Recorder) -> Trace:
    from .capture import Capture  # takes seconds to import, and a warm cache never needs it

    inputs = [(shape, tensor.dtype) for shape, tensor in zip(example, call.tensors, strict=True)]
    capture = Capture(inputs, [(weight.shape, weight.dtype) for weight in block.weights], call.device, free)
    rehearsal = Rehearsal(block, call, host, capture.inputs, capture.weights)

    def size(number: Any) -> Spec:
        return ("size", capture.symbols.expr(number))

    def arguments() -> Spec:
        given = [*rehearsal.args, *rehearsal.kwargs.values()]
        return flatten([v for v in given if v is not rehearsal.options], list(capture.inputs), lambda n: ("int", id(n)))

    before = arguments()
    with capture.recording(), recorder.recording():
        output = rehearsal.run()
    if attribute := rehearsal.twin.changed_attribute():
        raise Untraceable(f"it keeps state between calls, in {attribute}")
    if arguments() != before:
        raise Untraceable("it changes a list or dictionary that it is given")

    tensors, written = list(capture.inputs), list[Tensor]()
    result = flatten(output, tensors, size)
    option_writes = flatten(rehearsal.option_writes(), written, size)
    if written or not is_complete(option_writes) or not is_complete(result):
        raise Untraceable("it returns or stores something that a graph can't produce")
    program = capture.program(tensors[len(inputs) :])
    conditions = Conditions.of(recorder.sources(), block, call, host)
    sizes = [list(shape) for shape in example]
    return Trace(conditions, capture.symbols.contract(), program, sizes, result, option_writes, rehearsal.slots.entries)
