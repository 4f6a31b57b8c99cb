"""Run a job's models, VAEs and ControlNets compiled, from wraps around the methods through which ComfyUI uses them.

The wraps are there only during a job that has the switch on.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_base
import comfy.model_patcher
from torch import nn

from ...compilers.settings import Settings
from ...compilers.support.choices import AS_CHOSEN
from ...compilers.support.reasons import Code, Reason
from ..boundary.names import Feature, has, require
from ..boundary.net import Wrap, contained, wrap
from ..jobs import network_for
from . import control, neighbours, vae
from .run import KEY, CompiledRun, wants_graphs
from .wrapper import SWITCH_SETTINGS, ApplyModelWrapper, has_diffusion_model

Plain = Callable[[], Any]

_SUBJECTS = {"MODEL": "Model", "VAE": "VAE", "CONTROL_NET": "ControlNet"}
_OTHER_COMPILER = Reason(Code.OTHER_COMPILER, "the workflow has another compile node")
_UNUSUAL = Reason(Code.UNSUPPORTED_NETWORK, "it is not of a kind that Quickstep can run")
_PREVIEWS = Reason(Code.NOTHING_TO_GAIN, "it only makes previews between two steps")


class _Job:
    """What the switch keeps during one job: the settings, the open runs, and the wraps to remove."""

    def __init__(self, settings: Settings, left_out: set[str]) -> None:
        self.left_out = left_out
        self.wrapper = ApplyModelWrapper(dataclasses.replace(settings, cuda_graph=wants_graphs(True)), ())
        self.control_settings = dataclasses.replace(self.wrapper.settings, attention=AS_CHOSEN)
        self.vae_settings = dataclasses.replace(settings, attention=AS_CHOSEN)
        #: The patchers that are sampling through our wrapper, by their models.
        self.patchers: dict[nn.Module, Any] = {}
        #: The ControlNets' networks that are in use. Each has a run from its first call on.
        self.controls: dict[nn.Module, CompiledRun | None] = {}
        self.wraps: list[Wrap] = []

    def wrap(self, subject: str, owner: Any, name: str, ours: Callable[..., Any]) -> None:
        """Put `ours` around a class's method until the job ends, unless that has a wrap or can't have one."""
        if (added := wrap(subject, owner, name, ours)) is not None:
            self.wraps.append(added)

    def takes(self, kind: str, network: nn.Module) -> bool:
        """Say whether to compile a network of this kind. If another compile node is in the way, report that.

        `kind` is "MODEL", "VAE" or "CONTROL_NET". One that is left out counts as having another compile node.
        """
        if kind in self.left_out or neighbours.is_compiled(network):
            _pass_over(kind, network, _OTHER_COMPILER)
            return False
        return True

    def end_runs_of(self, model: nn.Module) -> None:
        """End the run of a patcher's model, which is a diffusion model or a ControlNet's network."""
        if (patcher := self.patchers.pop(model, None)) is not None:
            self.wrapper.clean_up(patcher)
        if (run := self.controls.pop(model, None)) is not None:
            run.close()


_job: _Job | None = None


def _pass_over(kind: str, network: object, reason: Reason) -> None:
    """Report why a network of this kind runs without us."""
    network_for(_SUBJECTS[kind], (), type(network).__name__).pass_over(reason)


@contextmanager
def switched_on(settings: Settings, left_out: set[str]) -> Iterator[None]:
    """Run networks compiled within this context, except the kinds `left_out`: "MODEL", "VAE" or "CONTROL_NET".

    `settings.cuda_graph` counts only for VAEs: the others ask for graphs anyway. `settings.attention` counts only for
    models. This can't be nested, and ends all open runs as it ends.
    """
    global _job
    require(Feature.BLOCKS)
    _job = job = _Job(settings, left_out)
    token = SWITCH_SETTINGS.set(None if "MODEL" in left_out else job.wrapper.settings)
    try:
        _wrap_methods(job)
        yield
    finally:
        _job = None
        SWITCH_SETTINGS.reset(token)
        for each in job.wraps:
            each.remove()
        for model in [*job.patchers, *job.controls]:  # ComfyUI skips some clean-ups after an error or Cancel
            with contained("The next job"):
                job.end_runs_of(model)


def _wrap_methods(job: _Job) -> None:
    """Wrap ComfyUI's methods. This is repeated around each sampling, since a node may have replaced one."""
    patcher = comfy.model_patcher.ModelPatcher
    job.wrap("The model", patcher, "cleanup", _clean_up)
    if has(Feature.MODELS):
        job.wrap("The model", patcher, "pre_run", _start_model)
        job.wrap("The model", patcher, "get_attachment", _get_attachment)
        job.wrap("The model", comfy.model_base.BaseModel, "apply_model", _apply_model)
    if has(Feature.VAES):
        for name in vae.METHODS:
            job.wrap("The VAE", vae.base_class(), name, _use_vae)
    if has(Feature.CONTROLNETS):
        job.wrap("The ControlNet", control.base_class(), "pre_run", _start_control)


