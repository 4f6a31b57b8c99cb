"""Decide the outcome of a kind of call that this run has not met: find a trace, and its package."""

from collections.abc import Callable

from torch import Tensor, nn

from ..blocks.arguments import Call
from ..cache.evidence import FAILED_IN_PLACE
from ..support.reasons import Code, Reason
from ..tracing.trace import Refusal
from .outcomes import Compiled, Eager, Outcome, Split
from .plan import Plan
from .sites import Decision, Site
from .supply import Need, Supply


def decide(supply: Supply, decision: Decision, site: Site, call: Call, meanwhile: Callable[[], None]) -> Outcome:
    """Return the call's outcome, or raise Postponed. What that depends on is noted in the decision."""
    assert site.block is not None
    if details := _eager_reason(call):
        return _unsupported(details)
    if site.block.obstacle:
        return Split(Reason(Code.NEEDS_PYTHON, site.block.obstacle))
    options = supply.host.options.view(site.block.module, call.options)
    block, match = site.block, decision.match = supply.match(site.block, call, options, supply.pace)
    if match is None:
        return Eager(Reason(Code.KEEPS_CHANGING, "the Python that it runs changes while it runs"))
    if isinstance(trace := match.trace, Refusal):
        return Split(trace.reason)
    if site.keeps_changing(call, trace.program.digest, supply.host.blocks.most_builds):
        details = "a value that it reads keeps changing, and each change would need a build"
        return Split(Reason(Code.KEEPS_CHANGING, details))
    if not trace.suits_layouts([*call.tensors, *[weight.resident for weight in block.weights]]):
        return _unsupported("what it does depends on the memory layout of a tensor that is not contiguous")
    package = supply.get(Need(site.path, block, call, match, trace), meanwhile)
    may_write_in_place = not supply.catalogue.evidence.get(FAILED_IN_PLACE, "any block", supply.memory)
    sizes = match.shapes, match.broken_assumptions
    plan = Plan(block, trace, package, *sizes, supply.host, supply.memory.derived, may_write_in_place)
    if call.torch_state.disabled_attention and plan.has_attention_built_in:
        return _unsupported("some of torch's attention kernels are switched off, and its package has one built in")
    plan.weights.prepare()
    supply.report.use_package(package.name)
    if part := next((part for part in block.parts if part.patch), None):
        text = f"In some compiled blocks, {part.path} runs as before, because it has {part.patch}."
        supply.report.remark(Reason(Code.LAYER_IN_PYTHON, text))
    if any(part.layer.multiplies_in_python for part in block.parts):
        text = "Products in these weights' format run as before, and the work around them is compiled."
        supply.report.remark(Reason(Code.LAYER_IN_PYTHON, text))
    return Compiled(plan)


def _unsupported(details: str) -> Eager:
    return Eager(Reason(Code.UNSUPPORTED_CALL, details))


def _eager_reason(call: Call) -> str | None:
    """Say why no block, and no piece of one, can run such a call compiled."""
    if any(type(tensor) not in (Tensor, nn.Parameter) or tensor.device != call.device for tensor in call.tensors):
        return "its inputs are special tensors, or lie on several devices"
    if call.torch_state.mode:
        return f"the torch mode {call.torch_state.mode} is active, and must see each operator"
    return "autocast is on" if call.is_autocast else None
