"""NVIDIA's GPUs, and AMD's, which torch also calls CUDA."""

import contextlib
import ctypes
import gc
import importlib
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..passes.device_pass import ChannelsLastPass
from . import toolchain
from .base import Device, T

#: The major compute capabilities of the RTX 20 and RTX 30 series.
_RTX_20 = 7
_RTX_30 = 8


def is_capturing() -> bool:
    """Say whether this thread's work goes into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class CudaDriver:
    """Captures the graphs of one model."""

    #: Launching a block that runs longer than this costs nothing to speak of, while its graph would hold much memory.
    longest_block_seconds = 0.03

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # Destroying one graph frees the stream's cuBLAS workspace, which the others use, so they end together.
        self._graphs: list[Any] = []
        # A model may be dropped without ever being unloaded.
        self.release = weakref.finalize(self, _release, self._graphs, device)
        self.release.atexit = False

    def warm_up(self, function: Callable[[], Any]) -> Any:
        """Run a function on the stream that will capture, wait for its work, and return its result.

        Libraries set up their workspaces for each stream.
        """
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            with torch.cuda.stream(self._stream):
                return function()
        finally:
            self._stream.synchronize()

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Capture a function's kernel launches as a CUDA graph, and return the function that replays it.

        The kernels don't run until then. The graph is kept until `release`, even if its capture fails.
        """
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream), _without_collection():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function()
            except BaseException as error:
                _let_go(error)
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph.replay


class Cuda(Device):
    """An NVIDIA GPU."""

    device_pass = ChannelsLastPass
    uses_decompositions = True
    graph_driver = CudaDriver
    driver_program = "nvidia-smi"
    tools = ("nvcc",)
    variables = ("CUDA_HOME", "CUDA_PATH")

    def aoti_obstacle(self) -> str | None:
        """Rule AOTInductor out on Windows."""
        return "it does not build for a graphics card on Windows" if toolchain.is_windows() else None

    def kernel_compiler_obstacle(self) -> str | None:
        """Say so if the GPU is too old for Triton.

        Triton has dropped the RTX 20 series. Where it is installed all the same, a test build decides.
        """
        generation = torch.cuda.get_device_capability(self.place)[0]
        is_too_old = generation < _RTX_20 or (generation < _RTX_30 and not toolchain.has_triton())
        return "it needs Triton, which supports cards from the RTX 30 series on" if is_too_old else None

    def missing_kernel_compiler(self) -> str | None:
        """Say how to get the Triton that fits this torch, if it is missing."""
        return toolchain.missing_triton_for_cuda()

    def missing_toolkit(self) -> str | None:
        """Say how to get the CUDA toolkit, if it is missing."""
        return toolchain.missing_cuda_toolkit()

    def _architecture(self) -> dict[str, str]:
        """Name the compute capability and the version of the CUDA runtime."""
        major, minor = torch.cuda.get_device_capability(self.place)
        return {"gpu": f"sm_{major}{minor} (runtime {torch.version.cuda})"}

    def free_memory(self) -> int:
        """Count the GPU's free bytes, as its driver reports them. What torch has cached counts as used."""
        return torch.cuda.mem_get_info(self.place)[0]

    def empty_cache(self) -> None:
        """Give torch's cached GPU memory back to the driver."""
        torch.cuda.empty_cache()

    def timed(self, function: Callable[[], T]) -> tuple[T, float]:
        """Run a function, and return its result and the seconds between CUDA events before and after it.

        It waits for the work, and sees only that on the current stream.
        """
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stream = torch.cuda.current_stream(self.place)
        start.record(stream)
        result = function()
        end.record(stream)
        end.synchronize()
        return result, start.elapsed_time(end) / 1000

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """Make this the thread's current GPU within the context."""
        with torch.cuda.device(self.place):
            torch.cuda.current_stream().query()  # a new thread has no context until its first call of the runtime
            yield

    @contextlib.contextmanager
    def worker_job(self) -> Iterator[None]:
        """Select this GPU for a worker's job, and afterwards clear Inductor's caches and free the job's memory.

        The GPU stays selected afterwards.
        """
        if self.place.index is not None:
            torch.cuda.set_device(self.place)
        try:
            yield
        finally:
            # AOTInductor looks kernels up by names that recur, and would give the next block one of this block's.
            importlib.import_module("torch._inductor.utils").clear_caches()
            gc.collect()
            self.empty_cache()


class Rocm(Cuda):
    """An AMD GPU."""

    driver_program = "rocm-smi"
    tools = ("hipcc",)
    variables = ("ROCM_HOME", "ROCM_PATH")

    def kernel_compiler_obstacle(self) -> str | None:
        """Return None, since NVIDIA's compute capabilities don't apply."""
        return None

    def missing_kernel_compiler(self) -> str | None:
        """Say how to get Triton, if it is missing."""
        return toolchain.missing_triton()

    def missing_toolkit(self) -> str | None:
        """Say how to get ROCm's headers, if they are missing."""
        return toolchain.missing_rocm()

    def _architecture(self) -> dict[str, str]:
        """Name the GPU's architecture and the version of the HIP runtime."""
        return {"gpu": f"{torch.cuda.get_device_properties(self.place).gcnArchName} (runtime {torch.version.hip})"}


def _release(graphs: list[Any], device: torch.device) -> None:
    """Wait for the GPU, destroy the graphs by emptying the list, and have NVIDIA's driver give their memory back."""
    torch.cuda.synchronize(device)
    graphs.clear()
    # Under cudaMallocAsync the driver keeps a graph's memory until it is asked for it, which torch never does.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuDeviceGraphMemTrim(device.index)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Turn Python's garbage collector off within this context.

    The finaliser of a dead model, or of its graphs, waits for the GPU.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _let_go(error: BaseException | None) -> None:
    """Free the tensors that an error's frames hold. cudaMallocAsync can take them back only within their capture."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