def _start_model(plain: Plain, patcher: Any, *args: Any, **kwargs: Any) -> Any:
    """Take a model on for the sampling that follows, if it suits. This wraps `ModelPatcher.pre_run`."""
    if (job := _job) is not None:
        job.end_runs_of(patcher.model)
        _wrap_methods(job)
        if not has_diffusion_model(patcher):
            if isinstance(patcher.model, comfy.model_base.BaseModel):  # other patchers hold ControlNets and the like
                _pass_over("MODEL", patcher.model, _UNUSUAL)
        elif not ApplyModelWrapper.is_on(patcher) and job.takes("MODEL", patcher.model.diffusion_model):
            job.wrapper.start_run(patcher)
            job.patchers[patcher.model] = patcher
    return plain()


def _apply_model(plain: Plain, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a model compiled if the job has taken it on. This wraps `BaseModel.apply_model`."""
    job = _job
    if job is None or model not in job.patchers:
        return plain()
    return job.wrapper.apply_model(plain, model, args, kwargs)


def _clean_up(plain: Plain, patcher: Any, *args: Any, **kwargs: Any) -> Any:
    """End the run of a patcher's model, after ComfyUI's own clean-up. This wraps `ModelPatcher.cleanup`."""
    try:
        return plain()
    finally:
        if (job := _job) is not None:
            job.end_runs_of(patcher.model)
            _wrap_methods(job)


def _get_attachment(plain: Plain, patcher: Any, key: Any) -> Any:
    """Answer a pack that asks for Quickstep by name, as docs/packs.md describes.

    Our node's wrapper comes first, and else the job's, or None if the job doesn't take the model.
    """
    job = _job
    if job is None or key != KEY or not has_diffusion_model(patcher):
        return plain()
    return plain() or (job.wrapper if job.takes("MODEL", patcher.model.diffusion_model) else None)


def _use_vae(plain: Plain, autoencoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Encode or decode compiled, except between two steps, where a VAE makes previews.

    A VAE that has our node is left to that. One that is unusual, or has another compile node, runs uncompiled.
    """
    job = _job
    if job is None or vae.has_our_node(autoencoder):
        return plain()
    if not vae.is_comfy_vae(autoencoder):
        _pass_over("VAE", autoencoder, _UNUSUAL)
        return plain()
    if job.wrapper.is_running:
        _pass_over("VAE", autoencoder.first_stage_model, _PREVIEWS)
        return plain()
    if not job.takes("VAE", autoencoder.first_stage_model):
        return plain()
    return vae.run_compiled(plain, autoencoder, job.vae_settings, ())


def _start_control(plain: Plain, controlnet: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap the class of a ControlNet's network, since packs build ControlNets of their own around that.

    This ends the network's earlier run. A ControlNet that has our node, or that the job can't take, is left as it is.
    """
    if (job := _job) is None:
        return plain()
    if (network := control.network_of(controlnet)) is None:
        _pass_over("CONTROL_NET", controlnet, control.no_gain_reason(controlnet))
        return plain()
    job.end_runs_of(network)
    kind: Any = type(network)
    if kind.__module__.startswith("torch."):
        _pass_over("CONTROL_NET", network, _UNUSUAL)
    elif not control.has_our_node(network) and job.takes("CONTROL_NET", network):
        job.wrap("The ControlNet", kind, "__call__", _call_control)
        job.controls[network] = None
    return plain()


def _call_control(plain: Plain, network: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a ControlNet's network compiled if the job has taken it on. Its first call starts the run."""
    job = _job
    if job is None or network not in job.controls:
        return plain()
    run = job.controls[network] or control.new_run(network, job.control_settings, ())
    job.controls[network] = run
    with run.running(network, control.device_of(args, kwargs), control.patcher_of(network)):
        return plain()
