"""ComfyUI after 0.33 records a step's allocations and replays them. Memory that outlives the step must stay out."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_MODULE, _PAUSE = "comfy.model_prefetch", "pause_malloc_graph"
_lock = threading.Lock()


class _Depth(threading.local):
    """How many pauses this thread is within."""

    pauses = 0


_depth = _Depth()


class _CountedPause:
    """A pause of the recording that may lie within another.

    ComfyUI's pause is a flag, so one that ended within another would end both. Only the outermost reaches it.
    """

    def __init__(self, pause: Callable[[], AbstractContextManager[Any]]) -> None:
        self._pause = pause
        self._entered: list[AbstractContextManager[Any]] = []

    def __enter__(self) -> None:
        context = nullcontext() if _depth.pauses else self._pause()
        context.__enter__()
        self._entered.append(context)
        _depth.pauses += 1

    def __exit__(self, *error: Any) -> None:
        _depth.pauses -= 1
        self._entered.pop().__exit__(*error)


class _Counting:
    """Stands for ComfyUI's function while any thread runs a network through us."""

    def __init__(self, original: Callable[..., AbstractContextManager[Any]]) -> None:
        self.original = original
        self.users = 0

    def __call__(self, *args: Any, **kwargs: Any) -> _CountedPause:
        return _CountedPause(lambda: self.original(*args, **kwargs))


@contextmanager
def counting_pauses() -> Iterator[None]:
    """Let ComfyUI's pauses and ours lie within one another in this context, by replacing its pause function."""
    module = sys.modules.get(_MODULE)
    with _lock:
        if (counting := getattr(module, _PAUSE, None)) is not None:
            counting = counting if type(counting) is _Counting else _Counting(counting)
            counting.users += 1
            setattr(module, _PAUSE, counting)
    try:
        yield
    finally:
        with _lock:
            if counting is not None:
                counting.users -= 1
                if not counting.users and getattr(module, _PAUSE) is counting:
                    setattr(module, _PAUSE, counting.original)


def paused() -> AbstractContextManager[Any]:
    """Return a context in which ComfyUI records no allocations. It does nothing in releases that never record."""
    return getattr(sys.modules.get(_MODULE), _PAUSE, nullcontext)()


def may_record(device: torch.device) -> bool:
    """Say whether ComfyUI's recording of allocations is enabled for this device."""
    is_enabled = getattr(sys.modules.get(_MODULE), "malloc_graph_enabled", None)
    return is_enabled is not None and bool(is_enabled(device))
