"""The attention kernels that this machine has, and what may be expected of each."""

import functools
import importlib.metadata
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.ldm.modules.attention
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ....compilers.blocks.values import describe, qualified_name
from ....compilers.support.digests import digest
from ..attention import Attention

_TORCHS = {
    "torch flash": (SDPBackend.FLASH_ATTENTION, torch.backends.cuda.can_use_flash_attention),
    "torch cuDNN": (SDPBackend.CUDNN_ATTENTION, torch.backends.cuda.can_use_cudnn_attention),
    "torch efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.backends.cuda.can_use_efficient_attention),
}
#: These are there to save memory.
_SLICING = ("sub_quad", "split", "attention_basic")
_EXACT = ("pytorch", "xformers", "flash", *_TORCHS, *_SLICING)
_APPROXIMATE = re.compile(r"sage|int[48]|fp[48]|spar[sg]e|_sol\b", re.IGNORECASE)
_LIBRARIES = {"sage": "sageattention", "sage3": "sageattn3", "flash": "flash-attn", "xformers": "xformers"}


class Unsuited(Exception):
    """The kernel does not take this kind of call."""


@dataclass(frozen=True)
class AttentionKernel:
    """One attention function that can be chosen, with the signature of ComfyUI's kernels."""

    name: str
    function: Callable[..., Tensor]
    #: It is what would have run without us.
    is_default: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether it is known to compute exact attention, within rounding.

        A kernel that a pack has registered may be neither exact nor approximate. Its error then decides.
        """
        return self.name in _EXACT

    @property
    def is_approximate(self) -> bool:
        """Whether its name marks it as quantised or sparse."""
        return bool(_APPROXIMATE.search(self.name))

    @property
    def may_crash(self) -> bool:
        """Whether it could end the process, and so needs a first trial in a worker.

        The default and torch's kernels need none, except on AMD's GPUs, some of which ComfyUI keeps away from torch's.
        """
        is_torchs = self.name in _TORCHS or (self.name == "pytorch" and not torch.version.hip)
        return not (self.is_default or is_torchs)

    @property
    def is_capturable(self) -> bool:
        """Whether it is known to be safe in a CUDA graph."""
        return self.name in _TORCHS or is_capturable(qualified_name(self.function))

    @functools.cached_property
    def identity(self) -> str:
        """A hash of its name, code and library's version, which changes when the kernel is updated."""
        library = _LIBRARIES.get(self.name, "comfy-kitchen" if "kitchen" in self.name else None)
        versions = [each.version for each in importlib.metadata.distributions(name=library)] if library else []
        return digest([self.name, describe(inspect.unwrap(self.function)), versions])


def is_capturable(function: str) -> bool:
    """Say whether the kernel with this qualified name is known to be safe in a CUDA graph.

    Some releases of SageAttention launch on the default stream. Only names that end in ":attention_pytorch",
    ":attention_xformers" or ":attention_flash" pass.
    """
    return function.endswith((":attention_pytorch", ":attention_xformers", ":attention_flash"))


def kernels_beside(default: Callable[..., Tensor], device: torch.device) -> list[AttentionKernel]:
    """Return the default kernel, and after it the others that are worth trying on this device.

    The slicing kernels are left out. On NVIDIA's GPUs, torch's three backends take the place of "pytorch". Approximate
    kernels are included.
    """
    registered = comfy.ldm.modules.attention.REGISTERED_ATTENTION_FUNCTIONS
    names = (name for name, function in registered.items() if getattr(function, "__wrapped__", function) is default)
    default_name = next(names, default.__name__)
    kernels = [AttentionKernel(default_name, default, is_default=True)]
    left_out = {default_name, *_SLICING}
    if device.type == "cuda" and not torch.version.hip:
        kernels += [AttentionKernel(name, functools.partial(_with_backend, *entry)) for name, entry in _TORCHS.items()]
        left_out.add("pytorch")
    return kernels + [AttentionKernel(name, function) for name, function in registered.items() if name not in left_out]


def _with_backend(backend: SDPBackend, takes: Callable[[Any], bool], *args: Any, **kwargs: Any) -> Tensor:
    """Run one call with this backend of torch's SDPA. Raise Unsuited if `takes` says that it can't."""
    call = Attention(*args, **kwargs)
    with sdpa_kernel(backend):
        if not takes(torch.backends.cuda.SDPAParams(*call.by_heads(), 0.0, False, bool(call.extras.get("enable_gqa")))):
            raise Unsuited
        return call.sdpa()
