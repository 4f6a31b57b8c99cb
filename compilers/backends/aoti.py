"""AOTInductor: a native library for each program."""

import importlib
import io
import os
import shutil
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..devices import device_for, toolchain
from ..ir.program import Program
from ..ir.sizes import ShapeGuards
from ..support import scratch
from . import pt2
from .base import Backend, Job, PackageFunction
from .exporting import export, inductor_settings, settings_for
from .numerics import depends_on_rounding, rounding_as_eager


class Aoti(Backend):
    """The backend whose package is a `.pt2` archive, which loads without any tools."""

    name = "aoti"
    suffix = ".pt2"

    def ruled_out(self, device: torch.device) -> str | None:
        """Say why AOTInductor or its kernel compiler can't serve this device, or return None."""
        return device_for(device).aoti_obstacle() or device_for(device).kernel_compiler_obstacle()

    def missing(self, device: torch.device) -> str | None:
        """Name the first that is lacking of the C++ compiler, the GPU's toolkit and the kernel compiler, if any.

        If the backend is ruled out, return that reason instead.
        """
        here = device_for(device)
        return (
            self.ruled_out(device)
            or toolchain.missing_compiler()
            or here.missing_toolkit()
            or here.missing_kernel_compiler()
        )

    def revision(self, program: Program, device: torch.device) -> int:
        """Return 1 for a program that `numerics.py` affects, and otherwise 0."""
        return int(depends_on_rounding(program))

    def build(self, job: Job) -> tuple[bytes, ShapeGuards]:
        """Export and compile the program, and take this machine's paths out of the archive."""
        inductor = importlib.import_module("torch._inductor")
        settings = inductor_settings() | {"aot_inductor.precompile_headers": shutil.which("openssl") is not None}
        if hasattr(inductor.config.aot_inductor, "enable_line_tables"):
            settings["aot_inductor.enable_line_tables"] = False
        if not device_for(job.device).is_gpu:  # the wrapper is most of the build, and none of a CPU's run time
            settings["aot_inductor.compile_wrapper_opt_level"] = "O0"
        exported, symbols = export(job)
        settings |= settings_for(exported)
        package = io.BytesIO()
        with rounding_as_eager(job.program):
            inductor.aoti_compile_and_package(exported, package_path=package, inductor_configs=settings | job.options)
        folders = [Path(torch.__file__).parents[1], Path.cwd(), sys.prefix, sys.base_prefix, Path.home()]
        folders += filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
        return pt2.made_portable(package.getvalue(), map(str, folders)), symbols.shape_guards()

    def load(self, file: Path, device: torch.device) -> PackageFunction:
        """Load an archive, and return a function that runs it in one thread at a time."""
        loader, lock = open_loader(file, device), threading.Lock()

        def run(inputs: list[Tensor]) -> Sequence[Tensor]:
            with lock:
                return loader.run(inputs)  # type: ignore[no-any-return]

        return run


def open_loader(file: Path, device: torch.device) -> Any:
    """Return torch's native loader for an archive. The caller must keep threads from running it at once.

    The public loader would run the C++ compiler to probe the CPU. This loads the archive's native code, and checks
    neither trust nor the machine.
    """
    importlib.import_module("torch._inductor.codecache")  # which it calls into
    index = -1 if device.index is None else device.index
    with scratch.adopting(pt2.library_of(file)):
        # Single-threaded mode records no CUDA events, so it can be captured in a graph, but has no lock of its own.
        return torch._C._aoti.AOTIModelPackageLoader(str(file), "model", True, 1, index)
