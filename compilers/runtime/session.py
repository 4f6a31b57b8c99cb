"""One run of one model: decide how each block call is answered, and answer it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.arguments import Call
from ..blocks.block import Block
from ..blocks.discovery import find_pieces
from ..blocks.host import Host
from ..blocks.routing import Router, handled_by, routed
from ..blocks.values import NeedsPython
from ..devices import device_for
from ..settings import Settings
from ..support.digests import digest
from ..support.errors import BuildError, Fallback, Untraceable, is_out_of_memory, summary
from ..support.machine import driver_stamp
from ..support.status import STATUS
from ..support.tasks import Pending
from ..tracing.trace import Refusal, Trace
from .catalogue import Catalogue, Match
from .check import Check, Verdict
from .lookahead import look_ahead
from .memory import Memory
from .plan import Plan
from .progress import Progress
from .replays import Replays
from .supply import Need, Supply
from .tally import Tally

_MOST_KINDS_OF_CALL = 64


@dataclass(eq=False)
class _Choice:
    """What was decided for one kind of call. It stands while the match's conditions hold."""

    match: Match | None
    outcome: Plan | Fallback


@dataclass
class _Site:
    path: str
    label: str
    block: Block | None = None
    #: Found when the block is first split.
    pieces: list[Router] | None = None
    choices: dict[Any, list[_Choice]] = field(default_factory=dict)


