"""Time a server's first job on an empty cache, with the switch on and off, with a compiler and without."""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

from harness import seeded
from harness.host import import_quickstep
from harness.server import Server
from harness.workflows import load_unet, sample, seeded_prompt

import_quickstep()

from quickstep.compilers.support.turns import speedup, take_turns

FLAGS = [] if torch.cuda.is_available() else ["--cpu"]
SETUPS = {
    "Switch off": {"QUICKSTEP_EVERYWHERE": "0"},
    "Switch on": {"QUICKSTEP_EVERYWHERE": "1"},
    "Switch on, no compiler": {"QUICKSTEP_EVERYWHERE": "1", "CXX": "no-such-compiler"},
}


def measure(variables: dict[str, str], options: argparse.Namespace, goes_on: bool = False) -> tuple[float, str]:
    """Return the seconds of a new server's first job. If it `goes_on`, also say how a later one ran."""
    model, width = load_unet(seeded.unet_file(options.model)), seeded.UNETS[options.model]["context_dim"]

    def job() -> float:
        prompts = (seeded_prompt(1, width=width), seeded_prompt(2, width=width))
        server.latent(sample(model, (options.size, options.size), steps=options.steps, prompts=prompts))
        return server.last_seconds

    with tempfile.TemporaryDirectory() as name:
        env = variables | {"QUICKSTEP_CONFIG": str(Path(name, "config"))}
        with Server(Path(name, "server"), Path(name, "cache"), FLAGS, env) as server:
            seconds = job()
            if not goes_on:
                return seconds, ""
            server.wait_until_prepared()
            job()
            runs = server.runs()
    return seconds, ", ".join(f"{run['share']:.0%} compiled, on {' and '.join(run['backends'])}" for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sd15-tiny", choices=seeded.UNETS)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    times = take_turns(
        {title: lambda each=each: measure(each, options)[0] for title, each in SETUPS.items()}, options.rounds
    )
    later = {title: measure(variables, options, goes_on=True)[1] for title, variables in SETUPS.items()}
    print("| Server | First job, s | Range | Over off | The next job |\n|---|---|---|---|---|")
    for title, seconds in times.items():
        median, spread = statistics.median(seconds), f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(
            f"| {title} | {median:.2f} | {spread} | {1 / speedup(seconds, times['Switch off']):.2f}× | {later[title]} |"
        )


if __name__ == "__main__":
    main()
