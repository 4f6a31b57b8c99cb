"""State that a trace reads, what it must not leave behind, and memory that a block's tensors share."""

import contextvars
import functools
import os
import sys
import time

import pytest
import torch
from state_support import Block, X, assert_follows, model_of, traces
from torch import nn

from harness.server import distance
from support import counting

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("interpreter")]

_STATE = {"gain": 1.0, "unread": 0}
GAINS, ACTIVE = {}, contextvars.ContextVar("active", default=1.0)


class Config:
    gain = 1.0


def test_a_private_dictionary(monkeypatch):
    assert_follows(
        model_of(lambda self, x: self.mlp(x) * _STATE["gain"]), lambda g: monkeypatch.setitem(_STATE, "gain", g)
    )


def test_a_nested_dictionary_of_one_block():
    model = model_of(lambda self, x: self.mlp(x) * self.config["attention"]["gain"])
    assert_follows(model, lambda gain: model.model.blocks[1].config["attention"].update(gain=gain))


@pytest.mark.parametrize(
    "read",
    [lambda self: self.gain, lambda self: vars(self)["gain"], lambda self: getattr(self, "".join(["ga", "in"]))],
)
def test_blocks_that_differ_in_a_number_from_the_start(read):
    model = model_of(lambda self, x: self.mlp(x) * read(self), blocks=3)
    for block, gain in zip(model.model.blocks, (1.0, 3.0, 1.0), strict=True):
        block.gain = gain
    model.check_compiled(X, builds=2)


def test_a_plain_class(monkeypatch):
    assert_follows(
        model_of(lambda self, x: self.mlp(x) * Config.gain), lambda g: monkeypatch.setattr(Config, "gain", g)
    )


def test_a_variable_of_the_function_that_defined_the_class():
    gain = 1.0

    def set_gain(value):
        nonlocal gain
        gain = value

    assert_follows(model_of(lambda self, x: self.mlp(x) * gain), set_gain)


def test_a_memo_that_is_cleared(monkeypatch):
    remembered = functools.lru_cache(lambda name: _STATE[name])

    def set_gain(value):
        monkeypatch.setitem(_STATE, "gain", value)
        remembered.cache_clear()

    assert_follows(model_of(lambda self, x: self.mlp(x) * remembered("gain")), set_gain)


def test_a_setting_of_torch():
    model = model_of(lambda self, x: self.mlp(x) * (1.0 if torch.backends.cudnn.enabled else 3.0))
    assert_follows(model, lambda gain: setattr(torch.backends.cudnn, "enabled", gain == 1))


def test_a_function_that_torchs_own_layer_calls(monkeypatch):
    gelu = nn.functional.gelu

    def set_gain(gain):
        monkeypatch.setattr(nn.functional, "gelu", gelu if gain == 1 else lambda x, approximate: gelu(x) * gain)

    assert_follows(model_of(lambda self, x: self.mlp(x)), set_gain)


def test_an_operator_of_tensors(monkeypatch):
    def set_gain(gain):
        monkeypatch.undo() if gain == 1 else monkeypatch.setattr(torch.Tensor, "__neg__", lambda x: x * -gain)

    assert_follows(model_of(lambda self, x: -self.mlp(x)), set_gain)


def test_a_block_that_is_given_another_class():
    model = model_of(lambda self, x: self.mlp(x))
    plain = type(block := model.model.blocks[1])
    other = type("Variant", (Block,), {"forward": lambda self, x: self.mlp(x) * 3})
    assert_follows(model, lambda gain: setattr(block, "__class__", plain if gain == 1 else other))


def test_a_table_that_is_keyed_by_the_block_itself(monkeypatch):
    model = model_of(lambda self, x: self.mlp(x) * GAINS.get(self, 1.0))
    monkeypatch.setitem(GAINS, model.model.blocks[1], 3.0)
    assert "blocks.1 (Variant): it finds a part of itself in" in model.check(X).fallbacks


def test_a_secret_that_a_block_reads_is_not_stored(monkeypatch):
    monkeypatch.setenv("QUICKSTEP_TEST_SECRET", "hunter2")
    model = model_of(lambda self, x: self.mlp(x) * len(os.environ["QUICKSTEP_TEST_SECRET"]))
    model.check_compiled(X)
    (file,) = model.catalogue.store.root.glob("traces/*/*")
    assert b"hunter2" not in file.read_bytes() and b"hunter2".hex().encode() not in file.read_bytes()


def test_what_no_code_reads_costs_no_trace(monkeypatch):
    model = model_of(lambda self, x: self.mlp(x) * _STATE["gain"] * self.config["attention"]["gain"] * Config.gain, 40)
    for step in range(2):
        for number, block in enumerate(model.model.blocks):
            block.idx = block.gain = block.config["attention"]["unread"] = number + step
        monkeypatch.setitem(_STATE, "unread", step)
        monkeypatch.setattr(Config, "unread", step, raising=False)
        model.check_compiled(X)
    model.restart()
    model.check_compiled(X, builds=0)
    assert traces(model) == 1


def test_a_count_of_calls_on_the_class_advances_once_for_each():
    def forward(self, x):
        type(self).calls += 1
        return self.mlp(x) * (3.0 if self.calls >= 5 else 1.0)

    model = model_of(forward)
    kind, expected = type(model.model.blocks[0]), [model.eager(X) for _ in range(20)]
    kind.calls = 0
    with counting() as moved:
        assert all(distance(model(X), each) < 1e-5 for each in expected) and distance(expected[3], expected[0]) > 0.1
    assert (kind.calls, moved["compiled_calls"]) == (40, 40)
    assert "keeps state in Variant.calls" in moved.fallbacks and "limit" not in moved.fallbacks


