"""Which part of a step becomes a CUDA graph: the whole model where nothing foreign runs in it, else each block."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..blocks.arguments import Call, is_complete, unflatten
from ..blocks.block import Block
from ..blocks.host import Host
from ..blocks.values import describe_data, seal
from ..blocks.watch import Watch
from ..cudagraphs.graphs import Graphs, Work
from ..devices import device_for
from ..support.errors import MALFORMED, NoGraph, summary
from ..tracing.guards import Guards
from ..tracing.step import read_step, real_roots
from .outcomes import Compiled
from .plan import Plan
from .sites import Decision
from .status import STATUS
from .tally import Tally
from .verifier import Compared, Verifier

_TOO_LONG = "the blocks run so long that graphs would gain nothing"


class _ObservedStep(NamedTuple):
    """What an ordinary call of the whole model was seen to run."""

    plans: list[Plan]
    #: The tokens or pixels of each plan's call.
    positions: list[int]
    key: Hashable
    #: On all that the blocks' traces read.
    watches: list[Watch]


class Replays:
    """Lasts for one run. Each kind of call first runs without a graph, which builds and compares its blocks."""

    def __init__(self, model: nn.Module, host: Host, graphs: Graphs, tally: Tally, verifier: Verifier) -> None:
        self._model, self._host, self._graphs, self._tally, self._verifier = model, host, graphs, tally, verifier
        self._reading: Block | None = None
        self._readings = 0
        self._steps: dict[Hashable, _ObservedStep | str] = {}
        self._watches: dict[Hashable, tuple[Guards | None, Watch | None]] = {}
        self._seen: list[Decision] | None = None
        #: For each kind of block call that has been timed, whether it ran too long for a graph each time.
        self._timings: dict[Hashable, list[bool]] = {}
        self._seen_long: list[bool] = []
        self._used: weakref.WeakSet[Plan] = weakref.WeakSet()
        #: True while the model runs only to be captured, when its block calls don't count.
        self.is_capturing = False
        #: "model" or "blocks", once a graph has been replayed.
        self.level: str | None = None
        graphs.new_run()

    def let_go(self) -> None:
        self._reading, self._steps, self._watches = None, {}, {}

    def observe(self, decision: Decision) -> None:
        if self._seen is not None:
            self._seen.append(decision)

    def block(self, label: str, plan: Plan, call: Call, compared: Compared | None) -> Any:
        """Run one block's call, unless a comparison has just done so."""
        if self.is_capturing or not device_for(call.device).graph_driver:
            return plan(call) if compared is None else plan.finish(call, compared.outputs)
        key = (plan.identity, call.signature)
        were_long = self._timings.setdefault(key, [])
        is_ordinary = self._seen is not None or plan not in self._used
        self._used.add(plan)
        # A package's first call also loads its kernels, so one long call proves nothing.
        is_timed = all(were_long) and len(were_long) < 2 and not plan.unreplayable
        if is_ordinary or is_timed or compared is not None:
            if is_timed:
                compared = self._timed(plan, call, compared, were_long)
            result = plan(call) if compared is None else plan.finish(call, compared.outputs)
            if self._seen is not None:
                self._seen_long.append(all(were_long))
            return result

        def function(tensors: list[Tensor], is_warm_up: bool) -> Any:
            with ExitStack() as stack:
                return list(plan.execute(tensors, plan.weights(stack), plan.answer(tensors, call.options))), None

        try:
            if plan.unreplayable or all(were_long):
                raise NoGraph(plan.unreplayable or _TOO_LONG)
            kernels = self._host.options.chosen_kernels(call.options) if plan.trace.call_outs else None
            outputs = self._run(label, call, self._work(function, (key, kernels), plan.block, [plan]))
        except NoGraph as refusal:
            STATUS.note(f"Some blocks run without a CUDA graph, because {refusal}.")
            return plan(call)
        self.level = self.level or "blocks"
        return plan.finish(call, outputs)

    def model(self, call: Call, plain: Callable[[], Any]) -> Any:
        if not device_for(call.device).graph_driver:
            return plain()
        try:
            options = self._host.options.replayable(call.options)
            if options is None:
                raise NoGraph("a patch or wrapper runs inside the model")
            if not is_complete(call.spec) or any(tensor.device != call.device for tensor in call.tensors):
                raise NoGraph("the model is given an object of its own, or a tensor that is not on the card")
            reading = self._read(call)
            kind = (call.signature, describe_data(options), self._host.unknown_originals())
            if isinstance(step := self._steps.get(kind), str):
                raise NoGraph(step)
            # A replay runs no Python, so a step with a call to compare is an ordinary one.
            may_replay = step is not None and not self._verifier.is_due_within(len(step.plans))
            if step is not None and may_replay and all(watch.unchanged() for watch in step.watches):
                return self._replay(kind, step, reading, call, options)
        except NoGraph as refusal:
            STATUS.note(f"CUDA graphs cover single blocks at most, not the whole step, because {refusal}.")
        else:
            return self._observe_step(kind, reading, plain)
        return plain()

    def _timed(self, plan: Plan, call: Call, compared: Compared | None, were_long: list[bool]) -> Compared:
        device = device_for(call.device)
        if compared is None or compared.seconds is None:
            with ExitStack() as stack:
                weights, answer = plan.weights(stack), plan.answer(call.tensors, call.options)
                compared = Compared(*device.timed(lambda: plan.execute(call.tensors, weights, answer)))
        were_long.append(compared.seconds > device.graph_driver.longest_block_seconds)
        return compared

    def _read(self, call: Call) -> Block:
        if self._readings > 3:
            raise NoGraph("the model changes from call to call")
        if self._reading is None or not self._reading.unchanged():
            try:
                self._reading = Block(self._model, self._host.weights, call.dtype, call.device)
            except MALFORMED as error:
                raise NoGraph(f"the model could not be read ({summary(error)})") from error
            self._readings += 1
            self._steps.clear()
            self._watches.clear()
        if self._reading.obstacle or self._reading.calls_out:
            raise NoGraph(self._reading.obstacle or "a layer has code of its own")
        return self._reading

    def _observe_step(self, kind: Hashable, reading: Block, plain: Callable[[], Any]) -> Any:
        seen = self._seen = []
        self._seen_long = []
        try:
            result = plain()
        finally:
            self._seen = None
        outcomes, watches = [each.outcome for each in seen], [each.match.watch for each in seen if each.match]
        plans = [each.plan for each in outcomes if isinstance(each, Compiled) and not each.plan.unreplayable]
        key = (kind, reading.key, *[plan.identity for plan in plans])
        if not len(plans) == len(seen) > 0:
            self._steps[kind] = "some blocks are not compiled whole"
        elif 2 * sum(self._seen_long) > len(plans):
            self._steps[kind] = _TOO_LONG
        else:
            self._steps[kind] = _ObservedStep(plans, [each.positions for each in seen], key, watches)
        return result

    def _replay(self, kind: Hashable, step: _ObservedStep, reading: Block, call: Call, options: dict[str, Any]) -> Any:
        def function(tensors: list[Tensor], is_warm_up: bool) -> tuple[Any, Guards | None]:
            args, kwargs = unflatten(call.spec, tensors, seal(options, "an option"))
            if is_warm_up:
                return read_step(reading, self._host, args, kwargs)
            return type(self._model).forward(self._model, *args, **kwargs), None

        def hold(guards: Guards) -> bool:
            """Graphs outlast the run, and so keep guards and not a watch, which would hold the model."""
            known, watch = self._watches.get(kind, (None, None))
            if known is not guards or watch is None or not watch.unchanged():
                self._watches[kind] = guards, (watch := guards.watch(real_roots(reading), {}))
            return watch is not None

        key = (step.key, self._host.options.chosen_kernels(call.options))
        work = replace(self._work(function, key, reading, step.plans), hold=hold)
        self._host.user.poll()
        self.is_capturing = True
        try:
            result = self._run("", call, work)
        except NoGraph as refusal:
            self._steps[kind] = str(refusal)
            raise
        finally:
            self.is_capturing = False
        self.level = "model"
        self._readings = 0
        self._verifier.count(len(step.plans))
        for plan, positions in zip(step.plans, step.positions, strict=True):
            self._tally.count(Compiled(plan), positions, plan.block.traced_size)
        return result

    def _work(self, function: Any, key: Hashable, reading: Block, plans: list[Plan]) -> Work:
        def pin(stack: ExitStack) -> Hashable | None:
            addresses = reading.pin_weights(stack)
            return None if addresses is None else (addresses, *[plan.derived_addresses for plan in plans])

        return Work(function, key, pin, self._host.user.must_propagate)

    def _run(self, label: str, call: Call, work: Work) -> Any:
        result, is_new = self._graphs.run(label, work, call.tensors, self._host.memory)
        STATUS.count("captures", int(is_new))
        STATUS.count("replays")
        return result
