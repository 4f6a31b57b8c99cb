"""Time one case on a card. It samples in this process, and so needs no server.

tools/gpu.py starts one of these for each case. Each builds, says that it is ready, and waits for its turn to be timed.
"""

import argparse
import functools
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.host import import_comfyui_on_card, import_quickstep, start_dynamic_vram

import_comfyui_on_card("--use-pytorch-cross-attention")
import_quickstep()

import comfy.model_management
import comfy.sd
import torch
from comfy.cli_args import args as flags
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers import set_torch_compile_wrapper
from gpu import READY, RESULT

import soft_gpu
from harness import hollow
from harness.cases import CASES, HAS_INT8, Case
from harness.families import sample
from harness.server import distance
from harness.vaes import VAES, make_vae, seeded_latent
from quickstep.compilers.runtime.status import STATUS
from quickstep.compilers.support.turns import speedup, take_turns
from quickstep.nodes import ApplyStableFastUnet, ApplyStableFastVAE

ROUNDS = 3
BEST, PEER = "ComfyUI's best flags", "TorchCompileModel"
#: About 33 frames of 832×480, or one picture of a template's size.
LATENTS = {"Wan": (9, 60, 104), "Wan 2.2": (9, 30, 52), "LTX-2": (5, 16, 26), "HunyuanVideo": (9, 60, 104)}
LATENTS |= {
    "HunyuanVideo 1.5": (9, 30, 52),
    "MiniMax H3": (12, 30, 52),
    "Qwen-Image": (1, 166, 166),
    "Flux 2": (64, 64),
}

#: Returns its seconds and its result.
Contender = Callable[[], tuple[float, torch.Tensor]]


def stepper(case: Case, patcher: Any) -> Contender:
    """Return the time of a step from the middle of a run, without the first ones, which load and capture."""

    def run(steps: int = 5 if math.prod(case.latent) > 2**20 else 12) -> tuple[float, torch.Tensor]:
        ends = []

        def noting(executor: Any, *args: Any, **kwargs: Any) -> Any:
            result = executor(*args, **kwargs)
            ends.append(torch.cuda.Event(enable_timing=True))
            ends[-1].record()
            return result

        patcher.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, "benchmark", noting)
        latent = sample(patcher, case.latent[1:], tokens=case.tokens, steps=steps, cfg=case.cfg, family=case.family)
        patcher.remove_wrappers_with_key(WrappersMP.CALC_COND_BATCH, "benchmark")
        ends[-1].synchronize()
        return ends[2].elapsed_time(ends[-1]) / 1000 / (len(ends) - 3), latent.cpu()

    return run


def compare(contenders: dict[str, Contender], is_profiled: bool, before_timing: Callable[[], Any] = list) -> None:
    """Print the first one's gain over each of the others: the median of rounds in which they take turns."""
    started, results, failures = time.perf_counter(), {}, []
    for name, contender in list(contenders.items()):
        try:
            results[name] = contender()[1]
        except Exception as error:
            if name != PEER:
                raise
            failures.append(f"{name} failed ({str(error)[:200]!r}).")
            del contenders[name]
        print(f"{name} was ready after {time.perf_counter() - started:.0f} s.")
    torch.cuda.empty_cache()
    input(READY + "\n")
    ballast = before_timing()  # noqa: F841  (it holds memory)
    before = STATUS.report()
    times = take_turns({name: lambda run=run: run()[0] for name, run in contenders.items()}, ROUNDS)
    after, (first, *peers), (ours, theirs, *_) = STATUS.report(), contenders, results.values()
    figures = [f"{statistics.median(times[first]):.4f} s"]
    figures += [f"{speedup(times[first], times[name]):.2f}× {name}" for name in peers]
    figures.append(f"distance {distance(ours, theirs):.0e}")
    if soft_gpu.IS_PRESENT:
        figures = [f"rehearsed against {' and '.join(peers)}"]
    figures += [f"{after[name] - before[name]} {name}" for name in ("compiled_calls", "eager_calls", "replays")]
    for name in list(contenders)[: 2 * is_profiled]:
        profile(name, contenders[name])
    for call in after["attention"]:
        print(call["call"], *[f"    {kernel}" for kernel in call["kernels"]], sep="\n")
    reasons = dict.fromkeys([*failures, *after["notes"], *[fallback["reason"] for fallback in after["fallbacks"]]])
    print(f"{RESULT}{', '.join(figures)}, {after['builds']} builds.", *reasons, flush=True)


