"""Time `quickstep.compile` on trained models, beside eager and `torch.compile`."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
import transformers

from harness.host import import_quickstep

MODELS = {
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", (1, 3, 224, 224)),
    "facebook/wav2vec2-base-960h": ("AutoModelForCTC", (1, 5 * 16_000)),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS = 15


def load(name: str) -> tuple[Any, torch.Tensor]:
    loader, shape = MODELS[name]
    return getattr(transformers, loader).from_pretrained(name).eval().to(DEVICE), torch.randn(shape, device=DEVICE)


def compiled(model: Any, compiler: str) -> Any:
    import quickstep

    return {"quickstep": quickstep.compile, "torch": torch.compile, "eager": lambda model: model}[compiler](model)


def seconds(model: Any, x: torch.Tensor) -> float:
    started = time.perf_counter()
    with torch.inference_mode():
        model(x).logits.cpu()
    return time.perf_counter() - started


def until_ready(name: str, compiler: str) -> float:
    """In a new process: the time from a loaded model to its first result."""
    return float(subprocess.check_output([sys.executable, __file__, "--first-call", name, compiler]))


def row(name: str) -> str:
    from quickstep.compilers.support.turns import speedup, take_turns

    ready = {compiler: [until_ready(name, compiler) for _ in range(2)] for compiler in ("quickstep", "torch")}
    x = load(name)[1]
    models = {compiler: compiled(load(name)[0], compiler) for compiler in ("quickstep", "eager", "torch")}
    entrants = {compiler: functools.partial(seconds, model, x) for compiler, model in models.items()}
    take_turns(entrants, 2)  # to warm them
    times = take_turns(entrants, ROUNDS)
    gains = [f"{speedup(times['quickstep'], times[peer]):.2f}×" for peer in ("eager", "torch")]
    starts = [f"{ready['quickstep'][i]:.1f} s against {ready['torch'][i]:.1f} s" for i in (0, 1)]
    cells = [name, f"{statistics.median(times['quickstep']) * 1000:.0f} ms", *gains, *starts]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-call", nargs=2, help=argparse.SUPPRESS)
    import_quickstep()
    if first_call := parser.parse_args().first_call:
        model, x = load(first_call[0])
        started = time.perf_counter()
        seconds(compiled(model, first_call[1]), x)
        print(time.perf_counter() - started)
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(QUICKSTEP_CACHE=f"{folder}/quickstep", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
        print("| Model | One call | Over eager | Over `torch.compile` | First start | Restart |\n" + "|---" * 6 + "|")
        for name in MODELS:
            print(row(name), flush=True)


if __name__ == "__main__":
    main()
