"""A ControlNet whose network runs compiled.

ComfyUI offers no wrappers around one, and other nodes build ControlNets of their own around the network. So it is the
network that changes: the copy gets another face of it, which shares all its attributes and compiles when it is called.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.controlnet
import comfy.model_management
import comfy.patcher_extension
import torch
from comfy.ldm.modules.diffusionmodules import openaimodel
from torch import Tensor, nn

from ...compilers.settings import Settings
from ...compilers.support.reasons import Code, Reason
from ..boundary.names import Feature, has
from ..boundary.net import entry_point, overriding
from ..jobs import running_job
from ..unused import pass_on
from .host import ComfyBlocks, ComfyUser
from .run import KEY, CompiledRun
from .substitutions import CONTROL_STAGE, is_known

_runs: weakref.WeakKeyDictionary[nn.Module, weakref.ref[CompiledRun]] = weakref.WeakKeyDictionary()
#: What ComfyUI's transformers write into their options before they read it.
_SCRATCH_OPTIONS = {"activations_shape", "block_index"}


class ControlBlocks(ComfyBlocks):
    def rewritten(self, model: nn.Module) -> Mapping[nn.Module, Callable[..., Any]]:
        """Give each stage of an SD ControlNet options of its own.

        The network passes none, so its transformers write into a default argument that outlasts the call. A CUDA graph
        of the whole step could not repeat that write.
        """
        if not has(Feature.UNET_LAYOUT) or not is_known(CONTROL_STAGE):
            return {}
        stage, function = openaimodel.TimestepEmbedSequential, openaimodel.forward_timestep_embed
        default = getattr(inspect.signature(function).parameters.get("transformer_options"), "default", None)
        if type(default) is not dict or default.keys() - _SCRATCH_OPTIONS:  # a pack passes its patches this way
            return {}
        return {module: _with_own_options for module in model.modules() if type(module) is stage}


def _with_own_options(stage: nn.Module, *args: Any, **kwargs: Any) -> Any:
    is_without = len(args) <= 3 and "transformer_options" not in kwargs  # they come after x, emb and context
    if is_without and is_known(CONTROL_STAGE):
        kwargs["transformer_options"] = {}
    return type(stage).forward(stage, *args, **kwargs)


def base_class() -> Any:
    return comfy.controlnet.ControlBase


def network_of(control: Any) -> nn.Module | None:
    """Return the network of a ControlNet, if it is of a kind that gains from compiling."""
    if not isinstance(control, base_class()) or isinstance(control, comfy.controlnet.ControlLora):
        return None
    network = getattr(control, "control_model", None)
    return network if isinstance(network, nn.Module) else None


def gains_nothing(control: Any) -> Reason:
    return Reason(Code.NOTHING_TO_GAIN, f"a {type(control).__name__} gains nothing from compiling")


def has_our_node(network: nn.Module) -> bool:
    return hasattr(type(network), "_uncompiled")


def new_run(network: nn.Module, settings: Settings, node_ids: Sequence[str]) -> CompiledRun:
    return CompiledRun(settings, ComfyUser(network, node_ids, "ControlNet"), ControlBlocks())


def device_of(args: Any, kwargs: dict[str, Any]) -> torch.device:
    return next(value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))


def compiled_control(control: Any, settings: Settings, node_ids: Sequence[str]) -> Any:
    if (original := network_of(control)) is None:
        pass_on(node_ids, "ControlNet", gains_nothing(control))
        return control
    copy = control.copy()
    copy.previous_controlnet = control.previous_controlnet  # `copy` drops it
    kind = getattr(type(original), "_uncompiled", type(original))
    call = overriding("The ControlNet", kind, "__call__", functools.partial(_call, settings, node_ids))
    copy.control_model = object.__new__(type(kind.__name__, (kind,), {"__call__": call, "_uncompiled": kind}))
    copy.control_model.__dict__ = vars(original)
    return copy


def _call(
    settings: Settings, node_ids: Sequence[str], plain: Callable[[], Any], network: Any, /, *args: Any, **kwargs: Any
) -> Any:
    run, patcher = _open_run(network) or new_run(network, settings, node_ids), patcher_of(network)
    with _lasting(run, network, patcher), run.running(network, device_of(args, kwargs), patcher):
        return plain()


def _open_run(network: nn.Module) -> CompiledRun | None:
    """ComfyUI skips a ControlNet's clean-up after an error or Cancel, so a run may be left from an earlier job."""
    run = _runs[network]() if network in _runs else None
    if run is not None and run.job != running_job():
        run.close()
        return None
    return run


def patcher_of(network: nn.Module) -> Any:
    patchers = comfy.model_management.loaded_models()
    return next((each for each in patchers if each is not None and vars(each.model) is vars(network)), None)


@contextmanager
def _lasting(run: CompiledRun, network: nn.Module, patcher: Any) -> Iterator[None]:
    """The patcher holds the run until its clean-up. Without one, the run ends with this call."""
    key, event = f"{KEY}-{id(run)}", comfy.patcher_extension.CallbacksMP.ON_CLEANUP

    @entry_point("The ControlNet")
    def end(patcher: Any) -> None:
        patcher.remove_callbacks_with_key(event, key)
        run.close()

    try:
        yield
    finally:
        if patcher is None:
            run.close()
        elif not patcher.get_callbacks(event, key):
            patcher.add_callback_with_key(event, key, end)
            _runs[network] = weakref.ref(run)
