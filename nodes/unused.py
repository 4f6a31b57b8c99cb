"""Tell the user when a node has been run, and yet nothing went through it."""

import threading
import time
from collections.abc import Iterable

from ..compilers.runtime.status import STATUS
from .everywhere import is_implicit
from .routes import server, write_on_node

#: The prompt in which each node has run, until something goes through it.
_waiting: dict[str, str] = {}


def expect_use(node_id: str | None, subject: str) -> None:
    """ComfyUI has no hook for the end of a prompt, so a thread waits for it."""
    if node_id is None or is_implicit(node_id) or server() is None:
        return
    queue = server().prompt_queue
    prompt_id = _waiting[node_id] = next((item[1] for item in list(queue.currently_running.values())), "")

    def wait() -> None:
        while any(item[1] == prompt_id for item in list(queue.currently_running.values())):
            time.sleep(0.05)
        status = queue.get_history(prompt_id).get(prompt_id, {}).get("status") or {}
        if _waiting.get(node_id) == prompt_id and status.get("completed"):
            tell_unused([node_id], subject)

    threading.Thread(target=wait, daemon=True, name="quickstep-unused").start()


def note_use(node_ids: Iterable[str]) -> None:
    for node_id in node_ids:
        _waiting.pop(node_id, None)


def tell_unused(node_ids: Iterable[str], subject: str) -> None:
    reason = f"no node ran the {subject} through Quickstep. Either none uses it, or another pack runs it in its own way"
    note_use(node_ids := list(node_ids))
    STATUS.fall_back(f"the whole {subject}", reason)
    write_on_node(f"Not compiled, because {reason}.", node_ids)
