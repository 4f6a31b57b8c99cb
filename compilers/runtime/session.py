"""One run of one model: answer each of its block calls."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.arguments import Call
from ..blocks.block import Block, matrix_size
from ..blocks.callouts import UnexpectedAnswer
from ..blocks.discovery import find_pieces
from ..blocks.host import Host
from ..blocks.routing import Router, handled_by, routed
from ..blocks.values import NeedsPython
from ..building.packages import Package
from ..cache.evidence import FAILED_IN_PLACE
from ..devices import device_for
from ..devices.cuda import is_capturing
from ..settings import Settings
from ..support.containment import reason_for, with_eager_fallback
from ..support.errors import BuildError, Fallback, Untraceable, is_out_of_memory, summary
from ..support.pace import Pace, Postponed
from ..support.reasons import Code, Reason
from ..support.reporter import log
from ..support.tasks import Task
from .background import no_longer_waiting, prepare_later
from .backlog import BACKLOG, JobPace
from .catalogue import Catalogue
from .context import RunContext
from .lookahead import Rehearsal, look_ahead
from .model_state import ModelState
from .outcomes import Compiled, Eager, Outcome, Preparing, Split
from .plan import InputsOverwritten, Plan
from .planner import Planner
from .progress import Progress, WaitingPace
from .race import Races
from .referee import Referee
from .replays import Replays
from .report import Report
from .sites import Decision, Site
from .verifier import Verifier, WrongAtSizeOne

FOREIGN_CAPTURE = Reason(Code.NOTHING_TO_GAIN, "other code records it in a CUDA graph of its own")
_PREPARING = Reason(Code.PREPARING, "it is being prepared in the background")
_OWN_ERROR = Reason(Code.OWN_ERROR, "Quickstep met an error of its own. Please report it")


class Session:
    """One run of one model, which answers each block call compiled, split or eagerly.

    It belongs to one thread, and holds the model's weights strongly, so drop it when the run ends.
    """

    def __init__(
        self,
        model: nn.Module,
        host: Host,
        catalogue: Catalogue,
        memory: ModelState,
        settings: Settings,
        report: Report | None = None,
    ) -> None:
        self._model = model
        self._host = host
        self._memory = memory
        report = self.report = report or Report()
        blocks = host.blocks.find(model)
        self._sites = {
            block: Site(path, host.blocks.label(block, path), matrix_size(block.modules()))
            for path, block in blocks.items()
        }
        self._routers = [Router(module) for module in dict.fromkeys((model, *self._sites))]
        self._routers += [Router(*entry) for entry in host.blocks.rewritten(model).items()]
        evidence, packages = catalogue.evidence, catalogue.packages
        self.progress = Progress(blocks.values(), host.user, report, is_waited_for=not settings.background)
        self.races = Races(evidence, type(model).__name__, lambda: packages.is_building)
        self.referee = Referee(host, settings, evidence, self.races, report)
        self._verifier = Verifier(host, catalogue.covered, evidence, memory.history, report, len(blocks))
        self.replays = None
        if settings.cuda_graph:
            self.replays = Replays(model, host, memory.graphs, evidence, report, self._verifier, self.referee)
        poll = host.user.poll
        self.pace: Pace = JobPace(BACKLOG, poll) if settings.waits_for_nothing else WaitingPace(self.progress, poll)
        self._context = RunContext(host, settings, catalogue, memory, self.progress, report, self.pace)
        self._planner = Planner(self._context)
        self._rehearsal: Rehearsal | None = None
        #: The plans that have run. Each holds its block's weights.
        self.plans: set[Plan] = set()
        #: Something was left uncompiled for a reason that may pass.
        self.has_retryable_failure = False
        self._unknown_originals = host.unknown_originals()
        #: The model's call, with which the first build can look ahead.
        self._step: Call | None = None
        self._has_looked_ahead = self._has_run = False
        #: The tokens or pixels that the outermost running block was given.
        self._positions = 1
        if not blocks:
            report.fall_back(type(model).__name__, Reason(Code.NOTHING_TO_GAIN, "it has no repeated blocks"))
        memory.prepacked.verify_again()

    @contextmanager
    def routing(self) -> Iterator[None]:
        """Send the model's block calls through the session, within this context and in this thread.

        The backlog counts the host as busy meanwhile.
        """
        with BACKLOG.busy(), routed(self._routers, self._call):
            yield
        self._has_run = True
        self.progress.expect_no_more()
        self._memory.prepacked.tidy()

    def rehearsed(self, work: Callable[[], Any], device: torch.device) -> Any:
        """Return the result of `work`, which is done twice if that lets its builds run side by side."""
        rehearsal = self._rehearsal = Rehearsal(self._model, device, self._context)
        try:
            result = rehearsal.first_pass(work)
        finally:
            self._rehearsal = None
        if not rehearsal.will_repeat:
            return result
        self.release_weights()
        self.report.start_again()
        return work()

    def close(self) -> None:
        """End the run: unmark the weights, let go of the workers, and report if no block was ever called.

        It does not finish the report, or release the weights.
        """
        self._memory.prepacked.unmark()
        self._planner.provider.close()
        if self._has_run and not (self.report.compiled_calls or self.report.eager_calls or self.report.reasons):
            details = "its blocks were never called. The model or a patch runs their parts itself, or skips them"
            self.report.fall_back(type(self._model).__name__, Reason(Code.UNUSED, details))

    def release_weights(self) -> None:
        """Stop holding weights and their copies. A later call reads its block again."""
        for site in self._sites.values():
            site.clear()
        self.plans.clear()
        if self.replays is not None:
            self.replays.release_weights()

    def _call(self, router: Router, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Answer one routed call, of the model, a block or a piece of one, and return its result."""
        if self._is_in_foreign_capture():
            with handled_by(None):
                return router.plain(args, kwargs)
        if (site := self._sites.get(router.module)) is None:
            if router.module is self._model:
                return self._call_model(router, args, kwargs)
            return router.plain(args, kwargs)
        outcome: Outcome = Eager(_OWN_ERROR)
        call = result = None
        with self._contained():
            self._host.user.poll()
            outcome, call, result = self._try_compiled(site, router.module, args, kwargs)
            if not self._is_capturing:
                self._count(site, outcome)
        if isinstance(outcome, Compiled):
            return result
        return with_eager_fallback(
            lambda plain: self._run_uncompiled(plain, site, router.module, outcome, call, result),
            lambda: router.plain(args, kwargs),
            self._on_error,
        )

    def _count(self, site: Site, outcome: Outcome) -> None:
        """Add a call to the report. A piece of a split block adds no work of its own, and uses its block's positions.

        A compiled call also keeps its plan in `plans`, and withdraws the reason of a passing split.
        """
        work = self._positions * site.size
        if not isinstance(outcome, Compiled):
            if not self._will_repeat:
                self.report.count_eager(work)
            return
        plan = outcome.plan
        self.plans.add(plan)
        compiled_work = self._positions * plan.block.traced_weight_count
        if not self._will_repeat:
            estimate = self.referee.verdict(plan).estimate
            self.report.count_compiled(plan.package.backend_name, work, compiled_work, estimate)
        if reason := site.end_of_passing_split():
            self.report.withdraw(site.label, reason)

    def _run_uncompiled(
        self, plain: Callable[[], Any], site: Site, module: nn.Module, outcome: Outcome, call: Call | None, answer: Any
    ) -> Any:
        """Report why a call is not compiled, and run it by `plain`. A split block's pieces are routed meanwhile.

        `answer` is None, or what a patch has already given for the block's first attention.
        """
        routing = handled_by(None)
        match outcome:
            case Split(reason):
                reason = Reason(reason.code, f"{reason.details}; its parts are compiled where they can be")
                self.report.fall_back(site.label, site.note_split(reason))
                routing = routed(self._pieces(site, module), self._call)
            case Eager(reason):
                self.report.fall_back(site.label, reason)
            case Preparing() if not self._will_repeat:
                self.report.fall_back(site.label, _PREPARING)
        options = call.options if call else {}
        answered = nullcontext() if answer is None else self._host.options.answering_first_attention(options, answer)
        with routing, self._host.options.choosing(options), answered:
            return plain()

    @property
    def _will_repeat(self) -> bool:
        """Whether this pass is a rehearsal that will be run again, so that its calls don't count."""
        return self._rehearsal is not None and self._rehearsal.will_repeat

    @property
    def _is_capturing(self) -> bool:
        """Whether the model is running only for our own CUDA graph of the whole step."""
        return self.replays is not None and self.replays.is_capturing

    def _is_in_foreign_capture(self) -> bool:
        """Say whether someone else is capturing a CUDA graph, and if so, report and remember that.

        Their graph would outlive our memory, and forbids waiting.
        """
        if self._is_capturing or not is_capturing():
            return False
        self._memory.is_captured_by_another = True
        self.report.fall_back(type(self._model).__name__, FOREIGN_CAPTURE)
        return True

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """Hand any exception within this context to `_on_error`, which reports it or raises it again."""
        try:
            yield
        except Exception as error:
            self._on_error(error)

    def _on_error(self, error: Exception) -> None:
        """Report an error of ours that lies outside any one block's compiled code, unless someone else must see it.

        It is raised again if the host must see it, or during our own capture. For InputsOverwritten, its cause is
        raised.
        """
        if isinstance(error, InputsOverwritten) and error.__cause__ is not None:
            raise error.__cause__ from None
        if self._is_capturing or self._host.user.must_propagate(error):
            raise error
        log.debug("Quickstep met an error of its own.", exc_info=error)
        self.report.fall_back(type(self._model).__name__, reason_for(error))

    def _try_compiled(
        self, site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Outcome, Call | None, Any]:
        """Decide a block call's outcome, and run the call if that is Compiled.

        Return the outcome, the call if it could be read, and its result. With another outcome, the last is None, or
        what a patch has already given for the block's first attention. Most errors become a Split or Eager outcome.
        InputsOverwritten, and those that `_outcome_of` passes on, are raised.
        """
        if (unknown := self._host.unknown_originals()) != self._unknown_originals:
            self._unknown_originals = unknown
            self.release_weights()
        host = self._host
        original = module
        functional = host.blocks.functionalize(original, args, kwargs)
        module = functional.module
        decision = Decision()
        call = result = None
        # Overrides the decision's outcome for this call alone.
        outcome: Outcome | None = None
        rewind = None
        is_live = False
        try:
            if torch.is_grad_enabled():
                raise Fallback("gradients are enabled")
            call = Call(module, functional.args, functional.kwargs, host.options.name)
            if functional.not_worth_building:
                decision.positions = call.positions
                raise Fallback(functional.not_worth_building)
            if call.has_objects and not self._context.catalogue.admit_object_values(
                type(module), call, host.blocks.max_builds
            ):
                call = Call(module, functional.args, functional.kwargs, host.options.name, depth=0)
            standing = site.current_decision(module, call, host.options.view(module, call.options))
            decision = standing or self._read(site, module, call)
            if decision.outcome is None:
                rewind = host.weights.rewind_point(module)
                self.progress.meet(original)
                with host.memory.lasting_allocations(), self.report.preparing():
                    decision.outcome = self._decide(decision, site, module, call)
            if isinstance(decision.outcome, Compiled):
                plan = decision.outcome.plan
                if hazard := plan.aliasing_hazard(call):
                    decision = Decision()  # for this call alone
                    raise Fallback(hazard)
                dropped, outputs = self._judge(plan, call)
                if dropped is not None:
                    outcome = Eager(dropped, plan)
                else:
                    is_live = True
                    result = functional.finish(self._run_plan(site, plan, call, outputs))
        except InputsOverwritten:
            self._context.catalogue.evidence.keep(FAILED_IN_PLACE, "any block", True, self._memory)
            raise
        except WrongAtSizeOne:
            self._context.catalogue.distrust(plan.trace, plan.broken_assumptions)
            self.release_weights()
            return self._try_compiled(site, original, args, kwargs)
        except (Exception, NeedsPython) as error:
            if is_live and isinstance(error, UnexpectedAnswer) and error.slot == plan.first_attention:
                result = error.answer
            decision.outcome = self._outcome_of(error, call)
            rewind = rewind or host.weights.rewind_point(module)
            rewind()  # the eager block fetches the weights again
        if site.size and decision.positions:
            self._positions = decision.positions
        outcome = outcome or decision.outcome
        assert outcome is not None
        if self.replays is not None:
            with self._contained():  # a compiled block may have written into its inputs, and must not run again
                self.replays.observe(outcome, decision)
        return outcome, call, result

    def _decide(self, decision: Decision, site: Site, module: nn.Module, call: Call) -> Outcome:
        """Return the planner's outcome for a new kind of call, or Preparing if its work is postponed.

        In a background run, postponed work goes on the backlog. Workers are paused if the GPU has no room for one.
        """
        try:
            outcome = self._planner.decide(decision, site, call, functools.partial(self._before_waiting, call))
        except Postponed as postponed:
            if self._context.settings.background:
                prepare_later(self._model, self._planner, site, module, call)
            return Preparing(postponed.is_over)
        finally:
            self._planner.provider.pause_gpu_workers_if_short(call)
        no_longer_waiting(self._model, site, call)
        return outcome

    def _judge(self, plan: Plan, call: Call) -> tuple[Reason | None, Sequence[Tensor] | None]:
        """Compare and race the call, as far as that is due.

        Return why the plan is passed over, or None, and the call's outputs, or None if they are still to be computed.
        """
        if self._is_capturing:
            return self.referee.verdict(plan).dropped, None
        calls = self._verifier.calls
        verdict, compared = self.referee.judge(plan, call, self._verifier.verify)
        if self._verifier.calls == calls:  # a dropped call counts too, or the moving comparison would slip a step
            self._verifier.count(1)
        return verdict.dropped, (None if verdict.dropped else compared.outputs)

    def _run_plan(self, site: Site, plan: Plan, call: Call, outputs: Sequence[Tensor] | None) -> Any:
        """Return a compiled call's result: from `outputs` if they can serve, or else by running the plan."""
        with self._host.options.choosing(call.options) as is_choosing:
            if is_choosing and plan.trace.call_outs:
                outputs = None  # they come from the host's usual kernel
            if self.replays is not None:
                return self.replays.block(site.label, plan, call, outputs)
            return plan(call) if outputs is None else plan.finish(call, outputs)

    def _read(self, site: Site, module: nn.Module, call: Call) -> Decision:
        """Read the block into its site, and return a new decision that has no outcome yet.

        Each decision starts from the block's attributes as they are now. If the block has changed, the site's earlier
        decisions and plans are dropped.
        """
        if not site.has_read(module, call):
            self.plans.difference_update(site.clear())
        site.block = Block(module, self._host.weights, call.dtype, call.device)
        return site.new_decision(call)

    def _outcome_of(self, error: Exception | NeedsPython, call: Call | None) -> Split | Eager:
        """Return the outcome for the error that is being handled, or raise it again if someone else must see it.

        If the fault is the workflow's own, the eager block raises it again. Call it only within the `except`. A GPU's
        shortage of memory also pauses the workers, and gives up the CUDA graphs for the run.
        """
        if isinstance(error, NeedsPython):
            return Split(error.reason)
        if isinstance(error, Fallback):
            self.has_retryable_failure |= isinstance(error, BuildError)
            return Split(error.reason) if isinstance(error, Untraceable) else Eager(error.reason)
        if call is None or self._is_capturing:  # in a capture, it is the capture's failure
            raise
        if device_for(call.device).is_gpu and is_out_of_memory(error):
            self.has_retryable_failure = True
            self._planner.provider.pause_gpu_workers()  # eager may fit, once our own memory is gone
            self._memory.graphs.give_up()
            return Eager(Reason(Code.NO_MEMORY, "the card has too little free memory to run it compiled at this size"))
        if self._host.user.must_propagate(error):
            raise
        if is_out_of_memory(error):
            self.has_retryable_failure = True
            return Eager(Reason(Code.NO_MEMORY, "there is too little memory to run it compiled at this size"))
        return Eager(Reason(Code.OWN_ERROR, f"it failed when compiled ({summary(error)})"))

    def _pieces(self, site: Site, module: nn.Module) -> list[Router]:
        """Return the routers of a split block's pieces. On first use they are found, and each gets a site."""
        if site.pieces is None:
            pieces = find_pieces(module)
            site.pieces = [Router(piece) for piece in pieces.values()]
            for name, piece in pieces.items():
                path = f"{site.path}.{name}".lstrip(".")
                self._sites.setdefault(piece, Site(path, self._host.blocks.label(piece, path)))
        return site.pieces

    def _call_model(self, router: Router, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one call of the whole model as a step, and fall back to its own code after an error of ours."""
        return with_eager_fallback(
            lambda plain: self._run_step(plain, args, kwargs), lambda: router.plain(args, kwargs), self._on_error
        )

    def _run_step(self, plain: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the model by `plain` or as a CUDA graph, and note its call for the look-ahead and the verifier."""
        try:
            call = self._step = Call(self._model, args, kwargs, self._host.options.name, depth=0)
            self._verifier.step_sizes = tuple(tensor.shape for tensor in call.tensors)
        except Fallback:
            call = None
        try:
            if call is None or torch.is_grad_enabled():
                return plain()
            with self._host.weights.step(self._model, call.options):
                return plain() if self.replays is None else self.replays.model(call, plain)
        finally:
            self._step = None

    def _before_waiting(self, call: Call, build: Task[Package]) -> None:
        """Find the run's other builds before it waits for its first, so that they can run side by side.

        In a rehearsal it may raise Postponed instead. The look-ahead happens once in a run at most.
        """
        if self._rehearsal is not None and self._planner.provider.has_room_for_worker(call):
            self._rehearsal.postpone(build)
        if self._step is not None and not self._has_looked_ahead:
            self._has_looked_ahead = True
            look_ahead(self._model, self._step, self._sites, self._planner)
