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
from ..building.packages import Package
from ..hub.spaces.foreign import ForeignPackage
from ..ir.program import CHANNELS_LAST
from ..ir.sizes import Shapes, evaluate
from ..support.errors import is_out_of_memory
from ..tracing.trace import Trace
from .derived import DerivedWeights, WeightSample

AnyPackage = Package | ForeignPackage
_ALWAYS_VIEWS = ("aten.slice.", "aten.select.", "aten.narrow.", "aten.split.", "aten.split_with_sizes.", "aten.chunk.")


class Plan:
    def __init__(
        self, block: Block, trace: Trace, package: AnyPackage, shapes: Shapes, host: Host, derived: DerivedWeights
    ) -> None:
        self.block, self.trace, self.package, self.shapes = block, trace, package, shapes
        self._host, self._derived = host, derived
        first = trace.program.first_weight
        for_weights = [recipe for recipe in package.recipes if recipe.input >= first]
        self._recipes = {r.input - first: (r, [evaluate(size, shapes) for size in r.size]) for r in for_weights}
        turned = {recipe.input for recipe in package.recipes if recipe.input < first}
        self._layouts = [
            CHANNELS_LAST[len(s)] if i in turned else torch.contiguous_format for i, s in enumerate(shapes)
        ]
        self._gives_channels_last = bool(turned)
        #: A GPU's weights get no lasting copies, since memory is what a card is shortest of.
        self._packed = {index: entry for index, entry in self._recipes.items() if entry[0].geometry}
        self._prepared: dict[int, Tensor | None] = {}
        self._generation = -1
        self._ready: list[Tensor] | None = None
        self._derived_addresses: tuple[int, ...] = ()
        self._sample = WeightSample([])
        self.is_foreign = isinstance(package, ForeignPackage)
        #: The call-outs that can run twice, and that keep none of their tensors.
        self.pure_slots = {slot for slot, (kind, *_) in enumerate(trace.call_outs) if kind == "kernel"}
        #: Why no CUDA graph can hold this block, if none can.
        self.unreplayable = "packages made with `spaces` bind their weights at each call" if self.is_foreign else None
        if not all(host.options.may_capture(name) for _, name, _ in trace.call_outs):
            self.unreplayable = "the chosen attention kernel is not known to be safe in one"
        if any(kind != "kernel" for kind, *_ in trace.call_outs):
            self.unreplayable = "a patch, or a layer with code of its own, runs inside blocks"
        #: The seconds that one call saves, where the check has timed one of about this size.
        self.saving: float | None = None
        self.identity = (package.name, trace.digest)
        #: The outputs that a check has just got for the call at hand, which then need not run again.
        self.checked: Sequence[Tensor] | None = None

    def __call__(self, call: Call) -> Any:
        self.write_options(call)
        if (checked := self.checked) is not None:
            self.checked = None
            return self.finish(call, checked)
        self._prepare()
        if self._ready is not None:  # the usual case
            return self.finish(call, self.execute(call.tensors, self._ready, self.answer(call)))
        with ExitStack() as stack:
            outputs = self.execute(call.tensors, self.weights(stack), self.answer(call))
        return self.finish(call, outputs)

    @property
    def is_fully_tuned(self) -> bool:
        self._prepare()
        return all(tensor is not None for tensor in self._prepared.values())

    @property
    def derived_addresses(self) -> tuple[int, ...]:
        """Tell apart the derived weights that a call would read now from any others."""
        self._prepare()
        return self._derived_addresses

    def hazard(self, call: Call) -> str | None:
        """A package takes its inputs as separate and contiguous. Say how that would show in this call, if it would."""
        tensors = call.tensors
        for index in self.trace.program.written:
            if any(_may_overlap(tensors[index], other) for i, other in enumerate(tensors) if i != index):
                return "it writes into an input that shares its memory with another"
        for _, source, steps in self.trace.views:
            depends_on_strides = any(not name.startswith(_ALWAYS_VIEWS) for name, *_ in steps)
            if depends_on_strides and source < len(tensors) and not tensors[source].is_contiguous():
                return "it may return a view of an input that is not contiguous"
        return None

    def answer(self, call: Call) -> Answer:
        entries, shielded = self.trace.call_outs, set[int]()
        has_patches = len(self.pure_slots) < len(entries)
        if has_patches and isinstance(self.package, Package) and self.package.backend.reuses_buffers:
            kinds = ("layer",) if self._host.options.overrides_are_pure(call.options) else ("layer", "patch")
            shielded = {slot for slot, (kind, *_) in enumerate(entries) if kind in kinds}
        return live_answer(entries, self.block.module, call.options, shielded)

    def write_options(self, call: Call) -> None:
        if len(self.trace.option_writes) > 1:
            call.options.update(unflatten(self.trace.option_writes, call.tensors))

    def weights(self, stack: ExitStack) -> list[Tensor]:
        """Return the block's current weights in the forms that the package takes."""
        self._prepare()
        if self._ready is not None:
            return self._ready
        sources = self.block.current_weights(stack)
        weights = [self._form(index, source) for index, source in enumerate(sources)]
        is_lasting = all(form is sources[i] or form is self._prepared.get(i) for i, form in enumerate(weights))
        if self.block.is_resident and is_lasting and len(self._packed) == len(self._recipes):
            self._ready = weights
        return weights

    def execute(self, tensors: Sequence[Tensor], weights: list[Tensor], answer: Answer) -> Sequence[Tensor]:
        """Run the package, and leave the tensors as they are."""
        wanted = zip(tensors, self.shapes, self._layouts, strict=True)
        inputs = [_dense(t if t.shape == shape else t.expand(shape), layout) for t, shape, layout in wanted]
        if self.trace.call_outs:
            return answering(answer, lambda: self._run(inputs + weights))  # type: ignore[no-any-return]
        return self._run(inputs + weights)

    def finish(self, call: Call, outputs: Sequence[Tensor]) -> Any:
        """Write into the inputs that the block writes into, and build its result."""
        program, blocks, module = self.trace.program, self._host.blocks, self.block.module
        if self._gives_channels_last and (blocks.is_watched(module) or not blocks.keeps_layout(module)):
            outputs = [output.contiguous() for output in outputs]
        tensors = [*call.tensors, *outputs[: len(program.outputs)]]
        for place, source, steps in self.trace.views:
            viewed = tensors[source] if source < len(tensors) else self.block.weights[source - len(tensors)].resident
            if viewed is not None:
                tensors[place] = program.view(viewed, steps, self.shapes)
        for index, value in zip(program.written, outputs[len(program.outputs) :], strict=True):
            call.tensors[index].copy_(value)  # last, since a failure would run the block again
        return unflatten(self.trace.result, tensors)

    def _run(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        try:
            return self.package.run(inputs)
        except RuntimeError as error:
            if type(error) is RuntimeError and is_out_of_memory(error):  # hosts know it only by its own type
                raise torch.OutOfMemoryError(str(error)) from error
            raise

    def _prepare(self) -> None:
        if self._generation == self._derived.generation and not self._sample.is_same():
            self._derived.verify_again(mid_run=True)
        if self._generation != self._derived.generation:
            generation = self._derived.generation
            self._sample = WeightSample([self.block.weights[index].resident for index in self._packed])
            self._generation, self._ready, self._prepared = -1, None, {}
            for index, (recipe, size) in self._packed.items():
                self._prepared[index] = self._derived.get(self.block.weights[index], recipe, size, self._host.memory)
            self._derived_addresses = tuple(map(_address, self._prepared.values()))
            self._generation = generation  # only now, as making a copy may run out of memory

    def _form(self, index: int, source: Tensor) -> Tensor:
        if index not in self._recipes:
            return _dense(source)
        recipe = self._recipes[index][0]
        if index not in self._packed and not recipe.takes_as_it_is(source):
            source = self._host.weights.channels_last(self.block, self.block.weights[index], source)
        prepared = self._prepared.get(index)
        return recipe.stand_in(source) if prepared is None else prepared


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    def end(t: Tensor) -> int:
        last = sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr() + t.element_size() * (last + 1)

    is_shared = a.untyped_storage() is b.untyped_storage() and a.numel() > 0 < b.numel()
    return is_shared and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    return int(torch.ops.mkldnn.data_ptr(tensor) if tensor.is_mkldnn else tensor.data_ptr())


def _dense(tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Native code assumes inputs without gaps, and GPU kernels also assume 16-byte alignment."""
    if tensor.is_contiguous(memory_format=layout) and (tensor.is_cpu or tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.clone(memory_format=layout)
