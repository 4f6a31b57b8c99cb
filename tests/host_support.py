"""Helpers for tests that sample through ComfyUI in this process."""

import comfy.model_management
import torch

from harness.families import sample
from harness.server import distance
from quickstep.nodes import ApplyStableFastUnet, ApplyStableFastVAE
from quickstep.nodes.comfy.frames import AT_AN_END
from support import counting

DEVICE = comfy.model_management.get_torch_device()
ON_GPU = DEVICE.type == "cuda"
TOLERANCE = 1e-3
# Builds in milliseconds from the same traces as the others, so it suits tests about what is traced.
QUICK_BACKEND = "torchscript"


def quickstep(patcher, backend=QUICK_BACKEND, cuda_graph=False):
    return ApplyStableFastUnet().apply(patcher, cuda_graph, backend)[0]


def same_picture(patcher, backend=QUICK_BACKEND, compiled=None, **settings):
    """Assert that the node changes nothing and that compiled code ran. Return the counters, with the result."""
    expected = sample(patcher, **settings)
    with counting() as moved:
        moved.result = sample(compiled or quickstep(patcher, backend), **settings)
    assert_close(moved.result, expected)
    assert moved["compiled_calls"] > 0, moved.fallbacks
    return moved


def all_compiled(patcher, backend=QUICK_BACKEND, builds=None, **settings):
    moved = same_picture(patcher, backend, **settings)
    assert moved["eager_calls"] == 0, moved.fallbacks
    assert builds in (None, moved["builds"])
    return moved.result


@torch.inference_mode()
def same_decoding(vae, method, *args, backend=QUICK_BACKEND, builds=None, **kwargs):
    """Assert that the node changes nothing in a VAE's result, and that only a video's ends ran eagerly."""
    torch.manual_seed(0)
    with counting() as moved:
        actual = getattr(ApplyStableFastVAE().apply(vae, backend)[0], method)(*args, **kwargs)
    torch.manual_seed(0)
    with counting() as idle:
        expected = getattr(vae, method)(*args, **kwargs)
    assert_close(actual, expected)
    assert expected.std() > 0.05
    assert moved["compiled_calls"] > 0 == idle["compiled_calls"], moved.fallbacks
    assert moved.reasons == ({AT_AN_END} if moved["eager_calls"] else set())
    assert builds in (None, moved["builds"])
    return moved


class Scaling:
    """A function on a weight that passes for ComfyUI's own, through which it applies a LoRA at each call."""

    __module__ = "comfy.model_patcher"

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, weight):
        return weight if self.factor == 1 else weight * self.factor


def assert_close(a, b):
    assert a.shape == b.shape and distance(a, b) < TOLERANCE


def assert_differs(a, b):
    assert a.shape == b.shape and distance(a, b) > 5 * TOLERANCE
