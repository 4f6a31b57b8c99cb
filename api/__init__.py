"""The compiler for any PyTorch model. docs/api.md is the manual."""

from typing import Any

from ..compilers.runtime.status import STATUS
from ..compilers.support.errors import UserError
from .capturing import build, capture
from .entries import compile, uncompile
from .sharing import load, load_or_build, save

__all__ = ["UserError", "build", "capture", "compile", "load", "load_or_build", "save", "status", "uncompile"]


def status() -> dict[str, Any]:
    """Return this process's counters, fallbacks and times, as `GET /quickstep/status` does."""
    return STATUS.report()
