"""Capturing one CUDA graph, and what a capture can't hold."""

import contextlib
import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .errors import NoGraph
from .program import is_random, tensors_in

_READS = ("aten.item.default", "aten.is_nonzero.default")


class CudaDriver:
    #: Launching a block that runs longer than this costs nothing to speak of, while its graph would hold much memory.
    longest_block_seconds = 0.03

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # Destroying one graph frees the stream's cuBLAS workspace, which the others use, so they end together.
        self._graphs: list[Any] = []

    def rehearse(self, function: Callable[[], Any]) -> Any:
        """Run on the stream that will capture, since libraries set up their workspaces for each stream."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            with torch.cuda.stream(self._stream):
                return function()
        finally:
            self._stream.synchronize()

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function()
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph.replay

    def release(self) -> None:
        torch.cuda.synchronize(self._device)
        self._graphs.clear()
        # Under cudaMallocAsync the driver keeps a graph's memory until it is asked for it, which torch never does.
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuDeviceGraphMemTrim(
                self._device.index
            )


class Capturable(TorchDispatchMode):
    """Stops an operator that a graph can't hold, before it runs."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in([args, list(kwargs.values())])
        if is_random(func, args, kwargs):
            raise NoGraph("the model draws random numbers")
        is_waiting = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        if func.__name__.startswith(("index.", "index_put")):
            is_waiting = any(tensor.dtype == torch.bool for tensor in tensors_in(args[1]))
        if (
            func.__name__.startswith("lift_fresh")
            and args[0].device == self._device
            and (args[0].ndim or args[0].is_cuda)
        ):
            raise NoGraph("the model makes a tensor from Python data in the middle of a step")
        if (is_waiting or str(func) in _READS) and any(tensor.device == self._device for tensor in tensors):
            raise NoGraph("the model reads a result back in the middle of a step")
        result = func(*args, **kwargs)
        is_copy = func.__name__.startswith(("to.", "_to_copy", "copy_"))
        if len({tensor.device for tensor in tensors + tensors_in(result) if is_copy or tensor.ndim}) > 1:
            raise NoGraph("the model copies between the CPU and the GPU in the middle of a step")
        return result
