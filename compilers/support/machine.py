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
    """Return a number that changes when an installer replaces this program."""
    return os.stat(program).st_mtime if (program := shutil.which(name, path=path)) else 0


def torch_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def unsupported() -> str | None:
    if torch_release() >= OLDEST_TORCH:
        return None
    return f"torch {torch.__version__} is too old. Update it to {'.'.join(map(str, OLDEST_TORCH))} or later"


def has_fast_blas() -> bool:
    """torch's own matrix product is MKL's, which reaches the peak only on Intel's processors."""
    return torch.backends.mkl.is_available() and "GenuineIntel" in _cpu_details()


@functools.cache
def _cpu_details() -> str:
    return Path("/proc/cpuinfo").read_text(encoding="utf-8") if platform.system() == "Linux" else platform.processor()


def processor_name() -> str:
    line = re.search(r"^model name\s*:(.*)$", _cpu_details(), re.MULTILINE)
    return f"{(line[1].strip() if line else platform.processor()) or 'CPU'} (CPU)"


def cpu_flags() -> list[str]:
    line = re.search(r"^(?:flags|Features)\s*:(.*)$", _cpu_details(), re.MULTILINE)
    return [flag for flag in (line[1].split() if line else []) if _INSTRUCTIONS.match(flag)]


def return_free_pages() -> None:
    """glibc keeps freed blocks that lie between live ones, and seldom reuses them for tensors, which are aligned."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
