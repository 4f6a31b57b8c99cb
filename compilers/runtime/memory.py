"""What is kept for a model from run to run."""

from ..cudagraphs.graphs import Graphs
from .derived import DerivedWeights
from .verifier import History


class Memory:
    def __init__(self) -> None:
        self.derived = DerivedWeights()
        self.graphs = Graphs()
        self.history = History()
        #: Someone else has captured a CUDA graph of the model, or of a part of it.
        self.is_captured_by_another = False
        #: A block has failed after writing into its inputs, so from now on all work on copies.
        self.has_failed_in_place = False

    def __bool__(self) -> bool:
        return bool(self.derived or self.graphs)

    def release(self) -> None:
        self.graphs.release()
        self.derived.release()
