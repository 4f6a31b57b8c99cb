"""CUDA graphs around any function of tensors.

A replay runs no Python, and reads and writes the addresses that were captured. So inputs are copied
in, outputs are copied out, and the caller names the places of everything else with `Work.pin`.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..blocks.arguments import Spec, flatten, is_complete, literal, unflatten
from ..blocks.host import HostMemory
from ..blocks.values import NeedsPython
from ..cache.evidence import FAILED_CAPTURE, Evidence
from ..devices import device_for
from ..support.errors import NoGraph, is_out_of_memory, summary
from ..support.sketch import Sketch
from .capturable import Capturable

#: How many kinds of call one block, or the whole model, keeps a graph for.
MAX_GRAPHS = 4
#: How many kinds of call have their need of memory remembered.
_MAX_NEEDS = 1000
#: Retired graphs are freed only with all others. They may outnumber those in use by this many.
_MAX_RETIRED = 8
#: How far a replay's output may be from the warm-up's, relative to the latter's norm.
_REPLAY_TOLERANCE = 1e-2
_NO_ROOM = "the card has too little free memory for one"
_OFFLOADED = "weights are offloaded, or are patched at each call"


@dataclass(frozen=True)
class Work:
    """A function to replay, and all that decides which kernels it launches."""

    #: Takes the inputs, and whether this is the warm-up. Returns the result, and the warm-up's guards.
    function: Callable[[list[Tensor], bool], tuple[Any, Any]]
    key: Hashable
    #: Keeps the weights in place until the stack closes, and says where they are. None means that they move.
    pin: Callable[[ExitStack], Hashable | None]
    #: Says whether an error is the host's to handle.
    must_propagate: Callable[[Exception], bool]
    #: Where a failed capture is remembered.
    evidence: Evidence
    #: Says whether such guards still hold.
    hold: Callable[[Any], bool] = lambda guards: True


@dataclass
class _Graph:
    """One captured graph, with its buffers and the conditions under which it may be replayed."""

    replay: Callable[[], None]
    addresses: Hashable
    guards: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    result: Spec
    #: Memory that the graph reads, and that nothing else holds.
    uploads: object


class Graphs:
    """One model's graphs. They share a memory pool, and buffers of equal size."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        #: By site, and then by the work's key, with the least recently used first.
        self._graphs: dict[str, dict[Hashable, _Graph]] = {}
        self._drivers: dict[torch.device, Any] = {}
        self._buffers: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
        #: How many captures each site has tried in this run.
        self._captures: dict[str, int] = {}
        #: How many graphs have been captured since the last release, retired ones included.
        self._made = 0
        #: The bytes that the graphs hold on the GPU, and what they held when a kind of call was last captured.
        self._held = 0
        self._needs: dict[Hashable, int] = {}
        self._has_given_up = False

    def __bool__(self) -> bool:
        """Say whether there is anything to release, as there is even after a failed capture."""
        return bool(self._drivers)

    def __len__(self) -> int:
        return sum(map(len, self._graphs.values()))

    def new_run(self) -> None:
        """Reset the limits of a run, and release all graphs if too many retired ones still hold memory."""
        self._captures.clear()
        self._has_given_up = False
        if self._made > 2 * len(self) + _MAX_RETIRED:
            self.release()

    def release(self) -> None:
        """Drop all graphs, and free their memory."""
        with self._lock:
            self._graphs.clear()
            self._made = self._held = 0
            while self._drivers:
                _, driver = self._drivers.popitem()
                driver.release()

    def give_up(self) -> None:
        """Release all graphs, and leave the GPU's memory to the model for the rest of the run."""
        self._has_given_up = True
        self.release()

    def run(self, site: str, work: Work, tensors: Sequence[Tensor], memory: HostMemory) -> tuple[Any, bool]:
        """Replay the work's graph on these tensors. Return the result, and whether it had to be captured first.

        The result's tensors are copies. Each `site`, a block's label or "" for the model, keeps its four most recently
        used graphs. Raise NoGraph if the work can't have a graph, or if memory runs out, which also releases all graphs
        for the rest of the run.
        """
        with self._lock:
            if self._has_given_up:
                raise NoGraph(_NO_ROOM)
            graph = self._graphs.get(site, {}).pop(work.key, None)
            try:
                is_new = graph is None or not _replay(graph, work, tensors)
                if is_new:
                    graph = None  # so that the new one can take its memory
                    with memory.lasting_allocations(), memory.without_eviction():
                        graph = self._capture_or_refuse(site, work, tensors, memory)
                assert graph is not None
                outputs = [output.clone() for output in graph.outputs]
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self.give_up()
                raise NoGraph(_NO_ROOM) from None
            graphs = self._graphs.setdefault(site, {})
            graphs[work.key] = graph
            if len(graphs) > MAX_GRAPHS:
                del graphs[next(iter(graphs))]
            return unflatten(graph.result, outputs), is_new

    def _capture_or_refuse(self, site: str, work: Work, tensors: Sequence[Tensor], memory: HostMemory) -> _Graph:
        """Capture the work, or raise NoGraph with the reason.

        A failure of the capture itself is remembered, and not tried again. Raise OutOfMemoryError if there is no room.
        A site may try eight captures in a run.
        """
        if failure := work.evidence.get(FAILED_CAPTURE, work.key, self):
            raise NoGraph(failure)
        # Graphs keep their memory between calls, so an ordinary call must still fit beside them.
        _require_room(memory, 2 * self._needs.get(work.key, 0) - self._held, tensors[0].device)
        with ExitStack() as stack:
            if work.pin(stack) is None:
                raise NoGraph(_OFFLOADED)
        self._captures[site] = self._captures.get(site, 0) + 1
        if self._captures[site] > 2 * MAX_GRAPHS:
            raise NoGraph("sizes or weights keep changing within the run")
        if len(self._needs) >= _MAX_NEEDS:
            self._needs.clear()
        try:
            return self._capture(work, tensors, memory)
        except NeedsPython as needed:
            raise NoGraph(f"the model {needed}, which must run as Python") from None
        except NoGraph as refusal:
            failure = str(refusal)
        except Exception as error:
            if work.must_propagate(error) or is_out_of_memory(error):
                raise
            failure = f"the capture failed ({summary(error)})"
        work.evidence.keep(FAILED_CAPTURE, work.key, failure, self)
        raise NoGraph(failure)

    def _capture(self, work: Work, tensors: Sequence[Tensor], memory: HostMemory) -> _Graph:
        """Warm up and capture the work, and return a graph that has been replayed once, on these tensors.

        Raise NoGraph if that replay differs from the warm-up. Raise OutOfMemoryError if the graphs leave the GPU too
        little room. torch's cached GPU memory is freed on the way.
        """
        device = tensors[0].device
        gpu = device_for(device)
        if (driver := self._drivers.get(device)) is None:
            driver = self._drivers[device] = gpu.graph_driver(device)
        inputs = self._buffers_like("input", tensors, device)
        capturable = Capturable(device)

        def run_flat(is_warm_up: bool = False) -> tuple[Spec, list[Tensor], Any]:
            """Run the work on the input buffers. Return its result's spec, that result's tensors, and its guards."""
            results: list[Tensor] = []
            with capturable.watching():
                result, guards = work.function(list(inputs), is_warm_up)
            return flatten(result, results, literal), results, guards

        def warm_up() -> tuple[Spec, list[Sketch], Any]:
            result, results, guards = run_flat(is_warm_up=True)
            return result, list(map(Sketch, results)), guards

        # A capture that fails half way can leave CUDA unusable, so find what would fail beforehand.
        _fill(inputs, tensors)
        result, expected, guards = driver.warm_up(warm_up)
        if not is_complete(result):
            raise NoGraph("the model returns something that a replay can't produce")

        # Nothing that is allocated in a capture outlives it, so graphs can share a pool and replay in any order.
        outputs = self._buffers_like("output", expected, device)
        # From here to the replay the inputs differ, so that a kernel which runs at once can't leave the right result.
        for buffer in filter(Tensor.is_floating_point, inputs):
            buffer.mul_(0.5)
        gpu.empty_cache()  # graphs can't draw on what torch has cached
        free_before = gpu.free_memory()
        self._made += 1
        with ExitStack() as stack:
            addresses = work.pin(stack)
            replay = driver.capture(lambda: _fill(outputs, run_flat()[1]))
            _fill(inputs, tensors)
            for buffer in outputs:
                buffer.zero_()
            replay()
        self._held += max(0, free_before - gpu.free_memory())
        self._needs[work.key] = self._held
        _require_room(memory, self._held, device)
        if not all(map(_is_close, map(Sketch, outputs), expected)):  # as when a kernel ignores the current stream
            raise NoGraph("a replay gave another result than the model")
        return _Graph(replay, addresses, guards, inputs, outputs, result, capturable.tables)

    def _buffers_like(self, role: str, tensors: Sequence[Tensor | Sketch], device: torch.device) -> list[Tensor]:
        """Return a contiguous, unfilled buffer like each tensor.

        Graphs share those of equal role, index, shape and dtype.
        """
        buffers = []
        for index, tensor in enumerate(tensors):
            key = (role, index, tensor.shape, tensor.dtype, device)
            if (buffer := self._buffers.get(key)) is None:
                with torch.inference_mode(False):  # so that any later mode can write it
                    buffer = self._buffers[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            buffers.append(buffer)
        return buffers


def _replay(graph: _Graph, work: Work, tensors: Sequence[Tensor]) -> bool:
    """Replay the graph on these tensors if its guards and addresses still hold, and say whether they did.

    Nothing is allocated while the weights are pinned. The results are left in `graph.outputs`.
    """
    with ExitStack() as stack:
        if not work.hold(graph.guards) or work.pin(stack) != graph.addresses:
            return False
        _fill(graph.inputs, tensors)
        graph.replay()
        return True


def _require_room(memory: HostMemory, size: int, device: torch.device) -> None:
    """Raise OutOfMemoryError if `size` more bytes may not stay on the device between calls."""
    if not memory.has_room(max(0, size), device):
        raise torch.OutOfMemoryError("Graphs would take memory that the model needs.")


def _fill(buffers: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    """Copy each tensor into its buffer."""
    for buffer, tensor in zip(buffers, tensors, strict=True):
        buffer.copy_(tensor)


def _is_close(actual: Sketch, expected: Sketch) -> bool:
    """Say whether a replay's output matches the warm-up's, within rounding.

    The kernels are the same, but some of them add in no fixed order. The bound is 1% of the expected norm, or 0 for an
    exact output. If the warm-up's has a NaN, any with a NaN matches.
    """
    if expected.has_nan:
        return actual.has_nan
    return actual.distance(expected) <= (0 if expected.is_exact else _REPLAY_TOLERANCE * expected.norm)
