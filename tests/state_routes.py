"""Write small modules whose block reads a number by a random route, with changes to that and to all around it."""

import random
from dataclasses import dataclass
from typing import NamedTuple

from hazards import HAZARDS, HELPERS, Hazard

PRELUDE = """
import collections, contextlib, contextvars, dataclasses, functools, itertools, operator, os, threading, types, weakref
import torch
from torch import nn

class Plain:
    def __init__(self, value): self.value = value
    def get(self): return self.value
    def __call__(self): return self.value
    def __getitem__(self, name): return getattr(self, name)
    def __iter__(self): yield self.value
    def __enter__(self): return self.value
    def __exit__(self, *error): pass
    @property
    def shown(self): return self.value

class Child(Plain):
    def get(self): return super().get()

class Slotted:
    __slots__ = ("value",)
    def __init__(self, value): self.value = value

class Forwarding:
    def __init__(self, value): self.table = {"value": value}
    def __getattr__(self, name): return self.table[name]

class Table(dict):
    def __getitem__(self, key): return super().__getitem__(key)

@dataclasses.dataclass
class Record:
    value: object

Pair = collections.namedtuple("Pair", "value other")

def holder(value):
    return type("StackHolder", (), {"value": value, "get": classmethod(lambda kind: kind.value)})

def with_attribute(owner, value):
    owner.value = value
    return owner

def returning(value): return lambda: value
def same(value): return value
def first(*values, **named): return [*values, *named.values()][0]

def entered(manager):
    with manager as value: return value

def looped(values):
    for value in values: return value

def caught(owner):
    try: return owner.lacking
    except AttributeError: return owner.value

def unpacked(values):
    value, *_ = values
    return value

def copied(table):
    copy = {}
    for key in table: copy[key] = table[key]
    return copy

@contextlib.contextmanager
def yielding(value): yield value

KEY, ZERO, COUNT, LOG, MEMO, KEPT, DEPTH = "value", 0, 0, [], {}, [], Plain(0)
TICKS = itertools.count()

@functools.lru_cache
def cached_table(width): return torch.ones(width)
@functools.lru_cache
def cached_number(width): return 1.0

def count():
    global COUNT
    COUNT += 1
    return 1 + (COUNT > 4)

def careful():
    try:
        LOG.append("try")
    except BaseException:
        LOG.append("except")
    finally:
        DEPTH.value += 1
    return 1
"""


class Hop(NamedTuple):
    """One object on the way. In each text, @ is the object, or what it is made of, and ? is a new value."""

    make: str
    #: The first is used to reach it for a change.
    reads: list[str]
    writes: list[str]
    #: Reads that guards can't follow, so that the block must run as Python.
    hidden_reads: tuple[str, ...] = ()


_ATTRIBUTE = ["@.value", "getattr(@, 'value')", "getattr(@, KEY, None)", "getattr(@, 'val' + KEY[3:])"]
_IN_DICT = ["vars(@)['value']", "@.__dict__.get(KEY)"]
_REFLECTED = ("operator.attrgetter('value')(@)",)
_MAPPING = ["@['value']", "@.get('value')", "@.get(KEY, 0)", "@['val' + KEY[3:]]", "dict(@)[KEY]", "{**@}['value']"]
_MAPPING += ["next(iter(@.values()))", "[v for k, v in @.items() if k == KEY][0]", "first(**@)", "copied(@)[KEY]"]
_MAPPING += ["@.copy().pop(KEY)", "(@ | {})[KEY]", "operator.getitem(@, KEY)", "list(map(@.get, [KEY]))[0]"]
_SEQUENCE = [
    "@[0]",
    "@[-2]",
    "@[ZERO]",
    "@[ZERO * 2]",
    "list(@)[0]",
    "[*@][0]",
    "first(*@)",
    "looped(@)",
    "unpacked(@)",
]
_SEQUENCE += ["next(v for v in @)", "next(zip(@))[0]", "dict(enumerate(@))[0]", "list(reversed(@))[1]"]
_SEQUENCE += ["next(itertools.chain(@))", "next(map(same, @))", "functools.reduce(lambda a, b: a, @)"]
_SLICED = ["@[:1][0]", "(@ * 2)[2]"]
_METHODS = ["@.get()", "@.shown", "@()", "@[KEY]", "looped(@)", "entered(@)", "caught(@)", "list(@)[0]"]
_SET, _STORE = ["@.value = ?"], ["@['value'] = ?", "@.update(value=?)"]

