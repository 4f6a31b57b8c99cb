"""The compiler's questions, answered for plain torch."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..compilers.blocks.arguments import Call, unflatten
from ..compilers.blocks.discovery import find_blocks
from ..compilers.blocks.host import Adapter, Host, HostBlocks, HostMemory
from ..compilers.blocks.values import describe
from ..compilers.settings import Settings
from ..compilers.support.errors import Fallback
from .dimensions import Dimensions, out_of_range


@dataclass(frozen=True)
class Options:
    settings: Settings = field(default_factory=Settings)
    dimensions: Dimensions | None = None
    when: bool | Callable[[], bool] = True
    label: str = ""
    offload: bool = False
    #: Paths of the blocks, where a repository's layout has chosen them. "" is the whole.
    paths: tuple[str, ...] = ()


class Unit(nn.Module):
    """A function, or a method with its module, in the one form that the compiler takes."""

    def __init__(self, function: Callable[..., Any], inner: nn.Module | None) -> None:
        super().__init__()
        self.inner = inner
        if inner is None:
            self.function = function
        else:  # a method belongs to a class, where what its decorators hold doesn't count as the block's state
            members = {"function": staticmethod(function), "__qualname__": f"Unit[{describe(function)}]"}
            self.__class__ = type("Unit", (Unit,), members)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs) if self.inner is None else self.function(self.inner, *args, **kwargs)


def bound(module: nn.Module) -> Callable[..., Any]:
    """Return something with the signature that a block is called by."""
    if isinstance(module, Unit):
        return module.function if module.inner is None else functools.partial(module.function, module.inner)
    return functools.partial(inspect.unwrap(type(module).forward), module)


def host_for(options: Options) -> Host:
    return Host(_Blocks(options), memory=_NoCopies() if options.offload else HostMemory())


class _NoCopies(HostMemory):
    def has_room(self, size: int, device: torch.device) -> bool:
        return device.type != "cpu" and super().has_room(size, device)


class _Blocks(HostBlocks):
    allows_own_operators = False  # torch's loader must open what `save` writes

    def __init__(self, options: Options) -> None:
        self._options = options

    def find(self, model: nn.Module) -> dict[str, nn.Module]:
        assert isinstance(model, Unit)
        if (inner := model.inner) is None or "" in self._options.paths:
            return {"": model}
        if self._options.paths:
            return {path: inner.get_submodule(path) for path in self._options.paths}
        names = getattr(inner, "_repeated_blocks", None) or ()
        declared = {path: part for path, part in inner.named_modules() if path and type(part).__name__ in names}
        return declared or find_blocks(inner) or {"": model}

    def kind(self, module: nn.Module) -> str:
        if isinstance(module, Unit) and module.inner is None:
            return getattr(module.function, "__name__", "function")
        return type(module.inner if isinstance(module, Unit) else module).__name__

    def label(self, module: nn.Module, path: str) -> str:
        name = super().label(module, path.removeprefix("inner.")) if path else self.kind(module)
        return f"{self._options.label}: {name}" if self._options.label else name

    def free_axes(self, module: nn.Module, call: Call) -> list[list[int]] | None:
        dimensions, function = self._options.dimensions, bound(module)
        if dimensions is None or not dimensions.concern(function):
            return None
        # Empty tensors carry the integer arguments, which always may vary.
        free = [set(range(tensor.ndim)) if tensor.numel() == 0 else set() for tensor in call.tensors]
        for tensor, axis, limits in dimensions.find(function, *unflatten(call.spec, call.tensors)):
            if reason := out_of_range(tensor.shape[axis], limits):
                raise Fallback(reason)
            free[[id(known) for known in call.tensors].index(id(tensor))].add(axis)
        return [sorted(axes) for axes in free]

    def adapter(self, module: nn.Module, path: str) -> Adapter:
        adapter = _Same(module, path)
        adapter.kind = self.kind(module)
        return adapter


class _Same(Adapter):
    def weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        prefix = "inner." if isinstance(self.module, Unit) else ""
        return {name.removeprefix(prefix): weight for name, weight in weights.items()}

    def signature(self) -> inspect.Signature:
        return inspect.signature(bound(self.module))
