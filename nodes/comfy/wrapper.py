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
#: The position of `transformer_options` among the arguments of `apply_model`.
_OPTIONS_POSITION = 5
_UNUSED = Reason(
    Code.UNUSED, "no node ran the model through Quickstep. Either none uses it, or another pack runs it in its own way"
)


def has_diffusion_model(patcher: Any) -> bool:
    """Say whether this is a `ModelPatcher` whose model has a torch module as its `diffusion_model`."""
    is_patcher = isinstance(patcher, comfy.model_patcher.ModelPatcher)
    return is_patcher and isinstance(getattr(patcher.model, "diffusion_model", None), nn.Module)


def _call_next_wrapper(wrapper: "ApplyModelWrapper", executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Go on with ComfyUI's chain of wrappers, as if ours were not in it."""
    return executor(*args, **kwargs)


def _call_compiled(
    plain: Callable[[], Any], wrapper: "ApplyModelWrapper", executor: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Go on with ComfyUI's chain of wrappers, which `plain` does, with the model's blocks compiled."""
    return wrapper.apply_model(plain, executor.class_obj, args, kwargs)


class ApplyModelWrapper:
    """Runs the diffusion model compiled during `apply_model`.

    It is shared by all clones downstream of one node, or by all models of a job, so runs are keyed by model. Between
    runs it holds nothing of them.
    """

    def __init__(self, settings: Settings, node_ids: tuple[str, ...]) -> None:
        self.settings, self.node_ids = settings, node_ids
        self._unused: weakref.WeakSet[Any] = weakref.WeakSet()
        self._runs: weakref.WeakKeyDictionary[Any, CompiledRun] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: Any) -> "ApplyModelWrapper":
        return self

    @staticmethod
    def is_on(patcher: Any) -> bool:
        """Say whether one of our nodes has attached a wrapper to this patcher."""
        return bool(_attached(patcher))

    @classmethod
    def of(cls, patcher: Any) -> "ApplyModelWrapper":
        """Return the wrapper that our nodes upstream have attached, or else a new one with no backend."""
        return next(iter(_attached(patcher)), None) or cls(Settings(backend=None), ())

    @property
    def is_running(self) -> bool:
        """Whether any model has a run from `apply_model` that has not ended yet. Those of `running` don't count."""
        return bool(self._runs)

    def changed(self, node_id: str | None, **changes: Any) -> "ApplyModelWrapper":
        """Return a new wrapper with these settings changed, and with this node, if any, added to its nodes."""
        return ApplyModelWrapper(
            dataclasses.replace(self.settings, **changes), (*self.node_ids, *filter(None, [node_id]))
        )

    def attach(self, patcher: Any) -> None:
        """Add this wrapper and its callbacks to a patcher, in the place of any earlier one of ours."""
        kind = comfy.patcher_extension.WrappersMP.APPLY_MODEL
        events = comfy.patcher_extension.CallbacksMP
        patcher.remove_wrappers_with_key(kind, KEY)
        patcher.add_wrapper_with_key(kind, KEY, self)
        patcher.set_attachments(KEY, self)
        for event, callback in ((events.ON_PRE_RUN, self.start_run), (events.ON_CLEANUP, self.clean_up)):
            patcher.remove_callbacks_with_key(event, KEY)
            patcher.add_callback_with_key(event, KEY, callback)

    @contextmanager
    def running(self, patcher: Any, network: Any = None) -> Iterator[None]:
        """Run a network compiled within this context. None means the patcher's diffusion model.

        This is for packs that call a network themselves. See docs/packs.md. Each use is a run of its own, which ends
        with the context.
        """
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
        """Tell the user if the node's attention setting overrules another that the switch asks for."""
        switch = SWITCH_SETTINGS.get()
        own = self._completed_settings().attention
        if switch is not None and switch.attention not in (AS_CHOSEN, own):
            text = f"This model has our node, so the node's attention, \"{own}\", counts in place of the panel's."
            STATUS.remark(Reason(Code.ATTENTION_KEPT, text))

    __call__ = around("The model", _call_next_wrapper, _call_compiled)

    def apply_model(self, plain: Callable[[], Any], model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make one call of `apply_model`, which `plain` does, with the blocks compiled.

        The model's first call in a job opens a run, which lasts until `clean_up` or `start_run`. Beside ComfyUI's own
        compile node, this only reports that and calls `plain`.
        """
        self._unused.discard(model)
        patcher = model.current_patcher
        device = (args[0] if args else kwargs["x"]).device
        if reason := neighbours.core_compile_reason(patcher):
            ComfyUser(model.diffusion_model, self.node_ids).network.pass_over(reason)
            return plain()
        if model not in self._runs or self._runs[model].job != running_job():
            settings = self._completed_settings()
            # Repositories may hold none of the few more blocks that a UNet has on a GPU.
            is_unet = not settings.repositories and has(Feature.UNET_LAYOUT) and UnetBlocks.suits(patcher, device)
            chosen = UnetBlocks(patcher) if is_unet else None
            self._runs[model] = CompiledRun(settings, ComfyUser(model.diffusion_model, self.node_ids), chosen)
            self._note_overruled_attention()
        blocks = self._runs[model].host.blocks
        if isinstance(blocks, UnetBlocks):
            is_positional = len(args) > _OPTIONS_POSITION
            blocks.options = args[_OPTIONS_POSITION] if is_positional else kwargs.get("transformer_options", {})
        try:
            with self._runs[model].running(model.diffusion_model, device, patcher):
                return plain()
        finally:
            if isinstance(blocks, UnetBlocks):  # the backlog keeps it, and a patch in the options may hold the model
                blocks.options = {}

    @entry_point("The model")
    def start_run(self, patcher: Any) -> None:
        """Mark the model as not yet called, and end any earlier run of it. This is called before each sampling."""
        self._unused.add(patcher.model)
        self._end_run(patcher)  # a run may never reach its clean-up

    @entry_point("The model")
    def clean_up(self, patcher: Any) -> None:
        """End the model's run, and tell the user if sampling ended well without ever calling the model through us."""
        self._end_run(patcher)
        if patcher.model in self._unused and sys.exc_info()[0] is None:
            ComfyUser(patcher.model.diffusion_model, self.node_ids).network.pass_over(_UNUSED)
        self._unused.discard(patcher.model)

    def _end_run(self, patcher: Any) -> None:
        """Close the run of the patcher's model, if it has one."""
        if (run := self._runs.pop(patcher.model, None)) is not None:
            run.close()


def _attached(patcher: Any) -> list[ApplyModelWrapper]:
    """Return our wrappers on a patcher, of which there is at most one."""
    return list(patcher.get_wrappers(comfy.patcher_extension.WrappersMP.APPLY_MODEL, KEY))
