"""The wrapper around `apply_model` that runs a model's blocks compiled."""

import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from typing import Any

import comfy.model_patcher
import comfy.patcher_extension
from torch import nn

from ...compilers.runtime.status import STATUS
from ...compilers.settings import Settings
from ...compilers.support.choices import AS_CHOSEN
from ...compilers.support.reasons import Code, Reason
from ..boundary.names import Feature, has
from ..boundary.net import around, contained, entry_point
from ..jobs import running_job
from . import neighbours
from .host import ComfyUser
from .run import KEY, CompiledRun
from .unet import UnetBlocks

#: The switch's settings for models, during a job that has it on.
SWITCH_SETTINGS: ContextVar[Settings | None] = ContextVar("quickstep_switch_settings", default=None)
_UNUSED = Reason(
    Code.UNUSED, "no node ran the model through Quickstep. Either none uses it, or another pack runs it in its own way"
)


def has_diffusion_model(patcher: Any) -> bool:
    is_patcher = isinstance(patcher, comfy.model_patcher.ModelPatcher)
    return is_patcher and isinstance(getattr(patcher.model, "diffusion_model", None), nn.Module)


def _call_next_wrapper(wrapper: "ApplyModelWrapper", executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return executor(*args, **kwargs)


def _call_compiled(
    plain: Callable[[], Any], wrapper: "ApplyModelWrapper", executor: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return wrapper.apply_model(plain, executor.class_obj, args, kwargs)


class ApplyModelWrapper:
    """Shared by all clones downstream of one node, or by all models of a job. Between runs it holds nothing of them."""

    def __init__(self, settings: Settings, node_ids: tuple[str, ...]) -> None:
        self.settings, self.node_ids = settings, node_ids
        self._unused: weakref.WeakSet[Any] = weakref.WeakSet()
        self._runs: weakref.WeakKeyDictionary[Any, CompiledRun] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: Any) -> "ApplyModelWrapper":
        return self

    @staticmethod
    def is_on(patcher: Any) -> bool:
        return bool(_attached(patcher))

    @classmethod
    def of(cls, patcher: Any) -> "ApplyModelWrapper":
        """Return what our nodes upstream have asked for, which may be nothing."""
        return next(iter(_attached(patcher)), None) or cls(Settings(backend=None), ())

    @property
    def is_running(self) -> bool:
        return bool(self._runs)

    def changed(self, node_id: str | None, **changes: Any) -> "ApplyModelWrapper":
        return ApplyModelWrapper(
            dataclasses.replace(self.settings, **changes), (*self.node_ids, *filter(None, [node_id]))
        )

    def attach(self, patcher: Any) -> None:
        kind, events = comfy.patcher_extension.WrappersMP.APPLY_MODEL, comfy.patcher_extension.CallbacksMP
        patcher.remove_wrappers_with_key(kind, KEY)
        patcher.add_wrapper_with_key(kind, KEY, self)
        patcher.set_attachments(KEY, self)
        for event, callback in ((events.ON_PRE_RUN, self.start_run), (events.ON_CLEANUP, self.clean_up)):
            patcher.remove_callbacks_with_key(event, KEY)
            patcher.add_callback_with_key(event, KEY, callback)

    @contextmanager
    def running(self, patcher: Any, network: Any = None) -> Iterator[None]:
        """For packs that call a network themselves: within this, it runs compiled. See docs/packs.md."""
        stack = ExitStack()
        with contained("The model"):
            self._unused.discard(patcher.model)
            network = patcher.model.diffusion_model if network is None else network
            run = stack.enter_context(closing(CompiledRun(self.settings, ComfyUser(network, self.node_ids))))
            stack.enter_context(run.running(network, patcher.load_device, patcher))
        try:
            yield
        finally:
            with contained("The model"):
                stack.close()

    def _completed_settings(self) -> Settings:
        """Return a run's settings. With "Load AOTI Blocks" alone, the switch says how to build what is lacking."""
        switch = SWITCH_SETTINGS.get()
        if switch is None or self.settings.backend is not None or not self.node_ids:
            return self.settings
        repositories = (*self.settings.repositories, *switch.repositories)
        return dataclasses.replace(switch, repositories=repositories, waits_for_loads=True)

    def _note_overruled_attention(self) -> None:
        switch, own = SWITCH_SETTINGS.get(), self._completed_settings().attention
        if switch is not None and switch.attention not in (AS_CHOSEN, own):
            text = f"This model has our node, so the node's attention, \"{own}\", counts in place of the panel's."
            STATUS.remark(Reason(Code.ATTENTION_KEPT, text))

    __call__ = around("The model", _call_next_wrapper, _call_compiled)

    def apply_model(self, plain: Callable[[], Any], model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make one call of `apply_model`, which `plain` does, with the blocks compiled."""
        self._unused.discard(model)
        patcher, device = model.current_patcher, (args[0] if args else kwargs["x"]).device
        if reason := neighbours.core_compile(patcher):
            ComfyUser(model.diffusion_model, self.node_ids).network.pass_over(reason)
            return plain()
        if model not in self._runs or self._runs[model].job != running_job():
            settings = self._completed_settings()
            # Repositories may hold none of the few more blocks that a UNet has on a card.
            is_unet = not settings.repositories and has(Feature.UNET_LAYOUT) and UnetBlocks.suits(patcher, device)
            chosen = UnetBlocks(patcher) if is_unet else None
            self._runs[model] = CompiledRun(settings, ComfyUser(model.diffusion_model, self.node_ids), chosen)
            self._note_overruled_attention()
        if isinstance(blocks := self._runs[model].host.blocks, UnetBlocks):
            blocks.options = args[5] if len(args) > 5 else kwargs.get("transformer_options", {})
        try:
            with self._runs[model].running(model.diffusion_model, device, patcher):
                return plain()
        finally:
            if isinstance(blocks, UnetBlocks):  # the backlog keeps it, and a patch in the options may hold the model
                blocks.options = {}

    @entry_point("The model")
    def start_run(self, patcher: Any) -> None:
        self._unused.add(patcher.model)
        self._end_run(patcher)  # a run may never reach its clean-up

    @entry_point("The model")
    def clean_up(self, patcher: Any) -> None:
        self._end_run(patcher)
        if patcher.model in self._unused and sys.exc_info()[0] is None:
            ComfyUser(patcher.model.diffusion_model, self.node_ids).network.pass_over(_UNUSED)
        self._unused.discard(patcher.model)

    def _end_run(self, patcher: Any) -> None:
        if (run := self._runs.pop(patcher.model, None)) is not None:
            run.close()


def _attached(patcher: Any) -> list[ApplyModelWrapper]:
    return list(patcher.get_wrappers(comfy.patcher_extension.WrappersMP.APPLY_MODEL, KEY))
