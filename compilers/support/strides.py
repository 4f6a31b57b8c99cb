"""Where a tensor's elements lie in memory."""

import torch
from torch import Tensor


def span(tensor: Tensor) -> int:
    """Count the elements from the tensor's first to its last, with any gaps."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Say whether the spans of two tensors meet within one storage, even if their elements only interleave.

    It says no for MKL-DNN tensors, and for two storages over the same memory.
    """
    if a.is_mkldnn or b.is_mkldnn or a.untyped_storage() is not b.untyped_storage():
        return False
    (start_a, end_a), (start_b, end_b) = _byte_range(a), _byte_range(b)
    return max(start_a, start_b) < min(end_a, end_b)


def copy_with_strides(tensor: Tensor) -> Tensor:
    """Copy a tensor with its gaps and repeats. The copy counts the writes into it in `_version`."""
    with torch.inference_mode(False), torch.no_grad():
        return tensor.as_strided([span(tensor)], [1]).clone().as_strided(tensor.shape, tensor.stride())


def dense(tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Return the tensor or a copy as native code needs it: without gaps, and on a GPU aligned to 16 bytes."""
    if tensor.is_contiguous(memory_format=layout) and (tensor.is_cpu or tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.clone(memory_format=layout)


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    """Return where a tensor's span starts and ends in its storage, in bytes. The end is exclusive."""
    start = int(tensor.storage_offset())
    return start * tensor.element_size(), (start + span(tensor)) * tensor.element_size()
