"""What Quickstep did in each of ComfyUI's jobs, for the page to show.

Only what each network did is kept here. How a job stands is read from ComfyUI's queue and history whenever it is asked
for, so it can't be out of date.
"""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..compilers.hub.trust import UntrustedError
from ..compilers.runtime.status import STATUS
from ..compilers.support.errors import MALFORMED, summary
from ..compilers.support.machine import unsupported
from ..compilers.support.privacy import with_texts, without_secrets
from ..compilers.support.reasons import Code, Reason
from ..compilers.support.reporter import log
from .boundary.names import Feature, has, server
from .boundary.net import contained, entry_point
from .network import Network
from .sources import OUR_NODES, OURS, for_other_outputs, with_only_cached_users
from .words import WORDS

#: How many jobs the page is shown.
_MAX_JOBS = 30
#: How many jobs keep their reports.
_MAX_RECORDS = 1000
#: Where the prompt's id lies in the tuples of ComfyUI's queue.
_PROMPT_ID = 1
_ENDINGS = {"execution_interrupted": "cancelled", "execution_error": "failed"}
_WITHOUT_A_RUN = {
    "running": "Waiting for the job to get here",
    "cancelled": "Stopped: the job was cancelled",
    "failed": "Stopped: the job failed at another node",
}
_WIRING = {
    OUR_NODES["VAE"]: "Check that the node's output leads to VAE Decode or VAE Encode.",
    OUR_NODES["CONTROL_NET"]: "Check that the node's output leads to Apply ControlNet.",
}


@dataclass
class _Record:
    """What Quickstep did in one job."""

    networks: dict[object, Network] = field(default_factory=dict)
    #: What happened outside any network's run, such as an error of ours.
    remarks: list[Reason] = field(default_factory=list)
    #: When the job before it ended. Messages from then on are this job's.
    since: float = field(default_factory=lambda: _last_end)


_records: dict[str, _Record] = {}
_last_end = 0.0
#: Why a node left its input as it was when it last ran. ComfyUI may cache that result for many jobs.
passed_on: dict[str, str] = {}


def job_queue() -> Any:
    """Return ComfyUI's queue, or None if there is none that we can read."""
    return server().prompt_queue if server() is not None and has(Feature.JOBS) else None


def running_job() -> str | None:
    """Return the prompt id of the running job, or None if none runs or the queue can't be read."""
    queue = job_queue()
    running = [] if queue is None else list(queue.currently_running.values())
    return next((item[_PROMPT_ID] for item in running), None)


def network_for(subject: str, node_ids: Sequence[str], name: str) -> Network:
    """Return the running job's record of the network of class `name` that these nodes speed up.

    With the switch alone, `node_ids` is empty. Outside a job, the record is a new one that is not kept. A job's record
    is made on first use. `subject` is "Model", "VAE" or "ControlNet".
    """

    @entry_point("The page")
    def announce(network: Network) -> None:
        """Send the network's status lines to the server's clients."""
        if node_ids:  # with the switch alone, clients get the events that they would get without it
            event = {"prompt_id": job, "nodes": list(node_ids), "lines": network.lines("running")}
            server().send_sync("quickstep.status", with_texts(without_secrets, event))

    job = running_job()
    if job is None:
        return Network(subject, name, node_ids, lambda network: None)
    key = (subject, name, *node_ids)
    return _record_of(job).networks.setdefault(key, Network(subject, name, node_ids, announce))


def networks_of(job: str) -> list[Network]:
    """Return the networks that were seen in a job. An unknown job has none."""
    return list(_records.get(job, _Record()).networks.values())


def _record_of(job: str) -> _Record:
    """Return a job's record, and make one if it has none. The oldest is dropped at the limit."""
    if job not in _records and len(_records) >= _MAX_RECORDS:
        _records.pop(next(iter(_records)), None)
    return _records.setdefault(job, _Record())


@contextlib.contextmanager
def recording(job: str) -> Iterator[None]:
    """Keep the remarks that are made within this context with a job, and log its reports at the end.

    An earlier record under the same id is dropped.
    """
    global _last_end
    started = time.monotonic()
    _records.pop(job, None)  # a client may use an id again
    _record_of(job)
    try:
        yield
    finally:
        with contained("The report"):
            record = _record_of(job)
            _last_end = time.time()
            record.remarks = STATUS.remarks_since(started)
            for network in record.networks.values():
                log.info("Quickstep: %s: %s.", network.title, ". ".join(network.summary()))


def job_report(job: str) -> dict[str, Any] | None:
    """Return what Quickstep did in one job, as numbers and codes. None means that the job is not known.

    The state is "forgotten" if ComfyUI no longer lists the job.
    """
    record = _records.get(job)
    state = None
    queue = job_queue()
    if queue is not None:
        with queue.mutex:
            if entry := queue.get_history(job).get(job):
                state = _state(entry, _events(entry))
            if any(item[_PROMPT_ID] == job for item in queue.queue):
                record = _Record()
                state = "queued"
            if running_job() == job:
                record = record or _Record()
                state = "running"
    if record is None:
        return None
    networks = list(record.networks.values())
    return {
        "prompt_id": job,
        "state": state or "forgotten",
        "is_final": state not in ("queued", "running") and not any(network.is_preparing for network in networks),
        "networks": [network.as_numbers() for network in networks],
        "remarks": [reason.as_data() for reason in record.remarks],
    }


