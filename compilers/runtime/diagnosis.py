"""What works on this machine, and the remedy for what doesn't."""

import importlib.metadata
import platform
import tempfile
from itertools import takewhile
from typing import Any

import torch

from ..backends import BACKENDS
from ..backends.base import Backend
from ..devices import default_device, device_for
from ..support.environment import cache_folder
from ..support.errors import BuildError, summary
from ..support.installation import installation
from .catalogue import shared_catalogue


def diagnose(probing: bool, device: torch.device | None = None) -> dict[str, Any]:
    """Describe the machine, each backend's and feature's fault, the best backend, and how to get a faster one.

    A fault of None means that it works. With `probing`, each backend that uses a worker builds and runs a test, which
    takes up to a minute. Without it, None only means that no fault is known. `device` defaults to `default_device()`.
    The cache folder is made if it is missing.
    """
    device = device or default_device()
    here = device_for(device)
    machine = {"python": platform.python_version(), "installation": installation(), **here.description}
    if here.is_gpu:
        machine["card"] = here.model_name or f"The {device.type} graphics"
    wanted = ("triton", "triton-windows", "xformers", "sageattention", "stable-fast-pruna", "huggingface-hub")
    installed = {
        (distribution.name or "").lower().replace("_", "-"): distribution.version
        for distribution in importlib.metadata.distributions()
    }
    machine |= {name: installed[name] for name in wanted if name in installed}
    no_graphs = "this kind of card has none" if here.is_gpu else "no graphics card is in use"
    features = {"cuda graphs": None if here.graph_driver else no_graphs, "cache": _cache_fault()}
    backends = {name: _backend_fault(backend, device, probing) for name, backend in BACKENDS.items()}
    best = next(name for name, fault in backends.items() if fault is None)
    preferred = takewhile(lambda name: name != best, backends)
    better = [name for name in preferred if not BACKENDS[name].ruled_out(device)]
    step = f"{better[-1]} may be faster, but {backends[better[-1]]}." if better else None
    return {"machine": machine, "backends": backends, "features": features, "best": best, "next_step": step}


def _backend_fault(backend: Backend, device: torch.device, probing: bool) -> str | None:
    """Return why a backend can't be used on the device, or None if no fault is known. `probing` tests it anew."""
    probes = shared_catalogue().packages.probes
    if lack := backend.missing(device):
        return lack
    if not probing or not backend.uses_worker:
        return probes.known_fault(backend, device)
    try:
        return probes.fault(backend, device, lambda: None, afresh=True)
    except (BuildError, OSError) as error:
        return str(error)


def _cache_fault() -> str | None:
    """Return why the cache folder can't be written, with the remedy, or None if it can.

    The folder is made if it is missing.
    """
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except OSError as error:
        return f"{cache_folder()} can't be written ({summary(error)}). Set QUICKSTEP_CACHE to another folder"
    return None
