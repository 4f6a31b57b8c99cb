"""The ways in which a block call can be answered."""

from collections.abc import Callable
from typing import NamedTuple

from ..support.reasons import Reason
from .plan import Plan


class Compiled(NamedTuple):
    """The plan runs in the place of the block."""

    plan: Plan


class Preparing(NamedTuple):
    """The block runs eagerly while its tracing, building or loading is left for later."""

    #: Says whether it is worth asking again.
    is_over: Callable[[], bool]


class Split(NamedTuple):
    """The block's own Python runs, and its parts are compiled."""

    reason: Reason


class Eager(NamedTuple):
    """The block runs as plain PyTorch, for a reason that the user sees."""

    reason: Reason
    #: The plan that was passed over as slower, if that is the reason. Its guards hold for the eager block too.
    plan: Plan | None = None


Outcome = Compiled | Preparing | Split | Eager
