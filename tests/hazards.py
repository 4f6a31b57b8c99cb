"""What may happen in and around a random block, besides a change of the state that it reads."""

from typing import NamedTuple


class Hazard(NamedTuple):
    """`body` runs in the block, with `x` and `self`. `on` runs before a random call, and `off` before a later one."""

    body: str = "pass"
    on: str = ""
    off: str = ""
    #: The block must still run compiled whole.
    is_plain: bool = False


def _setting(name, value, body="pass", is_plain=False):
    return Hazard(body, f"KEPT.append(CALL[{name!r}]); CALL[{name!r}] = {value}", "CALL.update(USUAL)", is_plain)


def _hooked(hook, body="pass"):
    on = f"handles = [block.inner.register_forward_hook(functools.partial({hook}, block)) for block in model.blocks]"
    return Hazard(body, on, "[handle.remove() for handle in handles]")


# The first block's gate is zero. So a comparison of that block sees nothing of what lies behind a gate.
_BRANCHES = [
    "x = x + self.gate * x if x.shape[0] == 1 else x",
    "x = x + self.gate * x if len(x) < 2 else x",
    "x = x + self.gate * x * (1 if x.shape[0] > 1 else 3)",
    "x = x + self.gate * x * (1 if x.shape[0] - 1 else 3)",
    "x = x + self.gate * x * (3 if 1 in x.shape else 1)",
    "x = x + self.gate * x * (3 if x.shape[0] * x.shape[2] < 4 else 1)",
    "x = x + self.gate * x * max(x.shape[0], 2)",
    "x = x + self.gate * x * x.squeeze(0).ndim",
    "x = x + self.gate * x * {'1': 3}.get(str(x.shape[0]), 1)",
    "x = x + self.gate * x * {'n3': 3}.get(f'n{x.size(0)}', 1)",
    "x = x + self.gate * x * (3 if isinstance(x.shape[0], int) else 1)",
]
_LAYOUTS = [
    "lambda x: x.contiguous(memory_format=torch.channels_last)",
    "lambda x: x.mT.contiguous().mT",
    "lambda x: torch.cat([x, x], -1)[..., :4]",
]
_ON_STRIDES = [
    "x = x.contiguous(memory_format=torch.channels_last).add_(self.gate)",
    "x = x.contiguous().mul_(1 + 6 * self.gate)",
    "x.reshape(x.shape[0], -1).add_(self.gate)",
    "x.flatten(2)[..., 0].add_(self.gate)",
    "x = x + self.gate * x * (1 if x.is_contiguous() else 9)",
    "x = x + self.gate * x * x.stride(2)",
    "kept = x.contiguous(); x.mul_(1 + 6 * self.gate); x = x + kept",
]
_ALIASES = ["x.add_(self.gate)", "other.mul_(1 + 6 * self.gate); x = x + other", "x = x + self.gate * (x is other)"]
_RETURNED = ["x", "x[:]", "x.contiguous()", "x.reshape(-1).view(x.shape)", "other.flatten(2).view(x.shape)", "x * 1.0"]

HAZARDS = {
    "patch": [
        _hooked("stores_on_block", "y = self.inner(x); x = x + self.gate * self.stash"),
        _hooked("stores_in_options", "y = self.inner(x); x = x + self.gate * transformer_options.get('seen', 0)"),
        _hooked(
            "reads_options",
            "transformer_options['part'] = 2; x = self.inner(x); transformer_options['part'] = 3",
        ),
        _hooked("edits_input", "y = x * 2; z = self.inner(y); x = y + z"),
        _hooked("counts_calls"),
    ],
    "mode": [_setting("mode", mode) for mode in ("SwapsFunction", "SwapsOperator")],
    "layout": [_setting("layout", layout, body) for layout in _LAYOUTS for body in _ON_STRIDES]
    + [_setting("layout", layout, is_plain=True) for layout in _LAYOUTS],
    "alias": [_setting("other", other, body) for other in ("same", "lambda x: x[:]") for body in _ALIASES]
    + [_setting("layout", layout, f"returned = {value}") for layout in _LAYOUTS for value in _RETURNED],
    "layer method": [
        Hazard(
            on="nn.PReLU.forward = lambda self, x: PRELU(self, x) * 7", off="nn.PReLU.forward = PRELU", is_plain=True
        ),
        Hazard(on="model.blocks[1].inner.forward = torch.sin", off="del model.blocks[1].inner.forward"),
        Hazard(on="model.blocks[1].inner.__class__ = Scaled", off="model.blocks[1].inner.__class__ = nn.PReLU"),
    ],
    "size": [_setting("batch", batch, body) for batch in (1, 3) for body in _BRANCHES],
}

HELPERS = """
from torch.utils._python_dispatch import TorchDispatchMode

PRELU = nn.PReLU.forward
USUAL = {"batch": 2, "layout": same, "other": torch.cos, "mode": contextlib.nullcontext}
CALL = dict(USUAL)

class Scaled(nn.PReLU):
    def forward(self, x): return PRELU(self, x) * 7

class SwapsFunction(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return args[0].tanh() if func is torch.prelu else func(*args, **kwargs or {})

class SwapsOperator(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return args[0].tanh() if "prelu" in str(func) else func(*args, **kwargs or {})

def stores_on_block(block, layer, args, result): block.stash = result * 2
def stores_in_options(block, layer, args, result): OPTIONS["seen"] = OPTIONS.get("seen", 0) + 1
def reads_options(block, layer, args, result): return result * OPTIONS["part"]
def edits_input(block, layer, args, result): args[0].neg_()
def counts_calls(block, layer, args, result): LOG.append("hook")

def call(run):
    '''Return the results, and the inputs after the caller has written into the results.'''
    x = CALL["layout"](torch.linspace(-1, 1, CALL["batch"] * 24).view(-1, 2, 3, 4))
    other = CALL["other"](x)
    with CALL["mode"]():
        results = run(x, other)
    seen = [result.clone() for result in results]
    for result in results:
        result.mul_(5)
    return torch.cat([tensor.flatten() for tensor in (*seen, x, other)])
"""
