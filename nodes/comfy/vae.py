"""A VAE whose blocks run compiled."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from torch import Tensor, nn

from ...compilers.blocks.arguments import Call
from ...compilers.blocks.discovery import find_blocks, is_flat
from ...compilers.blocks.host import Restated
from ...compilers.settings import Settings
from ...compilers.support.errors import is_out_of_memory
from .host import ComfyBlocks, ComfyUser
from .run import CompiledRun

_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")
_SLOTS = 2  # of Wan's cache of earlier frames: one for each convolution of a residual block


def compiled_vae(vae: Any, settings: Settings, node_ids: Sequence[str]) -> Any:
    """ComfyUI offers no wrappers around a VAE, so a copy gets a subclass."""
    vae.throw_exception_if_invalid()
    vae = copy.copy(vae)
    if not hasattr(vae, "quickstep"):
        vae.__class__ = _subclass(vae.__class__)
    vae.quickstep = (settings, node_ids)
    return vae


@functools.cache
def _subclass(base: Any) -> type:
    def compiled(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            settings, node_ids = self.quickstep
            run = CompiledRun(settings, VaeUser(node_ids), VaeBlocks())
            with closing(run), run.running(self.first_stage_model, self.device):
                return getattr(base, name)(self, *args, **kwargs)

        return method

    return type(base.__name__, (base,), {name: compiled(name) for name in _METHODS})


class VaeUser(ComfyUser):
    def must_propagate(self, error: Exception) -> bool:
        """ComfyUI would answer a shortage with tiles, which change the picture. The eager block may still fit."""
        return super().must_propagate(error) and not is_out_of_memory(error)


class VaeBlocks(ComfyBlocks):
    def __init__(self) -> None:
        self._windows: dict[nn.Module, _Window] = {}

    def find(self, model: nn.Module) -> dict[str, nn.Module]:
        """Resamplers are in no list, but are a third of the work. Attention is little, and slices by free memory."""
        repeated = set(find_blocks(model).values())

        def search(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
            for name, child in parent.named_children():
                if hasattr(child, "optimized_attention"):
                    continue
                if _is_wan_residual(child) or ((child in repeated or is_flat(child)) and not _keeps_frames(child)):
                    yield prefix + name, child
                else:
                    yield from search(child, f"{prefix}{name}.")

        return dict(search(model, ""))

    def kind(self, module: nn.Module) -> str:
        return super().kind(module.block if isinstance(module, _Window) else module)

    def free_axes(self, module: nn.Module, call: Call) -> list[list[int]] | None:
        """Code that takes the last two frames of several would read outside a single one, so their number is fixed."""
        return [[0, 3, 4] for _ in call.tensors] if isinstance(module, _Window) else None

    def restate(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Restated:
        """Wan's blocks all write into one list. Given only their own slots, blocks of one shape share a build."""
        if not _is_wan_residual(module):
            return Restated(module, args, kwargs)
        named = inspect.signature(type(module).forward).bind(module, *args, **kwargs).arguments
        _, x, *_ = named.values()
        others = dict(list(named.items())[2:])
        cache, position = others.pop("feat_cache", None), others.pop("feat_idx", None)
        if cache is None or position is None:
            return Restated(module, args, kwargs)

        def finish(result: Any) -> Any:
            output, slots, used = result
            cache[position[0] : position[0] + len(slots)] = slots
            position[0] += used
            return output

        if module not in self._windows:
            self._windows[module] = _Window(module)
        return Restated(self._windows[module], (x, cache[position[0] : position[0] + _SLOTS]), others, finish)


class _Window(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor, slots: list[Any], **others: Any) -> tuple[Tensor, list[Any], int]:
        slots, position = list(slots), [0]
        return self.block(x, slots, position, **others), slots, position[0]


def _is_wan_residual(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == "ResidualBlock" and kind.__module__.startswith("comfy.ldm.wan.vae")


def _keeps_frames(module: nn.Module) -> bool:
    is_given_them = "feat_cache" in inspect.signature(type(module).forward).parameters
    return is_given_them or any(hasattr(part, "temporal_cache_state") for part in module.modules())
