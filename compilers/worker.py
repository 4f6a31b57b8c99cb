"""The build worker. It compiles programs, which hold no weights, away from the server's settings and memory."""

import contextlib
import dataclasses
import importlib
import json
import os
import shutil
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import psutil

from .builder import kill_tree
from .errors import summary


def serve(server: int) -> None:
    """For each line on standard input, build the file `job` and answer with a line of JSON."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # compilers print
    threading.Thread(target=_end_with, args=(psutil.Process(server),), daemon=True).start()
    for _ in sys.stdin:
        try:
            reply = _build(json.loads(Path("job").read_text(encoding="ascii")))
        except Exception as error:
            traceback.print_exc()
            reply = {"error": summary(error)}
        print(json.dumps(reply), file=replies, flush=True)
    _clean_up()


def _end_with(server: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        while server.is_running() and server.status() != psutil.STATUS_ZOMBIE:
            threading.Event().wait(0.5)
    _clean_up()


def _clean_up() -> None:
    shutil.rmtree(os.environ["TORCHINDUCTOR_CACHE_DIR"], ignore_errors=True)
    kill_tree(os.getpid())


def _build(job: dict[str, Any]) -> dict[str, Any]:
    # Imported here so that the watch on the server starts seconds before torch has loaded.
    import torch

    from . import callouts  # noqa: F401  (registers the operator)
    from .backends import BACKENDS
    from .program import Program

    program = Program(**job["program"])
    for module in program.imports:
        importlib.import_module(module)
    backend = BACKENDS[job["backend"]]
    file = Path(f"package{backend.suffix}").absolute()
    with torch.no_grad():
        contract, recipes = backend.build(program, job["example"], torch.device(job["device"]), file)
    return {
        "file": file.name,
        "contract": dataclasses.asdict(contract),
        "recipes": list(map(dataclasses.asdict, recipes)),
    }
