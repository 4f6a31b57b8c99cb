"""Runs one compiled function or method, call after call."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ..compilers.backends import BACKENDS
from ..compilers.blocks.routing import IS_IN_TWIN
from ..compilers.blocks.watch import Watch
from ..compilers.devices import default_device
from ..compilers.hub.repository import RETRY_SECONDS
from ..compilers.runtime.catalogue import shared_catalogue
from ..compilers.runtime.model_state import ModelState
from ..compilers.runtime.session import Session
from ..compilers.support.errors import UserError
from ..compilers.support.reasons import Code, Reason
from .dimensions import range_violation
from .host import Options, Unit, bound, host_for
from .offload import Offload

#: A session lasts for many calls. For its races, each of the first few is a run, and then so many together are.
_FIRST_CALLS = 3
_CALLS_IN_A_RUN = 50


def offload_device() -> torch.device | None:
    """Return the GPU to which offloaded weights are copied, or None if the default device is not a CUDA one.

    A CPU computes on the weights where they are, so there offloading only means keeping no copies.
    """
    device = default_device()
    return device if device.type == "cuda" else None


class Runner:
    """Runs a function, or a method of one module, with its blocks compiled. Each thread has a session of its own."""

    def __init__(self, function: Callable[..., Any], module: nn.Module | None, options: Options) -> None:
        self.unit = Unit(function, module)
        self.options = options
        self._host = host_for(options)
        self._memory = ModelState()
        self._local = threading.local()
        self._sessions: dict[int, Session] = {}
        self._sizes: object = None
        blocks = list(self._host.blocks.find(self.unit).values())
        if options.dimensions is not None:
            options.dimensions.require_known([bound(block) for block in (self.unit, *blocks)])
        device = offload_device() if options.offload else None
        self._offload = None if device is None else Offload(self.unit, blocks, device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if IS_IN_TWIN.get():
            return self.unit.forward(*args, **kwargs)
        if self._offload and torch.is_grad_enabled():
            raise UserError("An offloaded model reuses its weights' memory, so call it under torch.no_grad().")
        when, session = self.options.when, self._session()
        with self._offload.staging(self._local.blocks) if self._offload else nullcontext():
            if not (when() if callable(when) else when) or not self._is_in_range(session, args, kwargs):
                return self.unit(*args, **kwargs)
            self._review_weights([leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)])
            self._local.calls += 1
            if self._local.calls <= _FIRST_CALLS or self._local.calls % _CALLS_IN_A_RUN == 0:
                session.referee.new_run()
            with session.routing():
                result = self.unit(*args, **kwargs)
        if not session.report.compiled_calls + session.report.eager_calls:  # this method runs none of the blocks
            self._host = host_for(replace(self.options, paths=("",)))
            del self._local.structure
        return result

    def programs(self) -> set[str]:
        """Return the names under which AOTI packages of the programs that have run compiled are kept.

        Only the latest session of each thread counts. The packages need not exist: another backend may have run them.
        """
        plans = [plan for session in list(self._sessions.values()) for plan in list(session.plans)]
        return {BACKENDS["aoti"].package_names(plan.trace.program, plan.block.device)[-1] for plan in plans}

    def _is_in_range(self, session: Session, args: Any, kwargs: dict[str, Any]) -> bool:
        """Say whether the call's sizes are within the ranges that the user named. If not, report why it is eager."""
        dimensions = self.options.dimensions
        if dimensions is None:
            return True
        for tensor, axis, limits in dimensions.find(bound(self.unit), args, kwargs):
            if reason := range_violation(tensor.shape[axis], limits):
                session.report.fall_back(self._host.blocks.label(self.unit, ""), Reason(Code.UNSUPPORTED_CALL, reason))
                return False
        return True

    def _session(self) -> Session:
        """Return this thread's session. A new one starts if the blocks have changed, or a failure is worth a retry."""
        local = self._local
        if not hasattr(local, "structure") or not local.structure.unchanged() or self._is_worth_retrying():
            local.blocks = list(self._host.blocks.find(self.unit).values())
            local.structure = _structure(self.unit, set(local.blocks) - {self.unit}, Watch())
            local.session = Session(self.unit, self._host, shared_catalogue(), self._memory, self.options.settings)
            local.started = time.monotonic()
            local.calls = 0
            alive = {thread.ident for thread in threading.enumerate()}
            self._sessions = {ident: session for ident, session in self._sessions.items() if ident in alive}
            self._sessions[threading.get_ident()] = local.session
        return local.session  # type: ignore[no-any-return]

    def _is_worth_retrying(self) -> bool:
        """Say whether this thread's session has a failure that may pass, and is old enough to try again.

        A session keeps its failures, but a Hub that was down, a killed build or a full GPU may work by now.
        """
        return self._local.session.has_retryable_failure and time.monotonic() - self._local.started > RETRY_SECONDS  # type: ignore[no-any-return]

    def _review_weights(self, tensors: list[torch.Tensor]) -> None:
        """Have the prepacked weights checked again if the inputs' sizes have changed.

        Prepacked copies are checked for writes on each call, and are repacked for a new size. Their count of rewrites
        is reset at every call.
        """
        sizes = [tensor.shape for tensor in tensors]
        if sizes != self._sizes:
            self._memory.prepacked.verify_again()
        self._memory.prepacked.reset_rewrite_count()
        self._sizes = sizes


def _structure(module: nn.Module, blocks: set[nn.Module], watch: Watch) -> Watch:
    """Add the module tree above the blocks to `watch` and return it, so that a new or replaced block is noticed."""
    watch.length(module._modules)
    watch.entries(module._modules, module._modules)
    for child in module.children():
        if child not in blocks:
            _structure(child, blocks, watch)
    return watch
