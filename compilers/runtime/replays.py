"""Which part of a step becomes a CUDA graph: the whole model where nothing foreign runs in it, else each block."""

import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..blocks.arguments import Call, is_complete, unflatten
from ..blocks.block import Block
from ..blocks.host import Host
from ..blocks.values import describe_data, seal
from ..blocks.watch import Watch
from ..cache.evidence import Evidence
from ..cudagraphs.graphs import Graphs, Work
from ..devices import device_for
from ..support.errors import MALFORMED, NoGraph, summary
from ..support.reasons import Code, Reason
from ..tracing.guards import Guards
from ..tracing.step import read_step, real_roots
from .outcomes import Compiled, Eager, Outcome
from .plan import Plan
from .referee import Referee
from .report import Report, Source
from .sites import Decision
from .verifier import Verifier

_TOO_LONG = "the blocks run so long that graphs would gain nothing"
_UNTIMED = "the blocks have not been timed yet"
#: A model that is read more often than this without a replay in between keeps changing, and gets no graph.
_MAX_READINGS = 3


class _SeenCall(NamedTuple):
    """One block call of an observed step."""

    outcome: Outcome
    decision: Decision

    @property
    def plan(self) -> Plan | None:
        """The block's plan, or None if it has none.

        One that was passed over as slower counts too. Its guards then stand for the eager block.
        """
        return self.outcome.plan if isinstance(self.outcome, Compiled | Eager) else None


class _ObservedStep(NamedTuple):
    """What an ordinary call of the whole model was seen to run."""

    calls: list[_SeenCall]
    #: The plans of those that ran compiled.
    plans: list[Plan]
    key: Hashable
    #: On all that the blocks' traces read.
    watches: list[Watch]


