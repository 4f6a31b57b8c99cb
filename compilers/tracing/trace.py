"""A traced call: its program, and every condition under which the program may stand for the block.

Stage: setting up, and then putting together what the other stages found. Fed by `runtime/catalogue.py`, which calls
`trace_call` where no stored trace holds.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..blocks.arguments import DEPTH, Call, Spec, flatten, is_complete, unflatten
from ..blocks.block import Block
from ..blocks.callouts import CallOut, CallOutSite
from ..blocks.host import Host
from ..blocks.routing import IS_IN_TWIN
from ..blocks.values import NeedsPython, seal
from ..ir.program import Program, View
from ..ir.sizes import Expr, FreeAxes, ShapeGuards, Shapes, evaluate
from ..passes.onednn import for_any_width
from ..support.digests import STORED_NAMES, as_document, digest
from ..support.errors import MALFORMED, Untraceable, is_out_of_memory, summary
from ..support.pace import Pace
from ..support.reasons import Code, Reason
from .guards import Guards
from .python_monitor import PythonMonitor
from .read_log import ReadLog
from .twin import Twin

if TYPE_CHECKING:
    from .tracer import Tracer

#: Raise this when stored traces may lack a condition. They are then made again, and find their packages.
REVISION = 1
#: The names of the errors that torch raises where code needs the elements of a fake tensor.
_ON_VALUES = ("GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException")


@dataclass(frozen=True)
class Refusal:
    """A call that could not be traced: why, and the guards under which it would fail again."""

    guards: Guards
    reason: Reason


@dataclass(frozen=True)
class Trace:
    """A program, the conditions for using it, and how to rebuild the block's result from its outputs."""

    guards: Guards
    shape_guards: ShapeGuards
    program: Program
    example: list[list[int]]
    #: The block's result, over the call's tensors followed by the program's outputs.
    result: Spec
    #: Entries that the block sets in the host's options.
    option_writes: Spec
    call_outs: list[CallOutSite]
    #: The outputs that are views of other tensors. See `Tracer.views`.
    views: list[View]
    #: The entries that it sets after its last call-out. A patch may have changed the others since.
    last_option_writes: Spec = ("dict",)
    #: The conditions on sizes that the block's own Python tested. Unlike a shape guard, none is ever forgiven.
    branches: list[Expr] = field(default_factory=list)
    #: The inputs and weights that must be contiguous, as they were in the trace, for the block to do the same.
    contiguous: list[int] = field(default_factory=list)
    reads_strides: bool = False
    revision: int = 0

    @property
    def has_patches(self) -> bool:
        """Whether the program calls out to a patch."""
        return any(site.kind == "patch" for site in self.call_outs)

    def takes_same_branches(self, shapes: Shapes) -> bool:
        """Say whether each test of sizes goes the same way for these shapes as it did in the trace.

        False too if a test can't be evaluated.
        """
        try:
            return all(evaluate(branch, shapes) for branch in self.branches)
        except (ArithmeticError, *MALFORMED):
            return False

    def suits_layouts(self, tensors: Sequence[Tensor | None]) -> bool:
        """Say whether each tensor that must be contiguous is.

        `tensors` are the inputs and the weights, with None for one that is made for each call.
        """
        return all(tensor is None or tensor.is_contiguous() for tensor in map(tensors.__getitem__, self.contiguous))

    @functools.cached_property
    def digest(self) -> str:
        """A hash that tells apart traces that behave differently, whatever led to them.

        The guards and the example's sizes have no part in it.
        """
        return digest(as_document(replace(self, guards=Guards([], []), example=[])))

    @functools.cached_property
    def shared_program(self) -> Program:
        """The program with its widths left free where they can be, so that blocks of all widths share a package."""
        return for_any_width(self.program)

    @classmethod
    def read(cls, document: dict[str, Any]) -> "Trace":
        """Return the trace that a stored JSON document describes."""
        fields: Any = dict(document) | {"program": Program(**document["program"])}
        guards = fields.pop("guards")
        shape_guards = fields.pop(STORED_NAMES["shape_guards"])
        fields["call_outs"] = [CallOutSite(*site) for site in fields["call_outs"]]
        fields["views"] = list(map(View.read, fields["views"]))
        return cls(Guards(**guards), ShapeGuards(**shape_guards), **fields)


class TwinRun:
    """One run of a block's twin on fake tensors."""

    def __init__(
        self,
        block: Block,
        call: Call,
        options: dict[str, Any],
        host: Host,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
    ) -> None:
        self.call_out = CallOut()
        self.twin = Twin(block, weights, self.call_out)
        view = seal(options, "an option")
        self.options = self.call_out.options = host.options.traced(view, self.call_out)
        self.copies: list[Any] = []
        self.args, self.kwargs = unflatten(call.spec, inputs, self.options, self.copies)

    def run(self, reader: PythonMonitor) -> Any:
        """Run the twin under the monitor, and return its result."""
        token = IS_IN_TWIN.set(True)
        try:
            return reader.run(self.twin.module, self.args, self.kwargs)
        finally:
            IS_IN_TWIN.reset(token)


