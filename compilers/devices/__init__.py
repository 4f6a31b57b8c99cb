"""One object for each kind of device holds all that the compiler does differently on it."""

import functools

import torch

from .base import Cpu, Device
from .cuda import Cuda, Rocm
from .others import Mps, Xpu

#: By torch's name for the device. Any other gets the plain `Device`.
_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Rocm if torch.version.hip else Cuda, "xpu": Xpu, "mps": Mps}


@functools.cache
def device_for(place: torch.device) -> Device:
    """Return the one `Device` for a torch device."""
    return _KINDS.get(place.type, Device)(place)


def default_device() -> torch.device:
    """Return the current CUDA, XPU or MPS device, whichever is first available, or else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if torch.xpu.is_available():
        return torch.device("xpu", torch.xpu.current_device())
    return torch.device("mps", 0) if torch.backends.mps.is_available() else torch.device("cpu")
