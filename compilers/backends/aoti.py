"""AOTInductor: a native library for each program."""

import importlib
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..program import Program
from ..sizes import Contract, Shapes
from ..tuning import Recipe, Tuned
from . import toolchain
from .base import Runner
from .exporting import export, inductor_settings


class Aoti:
    name = "aoti"
    suffix = ".pt2"

    def missing(self, device: torch.device) -> str | None:
        return toolchain.missing_compiler() or (toolchain.missing_cuda_toolkit() if device.type == "cuda" else None)

    def build(
        self, program: Program, example: Shapes, device: torch.device, file: Path
    ) -> tuple[Contract, list[Recipe]]:
        inductor = importlib.import_module("torch._inductor")
        tuned = Tuned(program, device, tune=True)
        settings = inductor_settings() | {"aot_inductor.precompile_headers": shutil.which("openssl") is not None}
        if device.type == "cpu":  # the wrapper is most of the build, and none of a CPU's run time
            settings["aot_inductor.compile_wrapper_opt_level"] = "O0"
        inductor.aoti_compile_and_package(export(tuned, example), package_path=str(file), inductor_configs=settings)
        return tuned.symbols.contract(), tuned.recipes()

    def load(self, file: Path, device: torch.device) -> Runner:
        # The public loader runs the C++ compiler to probe the CPU. The native one calls into this module.
        importlib.import_module("torch._inductor.codecache")
        index = -1 if device.index is None else device.index
        # Single-threaded mode records no CUDA events, so it can be captured in a graph, but has no lock of its own.
        loader = torch._C._aoti.AOTIModelPackageLoader(str(file), "model", True, 1, index)
        lock = threading.Lock()

        def run(inputs: list[Tensor]) -> Sequence[Tensor]:
            with lock:
                return loader.run(inputs)

        return run
