"""Catch the arguments of a call inside a pipeline, and build from them ahead of time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..compilers.support.errors import UserError
from .entries import compile, runner_of


@dataclass
class Captured:
    """The arguments of one call of a module's method."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    method: str = "forward"


Example = Captured | tuple[Any, ...] | Mapping[str, Any] | Tensor


def as_captured(example: Example) -> Captured:
    """Return an example as a call: a mapping gives keyword arguments, and a tuple or a tensor positional ones."""
    if isinstance(example, Mapping):
        return Captured(kwargs=dict(example))
    if isinstance(example, Captured):
        return example
    return Captured((example,) if isinstance(example, Tensor) else tuple(example))


class _Caught(BaseException):
    """Unwinds the pipeline, past any `except Exception` in it."""


@contextmanager
def capture(module: nn.Module, method: str = "forward") -> Iterator[Captured]:
    """Stop the code within at the module's next call, and keep that call's arguments.

    Raise UserError if the code ends without such a call. The `Captured` is filled only then, with the arguments
    themselves and not copies. The method does not run.
    """
    captured = Captured(method=method)
    present = vars(module).get(method)

    def catch(*args: Any, **kwargs: Any) -> None:
        captured.args, captured.kwargs = args, kwargs
        raise _Caught

    catch.__wrapped__ = getattr(module, method)  # type: ignore[attr-defined]
    vars(module)[method] = catch
    try:
        yield captured
    except _Caught:
        pass
    else:
        raise UserError(f"{type(module).__name__}.{method} was not called, so nothing was captured.")
    finally:
        del vars(module)[method]
        if present is not None:
            vars(module)[method] = present


def build(module: nn.Module, example: Example) -> nn.Module:
    """Build and compare the module's blocks now, from a capture, a tuple or dict of arguments, or a tensor.

    It makes one call without gradients, on copies of the tensors, and returns the module. One that is not compiled yet
    is compiled in place with the defaults. Only a capture can name another method than `forward`.
    """
    example = as_captured(example)
    if runner_of(module, example.method) is None:
        compile(module, method=example.method)
    args, kwargs = tree_map_only(Tensor, Tensor.clone, (example.args, example.kwargs))
    with torch.no_grad():
        getattr(module, example.method)(*args, **kwargs)
    return module
