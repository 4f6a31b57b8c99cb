"""Decide what runs for a kind of call that this run has not met: find a trace, and then its package."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..blocks.arguments import Call
from ..blocks.block import Block
from ..building.packages import Package
from ..cache.evidence import FAILED_IN_PLACE
from ..support.pace import Pace
from ..support.reasons import Code, Reason
from ..support.tasks import Task
from ..tracing.guards import SharedWatches
from ..tracing.trace import Refusal, Trace
from .catalogue import Match
from .context import RunContext
from .outcomes import Compiled, Eager, Outcome, Split
from .plan import Plan
from .provider import PackageProvider, PackageRequest
from .sites import Decision, Site


class Planner:
    """Finds the trace and the package for live calls, the look-ahead and the backlog.

    It holds neither the model nor its weights.
    """

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.provider = PackageProvider(context)
        self._watches: SharedWatches = {}

    def decide(
        self, decision: Decision, site: Site, call: Call, before_waiting: Callable[[Task[Package]], None]
    ) -> Outcome:
        """Return a live call's outcome, or raise Postponed. The match on which it depends is noted in `decision`.

        `before_waiting` is called as in `PackageProvider.get`. Raise Untraceable if the block has too many variants,
        and BuildError if there can be no package.
        """
        assert site.block is not None
        host = self.context.host
        if details := _eager_reason(call):
            return _unsupported(details)
        if site.block.obstacle:
            return Split(Reason(Code.NEEDS_PYTHON, site.block.obstacle))
        options = host.options.view(site.block.module, call.options)
        block, match = self._match(site.block, call, options, self.context.pace)
        decision.match = match
        if match is None:
            return Eager(Reason(Code.KEEPS_CHANGING, "the Python that it runs changes while it runs"))
        trace = match.trace
        if isinstance(trace, Refusal):
            return Split(trace.reason)
        if site.keeps_changing(call, trace.program.digest, host.blocks.max_builds):
            details = "a value that it reads keeps changing, and each change would need a build"
            return Split(Reason(Code.KEEPS_CHANGING, details))
        if not trace.suits_layouts([*call.tensors, *[weight.resident for weight in block.weights]]):
            return _unsupported("what it does depends on the memory layout of a tensor that is not contiguous")
        return self._plan(PackageRequest(site.path, block, call, match, trace), before_waiting)

    def request_for(
        self, path: str, block: Block, call: Call, options: dict[str, Any], pace: Pace
    ) -> PackageRequest | None:
        """Trace a call ahead of its run, and return the request for its package. None means that it has no trace.

        Raise Untraceable or Postponed as `Catalogue.match` does.
        """
        block, match = self._match(block, call, options, pace)
        if match is None or not isinstance(match.trace, Trace):
            return None
        return PackageRequest(path, block, call, match, match.trace)

    def _match(self, block: Block, call: Call, options: dict[str, Any], pace: Pace) -> tuple[Block, Match | None]:
        """Find or make the call's trace. Also return the block, which is read again if the trace shows other dtypes.

        The match may hold a Refusal, and is None if not even a new trace's guards hold.
        """
        match = self.context.catalogue.match(block, call, options, self.context.host, self._watches, pace)
        if match is None or not isinstance(match.trace, Trace):
            return block, match
        recast = block.in_compute_dtypes(match.trace.program)
        return (block, match) if recast is block else self._match(recast, call, options, pace)

    def _plan(self, need: PackageRequest, before_waiting: Callable[[Task[Package]], None]) -> Outcome:
        """Get the package and return its plan as Compiled, or Eager if its built-in attention may not be used.

        Raise Postponed where the run does not wait for the package, and BuildError if there is none.
        """
        context, block = self.context, need.block
        package = self.provider.get(need, before_waiting)
        may_write_in_place = not context.catalogue.evidence.get(FAILED_IN_PLACE, "any block", context.model_state)
        plan = Plan(
            block,
            need.trace,
            package,
            need.match.shapes,
            need.match.broken_assumptions,
            context.host,
            context.model_state.prepacked,
            may_write_in_place,
        )
        if need.call.torch_state.disabled_attention and plan.has_attention_built_in:
            return _unsupported("some of torch's attention kernels are switched off, and its package has one built in")
        plan.weights.prepare()
        context.report.use_package(package.name)
        if part := next((part for part in block.parts if part.patch), None):
            text = f"In some compiled blocks, {part.path} runs as before, because it has {part.patch}."
            context.report.remark(Reason(Code.LAYER_IN_PYTHON, text))
        if any(part.layer.multiplies_in_python for part in block.parts):
            text = "Products in these weights' format run as before, and the work around them is compiled."
            context.report.remark(Reason(Code.LAYER_IN_PYTHON, text))
        return Compiled(plan)


def _unsupported(details: str) -> Eager:
    """Return the eager outcome for a call that no package can serve."""
    return Eager(Reason(Code.UNSUPPORTED_CALL, details))


def _eager_reason(call: Call) -> str | None:
    """Return why no block, and no piece of one, can run such a call compiled, or None if nothing forbids it."""
    if any(type(tensor) not in (Tensor, nn.Parameter) or tensor.device != call.device for tensor in call.tensors):
        return "its inputs are special tensors, or lie on several devices"
    if call.torch_state.mode:
        return f"the torch mode {call.torch_state.mode} is active, and must see each operator"
    return "autocast is on" if call.is_autocast else None
