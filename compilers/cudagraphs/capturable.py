"""What a CUDA graph can't hold."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..ir.program import is_random, tensors_in
from ..support.errors import NoGraph
from ..support.watching import ONE_WATCHER

_READS = ("aten.item.default", "aten.is_nonzero.default")
_CASTS = ("to.", "_to_copy", "type_as")


class Capturable(TorchDispatchMode):
    """Watches a warm-up and then its capture, and stops an operator that a graph can't hold before it runs.

    A graph can't upload either. So a table that the step computes on the CPU from Python data alone, such as the
    frequencies of a timestep embedding, is uploaded in the warm-up and kept.
    """

    is_observer = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        #: Each table as it was on the CPU, and on the card.
        self.tables: list[tuple[Tensor, Tensor]] = []
        self._runs = self._used = 0
        self._made_here: dict[int, Tensor] = {}
        self._has_read_state = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._runs, self._used, self._has_read_state = self._runs + 1, 0, False
        try:
            with ONE_WATCHER, self, _MadeOnTheCpu():
                yield
        finally:
            self._made_here.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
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
        name, tensors = func.__name__, tensors_in([args, list(kwargs.values())])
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
        """Put the card's copy in place of the source of an upload."""
        places = [getattr(item, "device", item) for item in (*args, *kwargs.values())]
        is_on_card = any(isinstance(place, torch.device) and place.type == self._device.type for place in places)
        if not is_on_card or not name.startswith((*_CASTS, "copy_")) or self._has_read_state:
            return args
        position = int(name.startswith("copy_"))
        if not (source := args[position]).is_cpu:
            return args
        if self._runs == 1:
            self.tables.append((source.clone(), source.to(self._device)))
        if self._used == len(self.tables) or not torch.equal(self.tables[self._used][0], source):
            raise NoGraph("the model uploads another table at each step")
        self._used += 1
        return (*args[:position], self.tables[self._used - 1][1].clone(), *args[position + 1 :])


class _MadeOnTheCpu(TorchFunctionMode):
    """`torch.tensor` uploads unseen by a dispatch mode, so split it into two steps that show."""

    is_observer = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") and args and not tensors_in(args[0]):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        return func(*args, **kwargs)
