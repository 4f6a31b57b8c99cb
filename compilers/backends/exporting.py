"""What the two Inductor backends share."""

import sys
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef

from ..devices import device_for
from ..ir.program import tensors_in
from ..ir.sizes import Symbols
from ..passes.decompositions import decompositions, fusible_dtype_views
from ..support.machine import torch_release
from .base import Job
from .numerics import replacements

#: The thread count that Inductor plans its C++ loops for. With `cpp.dynamic_threads` it doesn't set how many run.
#: `decide_parallel_depth` adds outer loops to the parallel one until their iterations equal this count, or reach twice
#: it. So a small count would split only the batch, which is often 1. Usual sizes never multiply to the prime 17, and
#: twice 17 is over 32, so Inductor goes on past loops of 16 or 32 iterations too.
_PLANNED_CPU_THREADS = 17


def export(job: Job) -> tuple[torch.export.ExportedProgram, Symbols]:
    """Export a job's program on fake tensors, and return it with its inputs' symbolic sizes.

    Those go on collecting what a compiler assumes about them.
    """
    program = job.program
    symbols: list[Symbols] = []
    known = decompositions(job.decompositions_file) if device_for(job.device).uses_decompositions else {}
    decomposed = {name: each for name, each in known.items() if name not in program.kept}

    class Root(torch.nn.Module):
        """The program as a module, which is what `torch.export` takes."""

        def forward(self, *inputs: torch.Tensor) -> Any:
            """Record the inputs' symbolic sizes, and run the program with its decompositions and replacements."""
            symbols.append(Symbols(inputs, program.first_weight))
            # Sizes that the trace found equal become one symbol, which keeps the compiler's index arithmetic simple.
            for tensor, shape in zip(inputs, program.shapes, strict=False):
                for size, expr in zip(tensor.shape, shape, strict=True):
                    if isinstance(expr, list) and expr[0] == "dim":
                        torch._check(size == inputs[expr[1]].shape[expr[2]])
            return program.run(inputs, decomposed | fusible_dtype_views(program) | replacements(program))

    auto = torch.export.Dim.AUTO
    dynamic = [{axis: auto for axis, size in enumerate(shape) if size is None} for _, shape in program.inputs]
    with FakeTensorMode():  # real tensors would take the GPU's memory
        example = tuple(program.example(job.example, job.device))
    exported = torch.export.export(Root(), example, dynamic_shapes=(tuple(dynamic),), strict=False)
    return exported, symbols[-1]


def settings_for(exported: torch.export.ExportedProgram) -> dict[str, Any]:
    """Return the Inductor settings that this one program needs: pointwise `cat`, if a CUDA result is concatenated.

    Inductor would return such a result as a view of the whole, which keeps all of it alive.
    """

    def storages(node: torch.fx.Node) -> set[StorageWeakRef]:
        values = tensors_in([source.meta.get("val") for source in node.all_input_nodes])
        return {StorageWeakRef(tensor.untyped_storage()) for tensor in values if tensor.is_cuda}

    results = storages(exported.graph.output_node())
    joins = exported.graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
    return {"force_pointwise_cat": True} if any(results & storages(join) for join in joins) else {}


def inductor_settings() -> dict[str, Any]:
    """Return the Inductor settings for every build.

    The dict is new each time, and nothing is applied.
    """
    # Before 2.11, torch's own launcher may read the stream as a C long. That has 32 bits on Windows, which is enough
    # only for the default stream, and so not for a capture.
    has_narrow_stream = sys.platform == "win32" and torch_release() < (2, 11)
    launcher = {"use_static_cuda_launcher": False} if has_narrow_stream else {}
    return {
        **launcher,
        "triton.descriptive_names": False,  # they become names of files, and Windows allows a path 260 characters
        "compile_threads": 1,  # a pool of processes takes longer to start than a block takes to build
        "cpp.dynamic_threads": True,  # otherwise this machine's core count is built in
        "cpp.threads": _PLANNED_CPU_THREADS,
        "cpp.min_chunk_size": 1,
        "cpp.vec_isa_ok": True,  # skips several trial compilations
        "size_asserts": False,  # the shape guards have checked the sizes, and prepacked weights have no strides
    }
