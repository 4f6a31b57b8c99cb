"""Facts about this computer. This imports on any release of torch."""

import ctypes
import functools
import os
import platform
import re
import shutil
import sys
from pathlib import Path

import torch

OLDEST_TORCH = (2, 8)

# The instruction sets that -march=native may turn on. The kernel's list also holds flags that no compiler uses.
_INSTRUCTIONS = re.compile(r"s?sse|avx|amx|fma|f16c|bmi|abm|adx|movbe|popcnt|gfni|vaes|asimd|sve|bf16|i8mm|fphp")


@functools.cache
def program_stamp(name: str, path: str | None) -> float:
    """Return a program's modification time, which changes when an installer replaces it, or 0 if it is not found.

    The answer is kept for each `name` and search `path` until the process ends.
    """
    program = shutil.which(name, path=path)
    return os.stat(program).st_mtime if program else 0


def torch_release() -> tuple[int, ...]:
    """Return torch's major and minor version, such as (2, 8)."""
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def unsupported() -> str | None:
    """Return why Quickstep can't run on this torch, or None if it can."""
    if torch_release() >= OLDEST_TORCH:
        return None
    return f"torch {torch.__version__} is too old. Update it to {'.'.join(map(str, OLDEST_TORCH))} or later"


def has_fast_blas() -> bool:
    """Say whether torch's own matmul runs at full speed on this CPU: it has MKL, and the CPU is Intel's.

    Nothing is timed. MKL reaches the peak only on Intel's processors.
    """
    return torch.backends.mkl.is_available() and "GenuineIntel" in _cpu_details()


@functools.cache
def _cpu_details() -> str:
    """Return /proc/cpuinfo on Linux, and elsewhere the platform's description of the processor."""
    return Path("/proc/cpuinfo").read_text(encoding="utf-8") if platform.system() == "Linux" else platform.processor()


def processor_name() -> str:
    """Return the CPU's model name for the user, followed by "(CPU)"."""
    line = re.search(r"^model name\s*:(.*)$", _cpu_details(), re.MULTILINE)
    name = line[1].strip() if line else platform.processor()
    return f"{name or 'CPU'} (CPU)"


def cpu_flags() -> list[str]:
    """Return the CPU's instruction sets that a compiler may use. Only Linux lists any."""
    line = re.search(r"^(?:flags|Features)\s*:(.*)$", _cpu_details(), re.MULTILINE)
    flags = line[1].split() if line else []
    return [flag for flag in flags if _INSTRUCTIONS.match(flag)]


def return_free_pages() -> None:
    """Have glibc return its free memory to the system. With another C library, do nothing.

    glibc keeps freed blocks that lie between live ones, and seldom reuses them for tensors, which are aligned.
    """
    if sys.platform == "linux":
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        if trim:
            trim(ctypes.c_size_t(0))
