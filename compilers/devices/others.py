"""Intel's and Apple's GPUs. torch's own Inductor knows both, and a test build shows whether it works."""

import torch

from . import toolchain
from .base import Device


class Xpu(Device):
    """An Intel GPU."""

    def free_memory(self) -> int:
        """Count the GPU's free bytes, or the computer's if the GPU can't tell."""
        try:
            return torch.xpu.mem_get_info(self.place)[0]
        except RuntimeError:  # an integrated GPU can't tell, and uses the computer's memory
            return super().free_memory()

    def empty_cache(self) -> None:
        """Give torch's cached GPU memory back to the driver."""
        torch.xpu.empty_cache()

    def missing_kernel_compiler(self) -> str | None:
        """Say how to get Triton or a C++ compiler, if either is missing."""
        return super().missing_kernel_compiler() or toolchain.missing_compiler()  # which builds Triton's launchers


class Mps(Device):
    """An Apple GPU."""

    def empty_cache(self) -> None:
        """Give torch's cached GPU memory back to the system."""
        torch.mps.empty_cache()

    def missing_kernel_compiler(self) -> str | None:
        """Return None, since Metal compiles the kernels."""
        return None