class Replays:
    """Runs one run's steps, or else its single blocks, as CUDA graphs where it can.

    Each kind of call first runs without a graph, which builds and compares its blocks.
    """

    def __init__(
        self,
        model: nn.Module,
        host: Host,
        graphs: Graphs,
        evidence: Evidence,
        report: Report,
        verifier: Verifier,
        referee: Referee,
    ) -> None:
        self._model = model
        self._host = host
        self._graphs = graphs
        self._evidence = evidence
        self._report = report
        self._verifier = verifier
        self._referee = referee
        self._reading: Block | None = None
        self._readings = 0
        #: For each kind of model call, what it ran, or why it can't be replayed.
        self._steps: dict[Hashable, _ObservedStep | str] = {}
        self._watches: dict[Hashable, tuple[Guards | None, Watch | None]] = {}
        #: The block calls of the step that is being observed. None outside such a step.
        self._seen: list[_SeenCall] | None = None
        self._used: weakref.WeakSet[Plan] = weakref.WeakSet()
        #: True while the model runs only to be captured or raced, when its block calls don't count.
        self.is_capturing = False
        graphs.new_run()

    def release_weights(self) -> None:
        """Forget the model's reading, the observed steps and their watches, all of which hold weights."""
        self._reading = None
        self._steps = {}
        self._watches = {}

    def observe(self, outcome: Outcome, decision: Decision) -> None:
        """Record a block call's outcome, if a step is being observed."""
        if self._seen is not None:
            self._seen.append(_SeenCall(outcome, decision))

    def block(self, label: str, plan: Plan, call: Call, outputs: Sequence[Tensor] | None) -> Any:
        """Run one block's call, as a CUDA graph if it can have one, and return its result.

        `outputs` are those that a comparison or a race has just computed, if any. The block then doesn't run again. A
        plan's first call in a run, and any call within an observed or captured step, gets no graph of its own.
        """
        is_ordinary = self.is_capturing or self._seen is not None or plan not in self._used
        self._used.add(plan)
        if outputs is not None:
            return plan.finish(call, outputs)
        if is_ordinary or not device_for(call.device).graph_driver:
            return plan(call)

        def function(tensors: list[Tensor], is_warm_up: bool) -> Any:
            with ExitStack() as stack:
                outputs = plan.execute(tensors, plan.weights.current(stack), plan.answer(tensors, call.options))
                return list(outputs), None

        try:
            if obstacle := plan.uncapturable_reason or self._why_no_gain([plan]):
                raise NoGraph(obstacle)
            kernels = self._host.options.chosen_kernels(call.options) if plan.trace.call_outs else None
            work = self._work(function, (plan.identity, call.signature, kernels), plan.block, [plan])
            replayed = self._run(label, call, work, [plan])
        except NoGraph as refusal:
            text = f"Some blocks run without a CUDA graph, because {refusal}."
            self._report.remark(Reason(Code.NO_BLOCK_GRAPH, text))
            return plan(call)
        self._report.graphs = self._report.graphs or "blocks"
        return plan.finish(call, replayed)

    def model(self, call: Call, plain: Callable[[], Any]) -> Any:
        """Run one call of the whole model: as a CUDA graph if such a step has been observed, or else by `plain`.

        NoGraph is not raised: its reason becomes a remark. A step in which a comparison is due also runs by `plain`.
        """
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
            step = self._steps.get(kind)
            if isinstance(step, str):
                raise NoGraph(step)
            # A replay runs no Python, so a step with a call to compare is an ordinary one.
            may_replay = step is not None and not self._verifier.is_due_within(len(step.calls))
            if step is not None and may_replay and all(watch.unchanged() for watch in step.watches):
                return self._replay(kind, step, reading, call, options)
        except NoGraph as refusal:
            text = f"CUDA graphs cover single blocks at most, not the whole step, because {refusal}."
            self._report.remark(Reason(Code.NO_STEP_GRAPH, text))
        else:
            return self._observe_step(kind, reading, plain)
        return plain()

    def _why_no_gain(self, plans: list[Plan]) -> str | None:
        """Return why these blocks are not worth a graph, if most of them run too long, or might. Otherwise None.

        `plans` must not be empty.
        """
        estimates = [self._referee.verdict(plan).estimate for plan in plans]
        longest = device_for(plans[0].block.device).graph_driver.longest_block_seconds
        untimed = estimates.count(None)
        long = sum(estimate.seconds > longest for estimate in estimates if estimate is not None)
        if 2 * (long + untimed) <= len(plans):
            return None
        return _TOO_LONG if long >= untimed else _UNTIMED

    def _read(self, call: Call) -> Block:
        """Return the whole model as a block, read again if it has changed. Raise NoGraph if no graph can hold it.

        A new reading forgets all observed steps. A fourth without a replay in between ends step graphs for the run.
        """
        if self._readings > _MAX_READINGS:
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
        """Run a step without a graph and return its result. Note what it ran, or why it can't be replayed."""
        seen = self._seen = []
        try:
            result = plain()
        finally:
            self._seen = None
        whole = [each.plan for each in seen if each.plan is not None and not each.plan.uncapturable_reason]
        compiled = [each.outcome.plan for each in seen if isinstance(each.outcome, Compiled)]
        if not seen or len(whole) != len(seen):
            self._steps[kind] = "some blocks are not compiled whole"
        elif obstacle := self._why_no_gain(whole):
            self._steps[kind] = obstacle
        else:
            identities = [plan.identity for plan in whole]
            key = (kind, reading.key, *identities, *[isinstance(each.outcome, Compiled) for each in seen])
            watches = [each.decision.match.watch for each in seen if each.decision.match]
            self._steps[kind] = _ObservedStep(seen, compiled, key, watches)
        return result

    def _replay(self, kind: Hashable, step: _ObservedStep, reading: Block, call: Call, options: dict[str, Any]) -> Any:
        """Run an observed step as one CUDA graph, and count its block calls. Raise NoGraph if it gets no graph.

        That refusal is remembered for this kind of call.
        """

        def function(tensors: list[Tensor], is_warm_up: bool) -> tuple[Any, Guards | None]:
            """Run the model. The warm-up is followed like a trace, and also returns its guards."""
            args, kwargs = unflatten(call.spec, tensors, seal(options, "an option"))
            if is_warm_up:
                return read_step(reading, self._host, args, kwargs)
            return type(self._model).forward(self._model, *args, **kwargs), None

        def hold(guards: Guards) -> bool:
            """Say whether the guards of a step's graph hold for the model now.

            Graphs outlast the run, and so keep guards and not a watch, which would hold the model.
            """
            known, watch = self._watches.get(kind, (None, None))
            if known is not guards or watch is None or not watch.unchanged():
                watch = guards.watch(real_roots(reading), {})
                self._watches[kind] = guards, watch
            return watch is not None

        key = (step.key, self._host.options.chosen_kernels(call.options))
        work = replace(self._work(function, key, reading, step.plans), hold=hold)
        self._host.user.poll()
        self.is_capturing = True
        try:
            result = self._run("", call, work, step.plans)
        except NoGraph as refusal:
            self._steps[kind] = str(refusal)
            raise
        finally:
            self.is_capturing = False
        self._report.graphs = "model"
        self._readings = 0
        self._verifier.count(len(step.calls))
        for seen in step.calls:
            assert seen.plan is not None
            work_done = seen.decision.positions * seen.plan.block.traced_weight_count
            if isinstance(seen.outcome, Compiled):
                estimate = self._referee.verdict(seen.plan).estimate
                self._report.count_compiled(seen.plan.package.backend_name, work_done, work_done, estimate)
            else:
                self._report.count_eager(work_done)
        return result

    def _work(self, function: Any, key: Hashable, reading: Block, plans: list[Plan]) -> Work:
        """Return `function` as work to capture, whose graph depends on the addresses of these weights and copies."""

        def pin(stack: ExitStack) -> Hashable | None:
            addresses = reading.pin_weights(stack)
            return None if addresses is None else (addresses, *[plan.weights.prepacked_addresses for plan in plans])

        return Work(function, key, pin, self._host.user.must_propagate, self._evidence)

    def _run(self, label: str, call: Call, work: Work, plans: list[Plan]) -> Any:
        """Replay the work's graph, captured first if need be, and return its result. Raise NoGraph if it gets none.

        `label` is the block's, or "" for the whole model. If a race is due, the work runs several times more.
        """

        def replay() -> Any:
            """Replay the graph, and report a capture if one was needed."""
            started = time.perf_counter()
            result, is_new = self._graphs.run(label, work, call.tensors, self._host.memory)
            if is_new:
                self._report.count("captures")
                # A capture runs the work three times, of which the run needed one.
                self._report.overhead += (time.perf_counter() - started) * 2 / 3
            return result

        def launch() -> Any:
            return work.function([tensor.clone() for tensor in call.tensors], False)

        result, estimate = self._referee.replay(work.key, plans, call, replay, launch)
        self._report.count("replays")
        self._report.credit(Source.GRAPHS, estimate)
        return result
