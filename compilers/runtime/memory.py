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

    def __bool__(self) -> bool:
        return bool(self.derived or self.graphs)

    def release(self) -> None:
        self.graphs.release()
        self.derived.release()
