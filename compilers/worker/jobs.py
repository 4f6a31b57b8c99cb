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
#: The test program, which doubles a vector of any length.
_DOUBLE = Program([("float32", [None])], 1, [_TWICE], outputs=[1], written=[], imports=[], shapes=[])


def build(backend: str, program: Any, device: str, **details: Any) -> dict[str, Any]:
    """Build a program's package in the worker's folder, and return the file's name and the shape guards.

    `details` are the other fields of the `Job`. `program` is a `Program` as JSON data, whose `imports` are imported
    first. Each build overwrites the same file.
    """
    for module in program["imports"]:
        importlib.import_module(module)
    job = Job(Program(**program), device=torch.device(device), **details)
    content, shape_guards = BACKENDS[backend].build(job)
    Path("package").write_bytes(content)
    return {"file": "package", "shape_guards": vars(shape_guards)}


def probe(backend: str, device: str) -> dict[str, Any]:
    """Build, load and run the smallest program, here where a crash harms nobody. Raise if its result is wrong."""
    file = Path(f"probe{BACKENDS[backend].suffix}").absolute()
    content, _ = BACKENDS[backend].build(Job(_DOUBLE, [[64]], torch.device(device)))
    file.write_bytes(content)
    x = torch.arange(100.0, device=device)  # another size than it was built with
    double = BACKENDS[backend].load(file, x.device)
    if not torch.equal(double([x])[0], x * 2):
        raise RuntimeError("the test program gave a wrong result")
    return {}


def script(file: str, **details: Any) -> dict[str, Any]:
    """Run the `main` of one of our files that import the host, and that may crash.

    `main` gets `details` as keywords, and its result is the reply.
    """
    return runpy.run_path(file)["main"](**details)  # type: ignore[no-any-return]


def perform(task: str, device: str, **details: Any) -> dict[str, Any]:
    """Run the named task without gradients, and return its reply.

    `task` is "build", "probe", "trial" or "script", and gets `device` and `details` as keywords.
    """
    headers.share(Path.cwd().parent)
    tasks: dict[str, Callable[..., dict[str, Any]]] = {"build": build, "probe": probe, "trial": trial, "script": script}
    with device_for(torch.device(device)).worker_job(), torch.no_grad():
        return tasks[task](device=device, **details)