def profile(name: str, contender: Contender) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        contender()
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)
    print(f"{name}: {sum(kernel.device_time_total for kernel in kernels) / 1000:.1f} ms of kernels in one run")
    for kernel in kernels[:24]:
        print(f"{kernel.device_time_total / 1000:9.2f} ms {kernel.count:5}× {kernel.key.removeprefix('void ')[:170]}")


def compare_models(case: Case, folder: Path, options: argparse.Namespace) -> None:
    def leave_only_its_card() -> torch.Tensor:
        comfy.model_management.unload_all_models()
        torch.cuda.empty_cache()
        spare = max(0, torch.cuda.mem_get_info()[0] - (case.gib << 30))
        return torch.empty(spare, dtype=torch.uint8, device="cuda")

    flags.force_channels_last = case.family.config_class in ("SD15", "SDXL")
    file = hollow.model_file(case.family.config_class, case.family, case.weights)
    start_dynamic_vram()
    model = comfy.sd.load_diffusion_model(str(hollow.filled(file, folder, "cuda")))
    ours = ApplyStableFastUnet().apply(model, True, options.backend, attention=options.attention)[0]
    patchers = {"Quickstep": ours, BEST: model}
    if options.peer and not case.is_offloaded:
        patchers[PEER] = without_dynamic_vram(model)
        set_torch_compile_wrapper(patchers[PEER], backend="inductor", options={"guard_filter_fn": _without_options})
    contenders = {name: stepper(case, patcher) for name, patcher in patchers.items()}
    compare(contenders, options.profile, leave_only_its_card if case.is_offloaded else list)


def compare_vaes(name: str, options: argparse.Namespace) -> None:
    @torch.inference_mode()
    def decode(vae: Any) -> tuple[float, torch.Tensor]:
        """The network alone: ComfyUI then takes the pictures to the CPU, with the node as without it."""
        torch.cuda.synchronize()
        started, pictures = time.perf_counter(), vae.decode(latent)
        torch.cuda.synchronize()
        return time.perf_counter() - started, pictures.flatten()[::97].float().cpu()

    start_dynamic_vram()
    vae = make_vae(name, True, torch.float16 if name == "MiniMax H3" else torch.bfloat16)
    vae.output_device, latent = vae.device, seeded_latent(vae, LATENTS[name])
    vaes = {"Quickstep": ApplyStableFastVAE().apply(vae, options.backend)[0], BEST: vae}
    compare({name: functools.partial(decode, each) for name, each in vaes.items()}, options.profile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--attention", default="Default")
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    if (name := options.model.removesuffix(" VAE")) != options.model and VAES[name].is_available:
        compare_vaes(name, options)
    elif (case := CASES.get(options.model)) is None or (case.weights == "int8" and not HAS_INT8):
        print(RESULT + "left out, as this ComfyUI lacks it.")
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            compare_models(case, Path(folder), options)


def _without_options(guards: list[Any]) -> list[bool]:
    """TorchCompileModel drops these guards."""
    return ["transformer_options" not in guard.name for guard in guards]


def without_dynamic_vram(model: Any) -> Any:
    """Clone the model as TorchCompileModel does."""
    return model.clone(disable_dynamic=True) if hasattr(model, "is_dynamic") else model.clone()


if __name__ == "__main__":
    main()