@pytest.mark.parametrize("width", [lambda x: 8, lambda x: x.shape[-1]], ids=["known", "computed"])
def test_a_memo_is_never_left_with_a_fake_tensor(width):
    table = functools.lru_cache(lambda width: torch.arange(width * 1.0))
    model = model_of(lambda self, x: self.mlp(x) * table(width(x)))
    with counting() as moved:
        result = model(X)
    assert type(table(8)) is torch.Tensor and table.cache_info().currsize == 1
    assert distance(result, model.eager(X)) < 1e-5 and moved["compiled_calls"] == 2 and moved.fallbacks


def test_work_that_is_done_once_is_compiled_afterwards():
    def forward(self, x):
        if not hasattr(self, "scale"):
            self.scale = 2.0
        return self.mlp(x) * self.scale

    model = model_of(forward)
    with counting() as moved:
        model(X)
    assert "keeps state in self.scale" in moved.fallbacks
    model.check_compiled(X)


def test_a_context_variable_may_be_set_for_a_while_but_not_for_good():
    def forward(self, x, is_reset):
        token = ACTIVE.set(2.0)
        x = self.mlp(x) * ACTIVE.get()
        if is_reset:
            ACTIVE.reset(token)
        return x

    model, context = model_of(forward), contextvars.copy_context()
    model.check_compiled(X, True)
    with counting() as moved:
        context.run(model, X, False)
    assert context[ACTIVE] == 2 and "keeps state in a context variable" in moved.fallbacks


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (time.time, "calls function()"),
        (functools.partial(open, os.devnull), "calls"),
        (iter(range(9)).__next__, "uses"),
    ],
)
def test_native_code_that_is_not_known_to_be_pure_runs_as_python(function, reason):
    moved = model_of(lambda self, x: self.mlp(x) * (function() is not None)).check(X)
    assert (moved["compiled_calls"], moved["eager_calls"]) == (2, 2) and f"it {reason}" in moved.fallbacks


def test_a_debuggers_hook_is_put_back():
    def hook(frame, event, argument):
        return None

    previous, model = sys.gettrace(), model_of(lambda self, x: self.mlp(x) * (time.time() > 0))
    sys.settrace(hook)
    try:
        model.check(X)
        assert sys.gettrace() is hook
    finally:
        sys.settrace(previous)


def written_through(block, *inputs):
    """Write into each result of a block in turn, and return all that can be seen afterwards."""
    with torch.inference_mode():
        results = block(*inputs)
        for number, result in enumerate(results):
            result += number + 1
        return torch.cat([tensor.flatten() for tensor in (*results, *inputs)])


def both(x):
    return x, x[0]


ALIASES = {
    "a slice of the input": lambda self, x: (self.mlp(x), x[:, :4]),
    "a chain of views": lambda self, x: (self.mlp(x), x.transpose(1, 2).chunk(2, 1)[1][..., 1:]),
    "a view of an input that was written": lambda self, x: (x.add_(self.mlp(x))[:, :2].mul_(2),),
    "a view of another result": lambda self, x: both(self.mlp(x))[::-1],
    "halves of one result": lambda self, x: self.mlp(x).chunk(2, -1),
    "copies": lambda self, x: (x.clone(), x * 1, y := self.mlp(x), y.clone(), y + 0, self.mlp(x)),
    "a view or a copy, by the strides": lambda self, x: (self.mlp(x), x.reshape(-1)),
    "a view of what may be a copy": lambda self, x: (self.mlp(x.add_(1)), x.contiguous().view(-1)),
    "what may be a copy": lambda self, x: (self.mlp(x), x.contiguous()),
    "a view in another's shape": lambda self, x: (y := self.mlp(x), y.view_as(x.flatten(1)), x.reshape_as(y.mT)),
}


@pytest.mark.parametrize("forward", ALIASES.values(), ids=ALIASES)
def test_results_share_memory_as_in_eager(forward):
    model = model_of(forward, blocks=1)
    for make in (X.clone, X.clone, lambda: X.repeat(1, 2, 1), lambda: X.transpose(0, 1).clone()):
        with counting() as moved:
            assert distance(written_through(model, make()), written_through(model.model, make())) < 1e-5
        assert moved["compiled_calls"] == 1 > moved["eager_calls"] or (not make().is_contiguous() and moved.fallbacks)


def test_results_that_overlap_are_left_to_python():
    model = model_of(lambda self, x: ((y := self.mlp(x))[:, :3], y[:, 2:]), blocks=1)
    with counting() as moved:
        assert distance(written_through(model, X.clone()), written_through(model.model, X.clone())) < 1e-5
    assert "share their memory" in moved.fallbacks


def test_a_write_into_one_input_shows_in_another_that_shares_its_memory():
    model = model_of(lambda self, x, y: (x.add_(1) + self.mlp(y),), blocks=1)
    for pair, is_compiled in [(lambda x: (x[0], x[1]), True), (lambda x: (x[0], x[0][:]), False)] * 2:
        with counting() as moved:
            assert (
                distance(written_through(model, *pair(X.clone())), written_through(model.model, *pair(X.clone())))
                < 1e-5
            )
        assert (moved["compiled_calls"] == 1, "shares its memory" in moved.fallbacks) == (is_compiled, not is_compiled)


def test_a_write_through_contiguous_reaches_the_input_only_where_it_does_in_eager():
    model = model_of(lambda self, x: (self.mlp(x.contiguous().add_(1)),), blocks=1)
    for make in (X.clone, lambda: X.repeat(1, 1, 2)[..., :8]):
        assert distance(written_through(model, make()), written_through(model.model, make())) < 1e-5
    assert model.session.report.compiled_calls == 1
