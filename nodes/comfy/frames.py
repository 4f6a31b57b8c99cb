"""Video VAEs decode a few frames at a time, and their blocks keep the last ones for the next call.

A program can keep nothing. So each such block is put as a function that takes the frames that it has kept, and returns
those to keep. There is one way of keeping them for each of three makers.

At a video's ends, a block has fewer frames to work on, and each such call would need a build of its own. Those of Wan
and HunyuanVideo run eagerly, since they are a small part of the work. LTX's few large chunks are all compiled.
"""

import inspect
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...compilers.blocks.host import FunctionalCall

#: LTX's modules each have a dictionary of this name, by thread.
STATE = "temporal_cache_state"
AT_AN_END = "the first and last frames of a video would each need builds of their own"
#: The frames that a causal convolution keeps, once it has seen so many.
_KEPT_FRAMES = 2


class Window(nn.Module):
    """Shows a block only its own part of the kept frames, so that blocks of one shape share a build."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def functionalize(self, x: Tensor, others: dict[str, Any]) -> FunctionalCall | None:
        """None means that this call keeps nothing."""
        raise NotImplementedError

    def _count(self, is_keeper: Callable[[nn.Module], bool]) -> int:
        return sum(map(is_keeper, self.block.modules()))


class _Wan(Window):
    """All blocks write into one list, at a position that they move on."""

    def functionalize(self, x: Tensor, others: dict[str, Any]) -> FunctionalCall | None:
        cache, position = others.pop("feat_cache", None), others.pop("feat_idx", None)
        if cache is None or position is None:
            return None

        def finish(result: Any) -> Any:
            output, slots, used = result
            cache[position[0] : position[0] + len(slots)] = slots
            position[0] += used
            return output

        is_residual = hasattr(self.block, "residual")
        most = 2 if is_residual or "down" in self.block.mode else 1  # type: ignore[operator]
        slots = cache[position[0] : position[0] + most]
        # A downsampler keeps one frame. A resampler of pixels alone keeps none, and is shown the next block's.
        least = _KEPT_FRAMES if is_residual or "up" in self.block.mode else 1  # type: ignore[operator]
        is_filled = bool(slots) and isinstance(slots[0], Tensor) and slots[0].shape[2] >= least
        return FunctionalCall(self, (x, slots), others, finish, None if is_filled else AT_AN_END)

    def forward(self, x: Tensor, slots: list[Any], **others: Any) -> tuple[Tensor, list[Any], int]:
        slots, position = list(slots), [0]
        return self.block(x, slots, position, **others), slots, position[0]


class _Hunyuan(Window):
    """Each convolution takes its frames off the front of one list, and adds the new ones to another."""

    def functionalize(self, x: Tensor, others: dict[str, Any]) -> FunctionalCall | None:
        old, new = others.pop("conv_carry_in", None), others.pop("conv_carry_out", None)
        mine = None if old is None else old[: self._count(is_carried)]

        def finish(result: Any) -> Any:
            output, left, added = result
            if mine is not None:
                del old[: len(mine) - left]
            if new is not None:
                new.extend(added)
            return output

        is_at_an_end = (old is None) != (new is None)  # with neither, this is the whole video
        return FunctionalCall(self, (x, mine), others, finish, AT_AN_END if is_at_an_end else None)

    def forward(self, x: Tensor, old: list[Tensor] | None, **others: Any) -> tuple[Tensor, int, list[Tensor]]:
        old, new = None if old is None else list(old), list[Tensor]()
        return self.block(x, conv_carry_in=old, conv_carry_out=new, **others), len(old or ()), new


class _Ltx(Window):
    def functionalize(self, x: Tensor, others: dict[str, Any]) -> FunctionalCall | None:
        def finish(result: Any) -> Any:
            exchange(self.block, result[1])
            return result[0]

        return FunctionalCall(
            self, (x, [kept.get(threading.get_ident()) for kept in _states(self.block)]), others, finish
        )

    def forward(self, x: Tensor, states: list[Any], **others: Any) -> tuple[Tensor, list[Any]]:
        before = exchange(self.block, states)
        try:
            output = self.block(x, **others)
        finally:
            after = exchange(self.block, before)
        return output, after


class State:
    """What a traced LTX module has in place of its dictionary. A trace follows none of this."""

    def __init__(self) -> None:
        self._kept: dict[int, Any] = {}

    def get(self, thread: int, default: Any = None) -> Any:
        return self._kept.get(thread, default)

    def pop(self, thread: int, default: Any) -> Any:
        return self._kept.pop(thread, default)

    def __setitem__(self, thread: int, value: Any) -> None:
        self._kept[thread] = value


def exchange(block: nn.Module, states: list[Any]) -> list[Any]:
    """Give a block's modules these states for this thread, and return those that they had."""
    thread, holders = threading.get_ident(), _states(block)
    before = [holder.pop(thread, None) for holder in holders]
    for holder, state in zip(holders, states, strict=True):
        if state is not None:
            holder[thread] = state
    return before


def _states(block: nn.Module) -> list[Any]:
    return [vars(part)[STATE] for part in block.modules() if STATE in vars(part)]


def is_carried(module: nn.Module) -> bool:
    return type(module).__name__ == "CarriedConv3d"


def window_for(module: nn.Module) -> Window | None:
    """Return None for a module that keeps no frames, or keeps them in a way that we don't know."""
    parameters, home = inspect.signature(type(module).forward).parameters, type(module).__module__
    if home.startswith("comfy.ldm.wan.vae") and type(module).__name__ in ("ResidualBlock", "Resample"):
        return _Wan(module)
    if "conv_carry_in" in parameters and any(map(is_carried, module.modules())):
        return _Hunyuan(module)
    return _Ltx(module) if STATE in vars(module) and home.startswith("comfy.ldm.lightricks.") else None


def keeps_frames(module: nn.Module) -> bool:
    return "feat_cache" in inspect.signature(type(module).forward).parameters or bool(_states(module))
