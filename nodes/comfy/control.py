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
    """A ControlNet's blocks."""

    def rewritten(self, model: nn.Module) -> Mapping[nn.Module, Callable[..., Any]]:
        """Give each stage of an SD ControlNet options of its own.

        The network passes none, so its transformers write into a default argument that outlasts the call. A CUDA graph
        of the whole step could not repeat that write. Nothing is rewritten if ComfyUI's code for a stage is not as we
        know it, or a pack has put entries into that default.
        """
        if not has(Feature.UNET_LAYOUT) or not is_known(CONTROL_STAGE):
            return {}
        stage = openaimodel.TimestepEmbedSequential
        function = openaimodel.forward_timestep_embed
        default = getattr(inspect.signature(function).parameters.get("transformer_options"), "default", None)
        if type(default) is not dict or default.keys() - _SCRATCH_OPTIONS:  # a pack passes its patches this way
            return {}
        return {module: _with_own_options for module in model.modules() if type(module) is stage}


def _with_own_options(stage: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run a stage's own `forward`, with a new dict as its options if the call passes none."""
    is_without = len(args) <= 3 and "transformer_options" not in kwargs  # they come after x, emb and context
    if is_without and is_known(CONTROL_STAGE):
        kwargs["transformer_options"] = {}
    return type(stage).forward(stage, *args, **kwargs)


def base_class() -> Any:
    """Return ComfyUI's base class of ControlNets."""
    return comfy.controlnet.ControlBase


def network_of(control: Any) -> nn.Module | None:
    """Return the network of a ControlNet, or None if it is not of a kind that gains from compiling.

    None is for a ControlLora, and for anything without a module as its `control_model`, such as a T2I adapter.
    """
    if not isinstance(control, base_class()) or isinstance(control, comfy.controlnet.ControlLora):
        return None
    network = getattr(control, "control_model", None)
    return network if isinstance(network, nn.Module) else None


def no_gain_reason(control: Any) -> Reason:
    """Return the reason to report for a ControlNet in which `network_of` finds nothing to compile."""
    return Reason(Code.NOTHING_TO_GAIN, f"a {type(control).__name__} gains nothing from compiling")


def has_our_node(network: nn.Module) -> bool:
    """Say whether a ControlNet's network has come out of our node."""
    return hasattr(type(network), "_uncompiled")


def new_run(network: nn.Module, settings: Settings, node_ids: Sequence[str]) -> CompiledRun:
    """Return a run for a ControlNet's network, which has not started yet."""
    return CompiledRun(settings, ComfyUser(network, node_ids, "ControlNet"), ControlBlocks())


def device_of(args: Any, kwargs: dict[str, Any]) -> torch.device:
    """Return the device of a call's first tensor argument.

    Tensors within lists or dicts don't count. Raise StopIteration if there is none.
    """
    return next(value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))


def compiled_control(control: Any, settings: Settings, node_ids: Sequence[str]) -> Any:
    """Return a copy of a ControlNet whose network runs compiled, or the ControlNet itself if it would gain nothing.

    The copy shares the original's weights and previous ControlNet. In the second case, the user is told why.
    """
    if (original := network_of(control)) is None:
        pass_on(node_ids, "ControlNet", no_gain_reason(control))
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
    """Make one call of a ControlNet's network, which `plain` does, compiled in its open run or in a new one."""
    run = _open_run(network) or new_run(network, settings, node_ids)
    patcher = patcher_of(network)
    with _lasting(run, network, patcher), run.running(network, device_of(args, kwargs), patcher):
        return plain()


def _open_run(network: nn.Module) -> CompiledRun | None:
    """Return the network's run in this job, or None. Close one from an earlier job.

    ComfyUI skips a ControlNet's clean-up after an error or Cancel, so a run may be left from an earlier job.
    """
    run = _runs[network]() if network in _runs else None
    if run is not None and run.job != running_job():
        run.close()
        return None
    return run


def patcher_of(network: nn.Module) -> Any:
    """Return the loaded patcher whose model is this network or shares its attributes, or None."""
    patchers = comfy.model_management.loaded_models()
    return next((each for each in patchers if each is not None and vars(each.model) is vars(network)), None)


@contextmanager
def _lasting(run: CompiledRun, network: nn.Module, patcher: Any) -> Iterator[None]:
    """Leave the run open after this context, until the patcher's clean-up. Without a patcher, close it at the end."""
    key = f"{KEY}-{id(run)}"
    event = comfy.patcher_extension.CallbacksMP.ON_CLEANUP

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
