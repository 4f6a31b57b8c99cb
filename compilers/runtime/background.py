"""Trace, build and load for a block call in the background, after its run has gone on eagerly."""

import torch
from torch import nn

from ..blocks.arguments import Call
from ..blocks.block import Block
from ..blocks.values import seal
from ..devices import device_for
from ..support.containment import reason_for
from ..support.errors import is_out_of_memory
from ..support.pace import Pace, Postponed
from ..support.reporter import log
from ..support.tasks import Task
from ..support.torch_state import torch_state
from .backlog import BACKLOG
from .planner import Planner
from .provider import NeedsLiveCall
from .sites import Site


def prepare_later(model: nn.Module, planner: Planner, site: Site, module: nn.Module, live_call: Call) -> None:
    """Put the tracing of a block's call, and the fetching of its package, on the backlog.

    The chore keeps no tensor of the call, and ends when the model is freed. It does nothing if torch's global state has
    changed by then. Its failure is reported as the block's reason, not raised.
    """
    context = planner.context
    host, path, label = context.host, site.path, site.label
    call = live_call.without_data()
    options = seal(host.options.view(module, live_call.options), "an option")
    default_dtype = torch.get_default_dtype()
    is_inference = torch.is_inference_mode_enabled()

    def trace_and_fetch(pace: Pace) -> None:
        """Trace the call and load its package. Raise Postponed while a worker builds that."""
        block = Block(module, host.weights, call.dtype, call.device)
        if block.obstacle:
            return
        need = planner.request_for(path, block, call, options, pace)
        if need is None:
            return
        build = planner.provider.fetch(need, pace)
        if isinstance(build, Task):
            raise Postponed(build.done)

    def prepare(pace: Pace) -> None:
        """Do the chore in the call's inference mode and on its device, and report a failure."""
        if (torch_state(), torch.get_default_dtype()) != (call.torch_state, default_dtype):
            return  # the trace would be filed under a state that it did not see, so a job must make it
        try:
            with torch.inference_mode(is_inference), torch.no_grad(), device_for(call.device).as_current():
                trace_and_fetch(pace)
        except NeedsLiveCall:
            return
        except Exception as error:
            if host.user.must_propagate(error) and not is_out_of_memory(error):
                raise Postponed(lambda: True) from None  # a Cancel that came after its job had ended
            log.debug("Quickstep could not prepare %s in the background.", label, exc_info=error)
            context.report.fall_back(label, reason_for(error))

    context.progress.follow(BACKLOG.add(model, (path, call.signature), prepare))


def no_longer_waiting(model: nn.Module, site: Site, call: Call) -> None:
    """Take a call off the backlog, since a run has found its outcome."""
    BACKLOG.drop(model, (site.path, call.signature))
