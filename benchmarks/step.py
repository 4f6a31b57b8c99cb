"""Time one call of each network in this process, beside its peers and the machine's matrix-multiply peak."""

import argparse
import contextlib
import functools
import gc
import itertools
import json
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from harness.host import import_comfyui, import_quickstep

import_quickstep()
import_comfyui("--cpu", "--use-pytorch-cross-attention")

import comfy.sd
from step_report import chart, table

from harness import gguf_models, seeded
from harness.families import FULL_SIZE, first_call, make_model
from harness.flops import Flops
from harness.server import distance
from quickstep.compilers.runtime.status import STATUS
from quickstep.compilers.settings import Settings
from quickstep.compilers.support.turns import speedup, take_turns, timed
from quickstep.nodes.comfy.host import ComfyBlocks, ComfyUser
from quickstep.nodes.comfy.run import CompiledRun
from quickstep.nodes.comfy.vae import VaeBlocks

Calls = dict[str, Callable[[], torch.Tensor]]
OURS, EAGER = "Quickstep", "Best flags"
CPU = torch.device("cpu")

# Transformers keep their width and lose layers, so that all contenders fit in memory together.
_SDXL = FULL_SIZE["SDXL"].changed(
    transformer_depth=[0, 0, 2, 2, 2, 2], transformer_depth_output=[0] * 3 + [2] * 6, transformer_depth_middle=2
)
_WAN = FULL_SIZE["Wan"].changed(num_layers=2)
_GGUF = "Wan Q4_K"
#: A family, and the settings of each sampling run that is timed.
MODELS = {
    "SD1.5": (FULL_SIZE["SD1.5"], {"256²": {"size": (32, 32), "tokens": 77}, "512²": {"size": (64, 64), "tokens": 77}}),
    "SDXL": (_SDXL, {"512²": {"size": (64, 64), "tokens": 77}}),
    "Flux": (
        FULL_SIZE["Flux"].changed(depth=1, depth_single_blocks=2),
        {"512²": {"size": (64, 64), "tokens": 256, "cfg": 1.0}},
    ),
    _GGUF: (_WAN, {"128 tokens": {"size": (16, 16), "tokens": 77, "cfg": 1.0}}),
    "Wan": (
        _WAN,
        {
            "512 tokens": {"size": (32, 32), "tokens": 512, "cfg": 1.0},
            "5,120 tokens": {"size": (80, 128), "tokens": 512, "cfg": 1.0},
        },
    ),
}


def peak() -> float:
    """Return the operations a second of the faster of torch's two matrix products, at their best size."""
    a, geometry = torch.randn(2048, 2048), [[0, 0], [1, 1], [1, 1], 1]
    picture = a.view(1, 2048, 1, 2048).permute(0, 3, 1, 2)
    packed = torch.ops.mkldnn._reorder_convolution_weight(a[:, :, None, None], *geometry, list(picture.shape))
    products = (
        lambda: a @ a,
        lambda: torch.ops.mkldnn._convolution_pointwise(picture, packed, None, *geometry, "none", [], ""),
    )
    return 2 * 2048**3 / min(timed(product) for product in products for _ in range(3))


