"""Native code trusts its inputs, so these run on real builds."""

import pytest
import torch
from host_support import ON_GPU
from torch import nn

from harness.portable import write_program
from harness.server import distance, wait_for
from quickstep.compilers.backends import inductor
from quickstep.compilers.blocks.host import Host, HostUser
from support import Compiled, Stack, counting, failed_builds

BACKENDS = ["aoti", "inductor", "torchscript"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.linear = nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.Linear(32, 32)

    def forward(self, x):
        return x + self.linear(self.norm(self.conv(x)).movedim(1, -1)).movedim(-1, 1)


@pytest.fixture(params=BACKENDS)
def model(request):
    return Compiled(Stack(Block(), Block()), request.param)


def image(batch=2, height=6, width=7):
    return torch.randn(batch, 32, height, width)


@pytest.mark.oldest
def test_any_layout_and_size(model):
    model.check_compiled(image(2, 12, 14)[:, :, 1::2, :7])
    views = [
        image(),
        image().transpose(2, 3),
        image().to(memory_format=torch.channels_last),
        image(1).expand(3, -1, -1, -1),
    ]
    for x in [*views, image(1), image(2, 33, 41), image(2, 1, 1)]:
        model.check_compiled(x, builds=0)


@pytest.mark.oldest
def test_prepacked_weights_follow_their_sources(model):
    x = image()
    results = [model.check_compiled(x)]
    for layer in (model.model.blocks[0].conv, model.model.blocks[1].linear):
        for edit in (torch.Tensor.neg_, lambda weight: weight.copy_(weight.flip(1))):
            edit(layer.weight.data)
            model.new_run()
            results.append(model.check_compiled(x, builds=0))
            assert distance(results[-1], results[-2]) > 0.02


class Convolving(nn.Module):
    def __init__(self, inputs, outputs, stride=1, padding=1):
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(4, inputs), nn.Conv2d(inputs, outputs, 3, stride, padding)

    def forward(self, x):
        return self.conv(self.norm(x).relu())


def test_widths_share_a_build_whichever_method_convolves(model):
    """The layers convolve directly, by Winograd's large and small tiles, and at the smallest size by patches."""
    widths = [(32, 192), (192, 200), (200, 1024)]
    model = Compiled(Stack(*[Convolving(*pair) for pair in widths]), model.settings.backend)
    assert model.check(image(2, 16, 16) + 5)["builds"] <= 1
    assert len({plan.package.name for plan in model.session.plans}) == 1
    for x in (image(1, 1, 1), image(3, 13, 9), image(1, 70, 66), image(2, 64, 48)):
        model.new_run()
        model.check_compiled(x, builds=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_wide_convolution_needs_no_copy_of_its_weight(layout):
    model = Compiled(Stack(Convolving(32, 1024, 2, (1, 2))).to(memory_format=layout), "torchscript")
    for x in (image(), image(1), image(3, 29, 24)):
        model.check_compiled(x)
    assert not model.memory


def test_a_block_that_has_a_stride_and_a_constant(model):
    class Down(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(32, 32, 3, 2, 1)

        def forward(self, x):
            return self.conv(x) * torch.tensor([float(n) for n in range(32)])[:, None, None]

    down = Compiled(Stack(Down()), model.settings.backend)
    down.check_compiled(image())
    down.check_compiled(image(3, 9, 12), builds=0)


@pytest.mark.compiler
def test_the_inductor_artifact_that_a_gpu_loads(monkeypatch):
    monkeypatch.setattr(inductor, "_load_with_libraries", lambda folder, constants: inductor._load_artifact(folder))
    model = Compiled(Stack(Block(), Block()), "inductor")
    model.restart()
    model.check_compiled(image())
    model.check_compiled(image(3, 9, 4), builds=0)


def test_without_room_for_prepacked_weights(model):
    model.host.memory.has_room = lambda size, device: False
    model.check_compiled(image())
    assert not model.memory


def test_a_killed_worker_means_eager_now_and_a_build_next_time(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", str(write_program(tmp_path / "c++", "")))

    class Killer(HostUser):
        def poll(self):
            for worker in list(model.catalogue.packages.builder._busy):
                worker.process.kill()
                wait_for(lambda worker=worker: worker.process.poll() is not None, 10, "the worker to die")

    model = Compiled(Stack(Block()), "aoti", Host(user=Killer()))
    assert "the build died" in model.check(image()).fallbacks
    assert not failed_builds(model)


def test_a_compiler_that_prints_garbage_gives_a_readable_reason(tmp_path, monkeypatch):
    compiler = write_program(tmp_path / "c++", r"sys.stdout.buffer.write(b'fatal error \xff\xfe\n'); sys.exit(1)")
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path))
    model = Compiled(Stack(Block(), Block()), "aoti")
    moved = model.check(image())
    model.catalogue.packages.builder.stop()
    assert moved["eager_calls"] == 2
    assert "the build failed" in moved.fallbacks and "compiler" in moved.fallbacks.lower()


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)

    def forward(self, x, earlier):
        kept = self.norm(x).relu()
        return torch.cat([earlier, kept], 1).cumsum(1) @ earlier.mT, kept


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="is about a card's memory")
@pytest.mark.parametrize("backend", ["aoti", "inductor"])
def test_a_result_holds_no_more_memory_than_its_own(backend):
    model = Compiled(Stack(Remembering()).cuda(), backend)
    with counting() as moved:
        _, kept = model(*torch.randn(2, 3, 50, 64, device="cuda"))
    assert moved["compiled_calls"] == 1 and kept.untyped_storage().nbytes() == kept.nbytes


class Resizing(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.PReLU()

    def forward(self, x):
        y = self.act(x)
        return nn.functional.interpolate(y, scale_factor=1.3), x[:, :2], x.clone(), y, y.clone()


@pytest.mark.compiler
def test_a_size_at_which_the_compiler_errs_and_results_that_are_written_into():
    """Inductor's nearest pixels are not eager's at some sizes: pytorch/pytorch#198201."""
    model = Compiled(Stack(Resizing()), "aoti")
    for size in [(2, 4, 10, 10), (2, 4, 3, 6), (2, 4, 10, 10)]:
        x = torch.randn(size)
        model.new_run()  # a kind that has differed stays eager for the rest of its run
        with torch.inference_mode(), counting() as moved:
            pairs = [(run(given := x.clone()), given) for run in (model, model.model)]
            for number, tensor in enumerate(pairs[0][0]):
                tensor += number
                pairs[1][0][number].add_(number)
        assert all(map(torch.allclose, *[(*results, given) for results, given in pairs]))
        assert moved["compiled_calls"] == 1 or (size[2] == 3 and "differs" in moved.fallbacks)
