"""What is kept for a model from run to run."""

from ..cudagraphs.graphs import Graphs
from .prepacking import PrepackedWeightCache
from .verifier import History


class ModelState:
    """One model's prepacked weights, CUDA graphs and history of comparisons. It is true while it holds memory."""

    def __init__(self) -> None:
        self.prepacked = PrepackedWeightCache()
        self.graphs = Graphs()
        self.history = History()
        #: Someone else has captured a CUDA graph of the model, or of a part of it.
        self.is_captured_by_another = False

    def __bool__(self) -> bool:
        return bool(self.prepacked or self.graphs)

    def release(self) -> None:
        """Free the CUDA graphs and the prepacked weights."""
        self.graphs.release()
        self.prepacked.release()
