"""A VAE whose blocks run compiled."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import comfy.sd
from torch import Tensor, nn

from ...compilers.blocks.arguments import Call
from ...compilers.blocks.discovery import find_blocks, is_flat
from ...compilers.blocks.host import FunctionalCall
from ...compilers.settings import Settings
from ...compilers.support.reasons import Code, Reason
from ..boundary.net import overriding
from .frames import Window, is_carried, keeps_frames, window_for
from .host import ComfyBlocks, ComfyUser, is_patched
from .run import CompiledRun
from .substitutions import KEPT_FRAMES, is_known, is_stock

METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")
#: The axes of a video tensor.
_BATCH, _CHANNELS, _TIME, _HEIGHT, _WIDTH = range(5)
_ALREADY_FUSED = Reason(Code.NOTHING_TO_GAIN, "ComfyUI runs this VAE with fused kernels of its own")
#: The VAEs whose code between blocks is tested on channels-last tensors.
_TAKE_ANY_LAYOUT = tuple(
    f"comfy.ldm.{name}"
    for name in (
        "wan.vae",
        "lightricks.vae.causal",
        "hunyuan_video.vae",
        "minimax.vae",
        "modules.diffusionmodules.model",
    )
)


def base_class() -> Any:
    """Return ComfyUI's class of VAEs."""
    return comfy.sd.VAE


def is_comfy_vae(vae: Any) -> bool:
    """Say whether this is one of ComfyUI's VAEs, with a torch module as its network and with a device."""
    network = getattr(vae, "first_stage_model", None)
    return isinstance(vae, base_class()) and isinstance(network, nn.Module) and hasattr(vae, "device")


def has_our_node(vae: Any) -> bool:
    """Say whether a VAE has come out of our node."""
    return hasattr(vae, "quickstep")


def compiled_vae(vae: Any, settings: Settings, node_ids: Sequence[str]) -> Any:
    """Return a shallow copy of a VAE that encodes and decodes compiled.

    ComfyUI offers no wrappers around a VAE, so a copy gets a subclass. It shares the original's network. For a VAE that
    has come out of our node, the new settings replace the old.
    """
    vae = copy.copy(vae)
    if not has_our_node(vae):
        vae.__class__ = _subclass(vae.__class__)
    vae.quickstep = (settings, node_ids)
    return vae


def run_compiled(plain: Callable[[], Any], vae: Any, settings: Settings, node_ids: Sequence[str]) -> Any:
    """Make one use of a VAE, which `plain` does, with its blocks compiled.

    `plain` may be called twice, first as a rehearsal, if the VAE's methods are ComfyUI's own. A VAE with fused
    kernels of its own is reported, and runs uncompiled.
    """
    user = ComfyUser(vae.first_stage_model, node_ids, "VAE")
    if _has_fused_path(vae):
        user.network.pass_over(_ALREADY_FUSED)
        return plain()
    run = CompiledRun(settings, user, VaeBlocks())
    with closing(run), run.running(vae.first_stage_model, vae.device) as session:
        return session.rehearsed(plain, vae.device) if session and _may_run_twice(vae) else plain()


def _has_fused_path(vae: Any) -> bool:
    """Say whether ComfyUI runs this VAE with fused kernels of its own.

    After 0.33, Flux 2's VAE has kernels of its own on some GPUs. Each of their bands would need a build.
    """
    homes = {type(each).__module__ for each in vae.first_stage_model.modules() if vars(each).get("fused_norm")}
    tests = [getattr(sys.modules.get(home), "fused_norm_served", None) for home in homes]
    return any(is_served(vae.device, vae.vae_dtype) for is_served in filter(None, tests))


def _may_run_twice(vae: Any) -> bool:
    """Say whether its methods are ComfyUI's own. A pack's could count its calls, or write into its input."""
    kind = type(vae).__base__ if has_our_node(vae) else type(vae)
    return all(name not in vars(vae) and is_stock(getattr(kind, name)) for name in METHODS)


@functools.cache
def _subclass(base: Any) -> type:
    """Return a subclass of a VAE's class whose `METHODS` run compiled."""
    return type(base.__name__, (base,), {name: overriding("The VAE", base, name, _use) for name in METHODS})


def _use(plain: Callable[[], Any], vae: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make one use of a VAE, which `plain` does, with the settings that our node has put on it."""
    return run_compiled(plain, vae, *vae.quickstep)


def _free_axes_of(tensor: Tensor) -> list[int]:
    """Return the axes whose sizes may vary, for one of the tensors that a window is called with.

    For a video they are batch, height and width, and time beyond two frames. For any other tensor, the first two.
    """
    if tensor.ndim != 5:  # not a video
        return [_BATCH, _CHANNELS]
    axes = [_BATCH, _HEIGHT, _WIDTH]
    # Code that takes the last two frames of several would read outside a single one, so few frames are fixed.
    if tensor.shape[_TIME] > 2:
        axes.append(_TIME)
    return axes


class VaeBlocks(ComfyBlocks):
    """A VAE's blocks. Those that keep frames between calls are compiled through a `Window`."""

    makes_one_pass = True

    def __init__(self) -> None:
        self._windows: dict[nn.Module, Window | None] = {}
        self._is_patched = True

    def find(self, model: nn.Module) -> dict[str, nn.Module]:
        """Return the VAE's blocks by path, with its resamplers and without its attention.

        Resamplers are in no list, but are a third of the work. Attention is little, and slices by free memory. This
        also notes the windows for `functionalize`, and the answer for `is_seen_by_patch`.
        """
        repeated = set(find_blocks(model).values())
        self._is_patched = is_patched(model)

        def search(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
            """Yield the path and module of each block below `parent`, and note each module's window."""
            for name, child in parent.named_children():
                if hasattr(child, "optimized_attention") or is_carried(child):  # the latter is one convolution
                    continue
                self._windows[child] = window = window_for(child) if is_known(KEPT_FRAMES) else None
                if window is not None or ((child in repeated or is_flat(child)) and not keeps_frames(child)):
                    yield prefix + name, child
                else:
                    yield from search(child, f"{prefix}{name}.")

        return dict(search(model, ""))

    def kind(self, module: nn.Module) -> str:
        """Return the name of the block's class, and not that of its window."""
        return super().kind(module.block if isinstance(module, Window) else module)

    def keeps_layout(self, module: nn.Module) -> bool:
        """Say whether the block belongs to a VAE that is tested on channels-last tensors."""
        block = module.block if isinstance(module, Window) else module
        return type(block).__module__.startswith(_TAKE_ANY_LAYOUT)

    def is_seen_by_patch(self, module: nn.Module) -> bool:
        """Say whether another pack's code ran anywhere in the VAE at the last `find`. Before the first, say True."""
        return self._is_patched

    def free_axes(self, module: nn.Module, call: Call) -> list[list[int]] | None:
        """Return the axes of each of a window's tensors whose sizes may vary. None, for other blocks, means all."""
        if not isinstance(module, Window):
            return None
        return [_free_axes_of(tensor) for tensor in call.tensors]

    def functionalize(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> FunctionalCall:
        """Turn a call that mutates the kept frames into a pure call of the block's window. Others stay as they are."""
        window = self._windows.get(module)
        if window is None or not is_known(KEPT_FRAMES):
            return FunctionalCall(module, args, kwargs)
        bound = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
        _, (_, x), *others = bound.arguments.items()  # `self`, the input, and the rest by name
        return window.functionalize(x, dict(others)) or FunctionalCall(module, args, kwargs)