DATA = [
    Hop("{'value': @, 'other': 0}", _MAPPING, _STORE),
    Hop("[@, 0]", _SEQUENCE + _SLICED, ["@[0] = ?", "@[:1] = [?]"]),
    Hop("(@, 0)", _SEQUENCE + _SLICED, []),
]
OBJECTS = [
    Hop("collections.OrderedDict(value=@)", _MAPPING, _STORE),
    Hop("collections.defaultdict(int, value=@)", [], _STORE, tuple(_MAPPING)),
    Hop("Table(value=@)", _MAPPING, _STORE),
    Hop("collections.deque([@, 0])", _SEQUENCE, ["@[0] = ?"]),
    Hop("Pair(@, 0)", ["@.value", *_SEQUENCE], []),
    Hop("Plain(@)", _ATTRIBUTE + _IN_DICT + _METHODS, [*_SET, "@.__dict__ = {'value': ?}"], _REFLECTED),
    Hop("Child(@)", _ATTRIBUTE + _METHODS, _SET),
    Hop("Slotted(@)", _ATTRIBUTE, _SET, _REFLECTED),
    Hop("Forwarding(@)", _ATTRIBUTE[:3], ["@.table['value'] = ?"]),
    Hop("Record(@)", _ATTRIBUTE + _IN_DICT, _SET, ("dataclasses.replace(@).value",)),
    Hop("types.SimpleNamespace(value=@)", _ATTRIBUTE + _IN_DICT, _SET),
    Hop("with_attribute(threading.local(), @)", _ATTRIBUTE[:3], _SET),
    Hop("with_attribute(types.ModuleType('settings'), @)", _ATTRIBUTE + _IN_DICT, _SET),
    Hop("with_attribute(lambda: 0, @)", _ATTRIBUTE, _SET),
    Hop("with_attribute(nn.Identity(), @)", _ATTRIBUTE, _SET),
    Hop(
        "holder(staticmethod(returning(@)))",
        ["@.value()", "@.get()()", "@().value()"],
        ["@.value = staticmethod(returning(?))"],
    ),
    Hop("holder([@])", ["@.value[0]", "@.get()[0]", "@().value[0]", "type(@()).value[0]"], ["@.value = [?]"]),
    Hop(
        "holder([@])()",
        ["@.value[0]", "type(@).value[0]", "@.__class__.get()[0]"],
        ["type(@).value = [?]", "@.__class__ = holder([?])"],
    ),
    Hop("returning(@)", ["@()", "next(map(lambda f: f(), [@]))"], ["@.__closure__[0].cell_contents = ?"]),
    Hop("(lambda value=@: value)", ["@()"], ["@.__defaults__ = (?,)"]),
    Hop("(lambda *, value=@: value)", ["@()"], ["@.__kwdefaults__['value'] = ?"]),
    Hop("functools.partial(first, value=@)", ["@()", "@.keywords[KEY]"], ["@.keywords['value'] = ?"]),
    Hop("Plain(@).get", ["@()"], ["@.__self__.value = ?"]),
    Hop("{'value': @}.get", ["@(KEY)"], ["@.__self__['value'] = ?"]),
    Hop("contextvars.ContextVar('value', default=@)", ["@.get()"], ["@.set(?)"]),
    Hop("weakref.ref(KEPT.append(Plain(@)) or KEPT[-1])", [], ["@().value = ?"], ("@().value",)),
]
#: Ways to pass a value on, which change nothing.
DETOURS = ["same(@)", "first(value=@)", "[@][0]", "{'a': @}['a']", "(@ if x.ndim else None)", "(None or @)"]
DETOURS += ["(lambda: @)()", "entered(yielding(@))", "Plain(@).value", "Record(@).value", "Pair(@, 0).value"]
DETOURS += ["functools.partial(same, @)()", "max([@], key=lambda _: 0)"]
#: Each gives 1 or 2, and leaves something behind that eager leaves too.
EFFECTS = ["count()", "careful()", "(LOG.append(len(LOG)) or 1)", "MEMO.setdefault('table', torch.ones(4))"]
EFFECTS += ["cached_table(4)", "cached_table(x.shape[-1])", "cached_number(4)", "(1 + (next(TICKS) > 4))"]
EFFECTS += ["(setattr(type(self), 'calls', self.calls + 1) or 1)", "(setattr(self, 'last', x) or 1)"]
EFFECTS += ["(operator.setitem(MEMO, len(MEMO), 0) or 1)", "(list.append(LOG, 0) or 1)", "(max([LOG]).append(0) or 1)"]


class Root(NamedTuple):
    """Where the route starts: how the block reads it, how a test does, and how it is set."""

    inside: str
    outside: str
    write: str


