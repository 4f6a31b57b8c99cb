"""What the parts of one run share."""

from dataclasses import dataclass

from ..blocks.host import Host
from ..settings import Settings
from ..support.pace import Pace
from .catalogue import Catalogue
from .model_state import ModelState
from .progress import Progress
from .report import Report


@dataclass(frozen=True, eq=False)
class RunContext:
    """What the parts of one run share.

    It holds neither the model nor its weights, since the backlog keeps it after the run.
    """

    host: Host
    settings: Settings
    catalogue: Catalogue
    model_state: ModelState
    progress: Progress
    report: Report
    #: Whether the run's own thread does slow work at once, or postpones it.
    pace: Pace
