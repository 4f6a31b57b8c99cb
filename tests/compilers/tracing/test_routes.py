"""Less usual ways to reach state, and everyday Python that must not stop a trace."""

import contextlib
import dataclasses
import functools
import math
import sys
import types
import warnings
import weakref

import einops.layers.torch
import pytest
import torch
from state_support import Block, X, assert_follows, model_of, traces
from torch.utils.checkpoint import checkpoint

from harness.server import distance
from support import Compiled, Stack, counting

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("interpreter")]


class Attributes(dict):
    __getattr__ = dict.get


class Number(float):
    pass


class StackHolder:
    gain = 1.0


def scaling(gain):
    operator = torch.library.custom_op(f"quickstep_tests::times{gain}", mutates_args=(), schema="(Tensor x) -> Tensor")
    (operator := operator(lambda x: x * gain)).register_fake(lambda x: torch.empty_like(x))
    return operator


OPERATORS = {gain: scaling(gain) for gain in (1, 3)}
#: What the block does with a value, and how that value is made from a gain.
VALUES = {
    "a dictionary with attributes": (lambda y, v: y * v.gain, lambda gain: Attributes(gain=gain)),
    "a subclass of float": (lambda y, v: y * float(v), Number),
    "a custom operator": (lambda y, v: v(y), OPERATORS.get),
    "a tuple of classes": (lambda y, v: y * (1 if isinstance(2, v) else 3), lambda g: (str, int if g == 1 else bytes)),
    "a union of classes": (lambda y, v: y * (1 if isinstance(2, v) else 3), lambda g: str | (int if g == 1 else bytes)),
}


@pytest.mark.parametrize(("use", "make"), VALUES.values(), ids=VALUES)
def test_a_value_that_is_replaced_by_another_of_its_class(use, make):
    state = types.SimpleNamespace(value=make(1.0))
    model = model_of(lambda self, x: use(self.mlp(x), state.value))
    assert_follows(model, lambda gain: setattr(state, "value", make(gain)))


def test_a_layer_of_a_library_that_is_not_followed():
    def set_gain(gain):
        for block in model.model.blocks:
            block.turn = einops.layers.torch.Rearrange("b n (h w) -> b n (w h)", h=2 if gain == 1 else 4)

    model = model_of(lambda self, x: self.turn(self.mlp(x)))
    set_gain(1)
    assert_follows(model, set_gain)


def test_a_setting_of_torch_that_is_asked_about_a_tensors_device():
    model = model_of(lambda self, x: self.mlp(x) * (1 if torch.get_autocast_dtype(x.device.type) == usual else 3))
    usual = torch.get_autocast_dtype("cpu")
    assert_follows(model, lambda gain: torch.set_autocast_dtype("cpu", usual if gain == 1 else torch.float16))


def caught(self, x):
    try:
        return self.mlp(x) * (3 if x.sum().item() < 1e9 else 1)
    except Exception:
        return self.mlp(x)


HOLDER, OTHER = StackHolder(), StackHolder()
PROXY, BY_ID = weakref.proxy(HOLDER), {id(HOLDER): 1.0, id(OTHER): 3.0}
LEFT_TO_PYTHON = {
    "uses PROXY": lambda self, x: self.mlp(x) * PROXY.gain,
    "by its id()": lambda self, x: self.mlp(x) * BY_ID[id(HOLDER)],
    "uses a tensor's gain": lambda self, x: self.mlp(x) * getattr(self.mlp[0].weight, "gain", 1.0),
    "catches an error": caught,
}


@pytest.mark.parametrize("reason", LEFT_TO_PYTHON)
def test_what_no_guard_can_see_is_left_to_python(reason, monkeypatch):
    model = model_of(LEFT_TO_PYTHON[reason])
    before = model.check(X)
    monkeypatch.setattr(StackHolder, "gain", 3.0)
    monkeypatch.setitem(globals(), "HOLDER", OTHER)
    model.model.blocks[1].mlp[0].weight.gain = 3.0
    assert reason in before.fallbacks and before["compiled_calls"] == 2
    assert reason == "catches an error" or distance(model.check(X).result, before.result) > 0.1


@dataclasses.dataclass
class Plain:
    gain: float


@dataclasses.dataclass
class Doubling(Plain):
    def __post_init__(self):
        self.gain *= 2


def test_an_argument_that_its_fields_do_not_describe():
    model, noted = model_of(lambda self, x, given: self.mlp(x) * given.gain * getattr(given, "note", 1)), Plain(2.0)
    before, noted.note = model.check_compiled(X, Plain(2.0)), 3.0
    assert distance(model.check(X, noted).result, before) > 0.1
    assert distance(model.check(X, Doubling(1.0)).result, before) < 1e-5