def recent_jobs() -> dict[str, Any]:
    """Return the last 30 finished jobs and the running one, the oldest first, with the messages of the last.

    Jobs that still wait in the queue are left out.
    """
    queue = job_queue()
    if queue is None:
        return {"jobs": [], **_notes_since(0)}
    with queue.mutex:
        entries = list(queue.get_history(max_items=_MAX_JOBS).values())
        entries += [{"prompt": item} for item in queue.currently_running.values()]
    events = list(map(_events, entries))
    if entries:
        last_item = entries[-1]["prompt"]
        since = _records.get(last_item[_PROMPT_ID], _Record()).since
    else:
        since = _last_end
    return {"jobs": list(map(_job, entries, events)), **_notes_since(since)}


def _notes_since(moment: float) -> dict[str, Any]:
    """Return the messages since a `time.time()`, and the code of each or None, as the page reads them."""
    notes = STATUS.notes_since(moment)
    return {"notes": list(notes), "note_codes": [code and code.value for code in notes.values()]}


def _events(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the status messages of a history entry, as a dict from each event's name to its data."""
    return dict((entry.get("status") or {}).get("messages", []))


def _state(entry: dict[str, Any], events: dict[str, Any]) -> str:
    """Return "running", "done", "cancelled" or "failed" for a job that has started."""
    for name in events:
        if name in _ENDINGS:
            return _ENDINGS[name]
    return "done" if "status" in entry else "running"


def _job(entry: dict[str, Any], events: dict[str, Any]) -> dict[str, Any]:
    """Describe one job for the page: its state, its networks, its failure and the status lines of our nodes."""
    _, job, prompt, extra_data, outputs, *_ = entry["prompt"]
    state = _state(entry, events)
    networks = networks_of(job)
    workflow = {}
    with contextlib.suppress(*MALFORMED):
        saved = extra_data["extra_pnginfo"]["workflow"]
        workflow = {"id": str(saved["id"]), "nodes": len(saved["nodes"])}

    by_node: dict[str, list[Network]] = defaultdict(list)
    for network in networks:
        for name in network.node_ids:  # a loop's copy of a node has the node's id at the end of its own
            by_node[name.rpartition(".")[2]].append(network)

    @functools.cache
    def reused() -> set[str]:
        """Return the ids of our nodes whose users ComfyUI all took from its cache."""
        with contextlib.suppress(*MALFORMED):  # a part of the prompt that never runs may be anything
            cached = set(events.get("execution_cached", {}).get("nodes", []))
            return with_only_cached_users(prompt, outputs, cached)
        return set()

    @functools.cache
    def left_out() -> set[str]:
        """Return the ids of the nodes that lead only to outputs which the job left out."""
        with contextlib.suppress(*MALFORMED):
            return for_other_outputs(prompt, outputs)
        return set()

    failure = _failure(events.get("execution_error", {}), prompt)

    def lines(node_id: str) -> list[str]:
        """Return the status lines for one of our nodes, with the headline first."""
        if failure and failure["node"] == node_id:
            return [failure["message"]]
        ours = by_node.get(node_id, [])
        if not ours and node_id in left_out():
            return ["Quickstep did not run: this node was not part of the last job"]
        if ours or state != "done":
            distinct = list(dict.fromkeys(line for network in ours for line in network.lines(state)))
            return distinct or [_WITHOUT_A_RUN[state]]
        if reason := unsupported() or passed_on.get(node_id):
            return ["Quickstep did not run", f"{reason.removesuffix('.')}."]
        if node_id in reused():
            return ["Nothing ran: ComfyUI reused its earlier result"]
        happened, advice = WORDS[Code.UNUSED]
        return ["Quickstep did not run", happened, _WIRING.get(prompt[node_id]["class_type"], advice)]

    kinds = {key: node.get("class_type") for key, node in prompt.items()}
    return {
        "prompt_id": job,
        "workflow": workflow,
        "state": state,
        "is_final": state != "running" and not any(each.is_preparing for each in networks),
        "nodes": {key: {"type": kind, "lines": lines(key)} for key, kind in kinds.items() if kind in OURS},
        "networks": [each.for_page(state) for each in networks],
        "failure": failure,
    }


def _failure(error: dict[str, Any], prompt: dict[str, Any]) -> dict[str, Any] | None:
    """Describe a job's error, or return None unless one of our nodes raised it.

    `untrusted` names the repository that the node may not load, if that was the error.
    """
    if error.get("node_type") not in OURS:
        return None
    name = prompt[error["node_id"]]["inputs"].get("repo_id")
    is_untrusted = error["exception_type"].endswith(UntrustedError.__name__) and isinstance(name, str)
    message = summary(error["exception_message"].strip().partition("\n")[0], 1000)
    return {"node": error["node_id"], "message": message, "untrusted": name if is_untrusted else None}
