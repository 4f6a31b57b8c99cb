"""What one run did. Nodes, the panel, the log and the routes all read this, and the process's status is its sum."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

from ..support.reasons import Reason
from ..support.reporter import Reporter
from .status import COUNTERS, STATUS

if TYPE_CHECKING:  # a node reports that torch is too old without importing the compiler
    from .race import Estimate


class Source(Enum):
    """Where a gain comes from. Each was timed without those above it."""

    GRAPHS = "graphs"
    ATTENTION = "attention"
    BLOCKS = "blocks"


class Gain(NamedTuple):
    """How much faster a run was than it would have been without Quickstep.

    It is an estimate: the uncompiled run never took place.
    """

    #: How many times as fast the run was, apart from its overhead.
    ratio: float
    #: The overhead is taken off, so this can be less than nothing.
    seconds_saved: float


class Report(Reporter):
    """One run's counts, times, reasons and remarks. Most of what it is told also goes to the process's status.

    It holds numbers and words alone, so it may outlast the run.
    """

    def __init__(self) -> None:
        self.counts = Counter[str]()
        #: Why blocks were not compiled, each with their labels.
        self.reasons: dict[Reason, dict[str, None]] = {}
        self.remarks: dict[Reason, None] = {}
        self.backends: set[str] = set()
        #: "model" or "blocks", once a CUDA graph has been replayed.
        self.graphs: str | None = None
        #: The attention kernels that we chose.
        self.kernels: list[str] = []
        #: The calls that agreed with the eager block.
        self.agreements = 0
        #: The largest error among them, as a share of what the block adds.
        self.largest_difference = 0.0
        #: How far tracing and building have come, in words.
        self.progress = ""
        #: Whether some of that is left.
        self.is_preparing = False
        #: The seconds of work that a run without Quickstep would not have done.
        self.overhead = 0.0
        self.work = self._compiled_work = 0
        self._started = time.perf_counter()
        self._ended: float | None = None
        #: For each source, the estimated seconds that its calls took, and that they saved.
        self._spent = dict.fromkeys(Source, 0.0)
        self._saved = dict.fromkeys(Source, 0.0)
        self._has_untimed_blocks = False

    @property
    def compiled_calls(self) -> int:
        """The number of block calls that ran compiled."""
        return self.counts["compiled_calls"]

    @property
    def eager_calls(self) -> int:
        """The number of block calls that ran uncompiled."""
        return self.counts["eager_calls"]

    @property
    def is_finished(self) -> bool:
        """Whether `finish` has been called."""
        return self._ended is not None

    @property
    def seconds(self) -> float:
        """The run's wall time, so far or until it finished."""
        return (time.perf_counter() if self._ended is None else self._ended) - self._started

    @property
    def share(self) -> float:
        """The part of the blocks' work that ran compiled, from 0 to 1. If no work was counted, it is 0 or 1."""
        if not self.compiled_calls:
            return 0.0
        if not self.work:
            return 0.0 if self.eager_calls else 1.0
        return min(1.0, self._compiled_work / self.work)

    def count(self, name: str, amount: int = 1) -> None:
        """Add to a counter, here and in the status."""
        self.counts[name] += amount
        STATUS.count(name, amount)

    def count_compiled(self, backend: str, work: int, compiled_work: int, estimate: "Estimate | None") -> None:
        """Count a compiled call. Its work is its matrix weights, times the tokens or pixels that it is given.

        `compiled_work` is the part of that within the package. An `estimate` without a ratio, or None, leaves the whole
        run without a `gain`.
        """
        self.count("compiled_calls")
        self.backends.add(backend)
        self.work += work
        self._compiled_work += compiled_work
        self._has_untimed_blocks |= estimate is None or estimate.ratio is None
        self.credit(Source.BLOCKS, estimate)

    def count_eager(self, work: int) -> None:
        """Count an uncompiled call, with its work as in `count_compiled`."""
        self.count("eager_calls")
        self.work += work

    def credit(self, source: Source, estimate: "Estimate | None", calls: int = 1) -> None:
        """Add what some calls saved. Those that have too few timings save nothing."""
        if estimate is not None and estimate.ratio is not None:
            self._spent[source] += calls * estimate.seconds
            self._saved[source] += calls * estimate.seconds * (estimate.ratio - 1)

    def agree(self, difference: float) -> None:
        """Record a comparison that agreed, with its error as a share of what the block adds."""
        self.agreements += 1
        self.largest_difference = max(self.largest_difference, difference)

    def fall_back(self, label: str, reason: Reason) -> None:
        """Record why the block with this label was not compiled, here and in the status, which may log a warning."""
        if self.is_finished and all(known.code is not reason.code for known in self.reasons):
            STATUS.add_codes([reason.code])  # the run's work in the background has failed
        self.reasons.setdefault(reason, {})[label] = None
        STATUS.fall_back(label, reason)

    def withdraw(self, label: str, reason: Reason) -> None:
        """Take back one block's reason, which has not lasted. The status keeps it."""
        self.reasons.get(reason, {}).pop(label, None)
        if not self.reasons.get(reason):
            self.reasons.pop(reason, None)

    def note(self, text: str) -> None:
        """Pass a message that has no code on to the status."""
        STATUS.note(text)

    def remark(self, reason: Reason) -> None:
        """Record something about the run as a whole, and tell the user."""
        self.remarks[reason] = None
        STATUS.note(reason.details, reason.code)

    def show_timing(self, title: str, eager_seconds: float, compiled_seconds: float) -> None:
        """Record a block's eager and compiled times in the status."""
        STATUS.show_timing(title, eager_seconds, compiled_seconds)

    def show_kernels(self, model: str, call: str, kernels: list[dict[str, Any]]) -> None:
        """Record the attention kernels' results for one kind of call in the status."""
        STATUS.show_kernels(model, call, kernels)

    def use_package(self, name: str) -> None:
        """List a package as used in the status."""
        STATUS.use_package(name)

    def timing(self, name: str) -> AbstractContextManager[None]:
        """Return a context whose time is added to the status's total of this name."""
        return STATUS.timing(name)

    def add_overhead(self, name: str, seconds: float) -> None:
        """Add seconds to the run's overhead, and to the status's total of this name. Negative ones count as 0."""
        self.overhead += max(0.0, seconds)
        STATUS.add_seconds(name, max(0.0, seconds))

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Count all the time within this context as overhead, and only once.

        Overhead that is added within it is replaced by that time. The status's totals are not touched.
        """
        started = time.perf_counter()
        before = self.overhead
        try:
            yield
        finally:
            self.overhead = before + time.perf_counter() - started

    def start_again(self) -> None:
        """End a rehearsal: count all the time so far as overhead, and forget its work and savings.

        Its counters and reasons stay.
        """
        self.overhead = self.seconds
        self._has_untimed_blocks = False
        self._spent = dict.fromkeys(Source, 0.0)
        self._saved = dict.fromkeys(Source, 0.0)
        self.work = self._compiled_work = 0

    def finish(self) -> None:
        """Stop the clock, and add the run to the status. Only the first call has an effect."""
        if self._ended is None:
            self._ended = time.perf_counter()
            STATUS.add_run(self.gain())
            STATUS.add_codes({reason.code for reason in (*self.reasons, *self.remarks)})

    def gain(self) -> Gain | None:
        """Estimate the gain from the ratios of the races.

        None means that nothing ran compiled, some compiled block has no ratio yet, or all the time was overhead. A
        source's calls are never taken to have lasted longer than the run. So the result stays within their ratios.
        """
        running = self.seconds - self.overhead
        if not self.compiled_calls or self._has_untimed_blocks or running <= 0:
            return None
        uncompiled = running
        for source in Source:
            if self._spent[source]:
                uncompiled += self._saved[source] * min(1.0, uncompiled / self._spent[source])
        return Gain(uncompiled / running, uncompiled - running - self.overhead)

    def ratio_of(self, source: Source) -> float | None:
        """Return how many times as fast one source made the calls that it served, or None if none was credited."""
        return 1 + self._saved[source] / self._spent[source] if self._spent[source] else None

    def as_numbers(self) -> dict[str, Any]:
        """Return the report as a dict that can be sent as JSON."""
        gain = self.gain()
        reasons = list(self.reasons.items())
        return {
            **{name: self.counts[name] for name in COUNTERS},
            "seconds": self.seconds,
            "overhead_seconds": self.overhead,
            "share": self.share,
            "estimated_speedup": gain and gain.ratio,
            "estimated_seconds_saved": gain and gain.seconds_saved,
            "largest_difference": self.largest_difference,
            "backends": sorted(self.backends),
            "graphs": self.graphs,
            "attention": self.kernels,
            "is_preparing": self.is_preparing,
            "reasons": [{**reason.as_data(), "blocks": list(labels)} for reason, labels in reasons],
            "remarks": [remark.as_data() for remark in list(self.remarks)],
        }
