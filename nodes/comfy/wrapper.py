"""The wrapper around `apply_model` that runs a model's blocks compiled."""

import dataclasses
import sys
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrappersMP
from torch import nn

from ...compilers.runtime.status import STATUS
from ...compilers.settings import Settings
from ..everywhere import is_implicit
from ..jobs import network_for
from ..unused import note_use, tell_unused
from . import neighbours
from .host import ComfyUser
from .run import KEY, CompiledRun
from .unet import UnetBlocks


def is_usual(patcher: Any) -> bool:
    network = getattr(patcher.model, "diffusion_model", None) if isinstance(patcher, ModelPatcher) else None
    return isinstance(network, nn.Module)


class Wrapper:
    """Shared by all clones downstream of one node. Between runs it holds nothing of any model."""

    def __init__(self, settings: Settings, node_ids: tuple[str, ...]) -> None:
        self.settings, self.node_ids = settings, node_ids
        self._unused: weakref.WeakSet[Any] = weakref.WeakSet()
        self._runs: weakref.WeakKeyDictionary[Any, CompiledRun] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: Any) -> "Wrapper":
        return self

    @staticmethod
    def is_on(patcher: Any) -> bool:
        return bool(patcher.get_wrappers(WrappersMP.APPLY_MODEL, KEY))

    @classmethod
    def of(cls, patcher: Any) -> "Wrapper":
        """Return what our nodes upstream have asked for, which may be nothing. The switch gives way to them."""
        asked = [each for each in patcher.get_wrappers(WrappersMP.APPLY_MODEL, KEY) if not each.is_from_switch]
        return asked[0] if asked else cls(Settings(backend=None), ())

    @property
    def is_from_switch(self) -> bool:
        return any(map(is_implicit, self.node_ids))

    def changed(self, node_id: str | None, **changes: Any) -> "Wrapper":
        return Wrapper(dataclasses.replace(self.settings, **changes), (*self.node_ids, *filter(None, [node_id])))

    def attach(self, patcher: Any) -> None:
        patcher.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, KEY)
        patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, self)
        patcher.set_attachments(KEY, self)
        # A run may never reach its clean-up, so the next one ends it too.
        for event, callback in ((CallbacksMP.ON_PRE_RUN, self._start_run), (CallbacksMP.ON_CLEANUP, self._clean_up)):
            patcher.remove_callbacks_with_key(event, KEY)
            patcher.add_callback_with_key(event, KEY, callback)

    @contextmanager
    def running(self, patcher: Any, network: Any = None) -> Iterator[None]:
        """For packs that call a network themselves: within this, it runs compiled. See docs/packs.md."""
        run = CompiledRun(self.settings, ComfyUser(self.node_ids))
        self._unused.discard(patcher.model)
        with (
            closing(run),
            run.running(patcher.model.diffusion_model if network is None else network, patcher.load_device, patcher),
        ):
            yield

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        model = executor.class_obj
        self._unused.discard(model)
        if self._gives_way(model):
            note_use(self.node_ids)
            return executor(*args, **kwargs)
        if model not in self._runs:
            # Repositories may hold none of the few more blocks that a UNet has on a card.
            is_unet = UnetBlocks.suits(model.current_patcher, args[0].device) and not self.settings.repositories
            chosen = UnetBlocks(model.current_patcher) if is_unet else None
            self._runs[model] = CompiledRun(self.settings, ComfyUser(self.node_ids), chosen)
        if isinstance(blocks := self._runs[model].host.blocks, UnetBlocks):
            blocks.options = args[5] if len(args) > 5 else kwargs.get("transformer_options", {})
        with self._runs[model].running(model.diffusion_model, args[0].device, model.current_patcher):
            return executor(*args, **kwargs)

    def _gives_way(self, model: Any) -> bool:
        if self.is_from_switch and model not in self._runs and neighbours.is_compiled(model.diffusion_model):
            STATUS.note("The switch leaves a model to another compile node.")
            return True
        if reason := neighbours.core_compile(model.current_patcher):
            STATUS.fall_back("the whole model", reason)
            network_for("Model", self.node_ids).pass_over(reason)
        return reason is not None

    def _start_run(self, patcher: Any) -> None:
        self._end_run(patcher)
        self._unused.add(patcher.model)

    def _clean_up(self, patcher: Any) -> None:
        self._end_run(patcher)
        if patcher.model in self._unused and sys.exc_info()[0] is None:
            tell_unused(self.node_ids, "model")
        self._unused.discard(patcher.model)

    def _end_run(self, patcher: Any) -> None:
        if (run := self._runs.pop(patcher.model, None)) is not None:
            run.close()
