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
_MAX_NEEDS = 1000
_MAX_RETIRED = 8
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
    replay: Callable[[], None]
    addresses: Hashable
    guards: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    result: Spec
    #: Memory that the graph reads, and that nothing else holds.
    tables: object


class Graphs:
    """One model's graphs. They share a memory pool, and buffers of equal size."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._graphs: dict[str, dict[Hashable, _Graph]] = {}
        self._drivers: dict[torch.device, Any] = {}
        self._buffers: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
        self._captures: dict[str, int] = {}
        self._made = 0
        #: The bytes that the graphs hold on the card, and what they held when a kind of call was last captured.
        self._held = 0
        self._needs: dict[Hashable, int] = {}
        self._has_given_up = False

    def __bool__(self) -> bool:
        return bool(self._drivers)

    def __len__(self) -> int:
        return sum(map(len, self._graphs.values()))

    def new_run(self) -> None:
        self._captures.clear()
        self._has_given_up = False
        if self._made > 2 * len(self) + _MAX_RETIRED:
            self.release()

    def release(self) -> None:
        with self._lock:
            self._graphs.clear()
            self._made = self._held = 0
            while self._drivers:
                self._drivers.popitem()[1].release()

    def give_up(self) -> None:
        """Leave the card's memory to the model for the rest of the run."""
        self._has_given_up = True
        self.release()

    def run(self, site: str, work: Work, tensors: Sequence[Tensor], memory: HostMemory) -> tuple[Any, bool]:
        """Also say whether the graph had to be captured first."""
        with self._lock:
            if self._has_given_up:
                raise NoGraph(_NO_ROOM)
            graph = self._graphs.get(site, {}).pop(work.key, None)
            try:
                if is_new := graph is None or not _replay(graph, work, tensors):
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
        """Return a graph that has been replayed once, on these tensors."""
        card = device_for(device := tensors[0].device)
        if (driver := self._drivers.get(device)) is None:
            driver = self._drivers[device] = card.graph_driver(device)
        inputs = self._buffers_like("input", tensors, device)
        capturable = Capturable(device)

        def flat(is_warm_up: bool = False) -> tuple[Spec, list[Tensor], Any]:
            results: list[Tensor] = []
            with capturable.watching():
                result, guards = work.function(list(inputs), is_warm_up)
            return flatten(result, results, literal), results, guards

        def watched() -> tuple[Spec, list[Sketch], Any]:
            result, results, guards = flat(is_warm_up=True)
            return result, list(map(Sketch, results)), guards

        # A capture that fails half way can leave CUDA unusable, so find what would fail beforehand.
        _fill(inputs, tensors)
        result, expected, guards = driver.warm_up(watched)
        if not is_complete(result):
            raise NoGraph("the model returns something that a replay can't produce")

        # Nothing that is allocated in a capture outlives it, so graphs can share a pool and replay in any order.
        outputs = self._buffers_like("output", expected, device)
        # From here to the replay the inputs differ, so that a kernel which runs at once can't leave the right result.
        for buffer in filter(Tensor.is_floating_point, inputs):
            buffer.mul_(0.5)
        card.empty_cache()  # graphs can't draw on what torch has cached
        free, self._made = card.free_memory(), self._made + 1
        with ExitStack() as stack:
            addresses = work.pin(stack)
            replay = driver.capture(lambda: _fill(outputs, flat()[1]))
            _fill(inputs, tensors)
            for buffer in outputs:
                buffer.zero_()
            replay()
        self._held = self._needs[work.key] = self._held + max(0, free - card.free_memory())
        _require_room(memory, self._held, device)
        if not all(map(_is_close, map(Sketch, outputs), expected)):  # as when a kernel ignores the current stream
            raise NoGraph("a replay gave another result than the model")
        return _Graph(replay, addresses, guards, inputs, outputs, result, capturable.tables)

    def _buffers_like(self, role: str, tensors: Sequence[Tensor | Sketch], device: torch.device) -> list[Tensor]:
        buffers = []
        for index, tensor in enumerate(tensors):
            key = (role, index, tensor.shape, tensor.dtype, device)
            if (buffer := self._buffers.get(key)) is None:
                with torch.inference_mode(False):  # so that any later mode can write it
                    buffer = self._buffers[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            buffers.append(buffer)
        return buffers


def _replay(graph: _Graph, work: Work, tensors: Sequence[Tensor]) -> bool:
    """Replay the graph if it still stands. Nothing is allocated while the weights are pinned."""
    with ExitStack() as stack:
        if not work.hold(graph.guards) or work.pin(stack) != graph.addresses:
            return False
        _fill(graph.inputs, tensors)
        graph.replay()
        return True


def _require_room(memory: HostMemory, size: int, device: torch.device) -> None:
    if not memory.has_room(max(0, size), device):
        raise torch.OutOfMemoryError("Graphs would take memory that the model needs.")


def _fill(buffers: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    for buffer, tensor in zip(buffers, tensors, strict=True):
        buffer.copy_(tensor)


def _is_close(actual: Sketch, expected: Sketch) -> bool:
    """The kernels are the same, but some of them add in no fixed order."""
    if expected.has_nan:
        return actual.has_nan
    return actual.distance(expected) <= (0 if expected.is_exact else 1e-2 * expected.size)
