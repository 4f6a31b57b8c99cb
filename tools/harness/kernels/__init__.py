"""A node pack of stand-in attention kernels, with a clock by which each takes the time that it is meant to."""

import os
import sys
from collections import Counter
from typing import Any

import torch
from comfy.ldm.modules import attention

#: Each kernel's seconds on the clock. All else takes `USUAL`.
SECONDS = {"xformers": 0.008, "flash": 0.02, "slightly_off": 0.006, "sage": 0.005, "late_nan": 0.004, "far_off": 0.003}
SECONDS |= {"raising": 0.002, "crashing": 0.001, "scribbling": 0.001}
USUAL = 0.01
calls: Counter[str] = Counter()
#: `late_nan` fails below this noise level.
limits = {"sigma": 0.7}


def _exact(name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
    calls[name] += 1
    return attention.attention_pytorch.__wrapped__(*args, **kwargs)


def xformers(*args: Any, **kwargs: Any) -> torch.Tensor:
    return _exact("xformers", *args, **kwargs)


def flash(*args: Any, **kwargs: Any) -> torch.Tensor:
    return _exact("flash", *args, **kwargs)


def slightly_off(*args: Any, **kwargs: Any) -> torch.Tensor:
    return _exact("slightly_off", *args, **kwargs) * 1.03


def sage(*args: Any, **kwargs: Any) -> torch.Tensor:
    return _exact("sage", *args, **kwargs)


def late_nan(*args: Any, **kwargs: Any) -> torch.Tensor:
    result = _exact("late_nan", *args, **kwargs)
    if float(kwargs.get("transformer_options", {}).get("sigmas", torch.ones(1)).max()) < limits["sigma"]:
        result[0, 0, 0] = torch.nan
    return result


def far_off(*args: Any, **kwargs: Any) -> torch.Tensor:
    return _exact("far_off", *args, **kwargs) * 1.5


def scribbling(q: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    result = _exact("scribbling", q, *args, **kwargs)
    q.mul_(0.5)
    return result


def raising(*args: Any, **kwargs: Any) -> torch.Tensor:
    raise RuntimeError("no kernel image is available")


def crashing(*args: Any, **kwargs: Any) -> torch.Tensor:
    os.abort()


def timed(device: Any, function: Any) -> tuple[Any, float]:
    before, result = calls.copy(), function()
    return result, next((SECONDS[name] for name in calls - before), USUAL)


def register(*names: str) -> None:
    for name in names:
        attention.register_attention_function(name, attention.wrap_attn(globals()[name]))


class UseStandInClock:
    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "run", "_for_testing"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def run(self, model: Any) -> tuple[Any]:
        """It must follow Quickstep's node, which imports the module."""
        next(each for name, each in sys.modules.items() if name.endswith("compilers.devices.base")).Device.timed = timed
        return (model,)


NODE_CLASS_MAPPINGS = {"UseStandInClock": UseStandInClock}
register(*os.environ.get("STAND_IN_KERNELS", "").split())
