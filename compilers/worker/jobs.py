"""What the worker can be asked to do. Requests and replies are JSON."""

import importlib
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..backends import BACKENDS, headers
from ..backends.base import Job
from ..blocks import callouts  # noqa: F401  (they register operators)
from ..devices import device_for
from ..hub.spaces.foreign import trial
from ..ir.program import Operation, Program
from ..passes import cpu  # noqa: F401  (they register operators)

_TWICE = Operation("aten.mul.Tensor", [{"value": 0}, 2], {}, [1])
_DOUBLE = Program([("float32", [None])], 1, [_TWICE], outputs=[1], written=[], imports=[], shapes=[])


def build(backend: str, program: Any, device: str, **details: Any) -> dict[str, Any]:
    for module in program["imports"]:
        importlib.import_module(module)
    content, shape_guards = BACKENDS[backend].build(Job(Program(**program), device=torch.device(device), **details))
    Path("package").write_bytes(content)
    return {"file": "package", "shape_guards": vars(shape_guards)}


def probe(backend: str, device: str) -> dict[str, Any]:
    """Build, load and run the smallest program, here where a crash harms nobody."""
    file = Path(f"probe{BACKENDS[backend].suffix}").absolute()
    file.write_bytes(BACKENDS[backend].build(Job(_DOUBLE, [[64]], torch.device(device)))[0])
    x = torch.arange(100.0, device=device)
    if not torch.equal(BACKENDS[backend].load(file, x.device)([x])[0], x * 2):
        raise RuntimeError("the test program gave a wrong result")
    return {}


def script(file: str, **details: Any) -> dict[str, Any]:
    """Run the `main` of one of our files that import the host, and that may crash."""
    return runpy.run_path(file)["main"](**details)  # type: ignore[no-any-return]


def perform(task: str, device: str, **details: Any) -> dict[str, Any]:
    headers.share(Path.cwd().parent)
    tasks: dict[str, Callable[..., dict[str, Any]]] = {"build": build, "probe": probe, "trial": trial, "script": script}
    with device_for(torch.device(device)).worker_job(), torch.no_grad():
        return tasks[task](device=device, **details)
