"""TorchScript, which needs no tools. It gets stable-fast's passes where that imports, and else on a GPU our fusion.

The script is written from the program. `torch.jit.trace` would bake in sizes, and sends ComfyUI down other branches.
"""

import functools
import importlib
import json
import math
import typing
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ..ir.program import VIEW_AS_DTYPE, Operation, Program, operator
from ..ir.rounding import has_step_function
from ..ir.sizes import ShapeGuards, spell
from ..passes.pointwise import with_pointwise_fused
from ..support.errors import summary
from ..support.reporter import log
from .base import Backend, Job, PackageFunction
from .nvrtc import fault_on

_NAMES = {"torch": torch, "math": math, "Tensor": Tensor, **vars(typing)}
#: Starts a script that gets stable-fast's passes when it is loaded.
_WITH_PASSES = "# stable-fast\n"
#: The flavour in which NVRTC fuses pointwise operators.
_FUSED = "fused"
#: Ends a script whose outputs keep their layout.
_LAID_OUT = "# channels-last\n"


class TorchScript(Backend):
    """The backend whose package is a script's source. It builds in the server, and accepts any size."""

    name = "torchscript"
    suffix = ".txt"
    uses_worker = has_fixed_kernels = False
    without_buffer_reuse = MappingProxyType({})

    def flavour(self, device: torch.device) -> str:
        """Return what fuses operators here: "stable-fast", "fused" for NVRTC, or "" for nothing.

        Without stable-fast, the first call for a GPU compiles and runs a test kernel.
        """
        if _stable_fast():
            return "stable-fast"
        if device.type == "cuda" and not fault_on(device):
            return _FUSED
        return ""

    def build(self, job: Job) -> tuple[bytes, ShapeGuards]:
        """Write the program as a script, with its pointwise operators fused where that is allowed."""
        program = with_pointwise_fused(job.program) if self._fuses(job.program, job.device) else job.program
        header = _WITH_PASSES if _stable_fast() else ""
        return (header + _source(program)).encode(), ShapeGuards([], [])

    def revision(self, program: Program, device: torch.device) -> int:
        """Count one for a step function where NVRTC would fuse, and one for a view as another dtype."""
        reinterprets = any(step.op == VIEW_AS_DTYPE for step in program.steps)
        must_not_fuse = self.flavour(device) == _FUSED and has_step_function(program)
        return int(must_not_fuse) + int(reinterprets)

    def _fuses(self, program: Program, device: torch.device) -> bool:
        """Say whether the program's pointwise operators are fused with NVRTC.

        NVRTC joins a multiply and an add into one rounding, which a step function would turn into a whole step.
        """
        return self.flavour(device) == _FUSED and not has_step_function(program)

    def load(self, file: Path, device: torch.device) -> PackageFunction:
        """Define the script, with stable-fast's passes if it asks for them. Set `caveat` if they or NVRTC fail.

        The function returns contiguous tensors, unless the program keeps its layout.
        """
        source = file.read_text(encoding="utf-8")
        function = _define(source)
        if device.type == "cuda" and not self.flavour(device):
            self.caveat = f"torchscript runs its operators one by one, because NVRTC failed ({fault_on(device)})."
        try:
            if source.startswith(_WITH_PASSES):
                _apply_passes(function, device)
        except RuntimeError as error:
            self.caveat = f"Some blocks run without stable-fast, whose passes failed ({summary(error)})."
            function = _define(source)

        keeps_layout = source.endswith(_LAID_OUT)

        def run(inputs: list[Tensor]) -> Sequence[Tensor]:
            # The optimising executor compiles again for each size, after the comparison and even in a capture.
            with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                return [each if keeps_layout else each.contiguous() for each in function(*inputs)]

        return run


def _define(source: str) -> Any:
    """Compile a script's source, and return its function `block`."""
    unit: Any = torch._C.CompilationUnit()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        unit.define(source, _NAMES.get)
    return unit.find_function("block")


@functools.cache
def _stable_fast() -> Any:
    """Return stable-fast's compiler module, or None if it does not import.

    It is tried once. A warning is logged if it is installed but broken.
    """
    try:
        return importlib.import_module("sfast.compilers.diffusion_pipeline_compiler")
    except Exception as error:  # its native half fails in many ways beside another torch
        if getattr(error, "name", None) != "sfast":
            log.warning("Quickstep goes without stable-fast, which does not import (%s).", summary(error))
        return None


