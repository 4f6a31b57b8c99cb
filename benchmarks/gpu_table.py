"""Time one case on a card. It samples in this process, and so needs no server.

tools/gpu.py starts one of these for each case. Each builds, says that it is ready, and waits for its turn to be timed.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from harness.host import import_comfyui_on_card, import_quickstep, start_dynamic_vram

import_comfyui_on_card("--use-pytorch-cross-attention")
import_quickstep()

import comfy.model_management
import comfy.sd
import torch
from comfy.cli_args import args as flags
from comfy_api.torch_helpers import set_torch_compile_wrapper
from gpu import READY, RESULT

import null_gpu
from harness import hollow
from harness.cases import CASES, HAS_INT8, Case
from harness.families import sample
from harness.server import distance
from quickstep.compilers.runtime.status import STATUS
from quickstep.nodes import ApplyStableFastUnet

ROUNDS = 3


def run(case: Case, patcher: Any, steps: int) -> tuple[float, torch.Tensor]:
    started = time.perf_counter()
    latent = sample(patcher, case.latent[1:], tokens=case.tokens, steps=steps, cfg=case.cfg, family=case.family).cpu()
    return (time.perf_counter() - started) / steps, latent


def compare(case: Case, ours: Any, peers: dict[str, Any]) -> None:
    """Print Quickstep's gain over each peer: the median of rounds in which they take turns."""
    contenders, steps = [ours, *peers.values()], 2 if len(case.latent) == 4 else 20
    latents = [run(case, patcher, 3)[1] for patcher in contenders]
    input(READY + "\n")
    ballast = []
    if case.is_offloaded:  # leave only the memory of the case's card
        comfy.model_management.unload_all_models()
        torch.cuda.empty_cache()
        ballast.append(
            torch.empty(max(0, torch.cuda.mem_get_info()[0] - (case.gib << 30)), dtype=torch.uint8, device="cuda")
        )
        run(case, ours, 1)
    before = STATUS.report()
    times = [[run(case, patcher, steps)[0] for patcher in contenders] for _ in range(ROUNDS)]
    after = STATUS.report()
    figures = [f"{statistics.median(row[0] for row in times):.4f} s a step"]
    figures += [f"{statistics.median(t[i] / t[0] for t in times):.2f}× {name}" for i, name in enumerate(peers, 1)]
    figures.append(f"distance {distance(latents[0], latents[1]):.0e}")
    if null_gpu.IS_PRESENT:
        figures = [f"rehearsed against {' and '.join(peers)}"]
    figures += [f"{after[name] - before[name]} {name}" for name in ("compiled_calls", "eager_calls", "replays")]
    reasons = dict.fromkeys([*after["notes"], *[fallback["reason"] for fallback in after["fallbacks"]]])
    print(RESULT + ", ".join(figures) + ".", *reasons, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[title for title, case in CASES.items() if case.family])
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    if (case := CASES[options.model]).weights == "int8" and not HAS_INT8:
        print(RESULT + "left out, as this ComfyUI has no int8.")
        return
    flags.force_channels_last = case.family.config_class in ("SD15", "SDXL")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file = hollow.model_file(case.family.config_class, case.family, case.weights)
        start_dynamic_vram()
        model = comfy.sd.load_diffusion_model(str(hollow.filled(file, Path(folder), "cuda")))
        ours, no_graphs = (ApplyStableFastUnet().apply(model, graphs, options.backend)[0] for graphs in (True, False))
        peers = {"ComfyUI's best flags": model} | ({"no graphs": no_graphs} if len(case.latent) == 3 else {})
        compare(case, ours, peers)
        if case.weights not in hollow.QUANTISED and not case.is_offloaded:
            set_torch_compile_wrapper(compiled := without_dynamic_vram(model), backend="inductor")
            compare(case, ours, {"TorchCompileModel": compiled})


def without_dynamic_vram(model: Any) -> Any:
    """Clone the model as TorchCompileModel does."""
    return model.clone(disable_dynamic=True) if hasattr(model, "is_dynamic") else model.clone()


if __name__ == "__main__":
    main()
