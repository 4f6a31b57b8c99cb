"""Time sampling through real ComfyUI servers, one for each contender, taking turns."""

import argparse
import contextlib
import functools
import os
import platform
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from harness import seeded
from harness.host import import_quickstep
from harness.server import Server, distance
from harness.workflows import Node, load_unet, quickstep, sample, seeded_prompt

import_quickstep()

from quickstep.compilers.support.turns import speedup, take_turns

ON_GPU = torch.cuda.is_available()
BEST_FLAGS = ["--use-pytorch-cross-attention", "--force-channels-last"]


@dataclass
class Contender:
    title: str
    flags: list[str]
    patch: Callable[[Node], Node] = lambda model: model
    compiles: bool = False
    #: Seconds for one step: with an empty cache, then twice after a restart.
    first_runs: list[float] = field(default_factory=list)
    seconds: dict[int, list[float]] = field(default_factory=dict)
    peak_bytes: dict[int, int] = field(default_factory=dict)
    latents: dict[int, torch.Tensor] = field(default_factory=dict)


CONTENDERS = {
    "default": Contender("ComfyUI, default", []),
    "best": Contender("ComfyUI, best flags", BEST_FLAGS),
    "compile": Contender(
        "TorchCompileModel", BEST_FLAGS, lambda model: Node("TorchCompileModel", model=model, backend="inductor"), True
    ),
    "quickstep": Contender("Quickstep", [], quickstep, True),
}


@contextlib.contextmanager
def peak_memory(server: Server, peaks: dict[int, int], size: int) -> Iterator[None]:
    process, done = psutil.Process(server.process.pid), threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            used = process.memory_info().rss
            if ON_GPU:
                used = server.get("/system_stats")["devices"][0]["torch_vram_total"]
            peaks[size] = max(peaks.get(size, 0), used)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


class Benchmark:
    def __init__(self, model: str, folder: Path) -> None:
        self.model, self.width = load_unet(seeded.unet_file(model)), seeded.UNETS[model]["context_dim"]
        self.folder = folder

    @contextlib.contextmanager
    def server(self, name: str) -> Iterator[Server]:
        folder = self.folder / name
        flags = CONTENDERS[name].flags + ([] if ON_GPU else ["--cpu"])
        with Server(folder, folder / "cache", flags, {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}) as server:
            server.run(Node("LoadNow", model=self.model))
            yield server

    def run(self, name: str, server: Server, size: int, steps: int) -> torch.Tensor:
        prompts = (seeded_prompt(1, width=self.width), seeded_prompt(2, width=self.width))
        latent = server.latent(sample(CONTENDERS[name].patch(self.model), (size, size), steps=steps, prompts=prompts))
        print(f"  {name}: {size} px, {steps} steps, {server.last_seconds:.1f} s", flush=True)
        if name == "quickstep" and (status := server.status())["eager_calls"]:
            print(f"  Some blocks ran eagerly: {status['fallbacks']}")
        return latent

    def first_runs(self, name: str, server: Server, size: int, count: int) -> None:
        for _ in range(count):
            self.run(name, server, size, 1)
            CONTENDERS[name].first_runs.append(server.last_seconds)

    def measure(self, servers: dict[str, Server], size: int, steps: int, rounds: int) -> None:
        def step_seconds(name: str) -> float:
            with peak_memory(servers[name], CONTENDERS[name].peak_bytes, size):
                CONTENDERS[name].latents[size] = self.run(name, servers[name], size, steps)
            return servers[name].last_seconds / steps

        for name, seconds in take_turns(
            {name: functools.partial(step_seconds, name) for name in servers}, rounds
        ).items():
            CONTENDERS[name].seconds[size] = seconds


def print_tables(contenders: list[Contender], cases: list[tuple[int, int]]) -> None:
    hardware = (
        torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    )
    print(f"\n{hardware}, {platform.system()}, torch {torch.__version__}\n")
    print(
        "| Size | Contender | Seconds a step | Quickstep's gain | Peak memory | Distance from eager |\n"
        + "|---" * 6
        + "|"
    )
    for size, steps in cases:
        ran = [contender for contender in contenders if size in contender.seconds]
        for contender in ran:
            times = contender.seconds[size]
            gain = speedup(CONTENDERS["quickstep"].seconds[size], times)
            print(
                f"| {size}², {steps} steps | {contender.title} | {statistics.median(times):.3g} | {gain:.2f}× "
                f"| {contender.peak_bytes.get(size, 0) / 1e9:.1f} GB "
                f"| {distance(contender.latents[size], ran[0].latents[size]):.0e} |"
            )
    print(
        f"\n| One step at {cases[0][0]}² | First run ever | After a restart | The run after that |\n" + "|---" * 4 + "|"
    )
    for contender in contenders:
        times = contender.first_runs if contender.compiles else contender.first_runs[:1] + contender.first_runs
        print(f"| {contender.title} | " + " | ".join(f"{seconds:.1f} s" for seconds in times) + " |")


def case(text: str) -> tuple[int, int]:
    size, _, steps = text.partition(":")
    return int(size), int(steps or 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=seeded.UNETS, default="sd15")
    parser.add_argument("--cases", type=case, nargs="+", default=[(256, 20), (512, 2)], metavar="SIZE:STEPS")
    parser.add_argument("--rounds", type=int, default=2)
    rivals = [name for name in CONTENDERS if name != "quickstep"]
    parser.add_argument("--against", nargs="+", choices=rivals, default=rivals)
    options = parser.parse_args()
    names = [name for name in CONTENDERS if name in (*options.against, "quickstep")]
    first_size = options.cases[0][0]

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        benchmark = Benchmark(options.model, Path(folder))
        for name in names:
            if CONTENDERS[name].compiles:
                with benchmark.server(name) as server:
                    benchmark.first_runs(name, server, first_size, 1)
        servers = {}
        for name in names:
            servers[name] = running.enter_context(benchmark.server(name))
            benchmark.first_runs(name, servers[name], first_size, 2)
        restarted = servers["quickstep"].status()
        for size, steps in options.cases:
            if size != first_size:
                if "compile" in servers:  # it would compile the whole model again
                    servers.pop("compile").stop()
                benchmark.run("quickstep", servers["quickstep"], size, 1)
            benchmark.measure(servers, size, steps, options.rounds)
    print_tables([CONTENDERS[name] for name in names], options.cases)
    print(f"\nAfter the restart: {restarted['builds']} builds, {restarted['seconds']['prepack']:.1f} s of prepacking.")


if __name__ == "__main__":
    main()
