"""The four ways in which a block call can be answered."""

from typing import Any, NamedTuple

from ..support.tasks import Task
from .plan import Plan


class Compiled(NamedTuple):
    plan: Plan


class Building(NamedTuple):
    """The block runs eagerly until the task is done."""

    task: Task[Any]


class Split(NamedTuple):
    """The block's own Python runs, and its parts are compiled."""

    reason: str


class Eager(NamedTuple):
    reason: str


Outcome = Compiled | Building | Split | Eager
