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
from ..building.packages import Package
from ..devices import device_for
from ..ir.sizes import evaluate
from ..support.errors import is_out_of_memory
from ..support.pace import Postponed
from ..support.reporter import log
from ..support.tasks import Task
from ..tracing.python_monitor import unwatched
from ..tracing.step import read_step
from .context import RunContext
from .planner import Planner
from .sites import Site


def look_ahead(model: nn.Module, call: Call, sites: Mapping[nn.Module, Site], planner: Planner) -> None:
    """Order the build of each block that one call of the model runs, as far as they can be traced.

    It runs the model's Python once more, with zeros for the blocks' outputs, and does nothing if the model has patches
    or arguments that can't be copied. An error only ends it early, unless the host must see it, as it must Cancel.
    """
    context = planner.context
    host = context.host

    def pretend(router: Router, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Order a block's build, and return zeros in the place of its outputs."""
        if (site := sites.get(router.module)) is None:
            return router.plain(args, kwargs)
        with unwatched():
            host.user.poll()
            context.progress.meet(router.module)
            inner = Call(router.module, args, kwargs, host.options.name)
            block = Block(router.module, host.weights, inner.dtype, inner.device)
            view = host.options.view(router.module, inner.options)
            if (need := planner.request_for(site.path, block, inner, view, context.pace)) is None:
                raise NeedsPython("has a block that can't be traced")
            planner.provider.order(need)
            trace, shapes = need.trace, need.match.shapes
            sizes = [[evaluate(size, shapes) for size in trace.program.shapes[i]] for i in trace.program.outputs]
            blanks = [torch.zeros(size, dtype=inner.dtype, device=inner.device) for size in sizes]
            return unflatten(trace.result, [*inner.tensors, *blanks])

    rewind = host.weights.rewind_point(model)
    try:
        options = host.options.replayable(call.options)
        reading = Block(model, host.weights, call.dtype, call.device)
        if options is None or not is_complete(call.spec) or reading.obstacle or reading.calls_out:
            return
        args, kwargs = unflatten(call.spec, [tensor.clone() for tensor in call.tensors], seal(options, "an option"))
        gpus = [call.device] if device_for(call.device).is_gpu else []
        with torch.random.fork_rng(gpus, device_type=call.device.type), handled_by(pretend):
            read_step(reading, host, args, kwargs)
    except (Exception, NeedsPython) as error:
        if isinstance(error, Exception) and host.user.must_propagate(error) and not is_out_of_memory(error):
            raise
        log.debug("Quickstep stopped looking ahead: %s", error)
    finally:
        rewind()


class Rehearsal:
    """A run that orders its builds without waiting for them, and is repeated if it has ordered any."""

    def __init__(self, model: nn.Module, device: torch.device, context: RunContext) -> None:
        self._model = model
        self._device = device
        self._context = context
        #: It has gone on without a build, so its calls will be made again and don't count.
        self.will_repeat = False

    @functools.cached_property
    def _may_run_twice(self) -> bool:
        """Whether the model is free of patches and hooks, which must not run twice."""
        reading = Block(self._model, self._context.host.weights, torch.float32, self._device)
        return not (reading.obstacle or reading.calls_out or self._model._forward_hooks)

    def postpone(self, build: Task[Package]) -> None:
        """Raise Postponed, so that the run goes on eagerly, unless the model has a patch that must not run twice.

        Raising also sets `will_repeat`.
        """
        if self._may_run_twice:
            self.will_repeat = True
            raise Postponed(build.done)

    def first_pass(self, work: Callable[[], Any]) -> Any:
        """Do the work, and return its result.

        If it `will_repeat`, wait for its builds, restore the weights' and the random generators' state, and return
        None. Running out of memory is then ignored.
        """
        generators = [torch, torch.get_device_module(self._device)] if device_for(self._device).is_gpu else [torch]
        states = [generator.get_rng_state() for generator in generators]
        rewind = self._context.host.weights.rewind_point(self._model)
        try:
            result = work()
            if not self.will_repeat:
                return result
            del result
        except torch.OutOfMemoryError:  # the workers may be the cause
            if not self.will_repeat:
                raise
        self._context.progress.expect_no_more()
        self._context.progress.wait()
        rewind()
        for generator, state in zip(generators, states, strict=True):
            generator.set_rng_state(state)
        return None
