"""Intel's and Apple's graphics. torch's own Inductor knows both, and a test build shows whether it works."""

import torch

from . import toolchain
from .base import Device


class Xpu(Device):
    def free_memory(self) -> int:
        try:
            return torch.xpu.mem_get_info(self.place)[0]
        except RuntimeError:  # graphics within the processor can't tell, and use the computer's memory
            return super().free_memory()

    def empty_cache(self) -> None:
        torch.xpu.empty_cache()

    def missing_kernel_compiler(self) -> str | None:
        return super().missing_kernel_compiler() or toolchain.missing_compiler()  # which builds Triton's launchers


class Mps(Device):
    def empty_cache(self) -> None:
        torch.mps.empty_cache()

    def missing_kernel_compiler(self) -> str | None:
        return None  # Metal compiles them
