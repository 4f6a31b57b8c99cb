"""What the compiler may ask of a device, and the CPU's answers."""

import functools
import platform
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import psutil
import torch

from ..passes.device_pass import DevicePass
from ..passes.onednn import OneDnnPass
from ..support.machine import cpu_flags
from . import toolchain

T = TypeVar("T")
_LABELS = {"device": "the device ", "system": "", "torch": "torch ", "gpu": "the GPU architecture "}
LINUX_ONLY = "was built on Linux, and Windows can't load it. Build on this computer instead"


class Device:
    """What the compiler may ask of a device. The defaults suit a GPU about which nothing more is known."""

    #: It has memory of its own, which build workers share, and its kernels are Triton's and not C++.
    is_gpu = True
    device_pass: type[DevicePass] = DevicePass
    #: Inductor is given decompositions in place of some operators, and fuses them with their neighbours.
    uses_decompositions = False
    #: Its packages take weights in oneDNN's packed form, of which a model keeps copies.
    prepacks_weights = False
    #: The error that a comparison allows. GPUs run fp32 convolutions with 10 bits of mantissa.
    tolerance = 5e-3
    #: A class like `CudaDriver`. Without one, asking for graphs changes nothing.
    graph_driver: Any = None
    #: A program that comes with the driver. Timings and probes are made again when it changes.
    driver_program = ""
    #: Probes are also made again when one of these programs or variables changes.
    tools: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()

    def __init__(self, place: torch.device) -> None:
        self.place = place

    @functools.cached_property
    def description(self) -> dict[str, str]:
        """All that native code built here depends on. It is stored, and is part of each package's key."""
        system = f"{platform.system()} {platform.machine()}"
        gpu = self._architecture()
        cpu = " ".join(sorted({torch.backends.cpu.get_cpu_capability().lower(), *cpu_flags()}))  # for the host code
        return {"torch": str(torch.__version__), "system": system, "device": self.place.type, **gpu, "cpu": cpu}

    def _architecture(self) -> dict[str, str]:
        """Return the entries of `description` that name the GPU's architecture, if there are any."""
        return {}

    @functools.cached_property
    def model_name(self) -> str:
        """The GPU's name, or "" if torch gives none. GPUs of one architecture differ in speed."""
        name_of = getattr(getattr(torch, self.place.type, None), "get_device_name", None)
        return str(name_of(self.place)) if name_of else ""

    def mismatch(self, needed: dict[str, str]) -> str | None:
        """Say why code that was built under another description can't run here. None means that it can.

        Torch's version, the system, the device type and the GPU's architecture must be equal. The CPU may have more
        features than are needed.
        """
        here = self.description
        if here["system"].startswith("Windows") and needed.get("system", "").startswith("Linux"):
            return LINUX_ONLY
        for name, label in _LABELS.items():
            if needed.get(name) != here.get(name):
                return f"needs {label}{needed.get(name)}, and this machine has {here.get(name)}"
        present = {"default", *here["cpu"].split()}
        if "avx512" in here["cpu"]:
            present.add("avx2")
        if lacking := set(needed.get("cpu", "").split()) - present:
            return f"needs a CPU with {', '.join(sorted(lacking))}, and this machine's has only {here['cpu']}"
        return None

    def aoti_obstacle(self) -> str | None:
        """Say why AOTInductor can't build for this device, whatever is installed. None means that it may."""
        return "it is not known to build for this kind of card"

    def kernel_compiler_obstacle(self) -> str | None:
        """Say why Inductor's kernels can't be compiled for this device at all. None means that they may."""
        return None

    def missing_kernel_compiler(self) -> str | None:
        """Say what must be installed to compile Inductor's kernels. None means nothing."""
        return toolchain.missing_triton()

    def missing_toolkit(self) -> str | None:
        """Say what AOTInductor lacks, beyond compilers. None means nothing."""
        return None

    def free_memory(self) -> int:
        """Count the bytes that neither this process nor another holds.

        This default counts the computer's available RAM, also for a GPU whose class has no count of its own.
        """
        return int(psutil.virtual_memory().available)

    def empty_cache(self) -> None:
        """Give back the device memory that torch holds for later. The default does nothing."""

    def timed(self, function: Callable[[], T]) -> tuple[T, float]:
        """Run a function, and return its result and the seconds that the device took over its work.

        It waits for the device to finish.
        """
        started = self.clock()
        result = function()
        return result, self.clock() - started

    def clock(self) -> float:
        """Return the seconds of `time.perf_counter`, after waiting until the device has done all that it was given."""
        if self.is_gpu:
            torch.accelerator.synchronize(self.place)
        return time.perf_counter()

    def as_current(self) -> AbstractContextManager[Any]:
        """Return a context in which this thread's work goes to this device. The default does nothing."""
        return nullcontext()

    def worker_job(self) -> AbstractContextManager[Any]:
        """Return the context in which a build worker does one job for this device."""
        return nullcontext()


class Cpu(Device):
    """The CPU, whose kernels are C++ and oneDNN's."""

    is_gpu = False
    device_pass = OneDnnPass
    prepacks_weights = True
    tolerance = 1e-3

    def aoti_obstacle(self) -> str | None:
        """Return None, since AOTInductor builds for any CPU."""
        return None

    def missing_kernel_compiler(self) -> str | None:
        """Say how to get a C++ compiler, if there is none."""
        return toolchain.missing_compiler()
