"""Run a whole model on its real tensors, and stop it before anything that it must not do twice.

Stage: following the Python, on its own: there is no twin, and no operator is recorded. Fed by `runtime/lookahead.py`
and `runtime/replays.py`, with one call of the model.
"""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..blocks.block import Block
from ..blocks.host import Host
from ..blocks.values import NeedsPython
from ..ir.program import written_by
from ..support.watching import ONE_WATCHER
from .guards import Guards, Roots
from .python_monitor import PythonMonitor
from .read_log import ReadLog


def real_roots(model: Block) -> Roots:
    """Return the roots for look-ups that start from a model's real modules."""
    tensors = {id(tensor) for part in model.parts for tensor in part.tensors.values() if tensor is not None}
    attributes = {id(part.module): vars(part.module) for part in model.parts}
    return Roots({part.path: part.module for part in model.parts}, tensors, attributes=attributes)


def read_step(model: Block, host: Host, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Guards]:
    """Run one call of the model, and return its result with the guards on all that it read.

    Raise NeedsPython if it would leave a change behind, or reads something that can't be guarded. It also refuses,
    after the run, a kept tensor on another device, except a CPU scalar, whose value is guarded.
    """
    reads = ReadLog(real_roots(model))
    with ONE_WATCHER, _WithoutWrites(reads):
        result = PythonMonitor(reads, host).run(model.module, args, kwargs)
    for tensor in reads.tensors:
        if reads.is_outside(tensor) and tensor.device != model.device:  # a graph would hold its elements
            if tensor.ndim or not tensor.is_cpu:
                raise NeedsPython(f"uses {reads.label(tensor)} from another device")
            reads.read(tensor, "number", "")
    return result, reads.guards()


class _WithoutWrites(TorchDispatchMode):
    """A dispatch mode that raises NeedsPython before an operator writes into a tensor that the model keeps.

    A view of a tensor is a new object, so only its memory shows that a write would outlast the call.
    """

    is_observer = True

    def __init__(self, reads: ReadLog) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reads = reads

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for target in map(Tensor.untyped_storage, written_by(func, args, kwargs or {})):
            if any(target is tensor.untyped_storage() for tensor in self._reads.tensors):
                raise NeedsPython("changes a tensor that it keeps")
        return func(*args, **kwargs or {})