def most_megabytes(function: Callable[[], Any]) -> float:
    """Return the most that a call has allocated at once. The process's size would hide what its allocator reuses."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))) / 1e6


def openvino_call(network: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Callable[[], torch.Tensor]:
    """Its sizes are fixed and its weights built in."""
    import openvino

    class Entry(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, x: torch.Tensor, timesteps: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
            return self.network(x, timesteps, context=context)

    with torch.inference_mode(False), torch.no_grad():
        inputs = tuple(tensor.clone() for tensor in (*args[:2], kwargs["context"]))
        traced = torch.jit.trace(Entry().eval(), inputs, check_trace=False)
        model = openvino.convert_model(traced, example_input=inputs, input=[list(tensor.shape) for tensor in inputs])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    return lambda: torch.from_numpy(compiled([tensor.numpy() for tensor in inputs])[0])


@contextlib.contextmanager
def ours(network: torch.nn.Module, blocks: ComfyBlocks, call: Callable[[], Any]) -> Iterator[Callable[[], Any]]:
    run, eager_calls = CompiledRun(Settings(), ComfyUser(network), blocks), STATUS.report()["eager_calls"]

    def compiled() -> Any:
        with run.running(network, CPU):
            return call()

    yield compiled
    run.close()
    if (report := STATUS.report())["eager_calls"] > eager_calls:
        print(f"Some blocks ran eagerly: {report['fallbacks']}")
    gains = {each["block"]: each["eager_seconds"] / each["compiled_seconds"] for each in report["timings"]}
    print("Slower compiled so far:", {block: round(gain, 2) for block, gain in gains.items() if gain < 1})


def race(title: str, calls: Calls, rounds: int, counted: Callable[[], Any] | None = None) -> dict[str, Any]:
    """Time the calls in turns. The operations are those of `counted`, or else of the eager call."""
    with Flops() as flops:
        (counted or calls[EAGER])()
    expected = calls[EAGER]()
    distances = {name: distance(call(), expected) for name, call in calls.items() if name != EAGER}
    times = take_turns({"peak": peak} | {name: functools.partial(timed, call) for name, call in calls.items()}, rounds)
    peaks = times.pop("peak")
    row = {
        "title": title,
        "gflop": flops.total / 1e9,
        "peak": statistics.median(peaks) / 1e9,
        "share": statistics.median(flops.total / t / p for t, p in zip(times[OURS], peaks, strict=True)),
        "seconds": {name: statistics.median(values) for name, values in times.items()},
        "gains": {name: speedup(times[OURS], values) for name, values in times.items() if name != OURS},
        "megabytes": {name: most_megabytes(calls[name]) for name in (EAGER, OURS)},
        "distances": distances,
    }
    print(json.dumps(row), flush=True)
    return row


def model_rows(name: str, rounds: int, peers: list[str]) -> Iterator[dict[str, Any]]:
    family, cases = MODELS[name]
    if name == _GGUF and not gguf_models.FOLDER:
        print(f"{name} is left out, since QUICKSTEP_GGUF_PACK names no copy of ComfyUI-GGUF.")
        return
    dense = make_model(family)  # the pack's tensors fail while operations are counted
    model = gguf_models.packed_model(family, "Q4_K", gguf_models.real_pack()) if name == _GGUF else dense
    network = model.model.diffusion_model
    if name.startswith("SD"):
        network.to(memory_format=torch.channels_last)  # what --force-channels-last does
    for case, settings in cases.items():
        args, kwargs = first_call(model, **settings)
        eager = functools.partial(network, *args, **kwargs)
        calls: Calls = {EAGER: eager}
        if "compile" in peers:
            torch.compiler.reset()  # so that each size gets code of its own, as a first size does
            calls["TorchCompileModel"] = functools.partial(torch.compile(network), *args, **kwargs)
        if "openvino" in peers and name == "SD1.5":
            calls["OpenVINO"] = openvino_call(network, args, kwargs)
        with ours(network, ComfyBlocks(), eager) as calls[OURS]:
            yield race(f"{name} {case}", calls, rounds, functools.partial(dense.model.diffusion_model, *args, **kwargs))
        calls.clear()
        gc.collect()


def vae_row(rounds: int) -> dict[str, Any]:
    network = comfy.sd.VAE(seeded.vae_weights()).first_stage_model
    eager = functools.partial(network.decode, torch.randn(1, 4, 64, 64))
    with ours(network, VaeBlocks(), eager) as compiled:
        return race("VAE decode 512²", {EAGER: eager, OURS: compiled}, rounds)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "VAE"], default=[*MODELS, "VAE"])
    parser.add_argument("--peers", nargs="*", choices=["compile", "openvino"], default=["compile", "openvino"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the gains in")
    options = parser.parse_args()
    torch.set_num_threads(psutil.cpu_count(logical=False))  # as OpenVINO does, whatever OMP_NUM_THREADS says
    rows = []
    for name in options.models:
        rows += [vae_row(options.rounds)] if name == "VAE" else model_rows(name, options.rounds, options.peers)
        gc.collect()
    print(table(rows))
    if options.chart:
        options.chart.write_text(chart(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
