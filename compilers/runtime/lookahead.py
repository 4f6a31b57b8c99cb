"""Find out early which builds a model will need, so that they can run side by side.

The model runs once more with blocks that compute nothing. It is stopped before anything that it must not do twice.
A network whose calls depend on each other, as a video VAE's do, is rehearsed instead: it runs eagerly, and then again.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..blocks.arguments import Call, is_complete, unflatten
from ..blocks.block import Block
from ..blocks.routing import Router, handled_by
from ..blocks.values import NeedsPython, seal
from ..devices import device_for
from ..ir.sizes import evaluate
from ..support.errors import is_out_of_memory
from ..support.reporter import log
from ..tracing.reader import unwatched
from ..tracing.step import read_step
from ..tracing.trace import Trace
from .sites import Site
from .supply import Need, Supply


def look_ahead(model: nn.Module, call: Call, sites: Mapping[nn.Module, Site], supply: Supply) -> None:
    """Order the build of each block that one call of the model runs, as far as they can be traced."""
    host = supply.host

    def pretend(router: Router, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (site := sites.get(router.module)) is None:
            return router.plain(args, kwargs)
        with unwatched():
            host.user.poll()
            supply.progress.meet(router.module)
            inner = Call(router.module, args, kwargs, host.options.name)
            block = Block(router.module, host.weights, inner.dtype, inner.device)
            block, match = supply.match(block, inner, host.options.view(router.module, inner.options), supply.pace)
            if match is None or not isinstance(trace := match.trace, Trace):
                raise NeedsPython("has a block that can't be traced")
            supply.order(Need(site.path, block, inner, match, trace))
            sizes = [[evaluate(size, match.shapes) for size in trace.program.shapes[i]] for i in trace.program.outputs]
            blanks = [torch.zeros(size, dtype=inner.dtype, device=inner.device) for size in sizes]
            return unflatten(trace.result, [*inner.tensors, *blanks])

    rewind = host.weights.rewind_point(model)
    try:
        options = host.options.replayable(call.options)
        reading = Block(model, host.weights, call.dtype, call.device)
        if options is None or not is_complete(call.spec) or reading.obstacle or reading.calls_out:
            return
        args, kwargs = unflatten(call.spec, [tensor.clone() for tensor in call.tensors], seal(options, "an option"))
        cards = [call.device] if device_for(call.device).is_card else []
        with torch.random.fork_rng(cards, device_type=call.device.type), handled_by(pretend):
            read_step(reading, host, args, kwargs)
    except (Exception, NeedsPython) as error:
        if isinstance(error, Exception) and host.user.must_propagate(error) and not is_out_of_memory(error):
            raise
        log.debug("Quickstep stopped looking ahead: %s", error)
    finally:
        rewind()


def rehearsed(
    work: Callable[[], Any], model: nn.Module, device: torch.device, supply: Supply, forget: Callable[[], None]
) -> Any:
    """Do the work without waiting for builds. If it needed any, wait, `forget` its decisions, and do it again."""
    generators = [torch, *[torch.get_device_module(device)] * device_for(device).is_card]
    states = [generator.get_rng_state() for generator in generators]
    rewind = supply.host.weights.rewind_point(model)

    @functools.cache
    def may_run_twice() -> bool:
        reading = Block(model, supply.host.weights, torch.float32, device)
        supply.report.is_rehearsing = not (reading.obstacle or reading.calls_out or model._forward_hooks)
        return supply.report.is_rehearsing

    supply.may_put_off = may_run_twice
    try:
        result = work()
        if not supply.report.is_rehearsing:
            return result
        del result
    except torch.OutOfMemoryError:  # the workers may be the cause
        if not supply.report.is_rehearsing:
            raise
    finally:
        supply.may_put_off = lambda: False
    supply.progress.expect_no_more()
    supply.progress.wait()
    forget()
    rewind()
    supply.report.start_again()
    for generator, state in zip(generators, states, strict=True):
        generator.set_rng_state(state)
    return work()
