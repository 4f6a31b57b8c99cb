"""The server's side of the build worker: start it, hand it a job, and stop it."""

import atexit
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from .errors import BuildError, summary
from .scratch import Scratch

_IDLE_SECONDS = 45  # a waiting worker holds half a gigabyte, and on a GPU a context as well

# Loads this package alone under a fixed name, whatever the folder and ComfyUI call it.
_BOOTSTRAP = """
import importlib.util, sys
sys.path[:] = [entry for entry in sys.path if entry] + sys.argv[3:]
spec = importlib.util.spec_from_file_location("quickstep_compilers", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
importlib.import_module("quickstep_compilers.worker").serve(int(sys.argv[2]))
"""


class WorkerDied(BuildError):
    """The worker ended without an answer, which need not be the block's fault."""


def kill_tree(pid: int) -> None:
    """End a worker and the compilers that it started."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        return
    with contextlib.suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in [*worker.children(recursive=True), worker]:
            with contextlib.suppress(psutil.Error):
                process.kill()


class _Worker:
    def __init__(self) -> None:
        self.scratch = Scratch()
        folder = str(self.scratch.path)
        self._log = self.scratch.path / "log"
        paths = [os.path.abspath(entry) for entry in sys.path if entry]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _BOOTSTRAP,
                    str(Path(__file__).with_name("__init__.py")),
                    str(os.getpid()),
                    *paths,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env=os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP", "TORCHINDUCTOR_CACHE_DIR"), folder),
                start_new_session=True,
            )
        self._replies: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as replies:
            for line in replies:
                self._replies.put(line)

    def ask(self, job: dict[str, Any], poll: Callable[[], None]) -> dict[str, Any]:
        assert self.process.stdin is not None
        # The job goes by file: a pipe would block, deaf to Cancel, until the worker has started.
        (self.scratch.path / "job").write_text(json.dumps(job), encoding="ascii")
        with contextlib.suppress(OSError):
            os.write(self.process.stdin.fileno(), b"\n")
        while self.process.poll() is None:
            poll()
            with contextlib.suppress(queue.Empty):
                return json.loads(self._replies.get(timeout=0.1))  # type: ignore[no-any-return]
        last_words = self._log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
        raise WorkerDied(f"the build died (exit code {self.process.returncode}). {summary(last_words)}".strip())

    def stop(self) -> None:
        assert self.process.stdin is not None
        kill_tree(self.process.pid)
        self.process.wait()
        self.process.stdin.close()
        self.scratch.remove()


class Builder:
    """Runs one job at a time, in a worker that stays warm between the blocks of a model."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        self._timer: threading.Timer | None = None
        atexit.register(self.stop)

    def build(self, job: dict[str, Any], poll: Callable[[], None]) -> tuple[dict[str, Any], bytes]:
        """Return the worker's reply and the package. An exception from `poll` cancels the build."""
        while not self._lock.acquire(timeout=0.1):
            poll()
        try:
            return self._build(job, poll)
        finally:
            self._restart_timer()
            self._lock.release()

    def stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.stop()

    def _build(self, job: dict[str, Any], poll: Callable[[], None]) -> tuple[dict[str, Any], bytes]:
        if self._worker is None or self._worker.process.poll() is not None:
            self.stop()
            self._worker = _Worker()
        try:
            reply = self._worker.ask(job, poll)
        except BaseException:
            self.stop()
            raise
        if "error" in reply:
            raise BuildError(f"the build failed: {reply['error']}")
        return reply, (self._worker.scratch.path / reply.pop("file")).read_bytes()

    def _restart_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = threading.Timer(_IDLE_SECONDS, self._stop_if_idle)
        self._timer.daemon = True
        self._timer.start()

    def _stop_if_idle(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self.stop()
            finally:
                self._lock.release()
