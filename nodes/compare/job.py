"""A Compare job. It waits in ComfyUI's queue as one job with an empty prompt, so no other runs between its turns."""

import contextlib
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...compilers.support.containment import reason_for
from ...compilers.support.errors import MALFORMED, UserError
from ...compilers.support.reporter import log
from ..boundary.names import server
from ..everywhere import OWN_JOBS
from ..jobs import job_queue, running_job
from .contenders import Contender
from .schedule import Cancelled, Schedule
from .summary import headline, markdown
from .workflow import Workflow

_MAX_JOBS, _RECENT_HISTORY = 8, 30
_jobs: dict[str, "CompareJob"] = {}


class CompareJob:
    """One request to compare a workflow, from the queue to its result. Raises UserError for an unfit prompt."""

    def __init__(self, prompt: Any, others: Sequence[Contender], extra_data: dict[str, Any]) -> None:
        self.id, self._workflow, self._extra_data = str(uuid.uuid4()), Workflow(prompt), extra_data
        self._others = others if self._workflow.model_outputs else []
        if others and not self._others:
            self._workflow.notes.append("No sampler of this workflow takes a model, so no other setting was tried.")
        self.schedule = Schedule(2 + len(self._others), _seconds_of_last_job(prompt))
        self.result: dict[str, Any] | None = None
        self._state, self._error = "queued", ""
        self._files: tempfile.TemporaryDirectory[str] | None = None

    @property
    def folder(self) -> Path:
        """Where its pictures lie. ComfyUI empties the folder above at each start.

        It is made on first use.
        """
        if self._files is None:
            parent = Path(sys.modules["folder_paths"].get_temp_directory())
            parent.mkdir(parents=True, exist_ok=True)
            self._files = tempfile.TemporaryDirectory(prefix="quickstep-", dir=parent, ignore_cleanup_errors=True)
        return Path(self._files.name)

    @property
    def is_over(self) -> bool:
        """Whether it has ended. One that ComfyUI's own buttons have deleted from the queue counts as cancelled."""
        queue = job_queue()
        with queue.mutex:
            if self._state == "queued" and running_job() != self.id and all(item[1] != self.id for item in queue.queue):
                self._state = "cancelled"
                OWN_JOBS.pop(self.id, None)
        return self._state not in ("queued", "running")

    def start(self) -> None:
        """Put the job in ComfyUI's queue. The oldest finished job is forgotten to make room.

        Eight are kept. Raise UserError if none of them is over.
        """
        if len(_jobs) >= _MAX_JOBS:
            oldest = next((job for job in _jobs.values() if job.is_over), None)
            if oldest is None:
                raise UserError(f"{_MAX_JOBS} Compare jobs are waiting already.")
            del _jobs[oldest.id]
        OWN_JOBS[self.id] = self._run
        number, server().number = server().number, server().number + 1
        job_queue().put((number, self.id, {}, {"create_time": int(1000 * time.time())}, [], {}))
        _jobs[self.id] = self

    def cancel(self) -> None:
        """Take the job out of the queue, or interrupt it if it runs."""
        self.schedule.is_cancelled, queue = True, job_queue()
        with queue.mutex:  # or the interrupt could meet the next job
            if running_job() == self.id:
                sys.modules["comfy.model_management"].interrupt_current_processing(True)
            else:
                queue.delete_queue_item(lambda item: item[1] == self.id)

    def as_data(self) -> dict[str, Any]:
        """Return the job's state for its route. It has a `progress` until it is over."""
        progress = None if self.is_over else self.schedule.progress()
        return {"id": self.id, "state": self._state, "progress": progress, "error": self._error, "result": self.result}

    def _run(self, executor: Any) -> None:
        """Run in the place of the empty prompt, on ComfyUI's own thread.

        Errors and Cancel are kept as the job's state, and the executor always reports success.
        """
        self._state = "running"
        try:
            self.result, state = self._measure(executor), "done"
        except UserError as error:
            self._error, state = str(error), "failed"
        except (Cancelled, sys.modules["comfy.model_management"].InterruptProcessingException):
            state = "cancelled"
        except Exception as error:
            log.error("Compare met an error of its own.", exc_info=error)
            self._error, state = f"Compare failed, because {reason_for(error).details}.", "failed"
        if self.result is None:
            self._files = None
        executor.success, executor.status_messages, executor.history_result = True, [], {"outputs": {}, "meta": {}}
        threading.Thread(target=self._leave_history, args=(state,), daemon=True, name="quickstep-compare").start()

    def _measure(self, executor: Any) -> dict[str, Any]:
        """Run all contenders on the executor, and return the result with its headline and Markdown."""
        from .measuring import Measurement  # loads the compiler
        from .runner import Runner

        sys.modules["comfy.model_management"].interrupt_current_processing(False)  # as each job does at its start
        runner = Runner(executor, self._workflow, self.id, self._extra_data)
        result = Measurement(runner, self._workflow, self.schedule, self.id, self.folder).take(self._others)
        return result | {"headline": headline(result), "markdown": markdown(result)}

    def _leave_history(self, state: str) -> None:
        """Wait for the job to end, take out ComfyUI's history entry for it, and only then set its final `state`."""
        while running_job() == self.id:
            time.sleep(0.01)
        job_queue().delete_history_item(self.id)
        self._state = state
        server().queue_updated()


def find_job(job_id: str) -> CompareJob | None:
    """Return the job with this id, or None if it is unknown or forgotten."""
    return _jobs.get(job_id)


def _seconds_of_last_job(prompt: dict[str, Any]) -> float | None:
    """Return the seconds of the last successful job with the same nodes, or None if the last 30 hold none.

    Only ids and classes are compared, and not inputs. A job that had all but one node cached is passed over.
    """
    classes = {key: node["class_type"] for key, node in prompt.items()}
    for entry in reversed(list(job_queue().get_history(max_items=_RECENT_HISTORY).values())):
        with contextlib.suppress(*MALFORMED):
            events = dict(entry["status"]["messages"])
            is_alike = {key: node["class_type"] for key, node in entry["prompt"][2].items()} == classes
            if is_alike and len(classes) - len(events["execution_cached"]["nodes"]) > 1:
                return float(events["execution_success"]["timestamp"] - events["execution_start"]["timestamp"]) / 1000
    return None
