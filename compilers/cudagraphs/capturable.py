"""What a CUDA graph can't hold."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..ir.program import is_random, tensors_in
from ..support.errors import NoGraph
from ..support.watching import ONE_WATCHER

_READS = ("aten.item.default", "aten.is_nonzero.default")
_CASTS = ("to.", "_to_copy", "type_as")


class _Upload(NamedTuple):
    """A tensor that the warm-up uploaded: its values on the CPU, and the copy that the graph reads."""

    on_cpu: Tensor
    on_gpu: Tensor


class Capturable(TorchDispatchMode):
    """Watches a warm-up and then its capture, and raises NoGraph at an operator that a graph can't hold.

    A graph can't upload either. So a tensor that the step computes on the CPU from Python data alone, such as the
    frequencies of a timestep embedding, is uploaded in the warm-up and kept.
    """

    is_observer = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        #: The warm-up's uploads, in order.
        self.tables: list[_Upload] = []
        self._runs = 0
        #: How many of the uploads this run has used.
        self._used = 0
        #: The tensors that this run has made off the device, by id.
        self._made_here: dict[int, Tensor] = {}
        #: This run has read a CPU tensor that it didn't make, so what it uploads may differ at the next step.
        self._has_read_state = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch one run within this context. The first is the warm-up.

        Only one thread watches at a time, so this may wait.
        """
        self._runs += 1
        self._used = 0
        self._has_read_state = False
        try:
            with ONE_WATCHER, self, _MadeOnTheCpu():
                yield
        finally:
            self._made_here.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an operator, with a kept tensor in place of an upload. Raise NoGraph if a graph can't hold it."""
        kwargs = kwargs or {}
        name = func.__name__
        self._refuse_waits(func, args, kwargs)
        if self._device.type != "cpu":
            given = [] if name.startswith("lift_fresh") else tensors_in([args, list(kwargs.values())])
            self._has_read_state |= any(t.is_cpu and id(t) not in self._made_here for t in given)
            args = self._with_tables(name, args, kwargs)
        result = func(*args, **kwargs)
        tensors = tensors_in([args, list(kwargs.values()), result])
        if len({t.device for t in tensors if t.ndim or name.startswith((*_CASTS, "copy_"))}) > 1:
            raise NoGraph("the model copies between the CPU and the GPU in the middle of a step")
        self._made_here |= {id(tensor): tensor for tensor in tensors_in(result) if tensor.device != self._device}
        return result

    def _refuse_waits(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Raise NoGraph if an operator is random, makes a GPU tensor from Python data, or waits for the GPU."""
        name = func.__name__
        tensors = tensors_in([args, list(kwargs.values())])
        if is_random(func, args, kwargs):
            raise NoGraph("the model draws random numbers")
        is_waiting = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        if name.startswith(("index.", "index_put")):
            is_waiting = any(tensor.dtype == torch.bool for tensor in tensors_in(args[1]))
        if name.startswith("lift_fresh") and args[0].device == self._device and (args[0].ndim or args[0].is_cuda):
            raise NoGraph("the model makes a tensor from Python data in the middle of a step")
        if (is_waiting or str(func) in _READS) and any(tensor.device == self._device for tensor in tensors):
            raise NoGraph("the model reads a result back in the middle of a step")

    def _with_tables(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return an operator's arguments, with the kept GPU copy in place of the source if it is an upload.

        The warm-up makes those copies. Raise NoGraph if a later run uploads other values. Once the run has read a CPU
        tensor that it didn't make, the arguments come back unchanged.
        """
        places = [getattr(item, "device", item) for item in (*args, *kwargs.values())]
        is_on_gpu = any(isinstance(place, torch.device) and place.type == self._device.type for place in places)
        if not is_on_gpu or not name.startswith((*_CASTS, "copy_")) or self._has_read_state:
            return args
        position = 1 if name.startswith("copy_") else 0  # `copy_` takes its destination first
        source = args[position]
        if not source.is_cpu:
            return args
        if self._runs == 1:
            self.tables.append(_Upload(source.clone(), source.to(self._device)))
        if self._used == len(self.tables) or not torch.equal(self.tables[self._used].on_cpu, source):
            raise NoGraph("the model uploads another table at each step")
        upload = self.tables[self._used]
        self._used += 1
        return (*args[:position], upload.on_gpu.clone(), *args[position + 1 :])


class _MadeOnTheCpu(TorchFunctionMode):
    """Splits `torch.tensor(data, device=...)` in two: make the tensor on the CPU, and then move it.

    In one step it uploads unseen by a dispatch mode.
    """

    is_observer = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") and args and not tensors_in(args[0]):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        return func(*args, **kwargs)
