"""Count the matrix and convolution work that eager code does.

torch's own counter registers hooks on all modules, which would send every block to the eager path.
"""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class Flops(TorchDispatchMode):
    """Use in inference mode, where linear layers and attention arrive whole."""

    total = 0
    is_observer = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("linear", "conv2d", "conv3d"):
            self.total += 2 * result.numel() * args[1][0].numel()
        elif name in ("matmul", "bmm", "baddbmm"):
            self.total += 2 * result.numel() * args[name == "baddbmm"].shape[-1]
        elif name == "scaled_dot_product_attention":
            self.total += 4 * result.numel() * args[1].shape[-2]
        return result


def uncounted(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with _disable_current_modes():
            return function(*args)

    return run
