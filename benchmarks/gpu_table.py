"""Print one model's row of the GPU table. It samples in this process, and so needs little of ComfyUI.

tools/gpu.py starts one of these for each model, so that they build at the same time, and times them one by one.
"""

import argparse
import os
import statistics
import time

from harness.host import import_comfyui, import_quickstep

os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")  # as ComfyUI sets it

import torch

#: Picture size, prompt length, cfg, and precision.
CASES = {"SD1.5": (512, 77, 7.0, "float16"), "SDXL": (1024, 77, 7.0, "float16"), "Flux": (1024, 512, 1.0, "bfloat16")}
STEPS, ROUNDS = 20, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CASES)
    parser.add_argument("--backend", default="auto")
    name, backend = vars(parser.parse_args()).values()
    size, tokens, cfg, precision = CASES[name]
    on_gpu = torch.cuda.is_available()
    import_comfyui("--use-pytorch-cross-attention", "--force-channels-last", *([] if on_gpu else ["--cpu"]))
    import_quickstep()
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    from harness.families import FAMILIES, FULL_SIZE, NARROW_UNET, make_model, sample
    from harness.server import distance
    from quickstep.compilers.status import STATUS
    from quickstep.nodes import ApplyStableFastUnet

    if on_gpu:
        model = make_model(FULL_SIZE[name], dtype=getattr(torch, precision), on_device=True)
    else:  # a rehearsal
        model, size = make_model(FAMILIES[name] if name == "Flux" else NARROW_UNET), 64

    def ours(graphs: bool, background: bool = False) -> object:
        return ApplyStableFastUnet().apply(model, graphs, backend, build_in_background=background)[0]

    def run(patcher: object, steps: int) -> tuple[float, torch.Tensor]:
        started = time.perf_counter()
        latent = sample(patcher, (size // 8, size // 8), tokens=tokens, steps=steps, cfg=cfg).cpu()
        return (time.perf_counter() - started) / steps, latent

    run(ours(False, background=True), 1)  # the workers build while torch.compile does
    contenders = {"ours": ours(True), "best": model, "compile": model.clone(), "no graphs": ours(False)}
    set_torch_compile_wrapper(contenders["compile"], backend="inductor" if on_gpu else "eager")
    latents = {title: run(contenders[title], 3)[1] for title in reversed(contenders)}
    print("ready", flush=True)
    input()

    times = [[run(patcher, STEPS)[0] for patcher in contenders.values()] for _ in range(ROUNDS)]
    gains = " | ".join(f"{statistics.median(row[i] / row[0] for row in times):.2f}×" for i in (1, 2, 3))
    status, gap = STATUS.report(), distance(latents["ours"], latents["best"])
    with_background = status["eager_calls"]
    run(contenders["ours"], 1)
    eager = STATUS.report()["eager_calls"] - with_background
    print(f"| {name} {size}² | {statistics.median(row[0] for row in times):.4f} | {gains} | {gap:.0e} | {eager} |")
    for line in dict.fromkeys([*status["notes"], *[fallback["reason"] for fallback in status["fallbacks"]]]):
        print(f"  {line}")


if __name__ == "__main__":
    main()
