"""A VAE whose blocks run compiled."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ..compilers.discovery import find_blocks, is_flat
from ..compilers.host import Restated
from ..compilers.settings import Settings
from .host import ComfyHost
from .mixins import Mixin
from .run import Run

_SLOTS = 2  # of Wan's cache of earlier frames: one for each convolution of a residual block


def compiled_vae(vae: Any, settings: Settings, node_ids: Sequence[str]) -> Any:
    vae.throw_exception_if_invalid()
    return _Vae.added_to(copy.copy(vae), settings, node_ids)


def _compiled(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = Run(self.first_stage_model, VaeHost(self.quickstep_node_ids), self.quickstep_settings)
        try:
            with run.compiled(self.device):
                return getattr(super(_Vae, self), name)(*args, **kwargs)
        finally:
            run.end()

    return method


class _Vae(Mixin):
    decode, decode_tiled, encode, encode_tiled = map(_compiled, ("decode", "decode_tiled", "encode", "encode_tiled"))


class VaeHost(ComfyHost):
    def __init__(self, node_ids: Sequence[str] = ()) -> None:
        super().__init__(node_ids)
        self._windows: dict[nn.Module, _Window] = {}

    def blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        """Resamplers are in no list, but are a third of the work. Attention is little, and slices by free memory."""
        repeated = set(find_blocks(model).values())

        def search(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
            for name, child in parent.named_children():
                if hasattr(child, "optimized_attention"):
                    continue
                if _is_wan_residual(child) or ((child in repeated or is_flat(child)) and not _takes_cache(child)):
                    yield prefix + name, child
                else:
                    yield from search(child, f"{prefix}{name}.")

        return dict(search(model, ""))

    def kind(self, module: nn.Module) -> str:
        return super().kind(module.block if isinstance(module, _Window) else module)

    def restate(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Restated | None:
        """Wan's blocks all write into one list. Given only their own slots, blocks of one shape share a build."""
        if not _is_wan_residual(module):
            return None
        named = inspect.signature(type(module).forward).bind(module, *args, **kwargs).arguments
        _, x, *_ = named.values()
        others = dict(list(named.items())[2:])
        cache, position = others.pop("feat_cache", None), others.pop("feat_idx", None)
        if cache is None or position is None:
            return None

        def finish(result: Any) -> Any:
            output, slots, used = result
            cache[position[0] : position[0] + len(slots)] = slots
            position[0] += used
            return output

        if module not in self._windows:
            self._windows[module] = _Window(module)
        return self._windows[module], (x, cache[position[0] : position[0] + _SLOTS]), others, finish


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


def _takes_cache(module: nn.Module) -> bool:
    return "feat_cache" in inspect.signature(type(module).forward).parameters
