"""One object for each kind of device holds all that the compiler does differently on it."""

import functools

import torch

from .base import Cpu, Device
from .cuda import Cuda, Rocm

#: By torch's name for the device. Any other, such as XPU or MPS, gets the plain `Device`.
_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Rocm if torch.version.hip else Cuda}


@functools.cache
def device_for(place: torch.device) -> Device:
    return _KINDS.get(place.type, Device)(place)


def default_place() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
