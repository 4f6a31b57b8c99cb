"""The build worker. It compiles programs, which hold no weights, away from the server's settings and memory."""

import contextlib
import gc
import json
import os
import sys
import threading
import traceback
from pathlib import Path

import psutil

from ..building.builder import kill_tree
from ..support.errors import shortage_in, summary
from ..support.reasons import Code
from ..support.scratch import remove_folder


def serve(server: int) -> None:
    """For each line on standard input, do what the file `job` says, and answer with a line of JSON.

    `server` is the id of the process with which the worker ends. A failed job is answered with "error" and "shortage".
    All other output goes to standard error. At the end of the input the worker removes its folder and kills itself, so
    this never returns.
    """
    gc.set_threshold(100_000)  # compilers make millions of objects, and few cycles
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # compilers print
    threading.Thread(target=_end_with, args=(psutil.Process(server),), daemon=True).start()
    for _ in sys.stdin:
        try:
            from .jobs import perform  # only now, so that the watch on the server starts before torch loads

            reply = perform(**json.loads(Path("job").read_text(encoding="ascii")))
        except Exception as error:
            details = traceback.format_exc()
            print(details, file=sys.stderr)
            shortage = shortage_in(details)
            reason = f"out of memory ({summary(error)})" if shortage is Code.NO_MEMORY else summary(error)
            reply = {"error": reason, "shortage": shortage}
        print(json.dumps(reply), file=replies, flush=True)
    _clean_up()


def _end_with(server: psutil.Process) -> None:
    """Wait until the server has ended, and then end this worker."""
    with contextlib.suppress(psutil.Error):
        while server.is_running() and server.status() != psutil.STATUS_ZOMBIE:
            threading.Event().wait(0.5)
    _clean_up()


def _clean_up() -> None:
    """Remove the worker's folder, and kill the worker and the compilers that it started."""
    remove_folder(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]))
    kill_tree(os.getpid())
