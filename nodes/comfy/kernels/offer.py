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
    name: str
    function: Callable[..., Tensor]
    #: It is what would have run without us.
    is_default: bool = False

    @property
    def is_exact(self) -> bool:
        """A kernel that a pack has registered may be neither exact nor approximate. Its error then decides."""
        return self.name in _EXACT

    @property
    def is_approximate(self) -> bool:
        return bool(_APPROXIMATE.search(self.name))

    @property
    def may_crash(self) -> bool:
        """ComfyUI keeps some of AMD's cards away from torch's kernels."""
        is_torchs = self.name in _TORCHS or (self.name == "pytorch" and not torch.version.hip)
        return not (self.is_default or is_torchs)

    @property
    def is_capturable(self) -> bool:
        return self.name in _TORCHS or is_capturable(qualified_name(self.function))

    @functools.cached_property
    def identity(self) -> str:
        """It changes when the kernel is updated."""
        library = _LIBRARIES.get(self.name, "comfy-kitchen" if "kitchen" in self.name else None)
        versions = [each.version for each in importlib.metadata.distributions(name=library)] if library else []
        return digest([self.name, describe(inspect.unwrap(self.function)), versions])


def is_capturable(function: str) -> bool:
    """Some releases of SageAttention launch on the default stream."""
    return function.endswith((":attention_pytorch", ":attention_xformers", ":attention_flash"))


def kernels_beside(default: Callable[..., Tensor], device: torch.device) -> list[AttentionKernel]:
    """List the default first."""
    registered = comfy.ldm.modules.attention.REGISTERED_ATTENTION_FUNCTIONS
    names = (name for name, function in registered.items() if getattr(function, "__wrapped__", function) is default)
    kernels, left_out = [AttentionKernel(next(names, default.__name__), default, is_default=True)], set(_SLICING)
    if device.type == "cuda" and not torch.version.hip:
        kernels += [AttentionKernel(name, functools.partial(_with_backend, *entry)) for name, entry in _TORCHS.items()]
        left_out.add("pytorch")
    return kernels + [
        AttentionKernel(*each) for each in registered.items() if each[0] not in {*left_out, kernels[0].name}
    ]


def _with_backend(backend: SDPBackend, takes: Callable[[Any], bool], *args: Any, **kwargs: Any) -> Tensor:
    call = Attention(*args, **kwargs)
    with sdpa_kernel(backend):
        if not takes(torch.backends.cuda.SDPAParams(*call.by_heads(), 0.0, False, bool(call.extras.get("enable_gqa")))):
            raise Unsuited
        return call.sdpa()
