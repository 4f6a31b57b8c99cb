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
from .dimensions import Dimensions, range_violation


@dataclass(frozen=True)
class Options:
    """What the user chose for one compiled function or method: mostly the arguments of `compile`."""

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
        """Call the function, or the method on its module."""
        return self.function(*args, **kwargs) if self.inner is None else self.function(self.inner, *args, **kwargs)


def bound(module: nn.Module) -> Callable[..., Any]:
    """Return something with the signature that a block is called by."""
    if isinstance(module, Unit):
        return module.function if module.inner is None else functools.partial(module.function, module.inner)
    return functools.partial(inspect.unwrap(type(module).forward), module)


def host_for(options: Options) -> Host:
    """Return the host that the compiler asks about a target with these options."""
    return Host(_Blocks(options), memory=_NoCopies() if options.offload else HostMemory())


class _NoCopies(HostMemory):
    """The memory of an offloaded model, which keeps no copies of its weights on a CPU."""

    def has_room(self, size: int, device: torch.device) -> bool:
        """Say no for a CPU, and go by the free memory on other devices."""
        return device.type != "cpu" and super().has_room(size, device)


class _Blocks(HostBlocks):
    """Finds and names the blocks of a `Unit`, as the user's options ask."""

    allows_own_operators = False  # torch's loader must open what `save` writes

    def __init__(self, options: Options) -> None:
        self._options = options

    def find(self, model: nn.Module) -> dict[str, nn.Module]:
        """Return the blocks by path, or the whole unit under "" if there are none.

        They are those at the options' paths, or else those of the classes in the model's `_repeated_blocks`, or else
        those that its structure shows.
        """
        assert isinstance(model, Unit)
        inner = model.inner
        if inner is None or "" in self._options.paths:
            return {"": model}
        if self._options.paths:
            return {path: inner.get_submodule(path) for path in self._options.paths}
        names = getattr(inner, "_repeated_blocks", None) or ()
        declared = {path: part for path, part in inner.named_modules() if path and type(part).__name__ in names}
        return declared or find_blocks(inner) or {"": model}

    def kind(self, module: nn.Module) -> str:
        """Return the name of the module's class. For a unit, that of the user's function or module."""
        if isinstance(module, Unit) and module.inner is None:
            return getattr(module.function, "__name__", "function")
        return type(module.inner if isinstance(module, Unit) else module).__name__

    def label(self, module: nn.Module, path: str) -> str:
        """Return a block's name for messages, after the user's own label if there is one."""
        name = super().label(module, path.removeprefix("inner.")) if path else self.kind(module)
        return f"{self._options.label}: {name}" if self._options.label else name

    def free_axes(self, module: nn.Module, call: Call) -> list[list[int]] | None:
        """Return the axes that the user named, for each tensor of a call. None means that all may vary.

        Raise Fallback if a size is outside its range.
        """
        dimensions = self._options.dimensions
        function = bound(module)
        if dimensions is None or not dimensions.concern(function):
            return None
        # Empty tensors carry the integer arguments, which always may vary.
        free = [set(range(tensor.ndim)) if tensor.numel() == 0 else set() for tensor in call.tensors]
        for tensor, axis, limits in dimensions.find(function, *unflatten(call.spec, call.tensors)):
            if reason := range_violation(tensor.shape[axis], limits):
                raise Fallback(reason)
            position = [id(known) for known in call.tensors].index(id(tensor))
            free[position].add(axis)
        return [sorted(axes) for axes in free]

    def adapter(self, module: nn.Module, path: str) -> Adapter:
        """Return an adapter for a foreign package that was made from this same module."""
        adapter = _Same(module, path)
        adapter.kind = self.kind(module)
        return adapter


class _Same(Adapter):
    """Fits a block to a package that was made from the same implementation, by hiding the `Unit` around it."""

    def weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights under the names that they have in the user's module."""
        prefix = "inner." if isinstance(self.module, Unit) else ""
        return {name.removeprefix(prefix): weight for name, weight in weights.items()}

    def signature(self) -> inspect.Signature:
        """Return the signature of the user's function or method, without `self`."""
        return inspect.signature(bound(self.module))
