"""What Quickstep did in each of ComfyUI's jobs, for the page to show.

Only what each network did is kept here. How a job stands is read from ComfyUI's queue and history whenever it is asked
for, so it can't be out of date.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..compilers.runtime.status import STATUS
from ..compilers.support.errors import MALFORMED, summary
from ..compilers.support.machine import unsupported
from ..compilers.support.privacy import with_texts, without_secrets
from .boundary.names import Feature, has, server
from .boundary.net import entry_point
from .network import UNUSED, Network
from .sources import OURS, with_only_cached_users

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


def job_queue() -> Any:
    """Return ComfyUI's queue, or None if there is none that we can read."""
    return server().prompt_queue if server() is not None and has(Feature.JOBS) else None


def running_job() -> str | None:
    running = [] if (queue := job_queue()) is None else list(queue.currently_running.values())
    return next((item[1] for item in running), None)


def network_for(subject: str, node_ids: Sequence[str], name: str) -> Network:
    """Return the running job's record of the network of this class that these nodes speed up. The switch has none."""

    @entry_point("The page")
    def announce(network: Network) -> None:
        if node_ids:  # with the switch alone, clients get the events that they would get without it
            event = {"prompt_id": job, "nodes": list(node_ids), "lines": network.lines("running")}
            server().send_sync("quickstep.status", with_texts(without_secrets, event))

    if (job := running_job()) is None:
        return Network(subject, node_ids, lambda network: None)
    networks = _networks.setdefault(job, {})
    for old in list(_networks)[: -2 * _MOST_JOBS]:
        _networks.pop(old, None)
    return networks.setdefault((subject, name, *node_ids), Network(subject, node_ids, announce))


def recent_jobs() -> dict[str, Any]:
    """List the jobs from the oldest on, with the messages of the last."""
    if (queue := job_queue()) is None:
        return {"jobs": [], "notes": STATUS.notes_since(0)}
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

    by_node: dict[str, list[Network]] = defaultdict(list)
    for network in networks:
        for name in network.node_ids:  # a loop's copy of a node has the node's id at the end of its own
            by_node[name.rpartition(".")[2]].append(network)

    @functools.cache
    def reused() -> set[str]:
        with contextlib.suppress(*MALFORMED):  # a part of the prompt that never runs may be anything
            return with_only_cached_users(prompt, outputs, set(events.get("execution_cached", {}).get("nodes", [])))
        return set()

    def lines(node_id: str) -> list[str]:
        if (error := events.get("execution_error", {})).get("node_id") == node_id:
            return [summary(error["exception_message"].strip().partition("\n")[0], 1000)]
        ours = by_node.get(node_id, [])
        if ours or state != "done":
            return list(dict.fromkeys(line for each in ours for line in each.lines(state))) or [_WITHOUT_A_RUN[state]]
        if reason := unsupported() or passed_on.get(node_id):
            return ["Quickstep did not run", f"{reason.removesuffix('.')}."]
        if node_id in reused():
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
