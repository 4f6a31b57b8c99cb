"""The public face, on plain torch."""

import copy
import inspect
import io
import json
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from plain_models import Block, Net
from torch import nn
from torch._inductor.package import load_package

import quickstep
from harness.host import PROJECT
from harness.portable import link_folder
from harness.server import distance, wait_for
from support import counting

QUICK = {"backend": "torchscript"}
quick = pytest.mark.quick


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))


def tokens(batch=2, length=5):
    return torch.randn(batch, length, 8)


def calls(function, reference, *args, **kwargs):
    expected = reference(*args, **kwargs)
    with counting() as moved:
        assert distance(function(*args, **kwargs), expected) < 1e-4
    return moved


def compiled_calls(function, reference, *args):
    moved = calls(function, reference, *args)
    assert moved["eager_calls"] == 0, moved.fallbacks
    return moved["compiled_calls"]


def pair(kind=Net, **options):
    plain = kind().eval()
    return quickstep.compile(copy.deepcopy(plain), **QUICK | options), plain


@quick
def test_one_instance_in_place_and_undone():
    net, other = Net(), Net()
    plain, attributes = copy.deepcopy(net), set(vars(net))
    assert quickstep.compile(net, **QUICK) is net and net.state_dict().keys() == plain.state_dict().keys()
    assert inspect.signature(net.forward) == inspect.signature(plain.forward)
    assert compiled_calls(net, plain, tokens()) == 2 and compiled_calls(other, other, tokens()) == 0
    assert compiled_calls(quickstep.compile(net, **QUICK), plain, tokens()) == 2
    assert compiled_calls(quickstep.uncompile(net), plain, tokens()) == 0 and set(vars(net)) == attributes


@quick
def test_a_class_a_method_and_a_function():
    @quickstep.compile(**QUICK)
    class Whole(Block):
        pass

    class Decorated(Block):
        @quickstep.compile(**QUICK)
        def twice(self, x):
            return self.forward(self.forward(x))

    for module in (Whole(), Whole()):
        assert compiled_calls(module, lambda x, m=module: Block.forward(m, x), tokens()) == 1
    assert compiled_calls(clone := copy.deepcopy(module), lambda x: Block.forward(clone, x), tokens()) == 1
    assert compiled_calls(module := quickstep.uncompile(Whole)(), module, tokens()) == 0 and "forward" not in vars(
        Whole
    )
    module = Decorated()
    assert compiled_calls(module.twice, lambda x: module(module(x)), tokens()) == 1

    def gate(x, scale=2.0):
        return x.sigmoid() * x * scale

    assert compiled_calls(quickstep.compile(gate, **QUICK), gate, tokens()) == 1
    assert quickstep.uncompile(quickstep.compile(gate)) is gate
    shift = 1.0
    shifted = quickstep.compile(plain := lambda x: x + shift, **QUICK)
    assert compiled_calls(shifted, plain, tokens()) == 1
    shift = 5.0
    assert compiled_calls(shifted, plain, tokens()) == 1
    net = Net()
    assert compiled_calls(quickstep.compile(net.encode, **QUICK), net.encode, tokens()) == 2


@quick
def test_another_method_a_condition_a_label_and_gradients():
    state = {"on": True}
    net, plain = pair(method="encode", when=lambda: state["on"], label="encoder")
    assert compiled_calls(net.encode, plain.encode, tokens()) == 2
    with torch.enable_grad():
        assert "encoder: blocks.0 (Block): gradients" in calls(net.encode, plain.encode, tokens()).fallbacks
        net(tokens()).sum().backward()
    assert net.blocks[0].up.weight.grad.any()
    state["on"] = False
    assert compiled_calls(net.encode, plain.encode, tokens()) == 0


@quick
def test_declared_blocks_and_blocks_added_later():
    class Declared(nn.Module):
        _repeated_blocks = ["Block"]

        def __init__(self):
            super().__init__()
            self.first, self.second = Block(), Block()

        def forward(self, x):
            return self.second(self.first(x))

    assert compiled_calls(*pair(Declared), tokens()) == 2
    net, plain = pair()
    net(tokens())
    plain.blocks.append(Block())
    net.blocks.append(copy.deepcopy(plain.blocks[-1]))
    assert compiled_calls(net, plain, tokens()) == 3


@quick
def test_weights_and_configuration_may_change_between_calls():
    net, plain = pair()
    edits = [
        lambda block: block.up.weight.data.mul_(3),
        lambda block: block.up.weight[3, 1].add_(9),
        lambda block: setattr(block.config, "scale", 4.0),
        lambda block: block.gains.__setitem__("default", -2.0),
    ]
    before = net(x := tokens())
    for edit in edits:
        for model in (net, plain):
            edit(model.blocks[1])
        assert compiled_calls(net, plain, x) == 2 and distance(before, before := net(x)) > 0.01


