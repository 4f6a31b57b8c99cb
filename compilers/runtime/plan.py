"""How one block runs compiled for one kind of call."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..blocks.arguments import Call, unflatten
from ..blocks.block import Block
from ..blocks.callouts import Answer, answering, live_answer
from ..blocks.host import Host
from ..blocks.values import qualified_name
from ..building.packages import Package
from ..hub.spaces.foreign import ForeignPackage
from ..ir.program import CHANNELS_LAST
from ..ir.sizes import Shapes
from ..support.digests import digest
from ..support.errors import is_out_of_memory
from ..support.strides import dense, may_overlap
from ..tracing.trace import Trace
from .plan_weights import plan_weights
from .prepacking import PrepackedWeightCache

AnyPackage = Package | ForeignPackage


class InputsOverwritten(Exception):
    """A compiled call failed when it may have written into its inputs, so the eager block can't take over.

    The call's own error is the `__cause__`.
    """


class Plan:
    """A block, its trace and a package, put together so that they can be called for one kind of call."""

    def __init__(
        self,
        block: Block,
        trace: Trace,
        package: AnyPackage,
        shapes: Shapes,
        broken_assumptions: tuple[int, ...],
        host: Host,
        prepacked_cache: PrepackedWeightCache,
        may_write_in_place: bool,
    ) -> None:
        self.block = block
        self.trace = trace
        self.package = package
        self.shapes = shapes
        self.broken_assumptions = broken_assumptions
        self._host = host
        first_weight = trace.program.first_weight
        recipes = {recipe.input - first_weight: recipe for recipe in package.recipes if recipe.input >= first_weight}
        self.weights = plan_weights(block, recipes, host, shapes, prepacked_cache)
        channels_last_inputs = {recipe.input for recipe in package.recipes if recipe.input < first_weight}
        self._layouts = [
            CHANNELS_LAST[len(shape)] if index in channels_last_inputs else torch.contiguous_format
            for index, shape in enumerate(shapes)
        ]
        self._gives_channels_last = bool(channels_last_inputs)
        #: The outputs that the package leaves in another tensor's memory, once it has run.
        self._aliased_outputs: list[int] | None = None
        self.is_foreign = isinstance(package, ForeignPackage)
        self.has_patches = trace.has_patches
        #: The slot of the first call-out to a kernel or a patch.
        self.first_attention = next(
            (slot for slot, site in enumerate(trace.call_outs) if site.kind in ("kernel", "patch")), None
        )
        #: Why no CUDA graph can hold this block, if none can.
        self.uncapturable_reason = (
            "packages made with `spaces` bind their weights at each call" if self.is_foreign else None
        )
        if not all(host.options.may_capture(site.kernel) for site in trace.call_outs):
            self.uncapturable_reason = "the chosen attention kernel is not known to be safe in one"
        if any(site.kind != "kernel" for site in trace.call_outs):
            self.uncapturable_reason = "a patch, or a layer with code of its own, runs inside blocks"
        self.identity = (package.name, trace.digest)
        classes = sorted(map(qualified_name, {type(part.module) for part in block.parts}))
        dtypes = sorted({dtype for dtype, _ in trace.program.inputs})
        #: Blocks are of one kind if the same classes run the same operators in the same way, whatever their widths.
        self.kind = digest([classes, trace.program.operators_digest, dtypes, package.backend_name, block.is_resident])
        self._has_run = False
        self._package_writes = isinstance(package, Package) and package.writes_in_place
        #: A call that fails after writing can't be repeated, so only one that calls no foreign Python writes in place.
        self._may_write = may_write_in_place and all(site.kind in ("kernel", "weight") for site in trace.call_outs)

    def __call__(self, call: Call) -> Any:
        """Run a live call, and return the block's result. Raise InputsOverwritten if it fails while running in place.

        The first works on copies, and so shows that the package runs at these sizes. Like the eager block, it writes
        into the call's inputs and options.
        """
        in_place = self._package_writes and self._may_write and self._has_run
        with ExitStack() as stack:
            weights = self.weights.current(stack)
            answer = self.answer(call.tensors, call.options)
            try:
                result = self.finish(call, self.execute(call.tensors, weights, answer, None, in_place))
            except Exception as error:
                if in_place:
                    raise InputsOverwritten from error
                raise
        self._has_run = True
        return result

    @property
    def has_attention_built_in(self) -> bool:
        """Say whether a compiler has picked one of torch's attention kernels for good."""
        is_native = not isinstance(self.package, Package) or self.package.backend.has_fixed_kernels
        return is_native and any("scaled_dot_product" in step.op for step in self.trace.program.steps)

    def accepts(self, shapes: Shapes) -> bool:
        """Say whether the trace and the package hold for other sizes as far as they do for the plan's own."""
        weight_shapes = [weight.shape for weight in self.block.weights]
        own = [*self.shapes, *weight_shapes]
        others = [*shapes, *weight_shapes]
        guards = (self.trace.shape_guards, self.package.shape_guards)
        is_alike = all(each.broken_assumptions(others) == each.broken_assumptions(own) for each in guards)
        return is_alike and self.trace.takes_same_branches(shapes)

    def aliasing_hazard(self, call: Call) -> str | None:
        """Return why memory that its inputs share would make this call wrong, or None if it would not.

        A package takes its inputs as separate.
        """
        tensors = call.tensors
        for index in self.trace.program.written:
            if any(may_overlap(tensors[index], other) for i, other in enumerate(tensors) if i != index):
                return "it writes into an input that shares its memory with another"
        return None

    def answer(self, tensors: Sequence[Tensor], options: dict[str, Any]) -> Answer:
        """Return what answers the call-outs of a call with these tensors and options."""
        copies_for_patches = isinstance(self.package, Package) and self.package.reuses_buffers
        return live_answer(self.trace.call_outs, self.block.module, tensors, options, copies_for_patches)

    def execute(
        self,
        tensors: Sequence[Tensor],
        weights: list[Tensor],
        answer: Answer,
        shapes: Shapes | None = None,
        in_place: bool = False,
    ) -> Sequence[Tensor]:
        """Run the package. Return its outputs, each with memory of its own, and the written inputs' new values.

        The tensors stay as they are, unless it runs `in_place`. They are expanded to `shapes`, by default the plan's
        own. Outputs that the block itself returns as views may share memory.
        """
        program = self.trace.program
        wanted = zip(tensors, shapes or self.shapes, self._layouts, strict=True)
        inputs = [dense(t if t.shape == shape else t.expand(shape), layout) for t, shape, layout in wanted] + weights
        if self._package_writes and not in_place:
            for index in program.written:
                if may_overlap(inputs[index], tensors[index]):
                    inputs[index] = inputs[index].clone()
        outputs = list(answering(answer, lambda: self._run(inputs)) if self.trace.call_outs else self._run(inputs))
        if self._package_writes:
            outputs[len(program.outputs) :] = [inputs[index] for index in program.written]
        if self._aliased_outputs is None:
            self._aliased_outputs = self._find_aliased(inputs, outputs)
        for index in self._aliased_outputs:
            outputs[index] = outputs[index].clone()
        return outputs

    def finish(self, call: Call, outputs: Sequence[Tensor]) -> Any:
        """Write into the options and inputs that the block writes into, and build its result.

        `outputs` are as `execute` returns them.
        """
        writes = self.trace.last_option_writes if self.has_patches else self.trace.option_writes
        if len(writes) > 1:  # the first item of a spec only names its type
            call.options.update(unflatten(writes, call.tensors))
        program, blocks, module = self.trace.program, self._host.blocks, self.block.module
        count = len(program.outputs)  # the written inputs' new values follow
        if self._gives_channels_last and (blocks.is_seen_by_patch(module) or not blocks.keeps_layout(module)):
            outputs = [*map(Tensor.contiguous, outputs[:count]), *outputs[count:]]
        tensors = [*call.tensors, *outputs[:count]]
        for place, source, steps in self.trace.views:
            viewed = tensors[source] if source < len(tensors) else self.block.weights[source - len(tensors)].resident
            if viewed is not None:
                tensors[place] = program.view(viewed, steps, self.shapes)
        for index, value in zip(program.written, outputs[count:], strict=True):
            if value is not call.tensors[index]:
                call.tensors[index].copy_(value)  # last, since a failure would run the block again
        return unflatten(self.trace.result, tensors)

    def _find_aliased(self, inputs: list[Tensor], outputs: list[Tensor]) -> list[int]:
        """Return the indices of outputs that wrongly share memory with an input or an earlier output.

        A compiler drops work that changes no value, such as `x * 1.0`, and computes equal results once. Outputs that
        the eager block also returns as views are left out.
        """
        program = self.trace.program
        views = {view.place for view in self.trace.views}
        own = [index for index in range(len(program.outputs)) if program.first_weight + index not in views]
        return [
            index
            for count, index in enumerate(own)
            if any(may_overlap(outputs[index], other) for other in [*inputs, *[outputs[i] for i in own[:count]]])
        ]

    def _run(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Call the package, and raise a shortage of memory as `torch.OutOfMemoryError`."""
        try:
            return self.package.run(inputs)
        except RuntimeError as error:
            if type(error) is RuntimeError and is_out_of_memory(error):  # hosts know it only by its own type
                raise torch.OutOfMemoryError(str(error)) from error
            raise
