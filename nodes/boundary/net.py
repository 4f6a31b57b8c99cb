"""The ways in which ComfyUI calls us. After an error of ours the job runs as without us, and the user is told.

Cancel gets through, and so do the workflow's own errors, and a `UserError` about what was typed into one of our nodes.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

from ...compilers.runtime.status import STATUS
from ...compilers.support.containment import reason_for, with_eager_fallback
from ...compilers.support.errors import Fallback, UserError
from ...compilers.support.reasons import Reason
from ...compilers.support.reporter import log
from .names import is_cancel

F = TypeVar("F", bound=Callable[..., Any])

#: The reasons for which the console has shown a traceback.
_logged: set[Reason] = set()


def report(subject: str, error: Exception) -> None:
    """Tell the user that `subject` goes on without us. Cancel and UserError are raised instead.

    Unless the error is a Fallback, its traceback is logged, once for each reason.
    """
    if is_cancel(error) or isinstance(error, UserError):
        raise error
    with contextlib.suppress(Exception):  # the job matters more than the message
        reason = reason_for(error)
        if reason not in _logged and not isinstance(error, Fallback):
            _logged.add(reason)
            log.error("Quickstep met an error of its own, and the job goes on without it.", exc_info=error)
        STATUS.remark(Reason(reason.code, f"{subject} goes on without Quickstep, because {reason.details}."))


@contextlib.contextmanager
def contained(subject: str) -> Iterator[None]:
    """Report an error within this context and go on after it. Cancel and UserError are raised as usual."""
    try:
        yield
    except Exception as error:
        report(subject, error)


def entry_point(subject: str, fallback: Callable[..., Any] = lambda *args, **kwargs: None) -> Callable[[F], F]:
    """Decorate a function that ComfyUI calls. If it fails, `fallback` answers with the same arguments.

    The default answers None. Cancel and UserError are raised as usual.
    """

    def decorate(function: F) -> F:
        """Wrap the function, and keep its signature for ComfyUI to inspect."""

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with contained(subject):
                return function(*args, **kwargs)
            return fallback(*args, **kwargs)

        guarded.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        return cast(F, guarded)

    return decorate


def around(subject: str, original: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """Return a stand-in for a function of ComfyUI's, which calls `ours(plain, *args, **kwargs)`.

    `plain()` is the original on the same arguments. If `ours` fails, that is reported for `subject`, and the original
    answers without running twice. While Dynamo traces, `ours` is skipped.
    """

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        """Call `ours`, and fall back on the original if it fails."""
        if torch.compiler.is_dynamo_compiling():  # another node compiles this call
            return original(*args, **kwargs)
        return with_eager_fallback(
            lambda plain: ours(plain, *args, **kwargs),
            lambda: original(*args, **kwargs),
            functools.partial(report, subject),
        )

    stand_in.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return stand_in


def overriding(subject: str, base: Any, name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method for a subclass that wraps, as `around` does, whatever the base class has at each call."""

    @functools.wraps(getattr(base, name))
    def inherited(*args: Any, **kwargs: Any) -> Any:
        return getattr(base, name)(*args, **kwargs)

    return around(subject, inherited, ours)


class Wrap:
    """A descriptor that wraps a method of ComfyUI's as `around` does, for calls through an instance.

    Read from the class, it gives the original. So a pack that patches the same method never holds it, and replaces it.
    """

    def __init__(self, subject: str, owner: Any, name: str, ours: Callable[..., Any]) -> None:
        self._owner = owner
        self._name = name
        self._own = vars(owner).get(name)  # None if the method is inherited
        self._original = getattr(owner, name)
        self._stand_in = around(subject, self._original, ours)

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        return self._original if instance is None else types.MethodType(self._stand_in, instance)

    def remove(self) -> None:
        """Put the class back as it was, unless someone has replaced this wrap since."""
        if vars(self._owner).get(self._name) is not self:
            return
        if self._own is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)


def wrap(subject: str, owner: Any, name: str, ours: Callable[..., Any]) -> Wrap | None:
    """Put a `Wrap` on a method and return it. None means that it has one already, or is not a plain function."""
    if not inspect.isfunction(inspect.getattr_static(owner, name)):
        return None
    new = Wrap(subject, owner, name, ours)
    setattr(owner, name, new)
    return new
