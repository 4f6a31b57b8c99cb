"""The operators that are written out for Inductor give what the real ones do."""

import comfy_kitchen  # noqa: F401  (it registers the operators)
import pytest
import torch
from host_support import DEVICE

from harness.server import distance
from quickstep.compilers.passes.decompositions import decompositions
from quickstep.nodes.comfy.kitchen import decompositions as kitchen

pytestmark = [pytest.mark.quick, pytest.mark.gpu]


def noise(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype)


def table():
    return noise(1, 7, 1, 32, 2, 2, dtype=torch.float32)


def arguments(name):
    if "rope" in name:
        yield *[noise(2, 7, 3, 64) for _ in range(1 if name.endswith("1.default") else 2)], table()
        if name.endswith("rope1.default"):
            yield noise(2, 3, 5, 64), table().transpose(1, 2)
    elif "adaln" in name:
        yield noise(2, 7, 256), noise(2, 1, 256), noise(2, 1, 256), 1e-6
    elif "fp8" in name:
        for code in (5, 6):
            yield noise(14, 64) * 20, torch.tensor(0.05, device=DEVICE), code
    else:
        for shape in [(2, 64, 9), (2, 64, 9, 7), (1, 64, 3, 1, 7), (1, 64, 1, 1)]:
            yield noise(*shape), 32, noise(64), noise(64), 1e-5
        yield noise(1, 8, 90, 70, dtype=torch.float32) + 300, 2


DECOMPOSITIONS = decompositions(kitchen.__file__)


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_it_equals_the_operator(name):
    space, operator, _ = name.split(".")
    for args in arguments(name):
        both = [function(*args) for function in (DECOMPOSITIONS[name], getattr(getattr(torch.ops, space), operator))]
        for ours, theirs in zip(*[each if isinstance(each, tuple) else [each] for each in both], strict=True):
            assert ours.dtype == theirs.dtype
            # On a CPU, comfy_kitchen rounds to half precision before it rounds to 8 bits.
            assert distance(ours.float(), theirs.float()) < (0.04 if "fp8" in name else 0.01)
