"""The wrapper around `apply_model` that runs a model's blocks compiled."""

import dataclasses
import weakref
from typing import Any

from comfy.patcher_extension import CallbacksMP, WrappersMP

from ..compilers.factory import shared_factory
from ..compilers.session import Session
from ..compilers.settings import Settings
from . import neighbours
from .host import ComfyHost
from .memory import memory_of
from .routes import write_on_node
from .summary import summarise

KEY = "quickstep"


class Wrapper:
    """Shared by all clones downstream of one node. Between runs it holds nothing of any model."""

    def __init__(self, settings: Settings, node_ids: tuple[str, ...]) -> None:
        self.settings, self.node_ids = settings, node_ids
        self._sessions: weakref.WeakKeyDictionary[Any, Session] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: Any) -> "Wrapper":
        return self

    @classmethod
    def of(cls, patcher: Any) -> "Wrapper":
        """Return what our nodes upstream have asked for, which may be nothing."""
        return next(iter(patcher.get_wrappers(WrappersMP.APPLY_MODEL, KEY)), cls(Settings(backend=None), ()))

    def changed(self, node_id: str | None, **changes: Any) -> "Wrapper":
        return Wrapper(dataclasses.replace(self.settings, **changes), (*self.node_ids, *filter(None, [node_id])))

    def attach(self, patcher: Any) -> None:
        patcher.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, KEY)
        patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, self)
        for event, callback in (
            (CallbacksMP.ON_PRE_RUN, self._end_run),  # in case the last run never reached its clean-up
            (CallbacksMP.ON_CLEANUP, self._end_run),
        ):
            patcher.remove_callbacks_with_key(event, KEY)
            patcher.add_callback_with_key(event, KEY, callback)

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        model = executor.class_obj
        if neighbours.yields_to_core_compile(model.current_patcher):
            return executor(*args, **kwargs)
        memory = memory_of(model)
        if (session := self._sessions.get(model)) is None:
            host = ComfyHost(self.node_ids)
            session = Session(model.diffusion_model, host, shared_factory(), memory, self.settings)
            self._sessions[model] = session
        memory.notice_hooks(model.current_patcher)
        try:
            with session.routing():
                return executor(*args, **kwargs)
        finally:
            memory.enrol(args[0].device)

    def _end_run(self, patcher: Any) -> None:
        session = self._sessions.pop(patcher.model, None)
        if session is not None:
            session.close()
            write_on_node(summarise(session), self.node_ids)
