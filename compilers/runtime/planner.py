"""Decide the outcome of a kind of call that this run has not met: find a trace, its package and its timing."""

import os
from collections.abc import Callable

from torch import Tensor, nn

from ..blocks.arguments import Call
from ..devices import device_for
from ..support.digests import digest
from ..support.errors import Fallback, is_out_of_memory
from ..support.machine import program_stamp
from ..support.tasks import Task
from ..tracing.trace import Refusal
from .outcomes import Building, Compiled, Eager, Outcome, Split
from .plan import Plan
from .sites import Decision, Site
from .status import STATUS
from .supply import Need, Supply
from .timing import Timing, time_both
from .trial import Trial


def decide(supply: Supply, decision: Decision, site: Site, call: Call, meanwhile: Callable[[], None]) -> Outcome:
    """Also note in the decision what the outcome depends on, even where that is an error."""
    assert site.block is not None
    if reason := _eager_reason(call):
        return Eager(reason)
    if (block := site.block).obstacle:
        return Split(block.obstacle)
    if (match := supply.match(block, call)) is None:
        return Eager("the Python that it runs changes while it runs")
    decision.match = match
    if isinstance(trace := match.trace, Refusal):
        return Split(trace.reason)
    if (recast := block.in_compute_dtypes(trace.program)) is not block:
        site.block = recast
        return decide(supply, decision, site, call, meanwhile)
    if site.keeps_changing(call, trace.program.digest, supply.host.blocks.most_builds):
        return Split("a value that it reads keeps changing, and each change would need a build")
    if not trace.suits_layouts([*call.tensors, *[weight.resident for weight in block.weights]]):
        return Eager("what it does depends on the memory layout of a tensor that is not contiguous")
    if isinstance(package := supply.get(Need(site.path, block, call, match, trace), meanwhile), Task):
        return Building(package)
    plan = Plan(block, trace, package, match.shapes, match.broken_assumptions, supply.host, supply.memory.derived)
    if call.torch_state.disabled_attention and plan.has_attention_built_in:
        return Eager("some of torch's attention kernels are switched off, and its package has one built in")
    if (timing := _timing(supply, plan, call)) is not None:
        plan.saving = (timing.eager_seconds - timing.compiled_seconds) * call.amount / max(1, timing.amount)
        title = f"{supply.host.blocks.kind(block.module)} {timing.sizes}"
        STATUS.time_block(title, timing.eager_seconds, timing.compiled_seconds)
    STATUS.use_package(package.name)
    if timing is not None and timing.slowness and supply.settings.backend == "auto":
        return Eager(timing.slowness)
    if part := next((part for part in block.parts if part.patch), None):
        STATUS.note(f"In some compiled blocks, {part.path} runs as before, because it has {part.patch}.")
    if any(part.layer.multiplies_in_python for part in block.parts):
        STATUS.note("Products in these weights' format run as before, and the work around them is compiled.")
    return Compiled(plan)


def _eager_reason(call: Call) -> str | None:
    """Say why no block, and no piece of one, can run such a call compiled."""
    if any(type(tensor) not in (Tensor, nn.Parameter) or tensor.device != call.device for tensor in call.tensors):
        return "its inputs are special tensors, or lie on several devices"
    if call.torch_state.mode:
        return f"the torch mode {call.torch_state.mode} is active, and must see each operator"
    return "autocast is on" if call.is_autocast else None


def _timing(supply: Supply, plan: Plan, call: Call) -> Timing | None:
    """Return the stored timing, or else take one unless a build keeps the machine busy."""
    device, host = device_for(call.device), supply.host
    machine = [device.description, program_stamp(device.driver_program, os.environ.get("PATH"))]
    # Sizes within a factor of two share a timing. A single pass could never earn back a timing at each new size.
    sizes = None if host.blocks.makes_one_pass else call.amount.bit_length()
    key = digest(["timing", plan.identity, plan.is_fully_tuned, plan.block.is_resident, machine, sizes])
    if (timing := supply.catalogue.timing(key)) is not None or supply.progress.is_building:
        return timing
    try:
        with host.memory.extra_work(call.device):
            timing = time_both(Trial(plan, call, host), host)
    except Exception as error:
        # The host may free some memory. If that isn't enough, go without.
        if is_out_of_memory(error) and supply.catalogue.ran_short_before(plan.package.name):
            raise Fallback("there is too little memory to time it at this size") from None
        raise
    supply.catalogue.store_timing(key, timing)
    return timing
