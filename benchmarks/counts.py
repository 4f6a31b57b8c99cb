"""Count one steady step's launches, copies and memory on the null GPU. Counts say nothing of speed."""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness.host import comfyui_path, import_comfyui, import_quickstep

import_comfyui("--cpu")  # only to write the checkpoints
import_quickstep()

import traffic

from harness.cases import CASES, HAS_INT8, Case
from harness.counts import Count, CountedServer, ours, plain
from harness.server import WorkflowError
from harness.workflows import Node

BACKENDS = ["aoti", "inductor", "torchscript"]
CONTENDERS = ["ComfyUI", "TorchCompileModel", *BACKENDS]
COLUMNS = [
    "Case",
    "Contender",
    "Launches",
    "From the host",
    "Launches, graphs off",
    "Copied, MiB",
    "First peak, GiB",
    "Later peak, GiB",
    "Modelled step",
    "Attention",
]
TRAFFIC_COLUMNS = ["Case", "Block", "Fused kernels", "They move, MiB", "The least, MiB", "Ratio"]


def heading(columns: list[str]) -> str:
    return f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|"


def torch_compile(model: Node) -> Node:
    return Node("TorchCompileModel", model=model, backend="inductor")


def cells(first: Count, later: Count, without_graphs: Count | None, eager: Count) -> list[str]:
    def peak(*counts: Count | None) -> str:
        most = max(count.peak_memory for count in counts if count)
        return f"{most / 2**30:.2f} ({most / eager.peak_memory:.2f}×)"

    step, is_offloaded = later.step, eager.step.bytes_to_device > 2**28
    return [
        f"{step.launches:,.0f}",
        f"{step.host_launches:,.0f}",
        f"{without_graphs.step.launches:,.0f}" if without_graphs else "",
        f"{step.bytes_copied / 2**20:,.0f}",
        peak(first),
        peak(later, without_graphs),
        f"{step.seconds / eager.step.seconds:.2f}×" if is_offloaded else "",
        ", ".join(later.attention),
    ]


def rows(server: CountedServer, case: Case, contenders: list[str]) -> Iterator[list[str]]:
    server.count(plain)
    eager = server.count(plain)
    for name in contenders:
        if name == "TorchCompileModel" and case.family is None:
            continue
        server.unload()
        patch = {"ComfyUI": plain, "TorchCompileModel": torch_compile}.get(name) or ours(name)
        try:
            runs = [server.count(patch), server.count(patch)]
            runs.append(server.count(ours(name, cuda_graph=False)) if name in BACKENDS else None)
        except WorkflowError as error:
            yield [name, f"Failed: {str(error).splitlines()[0][:60]}"]
            continue
        yield [name, *cells(*runs, eager)]
        if calls := sum(run.moved["eager_calls"] for run in runs if run):
            yield [name, f"{calls} block calls were not compiled: {server.status()['fallbacks'][-1:]}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help="; ".join(CASES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--differ", action="store_true", help="make each comparison doubt its result")
    options = parser.parse_args()
    print(f"{comfyui_path().name}, on the null GPU", heading(COLUMNS), sep="\n", flush=True)
    cache, notes, blocks = Path(os.environ["QUICKSTEP_CACHE"]), {}, []
    for title in options.cases:
        if (case := CASES[title]).weights == "int8" and not HAS_INT8:
            continue
        started = time.time()
        with (
            tempfile.TemporaryDirectory() as folder,
            CountedServer(Path(folder), cache, case, options.differ) as server,
        ):
            for index, row in enumerate(rows(server, case, options.contenders)):
                print(f"| {'' if index else title} | {' | '.join(row)} |", flush=True)
            notes[title] = server.status()["notes"]
        blocks += [f"| {title} | {' | '.join(row)} |" for row in sorted(traffic.rows(cache, started))]
    print(heading(TRAFFIC_COLUMNS), *blocks, sep="\n")
    print(*[f"\n{title}: {note}" for title in notes for note in notes[title]], sep="")


if __name__ == "__main__":
    main()
