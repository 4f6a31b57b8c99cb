"""Check Compare's ratio against one timed from outside, and that it names no winner where Quickstep does nothing."""

import argparse
import functools
import os
import tempfile
from pathlib import Path

from harness import seeded
from harness.host import import_quickstep
from harness.server import Server, saving
from harness.workflows import Node, load_unet, quickstep, sample, seeded_prompt

import_quickstep()

from quickstep.compilers.support.turns import speedup, take_turns, timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=seeded.UNETS, default="sd15")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model, width = load_unet(seeded.unet_file(options.model)), seeded.UNETS[options.model]["context_dim"]

    def workflow(source: Node) -> Node:
        prompts = (seeded_prompt(1, width=width), seeded_prompt(2, width=width))
        return saving(sample(source, (options.size, options.size), steps=options.steps, prompts=prompts))

    def show(title: str, server: Server) -> float:
        result = server.compare(workflow(model))["result"]
        plain, ours = result["contenders"]
        rounds = [" ".join(f"{seconds:.2f}" for seconds in each["all_seconds"]) for each in (plain, ours)]
        print(f"{title}: {ours['speedup']:.3f}× ({' against '.join(rounds)} s). Winner: {result['winner']}", flush=True)
        return float(ours["speedup"])

    with tempfile.TemporaryDirectory() as name:
        folder, env = Path(name), {"QUICKSTEP_CONFIG": str(Path(name, "config"))}
        with Server(folder / "a", Path(os.environ.get("QUICKSTEP_CACHE", folder / "cache")), env=env) as server:
            inside = show("Compare", server)
            sources = {"plain": model, "ours": quickstep(model)}
            jobs = {name: lambda source=source: server.run(workflow(source)) for name, source in sources.items()}
            times = take_turns({name: functools.partial(timed, job) for name, job in jobs.items()}, options.rounds)
            outside = speedup(times["ours"], times["plain"])
            print(
                f"Ordinary jobs, timed by their client: {outside:.3f}×. Compare is {inside / outside - 1:+.1%} from it."
            )
        with Server(folder / "b", folder / "empty", env=env | {"QUICKSTEP_BACKEND": "none"}) as server:
            show("Compare with nothing compiled", server)


if __name__ == "__main__":
    main()
