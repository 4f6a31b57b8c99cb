"""Measure what comparing compiled blocks with eager ones costs: in 20-step runs, and for a VAE at new sizes."""

import argparse
import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from harness.host import import_comfyui, import_quickstep

import_quickstep()
import_comfyui("--cpu", "--use-pytorch-cross-attention")

import comfy.sd

from harness.families import FULL_SIZE, make_model, sample
from quickstep.compilers.runtime.catalogue import shared_catalogue
from quickstep.compilers.runtime.status import STATUS
from quickstep.compilers.runtime.verifier import Covered, History
from quickstep.compilers.support.turns import take_turns, timed
from quickstep.nodes import ApplyStableFastUnet, ApplyStableFastVAE
from quickstep.nodes.comfy.memory import state_of_model

STEPS = 20
MODELS = {
    "SD1.5": ("SD1.5", {"size": (32, 32), "tokens": 77}),
    "SD1.5-512": ("SD1.5", {"size": (64, 64), "tokens": 77}),
    "Wan": ("Wan", {"size": (32, 32), "tokens": 77, "cfg": 1.0}),
}
FIRST_SIZE, NEW_SIZES = (256, 256), [(192, 256), (264, 200), (224, 328), (312, 296), (384, 272)]


def measure_runs(name: str, backend: str) -> None:
    """Print the comparisons' share of a first run after a restart, and of the next."""
    family, inputs = MODELS[name]
    model = ApplyStableFastUnet().apply(make_model(FULL_SIZE[family]), False, backend)[0]
    for _ in range(2):  # builds, and then timings
        sample(model, steps=1, **inputs)
    shared_catalogue().covered, state_of_model(model.model.diffusion_model).history = Covered(), History()
    for title in ("first run", "later run"):
        before = STATUS.report()
        seconds = timed(lambda: sample(model, steps=STEPS, **inputs))
        after = STATUS.report()
        spent = after["seconds"]["compare"] - before["seconds"]["compare"]
        compared, compiled, eager = (after[n] - before[n] for n in ("comparisons", "compiled_calls", "eager_calls"))
        calls = f"{compared} of {compiled} compiled calls, with {eager} eager"
        print(f"{name}, {title}: {spent:.2f} s of {seconds:.1f} s, or {spent / seconds:.2%} ({calls})", flush=True)


@torch.inference_mode()
def measure_vae(backend: str, rounds: int) -> None:
    """Print the time to encode and decode five new sizes, over eager's. Each round forgets what it has compared."""

    def there_and_back(vae: Any, picture: torch.Tensor) -> None:
        vae.decode(vae.encode(picture))

    def next_size(vae: Any, pictures: Iterator[torch.Tensor]) -> float:
        return timed(there_and_back, vae, next(pictures))

    plain = comfy.sd.VAE(load_file(hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")))
    ours, ratios = ApplyStableFastVAE().apply(plain, backend)[0], []
    for vae in (ours, ours, plain):
        there_and_back(vae, torch.rand(1, *FIRST_SIZE, 3))
    before = STATUS.report()
    for number in range(rounds):
        shared_catalogue().covered = Covered()
        pictures = [torch.rand(1, height + 8 * number, width, 3) for height, width in NEW_SIZES]
        vaes = {"ours": ours, "plain": plain}
        entrants = {name: functools.partial(next_size, vae, iter(pictures)) for name, vae in vaes.items()}
        times = take_turns(entrants, len(pictures))
        ratios.append(sum(times["ours"]) / sum(times["plain"]))
    after = STATUS.report()
    counts = ", ".join(
        f"{after[n] - before[n]} {n}" for n in ("builds", "compiled_calls", "eager_calls", "comparisons")
    )
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"VAE on {backend}: {statistics.median(ratios):.2f} of eager's time ({spread}; {counts})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "VAE"], default=[*MODELS, "VAE"])
    parser.add_argument("--backends", nargs="+", default=["auto", "torchscript"], help="the first serves the models")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.models:
        if name in MODELS:
            measure_runs(name, options.backends[0])
    for backend in options.backends if "VAE" in options.models else ():
        measure_vae(backend, options.rounds)


if __name__ == "__main__":
    main()