@pytest.mark.parametrize("statement", ["import late.tables as tables", "from late import tables"])
def test_a_module_that_a_block_imports_holds_no_fake_tensor(statement, tmp_path, monkeypatch):
    (tmp_path / "late").mkdir()
    (tmp_path / "late" / "tables.py").write_text("import torch\nTABLE = torch.arange(8.0)\nGAIN = 2.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    exec(f"def forward(self, x):\n {statement}\n return self.mlp(x) * tables.GAIN", space := {})  # noqa: S102
    with counting() as moved:
        model_of(space["forward"])(X)
    del sys.modules["late"]
    assert type(sys.modules.pop("late.tables").TABLE) is torch.Tensor and moved["eager_calls"] == 0


def test_a_tensor_that_no_code_reads_costs_no_trace():
    model = model_of(lambda self, x: self.mlp(x))
    model.check_compiled(X)
    for size in (3, 4):
        model.model.blocks[1].parked = torch.ones(size)
        model.new_run()
        model.check_compiled(X, builds=0)
    assert traces(model) == 1


def test_a_tensor_that_is_made_on_first_use_becomes_an_input():
    def forward(self, x):
        if not hasattr(self, "table"):
            self.table = torch.arange(8.0)
        return self.mlp(x) * self.table

    (model := model_of(forward))(X)
    before = model.check_compiled(X)
    model.model.blocks[1].table = torch.ones(8)
    assert distance(model.check_compiled(X, builds=0), before) > 0.1


class Tallying(Stack):
    def forward(self, x):
        self.tally[:1].add_(1)
        return super().forward(x)


def test_looking_ahead_repeats_no_write_through_a_view(interpreter, monkeypatch):
    monkeypatch.setattr("quickstep.compilers.runtime.provider.PackageProvider.order", lambda *args: None)
    kind = type("Variant", (Block,), {"forward": lambda self, x: self.mlp(x)})
    model = Compiled(Tallying(kind(), kind()))
    model.model.register_buffer("tally", torch.zeros(2))
    provider = type(model.session._planner.provider)
    original = provider.get
    monkeypatch.setattr(provider, "get", lambda self, need, look: look(None) or original(self, need, look))
    model(X)
    assert model.model.tally.tolist() == [1, 0] and model.session.report.compiled_calls == 2


class Special(torch.Tensor):
    pass


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2


def within(context):
    def forward(self, x):
        with context():
            return self.mlp(x)

    return forward


is_wide = functools.lru_cache(lambda device: device.type == "cpu")
EVERYDAY = {
    "a generator that is not finished": lambda self, x: self.mlp(x).to(next(self.parameters()).dtype),
    "any": lambda self, x: self.mlp(x) * any(isinstance(part, torch.nn.Linear) for part in self.mlp),
    "a table of its own, by id": lambda self, x: self.mlp(x) * {id(is_wide): math.pi}[id(is_wide)],
    "a union": lambda self, x: self.mlp(x) * (not isinstance(x, int | Special)),
    "a subclass of Tensor": lambda self, x: self.mlp(x) * (not isinstance(x, Special)),
    "a warning": lambda self, x: warnings.warn("old", DeprecationWarning, stacklevel=1) or self.mlp(x),
    "Python's version": lambda self, x: self.mlp(x) * (sys.version_info >= (3, 9)),
    "a memo of the device": lambda self, x: self.mlp(x) * is_wide(x.device),
    "an autograd function": lambda self, x: Doubled.apply(self.mlp(x)),
    "a checkpoint": lambda self, x: checkpoint(self.mlp, x, use_reentrant=False),
    "no_grad": within(torch.no_grad),
    "nullcontext": within(contextlib.nullcontext),
    "ExitStack": within(contextlib.ExitStack),
    "a profiler's label": within(lambda: torch.profiler.record_function("block")),
    "a function kept from torch.compile": torch.compiler.disable(lambda self, x: self.mlp(x)),
}


@pytest.mark.filterwarnings("ignore:old")
@pytest.mark.parametrize("forward", EVERYDAY.values(), ids=EVERYDAY)
def test_everyday_python_compiles_whole(forward):
    model_of(forward).check_compiled(X)


@pytest.mark.parametrize("find", [lambda gains, key: gains.get(key, 1.0), lambda gains, key: gains.get(key + 0, 1.0)])
def test_an_object_that_is_looked_up_by_its_id(find):
    chosen, other = [object()], object()
    gains = {id(other): 3.0}
    model = model_of(lambda self, x: self.mlp(x) * find(gains, id(chosen[0])))
    before = model.check(X)
    chosen[0] = other
    assert distance(model.check(X).result, before.result) > 0.1 and "by its id()" in before.fallbacks
