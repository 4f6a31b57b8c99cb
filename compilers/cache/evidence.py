"""What has been found out by trying, and how long each finding is believed."""

import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from .store import Store

_MAX_ENTRIES = 10_000


class Lifetime(Enum):
    """How long a finding is believed."""

    #: Until the run ends.
    RUN = "run"
    #: For as long as the model is in memory.
    MODEL = "model"
    #: Until a restart.
    PROCESS = "process"
    #: Until its key changes, as with another torch or driver, or the cache is cleared.
    DISK = "disk"


@dataclass(frozen=True, eq=False)
class Topic:
    """One kind of finding. Topics are compared by identity."""

    lifetime: Lifetime
    #: The cache's kind of document, for a topic on the disk.
    folder: str = ""


#: A build died, or lacked memory or space.
TRANSIENT_FAILURE = Topic(Lifetime.RUN)
#: Why a CUDA graph could not be captured.
FAILED_CAPTURE = Topic(Lifetime.MODEL)
#: A kind of block agreed with eager in its first call, and differed in a later one.
LATE_MISMATCH = Topic(Lifetime.MODEL)
#: A block failed after writing into its inputs, so all blocks work on copies.
FAILED_IN_PLACE = Topic(Lifetime.MODEL)
#: Why a package could not be built or loaded. A restart may find the tools mended.
FAILED_BUILD = Topic(Lifetime.PROCESS)
#: A race or a build ran out of memory.
SHORTAGE = Topic(Lifetime.PROCESS)
#: A trace of larger sizes gave a wrong result at a size of 1.
WRONG_AT_SIZE_ONE = Topic(Lifetime.PROCESS)
#: How many runs a kind of network has made, by which its races are spaced out.
RUN_COUNT = Topic(Lifetime.DISK, "verdicts")
#: The last times of a race between blocks, graphs or attention kernels.
STANDING = Topic(Lifetime.DISK, "verdicts")
#: Whether an attention kernel takes a kind of call, and its errors on a checkpoint.
KERNEL = Topic(Lifetime.DISK, "verdicts")
#: Whether a backend's test program builds and runs.
PROBE = Topic(Lifetime.DISK, "probes")
#: Another tool's package has run in a worker without a crash.
TRIAL = Topic(Lifetime.DISK, "trials")


class Evidence:
    """Holds the findings of all topics. Those of a run or a model have an `owner`, and end with that object."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._tables: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()

    def get(self, topic: Topic, key: Hashable, owner: object = None) -> Any:
        """Return a finding that is kept in memory, or None.

        `owner` must be given for a topic of a run or a model, and be None for one of the process.
        """
        with self._lock:
            return self._table(topic, owner).get((topic, key))

    def read(self, topic: Topic, key: str, parse: Callable[[Any], Any] = lambda document: document) -> list[Any]:
        """Return the findings on the disk. Servers that share a cache may each have left one.

        Each goes through `parse`, and malformed ones are passed over. Their order says nothing of their age.
        """
        return self._store.documents(topic.folder, key, parse)

    def keep(self, topic: Topic, key: Hashable, finding: Any, owner: object = None) -> None:
        """Keep a finding in the place of any earlier one.

        In memory, an owner holds at most `_MAX_ENTRIES` over all topics, and loses the oldest. On the disk, the finding
        must be a JSON object, replaces only those with the same fields, and may be lost in silence.
        """
        if topic.lifetime is Lifetime.DISK:
            self._store.replace_documents(topic.folder, str(key), finding)
            return
        with self._lock:
            findings = self._table(topic, owner)
            findings[topic, key] = finding
            if len(findings) > _MAX_ENTRIES:
                oldest = next(iter(findings))
                del findings[oldest]

    def add(self, topic: Topic, key: str, finding: Any) -> None:
        """Keep a finding on the disk beside the earlier ones. Equal findings are stored once."""
        self._store.add_document(topic.folder, key, finding)

    def forget(self, topic: Topic, key: str) -> None:
        """Remove the findings on the disk under this key, with those of any topic that shares the folder."""
        self._store.forget(topic.folder, key)

    def _table(self, topic: Topic, owner: object) -> dict[Hashable, Any]:
        """Return the dict of an owner's findings in memory. The owner None stands for the process."""
        assert topic.lifetime is not Lifetime.DISK and (owner is None) == (topic.lifetime is Lifetime.PROCESS)
        return self._tables.setdefault(self if owner is None else owner, {})
