"""Tell the user when a node has been run, and yet nothing went through it."""

import threading
import time
from collections.abc import Iterable, Sequence

from ..compilers.runtime.status import STATUS
from ..compilers.support.reasons import Code, Reason
from .boundary.net import entry_point
from .jobs import job_queue, passed_on, running_job

#: The prompt in which each node has run, until something goes through it.
_waiting: dict[str, str] = {}


def expect_use(node_id: str | None, subject: str) -> None:
    """Tell the user if the running job completes without `note_use` having been called for this node.

    ComfyUI has no hook for the end of a prompt, so a thread waits for it. Without a node id or a queue, nothing
    happens. The node's entry in `passed_on` is dropped.
    """
    if node_id is None:
        return
    queue = job_queue()
    if queue is None:
        return
    passed_on.pop(node_id, None)
    prompt_id = running_job() or ""
    _waiting[node_id] = prompt_id

    @entry_point("The page")
    def wait() -> None:
        """Wait for the job to end, and report the node if it is still unused."""
        while running_job() == prompt_id:
            time.sleep(0.05)
        status = queue.get_history(prompt_id).get(prompt_id, {}).get("status") or {}
        if _waiting.get(node_id) == prompt_id and status.get("completed"):
            tell_unused([node_id], subject)

    threading.Thread(target=wait, daemon=True, name="quickstep-unused").start()


def note_use(node_ids: Iterable[str]) -> None:
    """Note that something went through these nodes, so that they are not reported as unused."""
    for node_id in node_ids:
        _waiting.pop(node_id, None)


def pass_on(node_ids: Sequence[str], subject: str, reason: Reason) -> None:
    """Tell the user why these nodes leave their input as it is, and keep that in `passed_on` for later jobs.

    They are then not reported as unused.
    """
    note_use(node_ids)
    text = f"The {subject} goes on without Quickstep, because {reason.details}."
    passed_on.update(dict.fromkeys(node_ids, text))
    STATUS.remark(Reason(reason.code, text))


def tell_unused(node_ids: Iterable[str], subject: str) -> None:
    """Report that nothing ran through these nodes, and stop waiting for their use."""
    details = (
        f"no node ran the {subject} through Quickstep. Either none uses it, or another pack runs it in its own way"
    )
    note_use(node_ids)
    STATUS.fall_back(f"the whole {subject}", Reason(Code.UNUSED, details))
