"""Sample with and without the node on a real ComfyUI server, and print the gain and the distance."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

import soft_gpu
from harness import seeded
from harness.host import work_folder
from harness.server import Server, WorkflowError, distance
from harness.workflows import Node, load_unet, quickstep, sample


def checkpoint_file(text: str) -> Path:
    path = Path(text.strip().strip('"')).expanduser().absolute()
    if not path.is_file():
        raise argparse.ArgumentTypeError(f"there is no file at {path}")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=checkpoint_file, help="a checkpoint with its text encoder")
    parser.add_argument(
        "--size", type=int, default=64 if soft_gpu.COMPUTES else 256, help="the picture's width and height"
    )
    parser.add_argument("--steps", type=int, default=4 if soft_gpu.COMPUTES else 8)
    options = parser.parse_args()

    checkpoint = Node("CheckpointLoaderSimple", ckpt_name=options.checkpoint.name) if options.checkpoint else None
    model = checkpoint or load_unet(seeded.unet_file("sd15-tiny" if soft_gpu.COMPUTES else "sd15-small"))
    prompts = checkpoint and tuple(Node("CLIPTextEncode", clip=checkpoint[1], text=t) for t in ("a lighthouse", ""))
    models = {"checkpoints": options.checkpoint.parent} if options.checkpoint else {}
    flags = [] if torch.cuda.is_available() else ["--cpu"]
    size = (options.size, options.size)
    cache = Path(os.environ["QUICKSTEP_CACHE"]) if soft_gpu.IS_PRESENT else work_folder() / "cache"

    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), cache, flags, models=models) as server,
    ):
        results = []
        for name, source in (("Without the node", model), ("With the node", quickstep(model))):
            print(f"{name}: warming up{'' if source is model else ', which builds the blocks once'}...", flush=True)
            server.latent(sample(source, size, steps=options.steps + 1 if options.steps == 1 else 1, prompts=prompts))
            latent = server.latent(sample(source, size, steps=options.steps, prompts=prompts))
            if not soft_gpu.IS_PRESENT:
                print(f"{name}: {server.last_seconds:.1f} s for {options.steps} steps")
            results.append((server.last_seconds, latent))
        status = server.status()

    (before, expected), (after, actual) = results
    if soft_gpu.IS_NULL:
        print("The null GPU computes nothing, so there is no time or picture to compare.")
    else:
        gain = "The soft GPU shows no speed" if soft_gpu.COMPUTES else f"Gain: {before / after:.2f}x"
        print(f"{gain}. Distance from plain ComfyUI (relative L2): {distance(actual, expected):.1e}.")
    print(f"Block calls: {status['compiled_calls']} compiled, {status['eager_calls']} eager.")
    if torch.cuda.is_available():
        print(f"CUDA graphs: {status['captures']} captured, {status['replays']} replays.")
    for reason in dict.fromkeys(fallback["reason"] for fallback in status["fallbacks"]):
        print(f"Not compiled, because {reason}.")


if __name__ == "__main__":
    try:
        main()
    except WorkflowError as error:
        raise SystemExit(f"ComfyUI could not run the workflow: {error}") from None
