"""What Quickstep did in each of ComfyUI's jobs, for the page to show.

Only what each network did is kept here. How a job stands is read from ComfyUI's queue and history whenever it is asked
for, so it can't be out of date.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from ..compilers.runtime.status import STATUS
from ..compilers.support.errors import MALFORMED, summary
from ..compilers.support.machine import unsupported
from ..compilers.support.privacy import with_texts, without_secrets
from .network import UNUSED, Network
from .serving import server
from .sources import OURS, users_of

_MOST_JOBS = 30
_ENDINGS = {"execution_interrupted": "cancelled", "execution_error": "failed"}
_WITHOUT_A_RUN = {
    "running": "Waiting for the job to get here",
    "cancelled": "Stopped: the job was cancelled",
    "failed": "Stopped: the job failed at another node",
}
_networks: dict[str, dict[object, Network]] = {}
#: Why a node left its input as it was when it last ran. ComfyUI may cache that result for many jobs.
passed_on: dict[str, str] = {}


def running_job() -> str | None:
    running = list(server().prompt_queue.currently_running.values()) if server() is not None else []
    return next((item[1] for item in running), None)


def network_for(subject: str, node_ids: Sequence[str]) -> Network:
    """Return the running job's record of the network that these nodes speed up."""

    def announce(network: Network) -> None:
        event = {"prompt_id": job, "nodes": list(node_ids), "lines": network.lines("running")}
        server().send_sync("quickstep.status", with_texts(without_secrets, event))

    if (job := running_job()) is None:
        return Network(subject, node_ids, lambda network: None)
    networks = _networks.setdefault(job, {})
    for old in list(_networks)[: -2 * _MOST_JOBS]:
        _networks.pop(old, None)
    return networks.setdefault((subject, *node_ids), Network(subject, node_ids, announce))


def recent_jobs() -> dict[str, Any]:
    """List the jobs from the oldest on, with the messages of the last."""
    queue = server().prompt_queue
    with queue.mutex:
        entries = list(queue.get_history(max_items=_MOST_JOBS).values())
        entries += [{"prompt": item} for item in queue.currently_running.values()]
    events = [dict((entry.get("status") or {}).get("messages", [])) for entry in entries]
    since = max((event["timestamp"] for each in events[-2:-1] for event in each.values()), default=0) / 1000
    return {"jobs": list(map(_job, entries, events)), "notes": STATUS.notes_since(since)}


def _job(entry: dict[str, Any], events: dict[str, Any]) -> dict[str, Any]:
    _, job, prompt, extra_data, outputs, *_ = entry["prompt"]
    state = next((_ENDINGS[name] for name in events if name in _ENDINGS), "done" if "status" in entry else "running")
    networks, workflow = list(_networks.get(job, {}).values()), {}
    with contextlib.suppress(*MALFORMED):
        saved = extra_data["extra_pnginfo"]["workflow"]
        workflow = {"id": str(saved["id"]), "nodes": len(saved["nodes"])}

    def lines(node_id: str) -> list[str]:
        if (error := events.get("execution_error", {})).get("node_id") == node_id:
            return [summary(error["exception_message"].strip().partition("\n")[0], 1000)]
        # A loop's copy of a node has the node's id at the end of its own.
        ours = [each for each in networks if node_id in [name.rpartition(".")[2] for name in each.node_ids]]
        if ours or state != "done":
            return list(dict.fromkeys(line for each in ours for line in each.lines(state))) or [_WITHOUT_A_RUN[state]]
        if reason := unsupported() or passed_on.get(node_id):
            return ["Quickstep did not run", f"{reason.removesuffix('.')}."]
        cached = set(events.get("execution_cached", {}).get("nodes", []))
        with contextlib.suppress(*MALFORMED):  # a part of the prompt that never runs may be anything
            if node_id in cached and users_of(prompt, node_id, outputs) <= cached:
                return ["Nothing ran: ComfyUI reused its earlier result"]
        return ["Quickstep did not run", *UNUSED]

    kinds = {key: node.get("class_type") for key, node in prompt.items()}
    return {
        "prompt_id": job,
        "workflow": workflow,
        "state": state,
        "is_final": state != "running" and not any(each.is_building for each in networks),
        "nodes": {key: {"type": kind, "lines": lines(key)} for key, kind in kinds.items() if kind in OURS},
        "networks": [each.report(state) for each in networks],
    }
