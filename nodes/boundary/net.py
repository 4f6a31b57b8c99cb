"""The ways in which ComfyUI calls us. After an error of ours the job runs as without us, and the user is told.

Cancel gets through, and so do the workflow's own errors, and a `UserError` about what was typed into one of our nodes.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

from ...compilers.runtime.status import STATUS
from ...compilers.support.containment import or_plainly, reason_for
from ...compilers.support.errors import Fallback, UserError
from ...compilers.support.reporter import log
from .names import is_cancel

F = TypeVar("F", bound=Callable[..., Any])

#: The reasons for which the console has shown a traceback.
_logged: set[str] = set()


def report(subject: str, error: Exception) -> None:
    """Tell the user that `subject` goes on without us, or raise the error if ComfyUI must see it."""
    if is_cancel(error) or isinstance(error, UserError):
        raise error
    with contextlib.suppress(Exception):  # the job matters more than the message
        reason = reason_for(error)
        if reason not in _logged and not isinstance(error, Fallback):
            _logged.add(reason)
            log.error("Quickstep met an error of its own, and the job goes on without it.", exc_info=error)
        STATUS.note(f"{subject} goes on without Quickstep, because {reason}.")


@contextlib.contextmanager
def contained(subject: str) -> Iterator[None]:
    """Go on after this context, even if its code fails."""
    try:
        yield
    except Exception as error:
        report(subject, error)


def entry_point(subject: str, fallback: Callable[..., Any] = lambda *args, **kwargs: None) -> Callable[[F], F]:
    """Decorate a function that ComfyUI calls. If it fails, `fallback` answers with the same arguments."""

    def decorate(function: F) -> F:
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

    `plain()` is the original on the same arguments.
    """

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # another node compiles this call
            return original(*args, **kwargs)
        return or_plainly(
            lambda plain: ours(plain, *args, **kwargs),
            lambda: original(*args, **kwargs),
            functools.partial(report, subject),
        )

    return stand_in


@functools.cache
def wrap(subject: str, owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """Put `around` a method of ComfyUI's, once and for good. Taking it out could undo a pack's later wrap."""
    setattr(owner, name, around(subject, getattr(owner, name), ours))
