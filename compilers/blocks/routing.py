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
_REDIRECTION = "_compiled_call_impl"

#: True while a block's twin runs.
IS_IN_TWIN: ContextVar[bool] = ContextVar("quickstep_is_in_twin", default=False)


class CompiledMethod:
    """A method that `quickstep.compile` has replaced with one that computes the same, and so is no patch."""


class Router:
    """Stands in a module's `forward` attribute while that module is being called.

    The module itself must stay, since hosts dispatch on its class.
    """

    def __init__(self, module: nn.Module, rewritten: Callable[..., Any] | None = None) -> None:
        self.module = module
        self._rewritten = rewritten
        self.replaced: Callable[..., Any] | None = None  # a `forward` that someone else had set on the instance
        self.users = 0
        #: Takes over once someone has put their own `forward` in this one's place, since theirs may call this one.
        self._successor: Router | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Pass the call to this thread's handler. Without one, or once this router is superseded, run it eagerly."""
        handler = _handler.get()
        if handler is None or self._successor:
            return self.plain(args, kwargs)
        return handler(self, args, kwargs)

    def plain(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the `forward` that this router stands in for: the instance's, else the rewritten or the class's."""
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return (self._rewritten or type(self.module).forward)(self.module, *args, **kwargs)

    def install(self) -> "Router":
        """Put a router in the module's `forward` attribute, count one more user of it, and return it.

        It is another thread's router if that came first. A superseded router installs its successor. Hold `_lock`, and
        call `remove` on the router that is returned.
        """
        if self._successor is not None:
            return self._successor.install()
        present = vars(self.module).get("forward")
        if type(present) is not Router or present._successor is not None:
            self.replaced = present.replaced if type(present) is Router else present
            present = vars(self.module)["forward"] = self
        present.users += 1
        return present

    def remove(self) -> None:
        """Undo one `install`. The last user restores `forward`, unless someone has replaced it since.

        In that case this router is superseded, and runs eagerly from then on. Hold `_lock`.
        """
        self.users -= 1
        attributes = vars(self.module)
        if self.users:
            return
        if attributes.get("forward") is not self:
            self._successor = Router(self.module, self._rewritten)
            self._rewritten = None
        elif self.replaced is None:
            del attributes["forward"]
        else:
            attributes["forward"] = self.replaced


class Trigger:
    """Puts a router in place for the length of each call of its module.

    Between those calls, patches that inspect, wrap or copy the module find its `forward` as it always was. A trigger
    takes the attribute through which `nn.Module.compile` redirects calls, which torch leaves out of copies.
    """

    def __init__(self, router: Router) -> None:
        self._router = router
        self.users = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call: Callable[..., Any] = self._router.module._call_impl
        if torch.compiler.is_dynamo_compiling() or _handler.get() is None:
            return call(*args, **kwargs)
        with _lock:
            router = self._router.install()
        try:
            return call(*args, **kwargs)
        finally:
            with _lock:
                router.remove()


@contextmanager
def handled_by(handler: Handler | None) -> Iterator[None]:
    """Send routed calls to `handler` within this context. With None they run eagerly."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


@contextmanager
def routed(routers: Iterable[Router], handler: Handler) -> Iterator[None]:
    """Send the modules' calls to the handler within this context, unless someone else has compiled them.

    It sets `_compiled_call_impl` on each module meanwhile. Other threads' calls, and direct calls of `forward`, are not
    sent to it.
    """
    with _lock:
        targets = [(vars(router.module), router) for router in routers]
        found = [(attributes, attributes.get(_REDIRECTION) or Trigger(router)) for attributes, router in targets]
        triggers = [(attributes, trigger) for attributes, trigger in found if type(trigger) is Trigger]
        for attributes, trigger in triggers:
            attributes[_REDIRECTION] = trigger
            trigger.users += 1
    try:
        with handled_by(handler):
            yield
    finally:
        with _lock:
            for attributes, trigger in triggers:
                trigger.users -= 1
                if trigger.users == 0 and attributes.get(_REDIRECTION) is trigger:
                    del attributes[_REDIRECTION]
