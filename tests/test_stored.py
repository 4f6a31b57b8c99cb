"""What users stored with version 1 of each format. Never edit these files: later releases must open them."""

import dataclasses
import json
import pickle
import shutil

import pytest
import torch
from plain_models import Net

from harness.host import PROJECT
from harness.server import distance
from quickstep.cli.warm import read_workflow
from quickstep.compilers.backends import BACKENDS
from quickstep.compilers.cache import upkeep
from quickstep.compilers.cache.manifest import Manifest
from quickstep.compilers.cache.store import Store
from quickstep.compilers.hub import trust
from quickstep.compilers.hub.address import parse_address
from quickstep.compilers.hub.index import read_index, write_index
from quickstep.compilers.ir.program import Program
from quickstep.compilers.support.reporter import Reporter
from quickstep.compilers.tracing.trace import Trace
from quickstep.nodes import NODE_CLASS_MAPPINGS
from quickstep.switch import read_switch
from support import counting

pytestmark = pytest.mark.quick
V1 = PROJECT / "tests" / "stored" / "v1"


def test_a_workflow_keeps_its_nodes_and_values():
    """The editor saves a node's values by position, and the API by name."""
    prompt = read_workflow(V1 / "workflow_api.json")
    saved = {str(node["id"]): node for node in json.loads((V1 / "workflow.json").read_bytes())["nodes"]}
    ours = {number: node for number, node in prompt.items() if node["class_type"] in NODE_CLASS_MAPPINGS}
    assert len(ours) == 4
    for number, node in ours.items():
        kind = NODE_CLASS_MAPPINGS[node["class_type"]]
        declared = kind.INPUT_TYPES()["required"] | kind.INPUT_TYPES()["optional"]
        assert set(kind.INPUT_TYPES()["required"]) <= set(node["inputs"]) <= set(declared)
        values = {name: value for name, value in node["inputs"].items() if not isinstance(value, list)}
        widgets = [name for name, (form, _) in declared.items() if form not in ("MODEL", "VAE", "CONTROL_NET")]
        assert dict(zip(widgets, saved[number]["widgets_values"], strict=False)) == values
        assert all(value in declared[name][0] for name, value in values.items() if type(declared[name][0]) is list)


def test_a_trust_list(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CONFIG", str(tmp_path))
    shutil.copy(V1 / "trusted.txt", tmp_path)
    names = ["fleet/blocks", "my-team/anything", "/srv/my blöcks", "fleet/other"]
    assert [trust.is_trusted(parse_address(name)) for name in names] == [True, True, True, False]


def test_the_switch(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CONFIG", str(tmp_path))
    shutil.copy(V1 / "switch.json", tmp_path)
    assert read_switch(Reporter()).items() >= {"everywhere": True, "attention": "Fastest exact", "fixed": {}}.items()


def test_a_manifest(tmp_path):
    store, document = Store(tmp_path), json.loads((V1 / "manifest.json").read_bytes())
    store.add_document("packages", "key", document)
    (store.root / "packages" / "key" / document["file"]).write_bytes(b"12345")
    (manifest,) = store.documents("packages", "key", Manifest.read)
    assert (manifest.block, manifest.backend) == ("Downsample", "aoti")
    assert (
        manifest.shape_guards.broken_assumptions([(2, 1280, 8, 8)]) == []
        and manifest.shape_guards.broken_assumptions([(2, 640, 8, 8)]) is None
    )
    assert manifest.recipes[0].stand_in(torch.empty(4, 2, 3, 3)).shape == (4, 18, 1, 1)
    assert [package["bytes"] for package in upkeep.survey(store)["packages"]] == [5]


def test_an_index():
    content = (V1 / "quickstep.json").read_bytes()
    (entry,) = read_index(content)
    assert (entry.block, entry.machine["device"], entry.recipes[0].is_adaptive) == ("Downsample", "cpu", True)
    assert entry.shape_guards.broken_assumptions([(2, 640, 8, 8), (640, 640, 3, 3), (640,)]) == []
    later = json.loads(content)
    later["packages"].append(later["packages"][0] | {"recipes": [{"added_later": True}]})
    assert read_index(json.dumps(later).encode()) == [entry]
    added = dataclasses.replace(entry, sha256="0" * 64)
    assert read_index(write_index([added], onto=content)) == [entry, added]


def test_a_trace_is_passed_over_and_its_program_still_finds_its_packages(tmp_path):
    """Its guards missed much, so it is made again."""
    store, document = Store(tmp_path), json.loads((V1 / "trace.json").read_bytes())
    store.add_document("traces", "key", document)
    assert store.documents("traces", "key", Trace.read) == []
    names = BACKENDS["aoti"].package_names(Program(**document["program"]), torch.device("cpu"))
    assert names == ["228ec5e9bbaa3dc4372cd8476df7c39a"]


@pytest.mark.parametrize(
    ("dtype", "steps", "is_kept"),
    [
        ("float32", [("aten.div.Tensor", [3], {}), ("aten.to.dtype", [{"torch": "float64"}], {})], True),
        ("float32", [("aten.le.Scalar", [3], {})], True),
        ("float16", [("aten.mul.Tensor", [3], {})], False),
        ("float32", [("aten._to_copy.default", [], {"dtype": {"torch": "bfloat16"}})], False),
        ("float32", [("aten.floor_divide.default", [0.1], {})], False),
        ("float32", [("aten.div.Tensor_mode", [0.1], {"rounding_mode": "trunc"})], False),
        ("float32", [("aten.round_.default", [], {})], False),
        ("float32", [("aten.to.dtype", [{"torch": "int64"}], {})], False),
        ("float32", [("aten.div.Tensor", [3], {}), ("aten.le.Scalar", [3], {})], False),
    ],
)
def test_only_packages_whose_rounding_could_show_are_built_again(dtype, steps, is_kept):
    steps = [(name, [{"value": n}, *args], kwargs, [n + 1]) for n, (name, args, kwargs) in enumerate(steps)]
    program, cpu = Program([(dtype, [None])], 1, steps, [len(steps)], [], [], []), torch.device("cpu")
    for backend in ("aoti", "inductor"):
        assert (BACKENDS[backend].package_names(program, cpu)[-1] == program.digest) == is_kept
    assert BACKENDS["torchscript"].package_names(program, cpu) == [program.digest]


def test_a_pickled_model():
    """It holds settings, named dimensions and a repository, each under the path of its class."""
    net, plain, x = pickle.loads((V1 / "model.pickle").read_bytes()), Net().eval(), torch.randn(2, 5, 8)
    plain.load_state_dict(net.state_dict())
    with torch.no_grad(), counting() as moved:
        assert distance(net(x), plain(x)) < 1e-5
    assert (moved["compiled_calls"], moved["eager_calls"]) == (
        2,
        0,
    ) and "blocks: there is no such folder" in moved.notes
