"""Why something runs without Quickstep: a code for programs to decide by, and details for people to read."""

from enum import Enum
from typing import NamedTuple


class Code(str, Enum):
    """The kinds of reason and remark.

    Routes show these values, so they must stay. `nodes/words.py` has an artist's words for each but the remarks.
    """

    # Why blocks ran uncompiled
    PREPARING = "preparing"
    SLOWER = "slower"
    NEEDS_PYTHON = "needs_python"
    KEEPS_CHANGING = "keeps_changing"
    UNSUPPORTED_CALL = "unsupported_call"
    NO_MEMORY = "no_memory"
    DISK_FULL = "disk_full"
    MISSING_TOOLS = "missing_tools"
    BUILD_DIED = "build_died"
    BUILD_FAILED = "build_failed"
    NOT_LOADED = "not_loaded"
    TRACE_FAILED = "trace_failed"
    DIFFERS = "differs"
    DIFFERED_LATE = "differed_late"
    OWN_ERROR = "own_error"
    # Why a whole network did
    UNUSED = "unused"
    UNSUPPORTED_NETWORK = "unsupported_network"
    NOTHING_TO_GAIN = "nothing_to_gain"
    OTHER_COMPILER = "other_compiler"
    HOST_CHANGED = "host_changed"
    OLD_TORCH = "old_torch"
    # Remarks on blocks that ran compiled
    NO_STEP_GRAPH = "no_step_graph"
    NO_BLOCK_GRAPH = "no_block_graph"
    LAYER_IN_PYTHON = "layer_in_python"
    SLOWER_BACKEND = "slower_backend"
    BUILT_AGAIN = "built_again"
    NOT_IN_REPOSITORY = "not_in_repository"
    UNTRUSTED = "untrusted"
    OFFLINE = "offline"
    LOSSY = "lossy"
    ATTENTION_KEPT = "attention_kept"
    KERNEL_DROPPED = "kernel_dropped"


#: The reasons that leave a block without a build which it could have had. `warm --backend` fails on these.
UNBUILT = frozenset(
    {Code.MISSING_TOOLS, Code.BUILD_FAILED, Code.BUILD_DIED, Code.DISK_FULL, Code.NO_MEMORY, Code.NOT_LOADED}
    | {Code.DIFFERS, Code.DIFFERED_LATE, Code.TRACE_FAILED, Code.OWN_ERROR}
)


class Reason(NamedTuple):
    """Why something ran without Quickstep, or a remark on how it ran."""

    code: Code
    #: For a block or a network, a clause that can follow "because". For a remark, whole sentences.
    details: str

    def as_data(self) -> dict[str, str]:
        """Return the reason as JSON data."""
        return {"code": self.code.value, "details": self.details}
