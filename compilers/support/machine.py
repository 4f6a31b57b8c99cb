"""What native code built here depends on."""

import functools
import os
import platform
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from .environment import variable

T = TypeVar("T")
OLDEST_TORCH = (2, 8)
_MOST_WORKERS = 8
WORKER_BYTES = 5 * 2**29

# The instruction sets that -march=native may turn on. The kernel's list also holds flags that no compiler uses.
_INSTRUCTIONS = re.compile(r"s?sse|avx|amx|fma|f16c|bmi|abm|adx|movbe|popcnt|gfni|vaes|asimd|sve|bf16|i8mm|fphp")


@functools.cache
def describe_machine(device: torch.device) -> dict[str, str]:
    description = {
        "torch": str(torch.__version__),
        "system": f"{platform.system()} {platform.machine()}",
        "device": device.type,
    }
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        gpu = properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}"
        description["gpu"] = f"{gpu} (runtime {torch.version.hip or torch.version.cuda})"
    # A GPU package has host code too.
    description["cpu"] = " ".join(sorted({torch.backends.cpu.get_cpu_capability().lower(), *_cpu_flags()}))
    return description


def driver_stamp() -> float:
    """Return a number that changes with the NVIDIA driver, whose installer replaces this program."""
    return _stamp(os.environ.get("PATH"))


@functools.cache
def _stamp(path: str | None) -> float:
    return os.stat(program).st_mtime if (program := shutil.which("nvidia-smi", path=path)) else 0


def unsupported() -> str | None:
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) >= OLDEST_TORCH:
        return None
    return f"torch {torch.__version__} is too old. Update it to {'.'.join(map(str, OLDEST_TORCH))} or later"


def mismatch(needed: dict[str, str], device: torch.device) -> str | None:
    """Say why code built on the described machine can't run on this one."""
    here = describe_machine(device)
    for name, label in (
        ("device", "the device "),
        ("system", ""),
        ("torch", "torch "),
        ("gpu", "the GPU architecture "),
    ):
        if needed.get(name) != here.get(name):
            return f"needs {label}{needed.get(name)}, and this machine has {here.get(name)}"
    present = {"default", *here["cpu"].split(), "avx2" if "avx512" in here["cpu"] else "default"}
    if lacking := set(needed.get("cpu", "").split()) - present:
        return f"needs a CPU with {', '.join(sorted(lacking))}, and this machine's has only {here['cpu']}"
    return None


def room_for_workers(device: torch.device) -> int:
    """Say how many builds this machine can run at once. QUICKSTEP_WORKERS sets an upper limit."""
    chosen = variable("QUICKSTEP_WORKERS")
    limits = [int(chosen) if chosen.isdecimal() else _MOST_WORKERS, psutil.cpu_count(logical=False) or 1]
    limits.append(psutil.virtual_memory().available // WORKER_BYTES)
    if device.type == "cuda":
        limits.append(free_on_card(device) // WORKER_BYTES - 1)  # sampling needs some too
    return max(1, min(limits))


def timed(function: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """Also return the seconds that the device took over the function's work."""
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(stream := torch.cuda.current_stream(device))
        result = function()
        end.record(stream)
        end.synchronize()
        return result, start.elapsed_time(end) / 1000
    started, result = _clock(device), function()
    return result, _clock(device) - started


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def free_on_card(device: torch.device) -> int:
    """Count the bytes that neither this process nor another holds. Other devices than CUDA's have none."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def has_fast_blas() -> bool:
    """torch's own matrix product is MKL's, which reaches the peak only on Intel's processors."""
    return torch.backends.mkl.is_available() and "GenuineIntel" in _cpu_details()


@functools.cache
def _cpu_details() -> str:
    return Path("/proc/cpuinfo").read_text(encoding="utf-8") if platform.system() == "Linux" else platform.processor()


def _cpu_flags() -> list[str]:
    line = re.search(r"^(?:flags|Features)\s*:(.*)$", _cpu_details(), re.MULTILINE)
    return [flag for flag in (line[1].split() if line else []) if _INSTRUCTIONS.match(flag)]
