"""Attention kernels that this machine lacks, and that would probably help on its GPU."""

import sys

import torch

from ...boundary.names import Feature, has

#: Ampere's major compute capability, which these kernels need.
_FROM_AMPERE = 8


def missing_kernels() -> list[str]:
    """Return a piece of advice for each attention kernel that is worth installing on this machine.

    This rests on what the kernels' authors have published, and not on a timing here. The list is empty except on
    NVIDIA's GPUs from Ampere on, in a ComfyUI whose kernels we can choose.
    """
    device = sys.modules["comfy.model_management"].get_torch_device()
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device)[0] < _FROM_AMPERE:
        return []
    if not has(Feature.KERNELS):
        return []
    present = sys.modules["comfy.ldm.modules.attention"].REGISTERED_ATTENTION_FUNCTIONS
    advice = []
    if "sage" not in present:
        advice.append(
            "SageAttention 2 (github.com/thu-ml/SageAttention) would probably make video and large pictures faster on "
            'this card. It is approximate, so once it is installed, only "Fastest" tries it.'
        )
    if not {"flash", "xformers"} & present.keys() and not torch.backends.cuda.is_flash_attention_available():
        advice.append(
            "This build of torch has no flash attention. The package flash-attn or xformers, built for your torch, "
            'would give "Fastest exact" a kernel that is often faster on this card.'
        )
    return advice