class Session:
    """Belongs to one thread. It holds the model's weights strongly, so drop it when the run ends."""

    def __init__(self, model: nn.Module, host: Host, catalogue: Catalogue, memory: Memory, settings: Settings) -> None:
        self._model, self._host, self._catalogue, self._memory, self._settings = (
            model,
            host,
            catalogue,
            memory,
            settings,
        )
        blocks = host.blocks(model)
        self._sites = {block: _Site(path, host.label(block, path)) for path, block in blocks.items()}
        self._routers = [Router(module) for module in dict.fromkeys((model, *self._sites))]
        self.progress = Progress(blocks.values(), host)
        self.tally = Tally()
        self.replays = Replays(model, host, memory.graphs, self.tally) if settings.cuda_graph else None
        self._supply = Supply(catalogue, host, settings, self.progress, memory.derived, self.tally)
        #: The model's call, with which the first build can look ahead.
        self._step: Call | None = None
        self._has_looked_ahead = False
        if not blocks:
            self._fall_back(type(model).__name__, "it has no repeated blocks")
        memory.derived.verify_again()

    @contextmanager
    def routing(self) -> Iterator[None]:
        """Within this context, and in this thread, the model's blocks run through the session."""
        with routed(self._routers, self._call):
            yield
        self._memory.derived.tidy()

    def close(self) -> None:
        self._supply.close()

    def let_go(self) -> None:
        """Stop holding weights and their copies. A later call reads its block again."""
        for site in self._sites.values():
            site.block, site.choices = None, {}
        self.tally.plans.clear()
        if self.replays is not None:
            self.replays.let_go()

    def _call(self, router: Router, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (site := self._sites.get(router.module)) is None:
            return (self._call_model if router.module is self._model else Router.plain)(router, args, kwargs)
        self._host.poll()
        is_split = False
        try:
            if torch.is_grad_enabled():
                raise Fallback("gradients are enabled")
            if (restated := self._host.restate(router.module, args, kwargs)) is None:
                return self._run_compiled(site, router.module, args, kwargs)
            return restated[3](self._run_compiled(site, *restated[:3]))
        except Pending:
            pass
        except Fallback as fallback:
            is_split = isinstance(fallback, Untraceable)
            self.tally.may_do_better |= isinstance(fallback, BuildError)
            self._fall_back(site.label, f"{fallback}{'; its parts are compiled where they can be' * is_split}")
        self._note(None)
        with routed(self._pieces(site, router.module), self._call) if is_split else handled_by(None):
            return router.plain(args, kwargs)

    def _pieces(self, site: _Site, module: nn.Module) -> list[Router]:
        if site.pieces is None:
            pieces = find_pieces(module)
            site.pieces = [Router(piece) for piece in pieces.values()]
            for name, piece in pieces.items():
                path = f"{site.path}.{name}".lstrip(".")
                self._sites.setdefault(piece, _Site(path, self._host.label(piece, path)))
        return site.pieces

    def _call_model(self, router: Router, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = self._step = Call(self._model, args, kwargs, self._host.options_name)
        except Fallback:
            call = None
        try:
            if call is None or self.replays is None or torch.is_grad_enabled():
                return router.plain(args, kwargs)
            return self.replays.model(call, lambda: router.plain(args, kwargs))
        finally:
            self._step = None

    def _look_ahead(self) -> None:
        def order(module: nn.Module, call: Call) -> Match:
            self._host.poll()
            self.progress.meet(module)
            block = Block(module, self._host, call.dtype, call.device)
            match = next(self._catalogue.matches(block, call, self._host))
            if isinstance(match.trace, Trace):
                self._supply.order(Need(self._sites[module].path, block, call, match, match.trace))
            return match

        if self._step is not None and not self._has_looked_ahead:
            self._has_looked_ahead = True
            look_ahead(self._model, self._step, self._host, self._sites, order)

    def _fall_back(self, label: str, reason: str) -> None:
        self.tally.reasons[reason] = None
        STATUS.fall_back(label, reason)

    def _note(self, plan: Plan | None) -> None:
        if self.replays is not None:
            self.replays.observe(plan)
            if self.replays.is_capturing:
                return
        if plan is None:
            self.tally.eager()
        else:
            self.tally.compiled(plan)

    def _run_compiled(self, site: _Site, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        block, call = site.block, Call(module, args, kwargs, self._host.options_name)
        is_full = len(site.choices) > _MOST_KINDS_OF_CALL
        if (
            block is None
            or is_full
            or block.module is not module
            or (block.dtype, block.device) != (call.dtype, call.device)
            or not block.unchanged()
        ):
            self.tally.forget([choice.outcome for choices in site.choices.values() for choice in choices])
            site.choices.clear()
            site.pieces = None
            block = site.block = self._guarded(module, call, lambda: Block(module, self._host, call.dtype, call.device))
            self.progress.meet(module)
        choices = site.choices.setdefault(call.signature, [])
        choice = next((choice for choice in choices if self._stands(choice, block, call)), None)
        is_new = choice is None
        if choice is None:
            choices.append(choice := _Choice(None, Fallback("it could not be matched with its own trace")))
            del choices[:-_MOST_KINDS_OF_CALL]
        try:
            if is_new:
                with (
                    self._host.lasting_allocations()
                ):  # a package's constants and workspaces are allocated on first use
                    choice.outcome = self._guarded(module, call, lambda: self._choose(site.path, choice, block, call))
            if not isinstance(plan := choice.outcome, Plan):
                raise type(plan)(*plan.args)
            replays = self.replays
            result = self._guarded(
                module, call, lambda: replays.block(site.label, plan, call) if replays else plan(call)
            )
        except Fallback as fallback:
            choice.outcome = type(fallback)(*fallback.args)  # without the traceback, which holds tensors
            raise
        except BaseException:
            choices.remove(choice)
            raise
        self._note(plan)
        return result

    def _stands(self, choice: _Choice, block: Block, call: Call) -> bool:
        if isinstance(choice.outcome, Pending) and choice.outcome.task.done.is_set():
            return False
        match = choice.match
        return match is None or (match.globals.unchanged() and match.trace.guards.options_hold(block, call, self._host))

    def _guarded(self, module: nn.Module, call: Call, action: Callable[[], Any]) -> Any:
        """Turn any failure into a fallback. If the fault is the workflow's own, the eager block raises it again."""
        try:
            return action()
        except NeedsPython as needed:
            raise Untraceable(f"it uses {needed}, which must run as Python") from None
        except Exception as error:
            is_capturing = self.replays is not None and self.replays.is_capturing  # then it is the capture's failure
            if isinstance(error, Fallback) or is_capturing:
                raise
            if device_for(call.device).is_card and is_out_of_memory(error) and self._host.may_run_twice(module):
                self.tally.may_do_better = True
                self._supply.leave_the_card()  # eager may fit, once our own memory is gone
                self._memory.graphs.give_up()
                raise Fallback("the card has too little free memory to run it compiled at this size") from None
            if self._host.must_propagate(error):
                raise
            raise Fallback(f"it failed when compiled ({summary(error)})") from error

    def _choose(self, path: str, choice: _Choice, block: Block, call: Call) -> Plan:
        """Return a plan that has passed its check, and note in the choice what it depends on."""
        if block.obstacle:
            raise Untraceable(block.obstacle)
        if any(type(tensor) not in (Tensor, nn.Parameter) or tensor.device != call.device for tensor in call.tensors):
            raise Fallback("its inputs are special tensors, or lie on several devices")
        if call.is_autocast:
            raise Fallback("autocast is on")
        for match in self._catalogue.matches(block, call, self._host):
            choice.match = match
            if isinstance(match.trace, Refusal):
                raise Untraceable(match.trace.reason)
            need = Need(path, block, call, match, match.trace)
            package = self._supply.get(need, meanwhile=self._look_ahead)
            plan = Plan(block, match.trace, package, match.shapes, self._host, self._memory.derived)
            verdict = self._verdict(plan, match, call)
            if verdict.fault and match.broken_assumptions:
                continue
            if verdict.eager_seconds and verdict.compiled_seconds:
                plan.seconds = (verdict.eager_seconds, verdict.compiled_seconds)
                STATUS.time_block(f"{self._host.kind(block.module)} {verdict.sizes}", *plan.seconds)
            if reason := verdict.fault or (verdict.slowness if self._settings.backend == "auto" else None):
                raise Fallback(reason)
            return plan
        raise Fallback("the Python that it runs changes while it runs")

    def _verdict(self, plan: Plan, match: Match, call: Call) -> Verdict:
        """Return the stored verdict, or else check the plan."""
        broken_assumptions = [
            match.broken_assumptions,
            plan.package.shape_guards.broken_assumptions([*match.shapes, *[w.shape for w in plan.block.weights]]),
        ]
        may_time = plan.is_fully_tuned and not self.progress.is_building
        machine = [device_for(call.device).description, driver_stamp()]
        key = digest([plan.trace.digest, plan.package.name, broken_assumptions, plan.is_fully_tuned, may_time, machine])
        if verdict := self._catalogue.verdict(key):
            return verdict
        if not self._host.may_run_twice(plan.block.module):
            raise Fallback("it can't be checked while its weights are off the card and have a LoRA")
        try:
            verdict = Check(plan, call, self._host).verdict(may_time)
        except Exception as error:
            # The host may free some memory. If that isn't enough, go without.
            if is_out_of_memory(error) and self._catalogue.ran_short_before((key, call.signature)):
                raise Fallback("there is too little memory to check it at this size. Run a smaller size once") from None
            raise
        if verdict is None:
            raise Fallback("its eager result is not a number, so the compiled one can't be checked")
        self._catalogue.store_verdict(key, verdict)
        return verdict
