"""Read what the card has counted: launches, copies, waits and memory. It counts in both modes."""

import contextlib
import ctypes
import os
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, fields, replace
from pathlib import Path


@dataclass
class Counters:
    #: What the card ran, whether it was launched alone or in a graph.
    kernels: float = 0
    library_calls: float = 0
    copies: float = 0
    #: What the host asked for. A whole graph is one launch.
    host_launches: float = 0
    graph_launches: float = 0
    captures: float = 0
    #: How often the host waited for the card.
    waits: float = 0
    bytes_to_device: float = 0
    bytes_to_host: float = 0
    bytes_on_device: float = 0
    memory: float = 0
    peak_memory: float = 0
    #: The modelled clock of the stream that ends last.
    seconds: float = 0

    @property
    def launches(self) -> float:
        return self.kernels + self.library_calls + self.copies

    @property
    def bytes_copied(self) -> float:
        return self.bytes_to_device + self.bytes_to_host + self.bytes_on_device


@dataclass
class Measurement(Counters):
    #: How often each kernel and library call ran. torch's kernels have C++ mangled names.
    names: Counter[str] = field(default_factory=Counter)


def read(pid: int | None = None) -> Counters:
    """Return a process's totals so far, which are zero until it has used CUDA."""
    for link in Path(f"/proc/{pid or os.getpid()}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:soft-gpu-counters" in os.readlink(link):
                return Counters(*struct.unpack(f"{len(fields(Counters))}d", link.read_bytes()))
    return Counters()


def names() -> Counter[str]:
    function = ctypes.CDLL("libcuda.so.1").soft_gpu_names
    function.restype = ctypes.c_char_p
    counts: Counter[str] = Counter()
    for count, name in (line.split(" ", 1) for line in function().decode().splitlines()):
        counts[name] += int(count)
    return counts


def snapshot() -> Measurement:
    return Measurement(*astuple(read()), names())


def difference(before: Measurement, after: Measurement) -> Measurement:
    """Return what each counter gained. The two that are about memory are not totals, and stay as they were after."""
    gains = [getattr(after, counter.name) - getattr(before, counter.name) for counter in fields(Measurement)]
    return replace(Measurement(*gains), memory=after.memory, peak_memory=after.peak_memory)


def reset_peak() -> None:
    ctypes.CDLL("libcuda.so.1").soft_gpu_reset_peak()


@contextlib.contextmanager
def measure() -> Iterator[Measurement]:
    """Yield what the `with` block adds to each counter, filled in when it ends."""
    ctypes.CDLL("libcuda.so.1").cudaDeviceSynchronize()
    reset_peak()
    before, result = snapshot(), Measurement()
    yield result
    vars(result).update(vars(difference(before, snapshot())))
