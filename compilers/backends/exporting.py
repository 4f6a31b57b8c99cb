"""What the two Inductor backends share."""

from typing import Any

import torch

from ..sizes import Shapes
from ..tuning import Tuned


def export(tuned: Tuned, example: Shapes) -> torch.export.ExportedProgram:
    class Entry(torch.nn.Module):  # export would undo the notes that `tuned` takes on itself
        def forward(self, *inputs: torch.Tensor) -> Any:
            return tuned.forward(*inputs)

    auto = torch.export.Dim.AUTO
    dynamic = [{axis: auto for axis, size in enumerate(shape) if size is None} for _, shape in tuned.program.inputs]
    return torch.export.export(Entry(), tuple(tuned.example(example)), dynamic_shapes=(tuple(dynamic),), strict=False)


def inductor_settings() -> dict[str, Any]:
    return {
        "compile_threads": 1,  # a pool of processes takes longer to start than a block takes to build
        "cpp.dynamic_threads": True,  # otherwise this machine's core count is built in
        "cpp.vec_isa_ok": True,  # skips several trial compilations
        "size_asserts": False,  # the contract has checked the sizes, and prepacked weights have no strides
    }
