"""Readers of files that may come from anyone raise only our own errors. With --long, each runs for ten minutes."""

import contextlib
import copy
import io
import itertools
import json
import random
import struct
import time
import zipfile

import psutil
import pytest
import torch

from harness.host import PROJECT
from quickstep.compilers.backends import pt2
from quickstep.compilers.cache import upkeep
from quickstep.compilers.cache.manifest import Manifest
from quickstep.compilers.cache.store import Store
from quickstep.compilers.devices import device_for
from quickstep.compilers.hub.index import read_index, write_index
from quickstep.compilers.hub.spaces.blueprint import read_blueprint
from quickstep.compilers.support.errors import BuildError

pytestmark = pytest.mark.quick
V1 = PROJECT / "tests" / "stored" / "v1"
SHAPES = [(2, 1280, 8, 8), (1280, 1280, 3, 3), (1280,)]
ODD = [
    None,
    True,
    -1,
    0,
    2**70,
    1e308,
    float("nan"),
    -0.5,
    "",
    "\0",
    "\ud800",
    "../../x",
    "dim",
    "Pow",
    "FloorToInt",
    "Max",
]
ODD += [[], {}, [[]], {"": {}}, ["dim", 9, -9], ["Pow", 9, ["Pow", 9, ["Pow", 9, 9]]], ["Max", ["Pow", -1, 0.5], 1]]
WRAPPER = """
inputs_info_[0].name = "arg0";
constants_info_[0].original_fqn = "linear.weight";
constants_info_[0].dtype = static_cast<int32_t>(cached_torch_dtype_float32);
constants_info_[0].shape = {8, 8};
constants_info_[0].stride = {8, 1};
in_spec_ = R"([1, {"children_spec": [{"children_spec": [{}]}, {"context": "[]"}]}])";
out_spec_ = R"([1, {}])";
arg0_expected_dtype = aoti_torch_dtype_float32(); if (8 != arg0_size[1]) {}
"""
MODEL = {"a.wrapper.cpp": WRAPPER.encode(), "a_metadata.json": b'{"AOTI_DEVICE_KEY": "cpu"}', "a.so": bytes(64)}


def flip(content, dice):
    content = bytearray(content)
    for _ in range(dice.choice([1, 1, 2, 8])):
        start, length = dice.randrange(len(content) + 1), dice.choice([1, 1, 2, 4, 40])
        pieces = [
            dice.randbytes(length),
            b"\xff" * length,
            bytes(length),
            b"",
            b"[" * 2000,
            content[start:][:length] * 2,
        ]
        content[start : start + length] = dice.choice(pieces)
    return bytes(content[: dice.randrange(len(content) + 1)] if dice.random() < 0.05 else content)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def edit(content, dice):
    """Change a JSON file's bytes, or its values while it stays JSON."""
    if dice.random() < 0.25:
        return flip(content, dice)
    top = [json.loads(content)]
    for _ in range(dice.choice([1, 1, 2, 4])):
        (owner, key), (other, other_key) = dice.choices(list(places(top)), k=2)
        owner[key] = copy.deepcopy(dice.choice([dice.choice(ODD), other[other_key]]))
        if owner is not top and dice.random() < 0.15:
            del owner[key]
    return json.dumps(top[0]).encode()


def use(description):
    description.shape_guards.broken_assumptions(SHAPES)
    device_for(torch.device("cpu")).mismatch(description.machine)


def index(dice, folder):
    entries = read_index(content := edit((V1 / "quickstep.json").read_bytes(), dice))
    list(map(use, entries))
    write_index(entries, onto=content)


def manifest(dice, folder):
    store = Store(folder)
    store.forget("packages", "key")
    store.add_file("packages", "key", edit((V1 / "manifest.json").read_bytes(), dice), ".json")
    json.dumps(upkeep.survey(store))
    if not (found := store.documents("packages", "key", Manifest.read)):
        raise BuildError("passed over")
    use(found[0])


def archive(dice, folder):
    """Damage the container, or else a member within a sound container."""
    name, is_outer = dice.choice(list(MODEL)), dice.random() < 0.6
    member = MODEL[name] if is_outer else (edit if name.endswith(".json") else flip)(MODEL[name], dice)
    content = pt2.pack({"model": MODEL | {name: member}})
    (folder / "a.pt2").write_bytes(flip(content, dice) if is_outer else content)
    pt2.library_of(folder / "a.pt2")
    read_blueprint(folder / "a.pt2")


@pytest.fixture
def memory_cap():
    """Allow half a gigabyte more than is in use, where the system has such a limit."""
    process = psutil.Process()
    if not hasattr(process, "rlimit"):
        yield
        return
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**29, before[1]))
    yield
    process.rlimit(psutil.RLIMIT_AS, before)


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize("reader", [index, manifest, archive])
def test_only_our_own_errors(reader, is_long, tmp_path):
    deadline, accepted = time.monotonic() + 600, 0
    for seed in itertools.takewhile(
        lambda seed: time.monotonic() < deadline if is_long else seed < 1500, itertools.count()
    ):
        try:
            with contextlib.suppress(BuildError):
                reader(random.Random(seed), tmp_path)
                accepted += 1
        except Exception as error:
            raise AssertionError(f"seed {seed} raised {error!r}") from error
    print(f"{reader.__name__}: {seed + 1} files, of which {accepted} were accepted")
    assert 0 < accepted < seed


def test_a_manifest_names_no_file_outside_its_folder():
    with pytest.raises(ValueError, match="malformed"):
        Manifest.read(json.loads((V1 / "manifest.json").read_bytes()) | {"file": "../../../photo.png"})


def test_an_archive_whose_unpacking_could_take_any_memory():
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_LZMA) as bomb:
        bomb.writestr("archive/data/aotinductor/model/a.so", b"0")
    with pytest.raises(BuildError, match="compressed in a way"), pt2.opened(content):
        pass


def test_an_archive_that_overstates_a_packed_size():
    content = bytearray(pt2.pack({"model": MODEL}))
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 20, 2**31 - 1)
    with pytest.raises(BuildError, match="past the end"), pt2.opened(io.BytesIO(content)):
        pass
