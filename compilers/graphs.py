"""CUDA graphs around any function of tensors.

A replay runs no Python, and reads and writes the addresses that were captured. So inputs are copied
in, outputs are copied out, and the caller names the places of everything else in an `anchor`.
"""

import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .arguments import Spec, flatten, is_complete, literal, unflatten
from .cuda import Capturable, CudaDriver
from .errors import NoGraph, summary
from .host import Host
from .sources import Recorder
from .status import STATUS
from .values import Touched
from .watch import Watch

#: How many kinds of call one block, or the whole model, keeps a graph for.
MOST_GRAPHS = 4
_MOST_FAILURES = 1000
_MOST_RETIRED = 8


#: By device type. On any other device, asking for graphs changes nothing.
DRIVERS: dict[str, Callable[[torch.device], CudaDriver]] = {"cuda": CudaDriver}


@dataclass(frozen=True)
class Work:
    """A function to replay, and all that decides which kernels it launches."""

    function: Callable[[list[Tensor]], Any]
    key: Hashable
    anchor: Hashable
    blocks: int = 1
    may_run: Callable[[str], bool] = lambda filename: True


@dataclass
class _Graph:
    replay: Callable[[], None]
    anchor: Hashable
    globals: Watch
    inputs: list[Tensor]
    outputs: list[Tensor]
    result: Spec


class Graphs:
    """One model's graphs. They share a memory pool, and buffers of equal size."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._graphs: dict[str, dict[Hashable, _Graph]] = {}
        self._failures: dict[Hashable, str] = {}
        self._drivers: dict[torch.device, CudaDriver] = {}
        self._buffers: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
        self._captures: dict[str, int] = {}
        self._made = 0

    def __bool__(self) -> bool:
        return bool(self._drivers)

    def __len__(self) -> int:
        return sum(map(len, self._graphs.values()))

    def new_run(self) -> None:
        self._captures.clear()
        if self._made > 2 * len(self) + _MOST_RETIRED:
            self.release()

    def release(self) -> None:
        with self._lock:
            self._graphs.clear()
            self._made = 0
            while self._drivers:
                self._drivers.popitem()[1].release()

    def run(self, site: str, work: Work, tensors: Sequence[Tensor], host: Host) -> Any:
        with self._lock:
            graphs = self._graphs.setdefault(site, {})
            graph = graphs.pop(work.key, None)
            if graph is None or graph.anchor != work.anchor or not graph.globals.unchanged():
                del graph
                with host.lasting():
                    graph = self._capture_or_refuse(site, work, tensors, host)
            graphs[work.key] = graph
            if len(graphs) > MOST_GRAPHS:
                del graphs[next(iter(graphs))]
            _fill(graph.inputs, tensors)
            graph.replay()
            STATUS.count("replays")
            return unflatten(graph.result, [output.clone() for output in graph.outputs])

    def _capture_or_refuse(self, site: str, work: Work, tensors: Sequence[Tensor], host: Host) -> _Graph:
        if failure := self._failures.get(work.key):
            raise NoGraph(failure)
        self._captures[site] = self._captures.get(site, 0) + 1
        if self._captures[site] > 2 * MOST_GRAPHS:
            raise NoGraph("sizes or weights keep changing within the run")
        try:
            return self._capture(work, tensors)
        except Touched as touched:
            raise NoGraph(f"the model uses {touched}, which must run as Python") from None
        except NoGraph as refusal:
            failure = str(refusal)
        except torch.OutOfMemoryError:
            raise NoGraph("there is too little free memory for one") from None
        except Exception as error:
            if host.must_see(error):
                raise
            failure = f"the capture failed ({summary(error)})"
        if len(self._failures) >= _MOST_FAILURES:
            self._failures.clear()
        self._failures[work.key] = failure
        raise NoGraph(failure)

    def _capture(self, work: Work, tensors: Sequence[Tensor]) -> _Graph:
        device = tensors[0].device
        if (driver := self._drivers.get(device)) is None:
            driver = self._drivers[device] = DRIVERS[device.type](device)
        inputs = self._buffers_like("input", tensors)

        def flat() -> tuple[Spec, list[Tensor]]:
            results: list[Tensor] = []
            return flatten(work.function(list(inputs)), results, literal), results

        def watched() -> tuple[Spec, list[Tensor]]:
            with Capturable(device), recorder.recording():
                return flat()

        # A capture that fails half way can leave CUDA unusable, so find what would fail beforehand.
        recorder = Recorder(work.may_run)
        _fill(inputs, tensors)
        result, expected = driver.rehearse(watched)
        expected = [tensor.clone() for tensor in expected]
        if not is_complete(result) or (watch := recorder.sources().watch()) is None:
            raise NoGraph("the model returns or keeps something that a replay can't produce")
        # From here to the replay the inputs differ, so that what a run left in memory can't pass for a result.
        _fill(inputs, [tensor * 0.5 if tensor.is_floating_point() else tensor for tensor in tensors])
        started = time.perf_counter()
        driver.rehearse(flat)
        if time.perf_counter() - started > driver.longest_block_seconds * work.blocks:
            raise NoGraph("the blocks run so long that graphs would gain nothing")

        # Nothing that is allocated in a capture outlives it, so graphs can share a pool and replay in any order.
        outputs = self._buffers_like("output", expected)
        self._made += 1
        replay = driver.capture(lambda: _fill(outputs, flat()[1]))
        _fill(inputs, tensors)
        _fill(outputs, [torch.zeros_like(tensor) for tensor in expected])
        replay()
        if not all(map(_is_close, outputs, expected)):  # as when a kernel ignores the current stream
            raise NoGraph("a replay gave another result than the model")
        STATUS.count("captures")
        return _Graph(replay, work.anchor, watch, inputs, outputs, result)

    def _buffers_like(self, role: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        buffers = []
        for index, tensor in enumerate(tensors):
            key = (role, index, tensor.shape, tensor.dtype, tensor.device)
            if (buffer := self._buffers.get(key)) is None:
                with torch.inference_mode(False):  # so that any later mode can write it
                    buffer = self._buffers[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            buffers.append(buffer)
        return buffers


def _fill(buffers: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    for buffer, tensor in zip(buffers, tensors, strict=True):
        buffer.copy_(tensor)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """The kernels are the same, but some of them add in no fixed order."""
    difference = (actual.float() - expected.float()).nan_to_num(0, 0, 0)
    is_near = difference.norm() <= 1e-2 * expected.float().nan_to_num(0, 0, 0).norm()
    return bool(is_near) and torch.equal(actual.isfinite(), expected.isfinite())