@quick
@pytest.mark.usefixtures("empty_cache")
def test_named_dimensions():
    def pooled(x, extras):
        return (x * extras["masks"][0][..., None]).sum(1)

    def run(batch, length):
        return calls(function, pooled, tokens(batch, length), extras={"masks": [torch.rand(batch, length)]})

    function = quickstep.compile(pooled, dynamic={"x": {-2: (1, 64)}, "extras.masks.0": -1}, **QUICK)
    assert [run(*size)["builds"] for size in [(2, 1), (2, 64), (3, 7), (3, 9)]] == [1, 0, 1, 0]
    outside = run(2, 65)
    assert outside["compiled_calls"] == 0 and "range of 1 to 64" in outside.fallbacks
    with pytest.raises(quickstep.UserError, match="extras holds no such thing"):
        quickstep.compile(pooled, dynamic={"extras.mask": 0})(tokens(), {})


@quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic": {"y": 0}}, "'y', but the arguments are x"),
        ({"dynamic": {"x": {0: (5, 1)}}}, "least, most"),
        ({"dynamic": {"x": {1: 512}}}, "least, most"),
        ({"method": "decode"}, "no method 'decode'"),
        ({"backend": "fast"}, "Choose auto, aoti"),
        ({"options": {"max_autotuen": True}}, "no option max_autotuen"),
    ],
)
def test_mistakes_fail_at_once(options, message):
    with pytest.raises(quickstep.UserError, match=message):
        quickstep.compile(net := Net(), **options)
    assert "forward" not in vars(net)


@quick
@pytest.mark.usefixtures("empty_cache")
def test_capture_build_options_and_debug_files(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_DEBUG", str(tmp_path / "debug"))
    net, plain = pair()
    x, reached = tokens(), []
    with quickstep.capture(net) as example:
        reached.append(net(x * 2))
    assert not reached and torch.equal(example.args[0], x * 2)
    with counting() as moved:
        quickstep.build(net, example)
    assert moved["builds"] == 1 and calls(net, plain, tokens(3, 9))["builds"] == 0
    assert min(quickstep.status()["seconds"][name] for name in ("export", "build", "load")) > 0

    (folder,) = (tmp_path / "debug").iterdir()
    assert "aten.layer_norm" in (folder / "graph.txt").read_text() and "def block" in (folder / "code.txt").read_text()
    assert "first build of Block" in (folder / "reason.txt").read_text()
    assert calls(*pair(options={"epilogue_fusion": False}), x)["builds"] == 1
    assert any("differ in: options" in file.read_text() for file in tmp_path.glob("debug/*/reason.txt"))


@quick
def test_copies_threads_and_settings():
    def settings():
        config = torch._inductor.config.get_config_copy()
        return config, torch.get_num_threads(), torch._C._get_graph_executor_optimize(), torch.get_rng_state().tolist()

    net, plain = pair()
    x, before = tokens(), settings()
    net(x)
    assert settings() == before
    clone = copy.deepcopy(net)
    clone.blocks[0].up.weight.neg_()
    assert distance(clone(x), net(x)) > 0.01 and compiled_calls(net, plain, x) == 2

    gaps = []

    def sample(x):
        with torch.no_grad():
            gaps.extend(distance(net(x), plain(x)) for _ in range(20))

    with counting() as moved:
        threads = [threading.Thread(target=sample, args=(tokens(2, length),)) for length in (4, 9)]
        for method in ("start", "join"):
            for thread in threads:
                getattr(thread, method)()
    assert max(gaps) < 1e-4 and moved["compiled_calls"] == 80


def test_a_compiled_module_in_another_process(tmp_path):
    net, plain = pair()
    net(x := tokens())
    link_folder(tmp_path / "quickstep", PROJECT)
    (tmp_path / "job").write_bytes(pickle.dumps((net, x, plain(x))))
    code = (
        f"import sys; sys.path.append({str(PROJECT / 'tests')!r}); import json, pickle, quickstep, torch\n"
        "net, x, expected = pickle.load(open('job', 'rb'))\n"
        "with torch.no_grad(): assert torch.allclose(net(x), expected, atol=1e-5)\n"
        "print(json.dumps(quickstep.status()))"
    )
    status = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert (status["builds"], status["compiled_calls"]) == (0, 2)


@quick
@pytest.mark.gpu
def test_offloading(tmp_path, monkeypatch):
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    monkeypatch.setattr("quickstep.api.runner.offload_device", lambda: device)
    torch.save(Net(5).state_dict(), tmp_path / "weights")
    net, plain = Net(5), Net(5)
    for model in (net, plain):
        model.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=model is net)
    homes, places = [weight.data_ptr() for weight in net.blocks.parameters()], set()
    for block in net.blocks:
        block.register_forward_pre_hook(lambda block, args: places.add(block.up.weight.data_ptr()))
    quickstep.compile(net, offload=True, **QUICK)
    for length in (5, 7):
        assert compiled_calls(net, plain.to(device), tokens(2, length).to(device)) == 5
    assert len(places) == 2 and not places & set(homes)
    assert [weight.data_ptr() for weight in net.blocks.parameters()] == homes
    assert not net.forward.runner._memory.prepacked
    with torch.enable_grad(), pytest.raises(quickstep.UserError, match="no_grad"):
        net(tokens().to(device))


