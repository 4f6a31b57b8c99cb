"""The state of torch itself that changes what a block computes: its modes, and its choice of attention."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


class TorchState(NamedTuple):
    """The settings of torch under which a block is called. The defaults are those of a fresh process."""

    #: The class of an active mode that may change results. No package would run its code.
    mode: str | None = None
    default_device: str | None = None
    #: The backends of `scaled_dot_product_attention` that are switched off, as by `sdpa_kernel`.
    disabled_attention: tuple[str, ...] = ()


USUAL = TorchState()
_BACKENDS: dict[str, Callable[[], bool]] = {
    "flash": torch.backends.cuda.flash_sdp_enabled,
    "math": torch.backends.cuda.math_sdp_enabled,
    "efficient": torch.backends.cuda.mem_efficient_sdp_enabled,
    "cuDNN": torch.backends.cuda.cudnn_sdp_enabled,
}


def torch_state() -> TorchState:
    """Read this thread's state. A mode whose `is_observer` is true only watches, and is passed over.

    Of several modes only one is named. A default device that is the CPU reads as None.
    """
    mode = default_device = None
    for each in (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()):
        if type(each) is DeviceContext:
            default_device = None if each.device.type == "cpu" else str(each.device)
        elif not getattr(each, "is_observer", False):
            mode = type(each).__name__
    return TorchState(mode, default_device, disabled_attention())


def disabled_attention() -> tuple[str, ...]:
    """Return the names of the backends of `scaled_dot_product_attention` that are switched off."""
    return tuple([name for name, is_enabled in _BACKENDS.items() if not is_enabled()])
