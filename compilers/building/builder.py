"""The server's side of the build workers: start them, hand them jobs, and stop them."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..support.digests import digest
from ..support.errors import BuildError, TransientBuildError, shortage_in, summary
from ..support.reasons import Code
from ..support.reporter import Reporter
from ..support.scratch import Scratch, free_space, scratch_parent
from ..support.tasks import Poll, in_task

#: The memory to allow for each worker: 2.5 GiB.
WORKER_BYTES = 5 * 2**29
_IDLE_SECONDS = 45  # a waiting worker holds half a gigabyte, and on a GPU a context as well
_WINDOWS_ABORT = 3
#: The exit codes of a worker that ended by a fault of its own.
_CRASHES = [-signal.SIGSEGV, -signal.SIGILL, -signal.SIGABRT, -signal.SIGFPE]
if sys.platform == "win32":
    _CRASHES.append(_WINDOWS_ABORT)
_LOW_PRIORITY = psutil.BELOW_NORMAL_PRIORITY_CLASS if sys.platform == "win32" else 12
#: Exit codes from this one up are Windows's error statuses, such as an access violation.
_WINDOWS_EXCEPTIONS = 0xC0000000
_WINDOWS_SHORTAGES = (0xC0000017, 0xC000012D)  # STATUS_NO_MEMORY, STATUS_COMMITMENT_LIMIT
#: A shortage that killed a worker shows in this many characters at the end of its log.
_LOG_TAIL = 1000

# Compilers must speak English, since only their words tell a passing shortage from a lasting fault.
_ENVIRONMENT = {"AOTI_RUNTIME_CHECK_INPUTS": "1", "LANGUAGE": "en", "VSLANG": "1033"}
#: A build that fails with less free space than this may have failed for want of it. Its headers take 150 MB.
_MIN_SPACE = 2**29
_FULL_DISK_SECONDS = 600

# Loads this package alone under a fixed name, whatever the folder and ComfyUI call it.
_BOOTSTRAP = """
import importlib.util, sys
sys.path[:] = sys.argv[3:]
spec = importlib.util.spec_from_file_location("quickstep_compilers", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
importlib.import_module("quickstep_compilers.worker.serve").serve(int(sys.argv[2]))
"""


def kill_tree(pid: int) -> None:
    """End a worker and the compilers that it started.

    It doesn't wait, and ignores a process that is gone. Outside Windows, `pid` must lead its process group.
    """
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        return
    with contextlib.suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in [*worker.children(recursive=True), worker]:
            with contextlib.suppress(psutil.Error):
                process.kill()


class _FullDisk(NamedTuple):
    """The last build that failed on a nearly full disk."""

    #: What the user was told. Empty if there was no such build.
    reason: str
    free_bytes: int
    #: By `time.monotonic`.
    moment: float


class _Worker:
    """One worker process, which starts at once, and the scratch folder in which it works."""

    def __init__(self) -> None:
        self.scratch = Scratch()
        folder = str(self.scratch.path)
        self._log = self.scratch.path / "log"
        self.is_in_background = self.is_dismissed = False
        paths = [self._without_spaces(os.path.abspath(entry)) for entry in sys.path if entry]
        flags = ["-s"] if sys.flags.no_user_site else []
        package = Path(__file__).parents[1] / "__init__.py"
        folders = dict.fromkeys(("TMPDIR", "TEMP", "TMP", "TORCHINDUCTOR_CACHE_DIR"), folder)
        folders["TRITON_CACHE_DIR"] = os.path.join(folder, "triton")  # its compiler may fail on the user's own
        with self._log.open("wb") as log:  # Inductor opens files in the locale's encoding, unless Python is told UTF-8
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-Xutf8", "-c", _BOOTSTRAP, str(package), str(os.getpid()), *paths],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env=os.environ | folders | _ENVIRONMENT,
                start_new_session=True,
            )

    def _without_spaces(self, folder: str) -> str:
        """Return an entry of `sys.path`, or a symlink to it if it holds torch and its path has a space.

        Outside Windows, older releases of torch hand the linker their own folder unquoted.
        """
        if sys.platform == "win32" or " " not in folder or not os.path.isdir(os.path.join(folder, "torch")):
            return folder
        link = self.scratch.path / digest(folder)
        link.unlink(missing_ok=True)
        link.symlink_to(folder)
        return str(link)

    def ask(self, job: dict[str, Any], poll: Poll) -> dict[str, Any]:
        """Send a job and return the reply. Raise TransientBuildError if the worker dies first.

        A job that fails gives a reply with the key "error", and raises nothing. `poll` is called during the wait.
        """
        assert self.process.stdin is not None and self.process.stdout is not None
        # The job goes by file: a pipe would block, deaf to Cancel, until the worker has started.
        (self.scratch.path / "job").write_text(json.dumps(job), encoding="ascii")
        with contextlib.suppress(OSError):
            os.write(self.process.stdin.fileno(), b"\n")
        reply = in_task(self.process.stdout.readline, lambda: self._watch(poll))
        if reply.endswith(b"\n"):
            return json.loads(reply)  # type: ignore[no-any-return]
        code = in_task(self.process.wait, poll)
        log = self._log.read_text(encoding="utf-8", errors="replace").strip()
        last_words = log.rpartition("\n")[2]
        complaint = f"(exit code {code}). {summary(last_words)}".rstrip(". ")
        shortage = Code.NO_MEMORY if code in _WINDOWS_SHORTAGES else shortage_in(log[-_LOG_TAIL:])
        death = TransientBuildError(f"the build died {complaint}", shortage)
        death.complaint = complaint
        death.is_crash = (code in _CRASHES or code >= _WINDOWS_EXCEPTIONS) and shortage is None
        raise death

    def lower_priority(self) -> None:
        """Lower the worker's CPU priority, to leave the cores to the running job. Its compilers inherit this.

        It is never raised again, so the worker's later jobs have it too.
        """
        with contextlib.suppress(psutil.Error):
            psutil.Process(self.process.pid).nice(_LOW_PRIORITY)

    def _watch(self, poll: Poll) -> None:
        """Call `poll`, and kill the worker's children if it has died."""
        poll()
        if self.process.poll() is not None:  # a child of it may be holding the pipe open
            kill_tree(self.process.pid)

    def stop(self) -> None:
        """Kill the worker, wait for it, and remove its folder. This may be called again."""
        assert self.process.stdin is not None
        if not self.process.stdin.closed:
            kill_tree(self.process.pid)
        self.process.__exit__(None, None, None)  # closes its pipes, and waits for it
        self.scratch.remove()


class Builder:
    """Runs jobs side by side, in workers that stay warm between the blocks of a model."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._changed = threading.Condition()
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []
        self._limit = 1
        self._full_disk = _FullDisk("", 0, 0.0)
        self._timer: threading.Timer | None = None
        self._pauses: weakref.WeakSet[object] = weakref.WeakSet()
        atexit.register(self.stop)

    @property
    def has_workers(self) -> bool:
        """Whether there is any worker, idle or busy."""
        return bool(self._idle or self._busy)

    def ask(self, job: dict[str, Any], poll: Poll, most: int = 1, in_background: bool = False) -> tuple[Any, bytes]:
        """Run a job in a worker. Return its reply, and the content of the file that it made, if any.

        `most` is how many workers there is room for, and counts when the first one starts. An exception from `poll`
        cancels the job. Raise BuildError if the job fails, and TransientBuildError if the worker dies or lacks memory
        or space. With `in_background`, the job runs at a low priority, and a `pause` makes it wait and start again. The
        content is b"" if there is no file.
        """
        reply = None
        while reply is None:
            self._require_space()
            worker = self._take(poll, most, in_background)
            try:
                with self._reporter.timing("build"):
                    reply = worker.ask(job, poll)
                content = (worker.scratch.path / reply.pop("file")).read_bytes() if "file" in reply else b""
            except BaseException as error:
                worker.stop()
                if not (worker.is_dismissed and isinstance(error, TransientBuildError)):
                    if isinstance(error, OSError | TransientBuildError):
                        self._suspect_space(summary(error))
                    raise
            finally:
                self._give_back(worker)
        if "error" in reply:
            self._suspect_space(reply["error"])
            details = f"the build failed: {reply['error']}"
            shortage = reply["shortage"]
            failure = TransientBuildError(details, Code(shortage)) if shortage else BuildError(details)
            failure.complaint = reply["error"]
            raise failure
        return reply, content

    def stop(self, only_idle: bool = False) -> None:
        """End all workers. With `only_idle`, do nothing while any is busy.

        The jobs of busy workers fail. A later `ask` starts new workers.
        """
        with self._changed:
            if only_idle and self._busy:
                return
            for worker in self._idle + self._busy:
                worker.stop()
            self._idle.clear()

    def pause(self, owner: object) -> None:
        """End the workers that nobody waits for, to free the GPU's memory. Their jobs start again on `resume`.

        Those are the idle ones and those with background jobs. New background jobs wait until every owner has resumed,
        or has been garbage-collected.
        """
        with self._changed:
            self._pauses.add(owner)
            while self._idle:
                self._idle.pop().stop()
            for worker in self._busy:
                if worker.is_in_background:
                    worker.is_dismissed = True
                    kill_tree(worker.process.pid)

    def resume(self, owner: object = None) -> None:
        """End this owner's pause, or else everyone's."""
        with self._changed:
            self._pauses -= {owner} if owner else set(self._pauses)

    def _suspect_space(self, complaint: str) -> None:
        """Blame a failure on the disk if that is nearly full: remember it, and raise TransientBuildError."""
        free = free_space()
        if free < _MIN_SPACE:
            advice = f"Free some space in {scratch_parent()}, or set TMPDIR to another folder"
            reason = f"a build failed with {free >> 20} MB free ({complaint}). {advice}"
            self._full_disk = _FullDisk(reason, free, time.monotonic())
            self._require_space()

    def _require_space(self) -> None:
        """Raise TransientBuildError if a build has lately filled the disk, and little has been freed since.

        Otherwise each run would wait for another build to fail.
        """
        reason, free, moment = self._full_disk
        if reason and time.monotonic() - moment < _FULL_DISK_SECONDS and free_space() < free + _MIN_SPACE:
            raise TransientBuildError(reason, Code.DISK_FULL)

    def _take(self, poll: Poll, most: int, in_background: bool) -> _Worker:
        """Wait until a job may start, and return an idle or a new worker, marked as busy.

        `most` becomes the limit on workers only if there are none now. A background job also waits out any pause.
        """
        with self._changed:
            if not self._idle and not self._busy:
                self._limit = most
            while len(self._busy) >= self._limit or (in_background and self._pauses):
                self._changed.wait(0.1)
                poll()
            while self._idle and self._idle[-1].process.poll() is not None:
                self._idle.pop().stop()
            worker = self._idle.pop() if self._idle else _Worker()
            self._busy.append(worker)
            worker.is_in_background = in_background
            if in_background:
                worker.lower_priority()
            return worker

    def _give_back(self, worker: _Worker) -> None:
        """Make a busy worker idle, or stop it if it is dead or dismissed. Restart the timer that ends idle workers."""
        with self._changed:
            self._busy.remove(worker)
            if worker.process.poll() is None and not worker.is_dismissed:
                self._idle.append(worker)
            else:
                worker.stop()
            if self._timer is not None:
                self._timer.cancel()
            self._timer = threading.Timer(_IDLE_SECONDS, self.stop, [True])
            self._timer.daemon = True
            self._timer.start()
            self._changed.notify()
