"""The soft GPU: an NVIDIA card made of software, for machines that have none. See docs/soft-gpu.md."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Literal

Mode = Literal["numbers", "counts"]
#: The streams that do their work only when something waits for it: the default stream, all others, or none.
Late = Literal["main", "side", ""]

IS_PRESENT = "SOFT_GPU" in os.environ
COMPUTES = IS_PRESENT and os.environ.get("SOFT_GPU_MODE") == "numbers"
#: In the mode "counts", which is called the null GPU, every result is zero.
IS_NULL = IS_PRESENT and not COMPUTES


def take_faults() -> list[str]:
    """Wait for the card. Return what it could not compute, or a real one would have refused, since the last call."""
    function = ctypes.CDLL("libcuda.so.1").soft_gpu_take_faults
    function.restype = ctypes.c_char_p
    return list(dict.fromkeys(function().decode().split("\f")[:-1]))


def set_late(streams: Late) -> None:
    """Finish all work, and from now on hold back that of these streams until something waits for it."""
    ctypes.CDLL("libcuda.so.1").soft_gpu_set_late(streams.encode())


@contextlib.contextmanager
def late(streams: Late) -> Iterator[None]:
    set_late(streams)
    try:
        yield
    finally:
        set_late(os.environ.get("SOFT_GPU_LATE", ""))
