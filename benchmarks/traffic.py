"""The bytes that a block's fused kernels read and write, by Inductor's own count, beside the least that they could.

The least is what remains if all between two library calls is one kernel: each tensor that comes from outside the fused
kernels is read once, and each that leaves them is written once.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._inductor.scheduler import ExternKernelSchedulerNode, NopKernelSchedulerNode
from torch._inductor.virtualized import V

from quickstep.compilers.backends import BACKENDS
from quickstep.compilers.backends.base import Job
from quickstep.compilers.cache.manifest import Manifest
from quickstep.compilers.cache.store import Store
from quickstep.compilers.devices import device_for
from quickstep.compilers.tracing.trace import Trace
from quickstep.nodes.comfy.kitchen import decompositions
from quickstep.nodes.comfy.kitchen.folding import with_activations_folded

CARD = torch.device("cuda", 0)


class _Counted(BaseException):
    """Ends a build once its kernels are known."""


def _count(nodes: list[Any]) -> None:
    fused = [node for node in nodes if not isinstance(node, ExternKernelSchedulerNode | NopKernelSchedulerNode)]
    wanted = {read.name for node in nodes if node not in fused for read in node.read_writes.reads}
    wanted |= set(V.graph.get_output_names())
    made = {name for node in fused for name in node.get_buffer_names()}
    moved, needed = 0, {}
    for node in fused:
        for name, size in node.get_read_write_buffer_accesses(True, True).items():
            moved += size
            # A part of a joined tensor has a name of its own, and leaves within the whole.
            if name not in made or name in wanted or V.graph.scheduler.name_to_buf[name].get_aliases():
                needed[name] = max(size, needed.get(name, 0))
    raise _Counted(len(fused), moved, sum(needed.values()))


def rows(cache: Path, since: float) -> Iterator[list[str]]:
    """Describe each `inductor` package that has been built or loaded since then, at the sizes that it was traced at."""
    store = Store(cache)
    traces = [trace for key in store.keys("traces") for trace in store.documents("traces", key, Trace.read)]
    by_program = {BACKENDS["inductor"].package_names(trace.program.in_place, CARD)[-1]: trace for trace in traces}
    for key in store.keys("packages"):
        for manifest in store.documents("packages", key, Manifest.read):
            if (
                manifest.backend != "inductor"
                or (store.root / "packages" / key / manifest.file).stat().st_mtime < since
            ):
                continue
            trace = by_program[manifest.program]
            keeps_layout = any(recipe.input < trace.program.first_weight for recipe in manifest.recipes)
            program, _ = (
                device_for(CARD).device_pass(with_activations_folded(trace.program.in_place), keeps_layout).rewrite()
            )
            example = [*trace.example, *[shape for _, shape in trace.program.inputs[len(trace.example) :]]]
            try:
                BACKENDS["inductor"].build(
                    Job(program, example, CARD, {"_post_fusion_custom_pass": _count}, decompositions.__file__)
                )
            except _Counted as counted:
                kernels, moved, least = counted.args
                sizes = [f"{moved / 2**20:,.0f}", f"{least / 2**20:,.0f}", f"{moved / max(1, least):.2f}×"]
                yield [f"{manifest.block} {'×'.join(map(str, example[0]))}", str(kernels), *sizes]
