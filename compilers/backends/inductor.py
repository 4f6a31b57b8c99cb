"""Inductor with its Python wrapper. On a GPU this needs Triton, and no C++ compiler."""

import importlib
import importlib.util
import io
import json
import re
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..devices import device_for, toolchain
from ..ir.program import Program
from ..ir.sizes import ShapeGuards
from ..support.scratch import own_folder, readable_temporary_folder
from .base import Backend, Job, PackageFunction
from .exporting import export, inductor_settings, settings_for
from .numerics import depends_on_rounding, rounding_as_eager

# The members of a package.
_ARTIFACT = "artifact"
_SOURCE = "wrapper.py"
_SIZES = "sizes.json"
_CONSTANTS = "constants.pt"

_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\(.*?^'''\)", re.MULTILINE | re.DOTALL)
# An artifact is made of Inductor's cache entries, so these must be on whatever the environment says.
_CACHED = {"fx_graph_cache": True, "force_disable_caches": False}


class Inductor(Backend):
    """The backend whose package is a zip of Inductor's artifact, Python wrapper, C++ kernels and constants."""

    name = "inductor"
    suffix = ".zip"

    def ruled_out(self, device: torch.device) -> str | None:
        """Say why Inductor can't compile kernels for this device, or return None."""
        return device_for(device).kernel_compiler_obstacle()

    def missing(self, device: torch.device) -> str | None:
        """Say what is lacking of the kernel compiler and Python's headers, or return None."""
        lacks = filter(None, [device_for(device).missing_kernel_compiler(), toolchain.missing_python_headers()])
        return self.ruled_out(device) or ". Also, ".join(lacks) or None

    def flavour(self, device: torch.device) -> str:
        """Return the device's name, and whether Triton's launcher replaces torch's."""
        is_relaunched = device.type == "cuda" and "use_static_cuda_launcher" in inductor_settings()
        launcher = " with Triton's launcher" if is_relaunched else ""
        return str(device) + launcher  # the wrapper names its GPU

    def revision(self, program: Program, device: torch.device) -> int:
        """Return 1 for a program that `numerics.py` affects, and otherwise 0."""
        return int(depends_on_rounding(program))

    def build(self, job: Job) -> tuple[bytes, ShapeGuards]:
        """Export the program, compile it with `standalone_compile`, and zip all that loading needs.

        This leaves a file in the working directory, so it belongs in a worker.
        """
        inductor = importlib.import_module("torch._inductor")
        exported, symbols = export(job)
        graph = exported.graph_module
        # Export turns the program's constants into leading inputs.
        lifted = [exported.constants[name] for name in exported.graph_signature.lifted_tensor_constants]
        sizes = [(index - len(lifted), axis) for index, axis in _pass_sizes(graph)]
        inputs = [node.meta["val"] for node in graph.graph.nodes if node.op == "placeholder"]
        settings = inductor_settings() | settings_for(exported) | _CACHED
        # Without this the artifact lacks each kernel that has yet to be tuned, and loading it compiles them, loudly.
        if hasattr(inductor.config, "keep_static_cubin_raw"):
            settings["keep_static_cubin_raw"] = True
        with rounding_as_eager(job.program), inductor.config.patch(settings | job.options):
            with torch._guards.tracing(torch._guards.TracingContext(inputs[-1].fake_mode)):
                artifact = inductor.standalone_compile(graph, inputs, dynamic_shapes="from_tracing_context")
            artifact.save(path=_ARTIFACT, format="binary")
        wrapper = importlib.import_module("torch._inductor.codecache").PyCodeCache.modules[-1]
        package = io.BytesIO()
        with zipfile.ZipFile(package, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(_ARTIFACT)
            archive.writestr(_SIZES, json.dumps(sizes))
            source = Path(wrapper.__file__).read_text(encoding="utf-8")
            archive.writestr(_SOURCE, source)
            for name in _CPP_KERNEL.findall(source):
                library = Path(getattr(wrapper, name).__self__.__file__)
                archive.write(library, f"kernels/{name}{library.suffix}")
            with archive.open(_CONSTANTS, "w") as constants:
                folded = {name: value for name, value in vars(wrapper).items() if isinstance(value, torch.Tensor)}
                torch.save((lifted, folded), constants)
        return package.getvalue(), symbols.shape_guards()

    def load(self, file: Path, device: torch.device) -> PackageFunction:
        """Unpack and load a package. The returned function adds the sizes and constants that the wrapper takes.

        Each call unpacks another copy into this process's temporary folder, and runs the package's Python code.
        """
        folder = Path(tempfile.mkdtemp(dir=own_folder()))
        with zipfile.ZipFile(file) as archive:
            archive.extractall(folder)
        sizes = json.loads((folder / _SIZES).read_bytes())
        lifted, folded = torch.load(folder / _CONSTANTS, weights_only=True)
        call = _load_artifact(folder) if device_for(device).is_gpu else _load_with_libraries(folder, folded)
        return lambda inputs: call([*[inputs[index].shape[axis] for index, axis in sizes], *lifted, *inputs])


def _load_artifact(folder: Path) -> Callable[[list[Any]], Any]:
    """Load an unpacked GPU package, and return a function of its list of arguments.

    Inductor's own format carries Triton's compiled kernels.
    """
    inductor = importlib.import_module("torch._inductor")
    with inductor.config.patch(inductor_settings() | _CACHED), readable_temporary_folder():
        artifact = inductor.CompiledArtifact.load(path=str(folder / _ARTIFACT), format="binary")
    return lambda arguments: artifact(*arguments)


def _load_with_libraries(folder: Path, constants: dict[str, torch.Tensor]) -> Any:
    """Import an unpacked CPU package's wrapper, and return its `call`.

    Of C++ kernels, Inductor's own format carries only the source, so the wrapper is given the finished libraries. Its
    file is rewritten without that source.
    """
    source = folder / _SOURCE
    source.write_text(_CPP_KERNEL.sub("", source.read_text(encoding="utf-8")), encoding="utf-8")
    spec: Any = importlib.util.spec_from_file_location(f"quickstep_wrapper_{folder.name}", source)
    wrapper = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(wrapper)
    vars(wrapper).update(constants)
    bindings = importlib.import_module("torch._inductor.codecache").CppPythonBindingsCodeCache
    for library in folder.glob("kernels/*"):
        setattr(wrapper, library.stem, bindings._load_library_inner(str(library), folder.name + library.stem).kernel)
    return wrapper.call


def _pass_sizes(graph: torch.fx.GraphModule) -> list[tuple[int, int]]:
    """Make each symbolic size a leading input of the graph, and return the input and axis that each comes from.

    Dynamo does the same. The wrapper defines no other sizes reliably.
    """
    tensors = list(graph.graph.find_nodes(op="placeholder"))
    places = {}
    for index, node in enumerate(tensors):
        for axis, size in enumerate(node.meta["val"].shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.expr not in places:
                places[size.node.expr] = (index, axis)
                with graph.graph.inserting_before(tensors[0]):
                    graph.graph.placeholder(f"size_{index}_{axis}").meta["val"] = size
    graph.recompile()
    return list(places.values())
