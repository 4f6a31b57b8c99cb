"""One run of one model: decide how each block call is answered, and answer it."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .arguments import Call
from .block import Block
from .check import Check, Verdict
from .derived import DerivedWeights
from .digests import digest
from .discovery import find_blocks, find_pieces
from .errors import Fallback, Untraceable, summary
from .factory import Factory, Match
from .host import Host
from .packages import Request
from .plan import Plan
from .progress import Progress
from .routing import Router, handled_by, routed
from .status import STATUS
from .trace import Refusal, Trace
from .values import Touched


@dataclass
class _Choice:
    """What was decided for one kind of call. It stands while the match's conditions hold."""

    match: Match | None
    outcome: Plan | Fallback


@dataclass
class _Site:
    label: str
    block: Block | None = None
    choices: dict[Any, list[_Choice]] = field(default_factory=dict)


class Session:
    """Holds the model's weights strongly, so drop it when the run ends."""

    def __init__(self, model: nn.Module, host: Host, factory: Factory, derived: DerivedWeights, backend: str) -> None:
        self._host, self._factory, self._derived, self._backend = host, factory, derived, backend
        blocks = find_blocks(model)
        pieces = {f"{path}.{name}": piece for path, b in blocks.items() for name, piece in find_pieces(b).items()}
        self._sites = {module: _Site(f"{path} ({type(module).__name__})") for path, module in (blocks | pieces).items()}
        self._routers = [Router(module) for module in self._sites]
        self._progress = Progress(blocks.values(), host)
        self.counts: Counter[str] = Counter()
        if not blocks:
            STATUS.fall_back(type(model).__name__, "it has no repeated blocks")
        derived.suspect()

    def routing(self) -> AbstractContextManager[None]:
        """Within this context, and in this thread, the model's blocks run through the session."""
        return routed(self._routers, self._call)

    def _call(self, router: Router, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (site := self._sites.get(router.module)) is None:
            return router.plain(args, kwargs)
        self._host.poll()
        try:
            if torch.is_grad_enabled():
                raise Fallback("gradients are enabled")
            result = self._run_compiled(site, router.module, Call(router.module, args, kwargs, self._host.options_name))
        except Fallback as fallback:
            reason, is_split = str(fallback), isinstance(fallback, Untraceable)
        else:
            self._count("compiled_calls")
            return result
        self._count("eager_calls")
        STATUS.fall_back(site.label, f"{reason}; its parts are compiled where they can be" if is_split else reason)
        with handled_by(self._call if is_split else None):
            return router.plain(args, kwargs)

    def _count(self, name: str) -> None:
        self.counts[name] += 1
        STATUS.count(name)

    def _run_compiled(self, site: _Site, module: nn.Module, call: Call) -> Any:
        block = site.block
        if block is None or (block.dtype, block.device) != (call.dtype, call.device) or not block.unchanged():
            block = site.block = self._guarded(lambda: Block(module, self._host, call.dtype, call.device))
            site.choices.clear()
            self._progress.meet(module)
        choices = site.choices.setdefault(call.signature, [])
        choice = next((choice for choice in choices if self._stands(choice, block, call)), None)
        is_new = choice is None
        if choice is None:
            choices.append(choice := _Choice(None, Fallback("it could not be matched with its own trace")))
        try:
            if is_new:
                return self._guarded(lambda: self._choose(choice, site.label, block, call))
            if isinstance(plan := choice.outcome, Plan):
                return self._guarded(lambda: plan(call))
        except Fallback as fallback:
            choice.outcome = type(fallback)(*fallback.args)  # without the traceback, which holds tensors
        except BaseException:
            choices.remove(choice)
            raise
        assert isinstance(choice.outcome, Fallback)
        raise type(choice.outcome)(*choice.outcome.args)

    def _stands(self, choice: _Choice, block: Block, call: Call) -> bool:
        match = choice.match
        return match is None or (
            match.globals.unchanged() and match.trace.conditions.options_hold(block, call, self._host)
        )

    def _guarded(self, action: Callable[[], Any]) -> Any:
        """Turn any failure into a fallback. If the fault is the workflow's own, the eager block raises it again."""
        try:
            return action()
        except Touched as touched:
            raise Untraceable(f"it uses {touched}, which must run as Python") from None
        except Exception as error:
            if isinstance(error, Fallback) or self._host.must_see(error):
                raise
            raise Fallback(f"it failed when compiled ({summary(error)})") from error

    def _choose(self, choice: _Choice, label: str, block: Block, call: Call) -> Any:
        """Fill in the choice, and answer the call with it."""
        if block.obstacle:
            raise Untraceable(block.obstacle)
        if any(type(tensor) not in (Tensor, nn.Parameter) or tensor.device != call.device for tensor in call.tensors):
            raise Fallback("its inputs are special tensors, or lie on several devices")
        if torch.is_autocast_enabled(call.device.type):
            raise Fallback("autocast is on")
        for match in self._factory.matches(block, call, self._host):
            choice.match = match
            if isinstance(match.trace, Refusal):
                raise Untraceable(match.trace.reason)
            plan = self._plan(match.trace, match, label, block, call)
            verdict, check = self._verdict(plan, match, call)
            if verdict.fault and match.bends:
                continue
            if reason := verdict.fault or (verdict.slowness if self._backend == "auto" else None):
                raise Fallback(reason)
            choice.outcome = plan
            return plan(call) if check is None else plan.finish(call, check.outputs)
        raise Fallback("the Python that it runs changes while it runs")

    def _plan(self, trace: Trace, match: Match, label: str, block: Block, call: Call) -> Plan:
        request = Request(
            trace.program,
            match.shapes,
            trace.example if match.bends else match.shapes,
            call.device,
            self._backend,
            announce=lambda: self._progress.announce(label),
            poll=self._host.poll,
        )
        return Plan(block, trace, self._factory.packages.get(request), match.shapes, self._host, self._derived)

    def _verdict(self, plan: Plan, match: Match, call: Call) -> tuple[Verdict, Check | None]:
        """Return the stored verdict, or else a new one with the check that gave it."""
        bends = [match.bends, plan.package.contract.bends(match.shapes)]
        key = digest([plan.trace.digest, plan.package.file.name, bends, plan.is_fully_tuned])
        if verdict := self._factory.verdict(key):
            return verdict, None
        check = Check(plan, call, self._host)
        if (verdict := check.verdict()) is None:
            raise Fallback("its eager result is not a number, so the compiled one can't be checked")
        self._factory.judge(key, verdict)
        return verdict, check
