"""A ControlNet whose network runs compiled.

ComfyUI offers no wrappers around one, and other nodes build ControlNets of their own around the network. So it is the
network that changes: the copy gets another face of it, which shares all its attributes and compiles when it is called.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.controlnet
import comfy.model_management
from comfy.ldm.modules.diffusionmodules import openaimodel
from comfy.patcher_extension import CallbacksMP
from torch import Tensor, nn

from ...compilers.settings import Settings
from ..jobs import running_job
from ..unused import pass_on
from .host import ComfyBlocks, ComfyUser, is_stock
from .neighbours import is_compiled
from .run import KEY, CompiledRun

_runs: weakref.WeakKeyDictionary[nn.Module, weakref.ref[CompiledRun]] = weakref.WeakKeyDictionary()
#: What ComfyUI's transformers write into their options before they read it.
_SCRATCH_OPTIONS = {"activations_shape", "block_index"}


class ControlBlocks(ComfyBlocks):
    def rewritten(self, model: nn.Module) -> Mapping[nn.Module, Callable[..., Any]]:
        """Give each stage of an SD ControlNet options of its own.

        The network passes none, so its transformers write into a default argument that outlasts the call. A CUDA graph
        of the whole step could not repeat that write.
        """
        stage, function = openaimodel.TimestepEmbedSequential, openaimodel.forward_timestep_embed
        if not (is_stock(stage.forward) and is_stock(function)):
            return {}
        default = getattr(inspect.signature(function).parameters.get("transformer_options"), "default", None)
        if type(default) is not dict or default.keys() - _SCRATCH_OPTIONS:  # a pack passes its patches this way
            return {}
        return {module: _with_own_options for module in model.modules() if type(module) is stage}


def _with_own_options(stage: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if len(args) <= 3 and "transformer_options" not in kwargs:  # they come after x, emb and context
        kwargs["transformer_options"] = {}
    return type(stage).forward(stage, *args, **kwargs)


def is_taken(control: Any) -> bool:
    """Say whether one of our nodes, or another compile node, has been at it."""
    network = getattr(control, "control_model", None)
    return isinstance(network, nn.Module) and (hasattr(type(network), "_uncompiled") or is_compiled(network))


def compiled_control(control: Any, settings: Settings, node_ids: Sequence[str]) -> Any:
    network = getattr(control, "control_model", None) if isinstance(control, comfy.controlnet.ControlBase) else None
    if isinstance(control, comfy.controlnet.ControlLora) or not isinstance(network, nn.Module):
        pass_on(node_ids, f"A {type(control).__name__} gains nothing from compiling, so it is left as it is.")
        return control
    copy = control.copy()
    copy.previous_controlnet = control.previous_controlnet  # `copy` drops it
    kind = getattr(type(control.control_model), "_uncompiled", type(control.control_model))

    def call(network: nn.Module, *args: Any, **kwargs: Any) -> Any:
        device = next(value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        patcher = _patcher_of(network)
        run = _open_run(network) or CompiledRun(settings, ComfyUser(node_ids, "ControlNet"), ControlBlocks())
        with _lasting(run, network, patcher), run.running(network, device, patcher):
            return kind.__call__(network, *args, **kwargs)

    copy.control_model = object.__new__(type(kind.__name__, (kind,), {"__call__": call, "_uncompiled": kind}))
    copy.control_model.__dict__ = vars(control.control_model)
    return copy


def _open_run(network: nn.Module) -> CompiledRun | None:
    """ComfyUI skips a ControlNet's clean-up after an error or Cancel, so a run may be left from an earlier job."""
    run = _runs[network]() if network in _runs else None
    if run is not None and run.job != running_job():
        run.close()
        return None
    return run


def _patcher_of(network: nn.Module) -> Any:
    patchers = comfy.model_management.loaded_models()
    return next((each for each in patchers if each is not None and vars(each.model) is vars(network)), None)


@contextmanager
def _lasting(run: CompiledRun, network: nn.Module, patcher: Any) -> Iterator[None]:
    """The patcher holds the run until its clean-up. Without one, the run ends with this call."""
    key = f"{KEY}-{id(run)}"

    def end(patcher: Any) -> None:
        patcher.remove_callbacks_with_key(CallbacksMP.ON_CLEANUP, key)
        run.close()

    try:
        yield
    finally:
        if patcher is None:
            run.close()
        elif not patcher.get_callbacks(CallbacksMP.ON_CLEANUP, key):
            patcher.add_callback_with_key(CallbacksMP.ON_CLEANUP, key, end)
            _runs[network] = weakref.ref(run)
