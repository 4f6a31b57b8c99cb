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
from .unfollowed import unfollowed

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
        """Turn a call that mutates the kept frames into a pure call of this window. None means that it keeps nothing.

        `others` are the call's arguments after `x`, by name. Those that hold the frames are taken out of it.
        """
        raise NotImplementedError

    def _count(self, is_keeper: Callable[[nn.Module], bool]) -> int:
        """Count the block's modules for which `is_keeper` holds."""
        return sum(map(is_keeper, self.block.modules()))


class _Wan(Window):
    """The window for Wan, whose blocks all write into one list, at a position that they move on."""

    def functionalize(self, x: Tensor, others: dict[str, Any]) -> FunctionalCall | None:
        """Pass the block its own slots of the list. None means that the call has no list.

        A call whose first slot is not yet full is marked to run eagerly.
        """
        cache = others.pop("feat_cache", None)
        position = others.pop("feat_idx", None)
        if cache is None or position is None:
            return None

        def finish(result: Any) -> Any:
            """Write the new slots into the list, move the position on, and return the block's output."""
            output, slots, used = result
            cache[position[0] : position[0] + len(slots)] = slots
            position[0] += used
            return output

        is_residual = hasattr(self.block, "residual")
        max_slots = 2 if is_residual or "down" in self.block.mode else 1  # type: ignore[operator]
        slots = cache[position[0] : position[0] + max_slots]
        # A downsampler keeps one frame. A resampler of pixels alone keeps none, and is shown the next block's.
        min_frames = _KEPT_FRAMES if is_residual or "up" in self.block.mode else 1  # type: ignore[operator]
        is_filled = bool(slots) and isinstance(slots[0], Tensor) and slots[0].shape[2] >= min_frames
        return FunctionalCall(self, (x, slots), others, finish, None if is_filled else AT_AN_END)

    def forward(self, x: Tensor, slots: list[Any], **others: Any) -> tuple[Tensor, list[Any], int]:
        """Run the block on a copy of its slots. Return its output, the new slots, and how many it has used."""
        slots, position = list(slots), [0]
        return self.block(x, slots, position, **others), slots, position[0]


class _Hunyuan(Window):
    """The window for HunyuanVideo, whose convolutions take frames off the front of one list and add to another."""

    def functionalize(self, x: Tensor, others: dict[str, Any]) -> FunctionalCall | None:
        """Pass the block the frames at the front of the list, one entry for each of its convolutions.

        A call with only one of the two lists is at an end of the video, and is marked to run eagerly.
        """
        old = others.pop("conv_carry_in", None)
        new = others.pop("conv_carry_out", None)
        mine = None if old is None else old[: self._count(is_carried)]

        def finish(result: Any) -> Any:
            """Drop the frames that the block has used, add its new ones, and return its output."""
            output, left, added = result
            if mine is not None:
                del old[: len(mine) - left]
            if new is not None:
                new.extend(added)
            return output

        is_at_an_end = (old is None) != (new is None)  # with neither, this is the whole video
        return FunctionalCall(self, (x, mine), others, finish, AT_AN_END if is_at_an_end else None)

    def forward(self, x: Tensor, old: list[Tensor] | None, **others: Any) -> tuple[Tensor, int, list[Tensor]]:
        """Run the block on a copy of `old`. Return its output, how many entries it left, and the new ones."""
        old, new = None if old is None else list(old), list[Tensor]()
        return self.block(x, conv_carry_in=old, conv_carry_out=new, **others), len(old or ()), new


class _Ltx(Window):
    """The window for LTX, whose modules each keep their own frames, by thread."""

    def functionalize(self, x: Tensor, others: dict[str, Any]) -> FunctionalCall | None:
        """Pass the block this thread's state of each of its modules, and store the new states afterwards."""

        def finish(result: Any) -> Any:
            exchange(self.block, result[1])
            return result[0]

        states = [kept.get(threading.get_ident()) for kept in _states(self.block)]
        return FunctionalCall(self, (x, states), others, finish)

    def forward(self, x: Tensor, states: list[Any], **others: Any) -> tuple[Tensor, list[Any]]:
        """Run the block with these states in the place of its own. Return its output and the new states."""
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

    @unfollowed
    def get(self, thread: int, default: Any = None) -> Any:
        """Return a thread's state, or `default` if it has none."""
        return self._kept.get(thread, default)

    @unfollowed
    def pop(self, thread: int, default: Any) -> Any:
        """Remove and return a thread's state, or return `default` if it has none."""
        return self._kept.pop(thread, default)

    @unfollowed
    def __setitem__(self, thread: int, value: Any) -> None:
        self._kept[thread] = value


def traced_attributes(module: nn.Module) -> dict[str, Any]:
    """Return what a traced copy of a module has in place of the attribute in which it keeps frames, if it has one.

    That is a new, empty `State`, by the attribute's name, and only for LTX's modules. Others get an empty dict.
    """
    return {STATE: State()} if STATE in vars(module) else {}


@unfollowed
def exchange(block: nn.Module, states: list[Any]) -> list[Any]:
    """Give a block's modules these states for this thread, and return those that they had.

    There is one for each module that keeps frames, in the order of `modules()`. None stands for no state.
    """
    thread, holders = threading.get_ident(), _states(block)
    before = [holder.pop(thread, None) for holder in holders]
    for holder, state in zip(holders, states, strict=True):
        if state is not None:
            holder[thread] = state
    return before


def _states(block: nn.Module) -> list[Any]:
    """Return the dict of states, or the `State`, of each of a block's modules that has one."""
    return [vars(part)[STATE] for part in block.modules() if STATE in vars(part)]


def is_carried(module: nn.Module) -> bool:
    """Say whether a module is HunyuanVideo's convolution that carries frames from call to call."""
    return type(module).__name__ == "CarriedConv3d"


def window_for(module: nn.Module) -> Window | None:
    """Return a window around a module, or None if it keeps no frames, or keeps them in a way that we don't know."""
    parameters = inspect.signature(type(module).forward).parameters
    home = type(module).__module__
    if home.startswith("comfy.ldm.wan.vae") and type(module).__name__ in ("ResidualBlock", "Resample"):
        return _Wan(module)
    if "conv_carry_in" in parameters and any(map(is_carried, module.modules())):
        return _Hunyuan(module)
    return _Ltx(module) if STATE in vars(module) and home.startswith("comfy.ldm.lightricks.") else None


def keeps_frames(module: nn.Module) -> bool:
    """Say whether a module keeps frames between calls in Wan's way or LTX's, itself or in its parts."""
    return "feat_cache" in inspect.signature(type(module).forward).parameters or bool(_states(module))
