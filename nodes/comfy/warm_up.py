"""Do ahead of the switch's first job what it would otherwise have to do itself."""

import contextlib

import comfy.model_management
import torch

from ...compilers.devices import device_for
from ...compilers.runtime.backlog import BACKLOG
from ...compilers.runtime.catalogue import shared_catalogue
from ...compilers.settings import Settings
from ...compilers.support.errors import BuildError
from ...compilers.support.pace import Pace
from ..boundary.names import read_ahead
from . import switch  # noqa: F401  (importing it is most of the work)
from .substitutions import unknown_originals


def prepare_for_jobs(settings: Settings) -> None:
    """Read ComfyUI's code now, and leave the loading of packages for an idle moment.

    The idle work also fetches each repository's listing. Nothing more is done if blocks can't be compiled.
    """
    if not read_ahead():
        return
    unknown_originals()
    catalogue = shared_catalogue()
    device = comfy.model_management.get_torch_device()

    def preload(pace: Pace) -> None:
        """Load the packages that were used last, and fetch each repository's listing."""
        with torch.inference_mode(), device_for(device).as_current():
            catalogue.packages.preload(device, pace)
        for repository in settings.repositories:
            with contextlib.suppress(BuildError):  # the job that needs it says why
                repository.entries(pace.poll)

    BACKLOG.add(catalogue, "preload", preload)
