"""Send the calls of some modules to a handler, for the length of a `with` block and in its thread alone."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

Handler = Callable[["Router", tuple[Any, ...], dict[str, Any]], Any]

_handler: ContextVar[Handler | None] = ContextVar("quickstep_handler", default=None)
_lock = threading.Lock()

#: True while a block's twin runs.
IS_IN_TWIN: ContextVar[bool] = ContextVar("quickstep_is_in_twin", default=False)


class CompiledMethod:
    """A method that `quickstep.compile` has replaced with one that computes the same, and so is no patch."""


class Router:
    """Stands in a module's `forward` attribute. The module itself must stay, since hosts dispatch on its class."""

    def __init__(self, module: nn.Module, rewritten: Callable[..., Any] | None = None) -> None:
        self.module, self._rewritten = module, rewritten
        self.replaced: Callable[..., Any] | None = None  # a `forward` that someone else had set on the instance
        self.users = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = None if torch.compiler.is_dynamo_compiling() else _handler.get()
        return self.plain(args, kwargs) if handler is None else handler(self, args, kwargs)

    def plain(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return (self._rewritten or type(self.module).forward)(self.module, *args, **kwargs)

    def install(self) -> "Router":
        """Return the router now in place, which is another thread's if that came first."""
        present = vars(self.module).get("forward")
        if type(present) is not Router:
            self.replaced = present
            present = vars(self.module)["forward"] = self
        present.users += 1
        return present

    def remove(self) -> None:
        self.users -= 1
        attributes = vars(self.module)
        if self.users == 0 and attributes.get("forward") is self:
            if self.replaced is None:
                del attributes["forward"]
            else:
                attributes["forward"] = self.replaced


@contextmanager
def handled_by(handler: Handler | None) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


@contextmanager
def routed(routers: Iterable[Router], handler: Handler) -> Iterator[None]:
    with _lock:
        installed = [router.install() for router in routers]
    try:
        with handled_by(handler):
            yield
    finally:
        with _lock:
            for router in installed:
                router.remove()
