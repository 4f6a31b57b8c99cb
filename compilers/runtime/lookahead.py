"""Find out early which builds a model will need, so that they can run side by side.

The model runs once more with blocks that compute nothing. That is done only where it can repeat no patch.
"""

import logging
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn

from ..blocks.arguments import Call, is_complete, unflatten
from ..blocks.block import Block
from ..blocks.host import Host
from ..blocks.routing import Router, handled_by
from ..blocks.values import NeedsPython, seal
from ..devices import device_for
from ..ir.sizes import evaluate
from ..support.errors import is_out_of_memory
from ..tracing.sources import Recorder, profiled_by
from ..tracing.trace import Trace
from .catalogue import Match

log = logging.getLogger("quickstep")


def look_ahead(
    model: nn.Module, call: Call, host: Host, blocks: Container[nn.Module], order: Callable[[nn.Module, Call], Match]
) -> None:
    """Give each block call of one call of the model to `order`, for as long as that returns a trace."""

    def pretend(router: Router, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if router.module not in blocks:
            return router.plain(args, kwargs)
        with profiled_by(None):
            inner = Call(router.module, args, kwargs, host.options_name)
            match = order(router.module, inner)
            if not isinstance(trace := match.trace, Trace):
                raise NeedsPython(trace.reason)
            sizes = [[evaluate(size, match.shapes) for size in trace.program.shapes[i]] for i in trace.program.outputs]
            blanks = [torch.zeros(size, dtype=inner.dtype, device=inner.device) for size in sizes]
            return unflatten(trace.result, [*inner.tensors, *blanks])

    try:
        options = host.replayable_options(call.options)
        reading = Block(model, host, call.dtype, call.device)
        if options is None or not is_complete(call.spec) or reading.obstacle or reading.calls_out:
            return
        args, kwargs = unflatten(call.spec, [tensor.clone() for tensor in call.tensors], seal(options, "an option"))
        recorder = Recorder(lambda filename: host.may_trace(filename, reading.classes), host.memory_functions)
        with (
            torch.random.fork_rng(
                [call.device] if device_for(call.device).is_card else [], device_type=call.device.type
            ),
            handled_by(pretend),
            recorder.recording(),
        ):
            type(model).forward(model, *args, **kwargs)
    except (Exception, NeedsPython) as error:
        if isinstance(error, Exception) and host.must_propagate(error) and not is_out_of_memory(error):
            raise
        log.debug("Quickstep stopped looking ahead: %s", error)