ROOTS = {
    "global": Root("STATE", "STATE", "STATE = ?"),
    "closure": Root("captured", "get_captured()", "set_captured(?)"),
    "default": Root("given", "Block.forward.__kwdefaults__['given']", "Block.forward.__kwdefaults__ = {'given': ?}"),
    "class": Root("self.shared[0]", "Block.shared[0]", "Block.shared = [?]"),
    "base class": Root("self.inherited[0]", "Base.inherited[0]", "Base.inherited = [?]"),
    "instance": Root("self.own[0]", "model.blocks[1].own[0]", "model.blocks[1].own = [?]"),
    "inner module": Root("self.inner.own[0]", "model.blocks[1].inner.own[0]", "model.blocks[1].inner.own = [?]"),
    "option": Root("transformer_options['state']", "OPTIONS['state']", "OPTIONS['state'] = ?"),
    "function": Root("helper()", "helper()", "helper = returning(?)"),
    "method": Root("self.method()", "model.blocks[0].method()", "Block.method = staticmethod(returning(?))"),
    "code": Root("constant()", "", "constant.__code__ = (lambda: ?).__code__"),
    "environment": Root("float(os.environ.get(VARIABLE, 1.5))", "", "os.environ[VARIABLE] = '?'"),
    "getenv": Root("float(os.getenv(VARIABLE) or 1.5)", "", "os.environ[VARIABLE] = '?'"),
    "absent": Root("getattr(self, 'added', 1.5)", "", "Base.added = ?"),
    "torch": Root("nn.functional.softsign(x.new_ones(())) * 3", "", "nn.functional.softsign = lambda t: t * ? / 3"),
    "tensor method": Root("x.new_ones(()).sinc() + 1.5", "", "torch.Tensor.sinc = lambda t: t * ? - 1.5"),
}

MODULE = """
VARIABLE, OPTIONS, STATE = "QUICKSTEP_TEST_GAIN", {{}}, None
def constant(): return 1.5

class Base(nn.Module):
    calls = 0
    def __init__(self):
        super().__init__()
        self.inner, self.gate, self.stash = nn.PReLU(), nn.Parameter(torch.ones(())), torch.zeros(())

def define(captured=None):
    class Block(Base):
        def forward(self, x, other, transformer_options={{}}, *, given=None):
            returned = None; {hazard}
            {body}
            return self.inner(x) * (gain * {effect}), returned
    def set_captured(value):
        nonlocal captured
        captured = value
    return Block, lambda: captured, set_captured

Block, get_captured, set_captured = define()

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.blocks[0].gate.data.fill_({first_gate})
    def forward(self, x, other):
        results = [block(x, other, transformer_options=OPTIONS) for block in self.blocks]
        return [tensor for pair in results for tensor in pair if tensor is not None]

model = Model()
{start}

def left_behind():
    tables = [type(table) for table in (*MEMO.values(), getattr(model.blocks[0], "last", 0))]
    return COUNT, LOG, DEPTH.value, Block.calls, next(TICKS), tables, cached_table.cache_info().currsize
"""


@dataclass
class Case:
    source: str
    #: The statement to run before each call.
    changes: list[str]
    #: Guards can follow all of it, so it must run compiled whole.
    is_plain: bool
    #: Each change affects all blocks alike, and the blocks keep no state.
    is_uniform: bool
    hazard: str | None


def make_case(seed, first_gate=0):
    rng = random.Random(seed)
    name, root = rng.choice(list(ROOTS.items()))
    hops = rng.choices(DATA * 4 + OBJECTS, k=rng.randint(0, 3) if root.outside else 0)
    is_plain = name != "option" or all(hop in DATA for hop in hops)

    def made(rest, number):
        text = repr(number)
        for hop in reversed(rest):
            text = hop.make.replace("@", text)
        return text

    def change(number):
        level = rng.choice([-1, *[level for level, hop in enumerate(hops) if hop.writes] * 2])
        holder = root.outside
        for hop in hops[: max(level, 0)]:
            holder = [*hop.reads, *hop.hidden_reads][0].replace("@", holder)
        write = root.write if level < 0 else rng.choice(hops[level].writes)
        return write.replace("@", holder).replace("?", made(hops[level + 1 :], number))

    lines, text = [], root.inside
    for hop in hops:
        if rng.random() < 0.3:
            text = rng.choice(DETOURS).replace("@", text)
        if rng.random() < 0.3:
            lines.append(f"step{len(lines)} = {text}")
            text = f"step{len(lines) - 1}"
        read = rng.choice([*hop.reads, *hop.hidden_reads])
        text, is_plain = read.replace("@", text), is_plain and read in hop.reads
    effect = rng.choice(EFFECTS) if rng.random() < 0.2 else "1"
    start = root.write.replace("?", made(hops, 1.5)) if root.outside else ""
    start += "\n" + start.replace("blocks[1]", "blocks[0]") * ("blocks[1]" in start)
    changes = [""] * 4
    for call, number in zip(sorted(rng.sample(range(1, 4), 2)), (3.0, 1.5), strict=True):
        changes[call] = change(number)
    body = "; ".join([*lines, f"gain = {text}"])
    kind = rng.choice([None, None, *HAZARDS])
    hazard = rng.choice(HAZARDS[kind]) if kind else Hazard(is_plain=True)
    for call, statement in zip(sorted(rng.sample(range(4), 2)), (hazard.on, hazard.off), strict=True):
        changes[call] += f"\n{statement}"
    source = MODULE.format(body=body, effect=effect, start=start, hazard=hazard.body, first_gate=first_gate)
    is_uniform = effect == "1" and "blocks[1]" not in "".join(changes)
    return Case(PRELUDE + HELPERS + source, changes, is_plain and hazard.is_plain and effect == "1", is_uniform, kind)