@quick
def test_a_method_that_runs_no_block_is_compiled_whole():
    class Headed(Net):
        def finish(self, x):
            return self.head(x).relu()

    net, plain = pair(Headed, method="finish")
    assert [compiled_calls(net.finish, plain.finish, tokens()) for _ in range(2)] == [0, 1]


@quick
@pytest.mark.parametrize("hook_first", [True, False])
def test_beside_an_accelerate_hook(hook_first):
    from accelerate.hooks import ModelHook, add_hook_to_module

    net = copy.deepcopy(plain := Net())
    steps = [lambda: add_hook_to_module(net, ModelHook()), lambda: quickstep.compile(net, dynamic={"x": 1}, **QUICK)]
    for step in steps if hook_first else reversed(steps):
        step()
    assert compiled_calls(net, plain, tokens()) == compiled_calls(copy.deepcopy(net), plain, tokens()) == 2
    assert compiled_calls(quickstep.uncompile(net), plain, tokens()) == 0


@pytest.mark.compiler
def test_save_and_load(tmp_path, monkeypatch):
    net, plain = pair(backend="aoti")
    with pytest.raises(quickstep.UserError, match="nothing to save"):
        quickstep.save(net, tmp_path / "net.pt2")
    net(tokens())
    (name,) = quickstep.save(net, tmp_path / "net.pt2")
    quickstep.save(net, buffer := io.BytesIO())
    with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):
        assert load_package(str(tmp_path / "net.pt2"), name).get_metadata()["AOTI_DEVICE_KEY"] == "cpu"

    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "empty"))
    for source in (tmp_path / "net.pt2", io.BytesIO(buffer.getvalue())):
        moved = calls(quickstep.load(copy.deepcopy(plain), source), plain, tokens(3, 11))
        assert (moved["builds"], moved["compiled_calls"]) == (0, 2), moved.fallbacks
    with pytest.raises(quickstep.UserError, match="not a whole .pt2 archive"):
        quickstep.load(Net(), io.BytesIO(buffer.getvalue()[:-100]))


@pytest.mark.compiler
def test_try_the_hub_else_build_then_publish(hub, tmp_path, monkeypatch):
    plain = Net().eval()
    quickstep.load_or_build(copy.deepcopy(plain), "fleet/net", (tokens(),))
    assert len(json.loads(hub.repos["fleet/net"].files["quickstep.json"])["packages"]) == 1
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "empty"))
    with counting() as moved:
        net = quickstep.load_or_build(copy.deepcopy(plain), "fleet/net", (tokens(),))
    assert moved["builds"] == 0 and compiled_calls(net, plain, tokens(1, 3)) == 2
    assert len(hub.repos["fleet/net"].history) == 2
    with pytest.raises(quickstep.UserError, match="no such repository"):
        quickstep.load(Net(), "fleet/none")


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.compiler
def test_a_fleet_fills_its_own_repository(hub, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_PUBLISH", "fleet/filled")
    assert compiled_calls(*pair(backend="aoti"), tokens()) == 2
    wait_for(
        lambda: "fleet/filled" in hub.repos and "quickstep.json" in hub.repos["fleet/filled"].files, 30, "the upload"
    )


@pytest.mark.skipif(sys.platform == "win32", reason="the packages of `spaces` are for Linux")
def test_foreign_packages_for_a_whole_model_and_for_blocks(hub, tmp_path):
    import spaces

    net = Net().eval()
    quickly = {"cpp.vec_isa_ok": True, "aot_inductor.compile_wrapper_opt_level": "O0", "compile_threads": 1}
    whole = str(tmp_path / "whole.pt2")
    torch._inductor.aoti_compile_and_package(
        torch.export.export(net, (tokens(),)), package_path=whole, inductor_configs=quickly
    )
    assert compiled_calls(loaded := quickstep.load(copy.deepcopy(net), whole), net, tokens()) == 1
    assert not loaded(tokens()).is_inference()
    other = Net().eval()  # plain AOTInductor builds the shortest biases in, so these weights can't use the package
    assert "differs" in calls(quickstep.load(copy.deepcopy(other), whole), other, tokens()).fallbacks

    spaces.aoti_compile_and_save(tmp_path, torch.export.export(Block(), (), {"x": tokens()}), quickly)
    hub.add("fleet/net", {"package/submodules/blocks/package.pt2": (tmp_path / "root" / "package.pt2").read_bytes()})
    assert compiled_calls(quickstep.load(copy.deepcopy(net), "fleet/net"), net, tokens()) == 2