def _apply_passes(function: Any, device: torch.device) -> None:
    """Apply stable-fast's graph passes to a script function, in place."""
    compiler = _stable_fast()
    for node in function.graph.findAllNodes("aten::contiguous"):  # its pattern rewriter fails on two in a row
        producer = node.inputsAt(0).node()
        if producer.kind() == "aten::contiguous":
            node.replaceInput(0, producer.inputsAt(0))
    is_fusing = device.type == "cuda" and compiler.CompilationConfig.Default.enable_cnn_optimization
    if is_fusing:
        compiler.passes.jit_pass_lower_conv(function.graph)  # its patterns match the form that a trace has
    # The two passes that are off accumulate in fp16, which changes the image.
    off = {"enable_fused_linear_geglu": False, "prefer_lowp_gemm": False}
    layout = torch.channels_last if is_fusing else None
    compiler._modify_model(function, enable_cnn_optimization=is_fusing, memory_format=layout, **off)


def _source(program: Program) -> str:
    """Return the program as the source of a script function `block`, with `v3` for tensor 3.

    It clones the inputs in `cloned_inputs`, and returns the clones after the outputs.
    """
    parameters = ", ".join(f"v{index}: Tensor" for index in range(len(program.inputs)))
    lines = [f"v{index} = v{index}.clone()" for index in program.cloned_inputs]
    # The tensor that orders the call-outs is never read, so it need not be filled.
    turns = [step.args[0]["value"] for step in program.steps if step.op.startswith("quickstep.call_out")]
    for step in program.steps:
        is_turn = step.op == "aten.new_zeros.default" and step.results[0] in turns
        lines.append(_statement(step._replace(op="aten.new_empty.default") if is_turn else step))
    returned = [f"v{index}" for index in program.outputs + program.cloned_inputs]
    lines.append(f"return [{', '.join(returned)}]")
    source = "\n    ".join([f"def block({parameters}) -> List[Tensor]:", *lines]) + "\n"
    if program.keeps_layout:
        source += _LAID_OUT
    return source


def _statement(step: Operation) -> str:
    """Return the line of script for one operation."""
    name, args, kwargs, results = step
    targets = ", ".join(f"v{number}" for number in results)
    if name == "constant":
        data, dtype, device = map(_text, (args[0], kwargs["dtype"], kwargs["device"]))
        return f"{targets} = torch.tensor({data}, dtype={dtype}, device={device})"
    if name == VIEW_AS_DTYPE:  # a script lacks this overload, and would take the dtype's number for a size
        return f"{targets} = torch.ops.prims.view_of_dtype({', '.join(map(_text, [*args, *kwargs.values()]))})"
    schema = operator(name)._schema
    types = {parameter.name: parameter.type for parameter in schema.arguments}
    words = [_typed(value, kind) for value, kind in zip(args, types.values(), strict=False)]
    if args and type(args[0]) in (int, float) and isinstance(schema.arguments[0].type, torch.TensorType):
        words[0] = f"torch.tensor({words[0]})"  # as in `7 // x`. A script converts only later operands by itself.
    words += [f"{key}={_typed(value, types[key])}" for key, value in kwargs.items()]
    call = f"torch.ops.{name.rpartition('.')[0]}({', '.join(words)})"
    if not results:
        return call
    if isinstance(schema.returns[0].type, torch.ListType):
        targets += ","  # unpacks a list of one too
    return f"{targets} = {call}"


def _typed(value: Any, kind: Any) -> str:
    """Return the script's text for an argument of the schema type `kind`, annotated where that is needed.

    An empty list, or one that holds None, doesn't show its type.
    """
    if not isinstance(value, list) or (value and "Optional" not in kind.annotation_str.removeprefix("Optional")):
        return _text(value)
    kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
    return f"torch.jit.annotate({kind.annotation_str}, {_text(value)})"


def _text(value: Any) -> str:
    """Return the script's text for an argument of an operation. Any device but the CPU becomes the first input's."""
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if not isinstance(value, dict):
        return json.dumps(value) if isinstance(value, str) else repr(value)
    ((kind, content),) = value.items()
    if kind == "size":
        return spell(content, "v{}.size({})")
    if kind == "device":
        return 'torch.device("cpu")' if content == "cpu" else "v0.device"
    return f"v{content}" if kind == "value" else f"torch.{content}"
