"""Small models in a module of their own, which another process can import."""

from torch import nn


class Config:
    def __init__(self):
        self.scale, self.unread = 1.0, object()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.config, self.gains = Config(), {"default": 1.0}

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()) * (self.config.scale * self.gains["default"])


class Net(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(depth)), nn.Linear(8, 3)

    def encode(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.encode(x))
