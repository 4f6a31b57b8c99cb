"""CUDA graphs on a CPU, with their hazards: a replay runs no Python, and uses the memory that was captured."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from quickstep.compilers.blocks import callouts
from quickstep.compilers.ir.program import tensors_in


class Recording(TorchDispatchMode):
    is_observer = True

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if str(func) in ("aten.item.default", "aten._local_scalar_dense.default"):
            raise RuntimeError("operation not permitted when stream is capturing")
        if func is torch.ops.quickstep.call_out.default:  # a card sees only the kernels within it
            with self:
                return callouts._call_out(*args)
        result = func(*args, **(kwargs or {}))
        # Aliases keep pointing at this memory, whatever later happens to the tensors themselves.
        self.kernels.append((func, *tree_map_only(torch.Tensor, alias, (args, kwargs or {}, result))))
        return result

    def replay(self):
        for func, args, kwargs, captured in self.kernels:
            for place, value in zip(tensors_in(captured), tensors_in(func(*args, **kwargs)), strict=True):
                if place.data_ptr() != value.data_ptr():
                    place.copy_(value)


def alias(tensor):
    return tensor if tensor.is_mkldnn else tensor.detach()


class StandInDriver:
    longest_block_seconds = math.inf

    def __init__(self, device):
        pass

    def release(self):
        pass

    def warm_up(self, function):
        return function()

    def capture(self, function):
        with Recording() as recording:
            function()
        # A real capture computes nothing, so spoil what this one wrote last.
        tensors_in(recording.kernels[-1][3])[0].fill_(math.nan)
        return recording.replay
