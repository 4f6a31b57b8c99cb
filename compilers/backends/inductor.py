"""Inductor with its Python wrapper. On a GPU this needs Triton, and no C++ compiler."""

import importlib
import io
import json
import tempfile
import zipfile
from pathlib import Path

import torch

from ..sizes import Contract
from ..store import write_whole
from . import toolchain
from .base import Backend, Job, Runner
from .exporting import export, inductor_settings

_ARTIFACT, _SOURCE, _SIZES = "artifact", "wrapper.py", "sizes.json"


class Inductor(Backend):
    name = "inductor"
    suffix = ".zip"
    loads_anywhere = False

    def missing(self, device: torch.device) -> str | None:
        tool = toolchain.missing_compiler() if device.type == "cpu" else toolchain.missing_triton()
        return tool or toolchain.missing_python_headers()

    def flavour(self, device: torch.device) -> str:
        return str(device)  # the wrapper names its card

    def build(self, job: Job) -> tuple[bytes, Contract]:
        inductor = importlib.import_module("torch._inductor")
        exported, symbols = export(job)
        graph = exported.graph_module
        sizes = _pass_sizes(graph)
        inputs = [node.meta["val"] for node in graph.graph.nodes if node.op == "placeholder"]
        with inductor.config.patch(inductor_settings() | _CACHED | job.options):
            with torch._guards.tracing(torch._guards.TracingContext(inputs[-1].fake_mode)):
                artifact = inductor.standalone_compile(graph, inputs, dynamic_shapes="from_tracing_context")
            artifact.save(path=_ARTIFACT, format="binary")
        package = io.BytesIO()
        with zipfile.ZipFile(package, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(_ARTIFACT)
            archive.writestr(_SIZES, json.dumps(sizes))
            # The artifact carries Triton's kernels, but only the source of a CPU's.
            wrapper = importlib.import_module("torch._inductor.codecache").PyCodeCache.modules[-1]
            archive.write(wrapper.__file__, _SOURCE)
            for library in _cpu_kernels(wrapper):
                archive.write(library, library.relative_to(_cache_folder()).as_posix())
        return package.getvalue(), symbols.contract()

    def load(self, file: Path, device: torch.device) -> Runner:
        inductor = importlib.import_module("torch._inductor")
        with zipfile.ZipFile(file) as archive, tempfile.TemporaryDirectory() as folder:
            sizes = json.loads(archive.read(_SIZES))
            for name in archive.namelist():
                if name not in (_ARTIFACT, _SOURCE, _SIZES) and not (library := _cache_folder() / name).exists():
                    write_whole(library, archive.read(name))
            with inductor.config.patch(inductor_settings() | _CACHED | {"cpp_cache_precompile_headers": False}):
                artifact = inductor.CompiledArtifact.load(path=archive.extract(_ARTIFACT, folder), format="binary")
        return lambda inputs: artifact(*[inputs[index].shape[axis] for index, axis in sizes], *inputs)


# An artifact is made of Inductor's cache entries, so these must be on whatever the environment says.
_CACHED = {"fx_graph_cache": True, "force_disable_caches": False}


def _pass_sizes(graph: torch.fx.GraphModule) -> list[tuple[int, int]]:
    """Make each symbolic size an input, as Dynamo does: the wrapper defines no others reliably. Return their places."""
    tensors, places = list(graph.graph.find_nodes(op="placeholder")), {}
    for index, node in enumerate(tensors):
        for axis, size in enumerate(node.meta["val"].shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.expr not in places:
                places[size.node.expr] = (index, axis)
                with graph.graph.inserting_before(tensors[0]):
                    graph.graph.placeholder(f"size_{index}_{axis}").meta["val"] = size
    graph.recompile()
    return list(places.values())


def _cache_folder() -> Path:
    return Path(importlib.import_module("torch._inductor.runtime.cache_dir_utils").cache_dir())


def _cpu_kernels(wrapper: object) -> list[Path]:
    modules = [getattr(value, "__self__", None) for name, value in vars(wrapper).items() if name.startswith("cpp_")]
    return list({Path(module.__file__) for module in modules if module is not None})
