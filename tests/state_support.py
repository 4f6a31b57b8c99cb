"""Small blocks with a given `forward`, for tests of what a trace reads."""

import torch
from torch import nn

from harness.server import distance
from support import Compiled, Stack

X = torch.linspace(-1, 1, 80).view(2, 5, 8)


class Block(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.GELU())
        self.config = {"attention": {"gain": 1.0, "unread": 0}}


def model_of(forward, blocks=2):
    kind = type("Variant", (Block,), {"forward": forward})
    return Compiled(Stack(*[kind() for _ in range(blocks)]))


def traces(model):
    return len(list(model.catalogue.store.root.glob("traces/*/*")))


def assert_follows(model, set_gain):
    """Call it twice, make the change, call it, undo the change, and call it again."""
    model.check_compiled(X)
    before = model.check_compiled(X)
    set_gain(3.0)
    assert distance(model.check_compiled(X), before) > 0.1
    set_gain(1.0)
    assert torch.equal(model.check_compiled(X, builds=0), before)
