"""The soft GPU computes what a CPU does, and shows the faults that other tests rely on it to show."""

import os
import subprocess
import sys

import pytest
import torch
from torch.cuda import jiterator
from torch.nn import functional

import soft_gpu
from harness.server import distance

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not soft_gpu.COMPUTES, reason="needs the soft GPU")]


def assert_agrees(actual, expected, tolerance=1e-5):
    assert distance(actual.cpu(), expected) <= tolerance


def captured(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph.replay


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.half, 3e-3), (torch.bfloat16, 2e-2)])
def test_operators_compute(dtype, tolerance):
    def block(x, weight):
        y = functional.silu(functional.group_norm(functional.conv2d(x, weight, padding=1), 8)).reshape(2, 4, 8, 64)
        y = functional.layer_norm(functional.scaled_dot_product_attention(y, y, y), [64])
        return functional.rms_norm(y.flatten(1, 2) @ y[0, 0].T, [8], eps=1e-5).softmax(-1)

    x, weight = torch.randn(2, 32, 8, 8), torch.randn(32, 32, 3, 3) / 17
    assert_agrees(block(x.to("cuda", dtype), weight.to("cuda", dtype)), block(x, weight), tolerance)


def test_sorts_and_scans_compute():
    x = torch.randn(50)
    assert_agrees(*[each[each > 0].sort().values.cumsum(0) for each in (x.cuda(), x)])


def test_formulas_compute():
    kernel = jiterator._create_jit_fn("template <typename T> T mix(T a, T b) { return a * expf(b); }")
    a, b = torch.randn(5, 7), torch.randn(7)
    assert_agrees(kernel(a.cuda(), b.cuda()), a * b.exp())


def test_a_graph_runs_only_when_it_is_replayed():
    total = torch.zeros(4, device="cuda")
    replay = captured(lambda: total.add_(1))
    assert total.sum().item() == 0
    replay()
    replay()
    assert total.sum().item() == 8


@torch.no_grad()
def test_a_weight_that_moved_gives_nan():
    layer, x, result = torch.nn.LayerNorm(64).cuda(), torch.randn(2, 64).cuda(), torch.empty(2, 64, device="cuda")
    expected, replay = layer(x).cpu(), captured(lambda: result.copy_(layer(x)))
    replay()
    assert_agrees(result, expected)
    layer.weight.data = layer.weight.data.clone()
    replay()
    assert_agrees(layer(x), expected)
    assert result.isnan().all()


def test_a_number_from_the_cpu_is_frozen_in_a_graph():
    strength, result = torch.tensor(2.0), torch.ones(4, device="cuda")
    replay = captured(lambda: result.mul_(strength))
    strength.fill_(3)
    replay()
    assert result.tolist() == [2] * 4


def is_right_through_one_buffer(waits_for_upload=True, waits_for_reader=True):
    """Upload three weights into the same buffer on a side stream, add them up on the main one, and check the sum."""
    weights = [torch.randn(8).pin_memory() for _ in range(3)]
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    buffer, total = torch.zeros(2, 8, device="cuda")
    torch.cuda.synchronize()
    for weight in weights:
        if waits_for_reader:
            side.wait_stream(main)
        with torch.cuda.stream(side):
            buffer.copy_(weight, non_blocking=True)
        if waits_for_upload:
            main.wait_stream(side)
        total += buffer
    torch.cuda.synchronize()
    return distance(total.cpu(), torch.stack(weights).sum(0)) < 1e-5


@pytest.mark.parametrize(("late", "wait"), [("main", "waits_for_reader"), ("side", "waits_for_upload")])
def test_a_late_stream_shows_a_missing_wait(late, wait):
    with soft_gpu.late(late):
        assert is_right_through_one_buffer() and not is_right_through_one_buffer(**{wait: False})


def test_memory_that_was_never_written_holds_nan():
    assert all(torch.empty(size, device="cuda").isnan().all() for size in (3, 3, 2**19))


def test_the_null_gpu_runs_scans_and_gives_zeros():
    code = "import torch; print(torch.ones(50, device='cuda').cumsum(0).sort().values[-1].item())"
    env = os.environ | {"SOFT_GPU_MODE": "counts"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip() == "0.0"