def trace_call(
    block: Block, call: Call, options: dict[str, Any], host: Host, example: Shapes, free: FreeAxes, pace: Pace
) -> Trace | Refusal:
    """Trace the call as if its tensors had the example's sizes, of which those on the free axes may vary.

    `options` are the host's view of the call's. Return a Refusal if tracing fails. Only a shortage of memory, and
    errors that the host must see, are raised from the twin's run.
    """
    from .tracer import Tracer  # takes seconds to import, and a warm cache never needs it

    inputs = [(shape, tensor.dtype) for shape, tensor in zip(example, call.tensors, strict=True)]
    tracer = Tracer(inputs, [(weight.shape, weight.dtype) for weight in block.weights], call.device, free, pace)
    twin_run = TwinRun(block, call, options, host, tracer.inputs, tracer.weights)
    reads = ReadLog(twin_run.twin.roots, twin_run.options, twin_run.copies, is_symbolic=any(free))
    pace.checkpoint()  # setting up can take seconds, and the block's own code must not run beside a job
    try:
        return _trace(tracer, twin_run, reads, host, example)
    except (NeedsPython, Untraceable) as refusal:
        reason = refusal.reason
    except Exception as error:
        if host.user.must_propagate(error) or is_out_of_memory(error):
            raise
        reason = Reason(Code.TRACE_FAILED, f"tracing it failed ({summary(error)})")
        if type(error).__name__ in _ON_VALUES:
            details = "what it does depends on the values in a tensor, which only its Python can see"
            reason = Reason(Code.NEEDS_PYTHON, details)
    return Refusal(reads.guards(), reason)


def _trace(tracer: "Tracer", twin_run: TwinRun, reads: ReadLog, host: Host, example: Shapes) -> Trace:
    """Run the twin, and put together its trace. Raise NeedsPython or Untraceable if no program can stand for it."""

    def size(number: Any) -> Spec:
        return ("size", tracer.symbols.expr(number))

    def arguments() -> Spec:
        given = (twin_run.args, twin_run.kwargs)
        return flatten(given, list(tracer.inputs), lambda n: ("int", id(n)), DEPTH, twin_run.options)

    def new_option_writes() -> Spec:
        names = reads.newly_written
        reads.newly_written = {}
        return option_writes(names)

    def option_writes(names: Iterable[Any]) -> Spec:
        """Return the spec of these options as they are now. Raise Untraceable unless they are plain data.

        Tensors don't count as plain data.
        """
        writes = {name: twin_run.options[name] for name in names}
        tensors: list[Tensor] = []
        reads.use(reads.within([writes]))
        spec = flatten(writes, tensors, size)
        if not is_complete(spec) or tensors:
            raise Untraceable("it stores something that a graph can't produce")
        return spec

    before = arguments()
    call_out = twin_run.call_out
    call_out.option_writes = new_option_writes
    try:
        with tracer.recording():
            output = twin_run.run(PythonMonitor(reads, host, lambda: call_out.has_called_a_patch))
    finally:
        # A cycle would keep the model alive.
        call_out.option_writes = tuple
        call_out.options = {}
    if arguments() != before:
        raise Untraceable("it changes a list, dictionary or object that it is given")

    tensors = list(tracer.inputs)
    seen = reads.tensor_uses
    reads.use(reads.within([output]))
    result = flatten(output, tensors, size)
    if not is_complete(result):
        raise Untraceable("it returns something that a graph can't produce")
    returned: list[Tensor] = []  # unlike `outputs`, these include any input that is returned as it is
    flatten(output, returned, size)
    outputs = tensors[len(tracer.inputs) :]
    program = tracer.program(outputs)
    program = replace(program, kept=sorted({step.op for step in program.steps} & {*host.unknown_originals()}))
    reads_strides = seen.reads_strides or any(step.op.startswith("aten.as_strided") for step in program.steps)
    contiguous = tracer.aliases.layout_dependent(returned, seen.made_contiguous, program.written)
    return Trace(
        guards=reads.guards(),
        shape_guards=tracer.symbols.shape_guards(),
        program=program,
        example=[list(shape) for shape in example],
        result=result,
        option_writes=option_writes(reads.written),
        last_option_writes=new_option_writes(),
        call_outs=call_out.sites,
        views=tracer.views(outputs),
        branches=tracer.conditions(seen.branches),
        contiguous=list(range(len(program.inputs))) if reads_strides else contiguous,
        reads_strides=reads_strides,
        revision=REVISION,
    )
