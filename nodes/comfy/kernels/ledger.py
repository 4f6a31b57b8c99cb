"""What is stored about attention kernels: which calls each takes on this GPU, and how it has done on a model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....compilers.cache.evidence import KERNEL, Evidence
from ....compilers.runtime.race import Races
from ....compilers.support.digests import digest

#: A fingerprint reads about this many weights, and the first few elements of each.
_SAMPLED_WEIGHTS = 8
_SAMPLED_ELEMENTS = 16
#: Raise this when stored findings may have passed a kernel that would now be dropped.
_REVISION = 1


class Finding(NamedTuple):
    """What one kernel's first call of a kind has shown."""

    #: Why it can't serve such calls, if it can't.
    fault: str | None = None
    #: Its error then, which is only shown. What counts is its error on the model at hand.
    error: float | None = None
    #: The fault may be gone in the next run, and so is not stored.
    is_passing: bool = False


class Record(NamedTuple):
    """One kernel's results for a model's calls of one kind."""

    #: The lowest and highest noise level at which it has passed.
    lowest: float = math.inf
    highest: float = -math.inf
    error: float = 0.0

    def joined(self, other: "Record") -> "Record":
        """Return a record that covers the noise levels of both, and has the larger error."""
        return Record(min(self.lowest, other.lowest), max(self.highest, other.highest), max(self.error, other.error))


class Ledger:
    """The stored findings for this machine's kernels, and their records on one model.

    Findings serve all models. Records are only ever joined, so that servers can share them.
    """

    def __init__(self, evidence: Evidence, device: torch.device, model: str) -> None:
        self._evidence = evidence
        self._machine = Races.key(device, "attention", _REVISION)
        self._key = digest([self._machine, model])
        self._records: dict[tuple[str, str], Record] = {}
        self._has_news = False
        for document in evidence.read(KERNEL, self._key, _read_records):
            for kernel, kind, record in document:
                self.add(kernel, kind, record)
        self._has_news = False

    def finding(self, *subject: Any) -> Finding | None:
        """Return the stored finding for a subject, such as a kernel and a kind of call, or None if there is none."""
        return next(iter(self._evidence.read(KERNEL, digest([self._machine, subject]), _read_finding)), None)

    def keep(self, finding: Finding, *subject: Any) -> None:
        """Store a finding for a subject, unless its fault may be gone in the next run."""
        if not finding.is_passing:
            self._evidence.keep(
                KERNEL, digest([self._machine, subject]), {"fault": finding.fault, "error": finding.error}
            )

    def record(self, kernel: str, kind: str) -> Record | None:
        """Return a kernel's record for this model's calls of one kind, or None if it has none yet."""
        return self._records.get((kernel, kind))

    def worst_error(self, kernel: str) -> float:
        """Return a kernel's largest error on this model over all kinds of call, or 0 if it has no record."""
        return max((record.error for (name, _), record in self._records.items() if name == kernel), default=0.0)

    def add(self, kernel: str, kind: str, record: Record) -> None:
        """Join a record to the kernel's earlier one for this kind. Only `save` stores it."""
        known = self._records.get((kernel, kind))
        self._records[kernel, kind] = joined = record if known is None else known.joined(record)
        self._has_news |= joined != known

    def save(self) -> None:
        """Store the records, if any has changed."""
        if self._has_news:
            self._evidence.add(KERNEL, self._key, [[*key, *record] for key, record in self._records.items()])
        self._has_news = False


def _read_finding(document: dict[str, Any]) -> Finding:
    """Return the finding that a stored document describes."""
    if document["fault"]:
        return Finding(fault=str(document["fault"]))
    return Finding(None, document["error"] and float(document["error"]))


def _read_records(document: list[Any]) -> list[tuple[str, str, Record]]:
    """Return the kernel, kind and record of each row of a stored document."""
    return [(str(kernel), str(kind), Record(*map(float, numbers))) for kernel, kind, *numbers in document]


def fingerprint(network: nn.Module, patcher: Any) -> str:
    """Return a hash that tells checkpoints of one family apart, by a few weights as they are without any LoRA.

    It reads 16 elements each of about 8 plain parameters. Checkpoints that differ only elsewhere get the same hash.
    """
    backup = getattr(patcher, "backup", {})
    weights = [getattr(backup.get(f"diffusion_model.{name}"), "weight", each) for name, each in _weights(network)]
    stride = max(1, len(weights) // _SAMPLED_WEIGHTS)
    sampled = [each for each in weights[::stride] if not each.is_meta]
    first_rows = (each[(0,) * (each.ndim - 1)] for each in sampled)
    values = [row[:_SAMPLED_ELEMENTS].to(torch.bfloat16).tolist() for row in first_rows]
    return digest([type(network).__name__, values])


def _weights(network: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and tensor of each plain parameter that is neither a scalar nor empty, in the order of names."""
    for name, weight in sorted(network.named_parameters(), key=lambda entry: entry[0]):
        if type(weight) is nn.Parameter and weight.ndim and weight.numel():
            yield name, weight
