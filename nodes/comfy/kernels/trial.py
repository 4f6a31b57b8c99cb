"""Run one attention kernel on made-up inputs. A worker runs this file by its path, so it imports nothing of ours."""

import importlib.util
import sys
import types
from typing import Any

import torch


def main(device: str, name: str, modules: list[Any], tensors: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Run a kernel once on random tensors. The reply has a fault if it can't be loaded, and its own errors are raised.

    `modules` lead to the kernel's own module, as `first_trials._way_to` lists them. `tensors` has the size and dtype of
    q, k, v and any mask.
    """
    try:
        kernel = _find(name, modules, torch.device(device))
    except Exception as error:
        return {
            "fault": f"it can't be loaded apart from the server for a first trial ({type(error).__name__}: {error})"
        }
    q, k, v, *masks = (torch.randn(size, device=device).to(getattr(torch, dtype)) for size, dtype in tensors)
    kernel(q, k, v, mask=next(iter(masks), None), **keywords).cpu()  # a GPU reports a fault only now
    return {"fault": None}


def _find(name: str, modules: list[Any], device: torch.device) -> Any:
    """Return a kernel from ComfyUI's registry, or else load it from its pack's file.

    It is for a worker only: it sets ComfyUI's `--cpu` flag, and puts stand-ins for parent packages into `sys.modules`.
    """
    flags = importlib.import_module("comfy.cli_args").args
    flags.cpu = device.type == "cpu"
    registered = importlib.import_module("comfy.ldm.modules.attention").REGISTERED_ATTENTION_FUNCTIONS
    if name in registered:
        return registered[name]
    *packages, (module, file, function) = modules
    for package, folders in packages:  # a pack's __init__ may need a running server
        vars(sys.modules.setdefault(package, types.ModuleType(package))).setdefault("__path__", folders)
    spec: Any = importlib.util.spec_from_file_location(module, file)
    sys.modules[module] = loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return registered.get(name) or getattr(loaded, function)
