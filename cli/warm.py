"""Build a workflow's blocks by running it once on a ComfyUI of our own."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..compilers.support.environment import unquoted
from ..compilers.support.errors import UserError
from ..compilers.support.reasons import UNBUILT, Code
from ..compilers.support.reporter import Reporter
from ..switch import read_switch
from .server import Server, own_server

_BUILDING_NODES = ("ApplyStableFastUnet", "ApplyStableFastControlNet", "ApplyStableFastVAE")
_OUR_NODES = (*_BUILDING_NODES, "LoadAOTIBlocks")
_MAX_BYTES = 64 * 2**20


def warm(file: str, comfyui: str, flags: Sequence[str], only_check: bool, backend: str | None = None) -> Any:
    """Run a workflow, and return the server's status. With `only_check`, run nothing and return the prompt.

    Raise UserError if the workflow fails or has nothing to build, or if a `backend` did not build all its blocks.
    """
    path = Path(unquoted(file)).expanduser()
    prompt = read_workflow(path, backend)
    has_our_node = any(node["class_type"] in _OUR_NODES for node in prompt.values())
    if not has_our_node and not read_switch(Reporter())["everywhere"]:
        raise UserError(f'{path} has no Quickstep node, so there is nothing to build. Add "Apply Stable Fast UNet".')
    if only_check:
        return prompt
    with own_server(comfyui, flags, backend) as server:
        job = _run(prompt, server)
        status = server.ask("/quickstep/status")
    if backend is not None:
        require_backend(backend, job)
    return status


def _run(prompt: dict[str, Any], server: Server) -> Any:
    """Queue a prompt, wait for it, and return the job's report. Raise UserError if it is refused or fails."""
    queued = server.ask("/prompt", {"prompt": prompt})
    prompt_id = queued["prompt_id"]
    for node_id, node in queued.get("node_errors", {}).items():  # ComfyUI would run the other branches alone
        faults = "; ".join(f"{error['message']} ({error['details']})" for error in node["errors"])
        raise UserError(f"ComfyUI refused node {node_id}, {node['class_type']}: {faults}")
    while not (entry := server.ask(f"/history/{prompt_id}").get(prompt_id)):
        time.sleep(0.5)
    if entry["status"]["status_str"] != "success":
        messages = entry["status"]["messages"]
        _event, details = messages[-1]
        raise UserError(f"The workflow failed in {details.get('node_type')}: {details.get('exception_message')}")
    return server.ask(f"/quickstep/jobs/{prompt_id}")


def require_backend(backend: str, job: dict[str, Any]) -> None:
    """Raise UserError if a job's report shows a block that could not be built, or that ran on another backend.

    Only the reasons in `UNBUILT` count. Blocks that ran eagerly for others pass, and so does a job with no runs.
    """
    runs = [run for network in job["networks"] for run in network["runs"]]
    reasons = [reason for run in runs for reason in run["reasons"]]
    for reason in [*reasons, *job["remarks"]]:
        if Code(reason["code"]) in UNBUILT:
            raise UserError(f"Not all blocks were built with {backend}: {reason['details'].removesuffix('.')}.")
    if others := {name for run in runs for name in run["backends"]} - {backend}:
        raise UserError(f"Some blocks ran on {' and '.join(sorted(others))} from a repository, and not on {backend}.")


def read_workflow(path: Path, backend: str | None = None) -> dict[str, Any]:
    """Return the prompt in a file, with our nodes set to wait for their builds, and to use the `backend`.

    Raise UserError unless the file is a workflow in the API format. Only the inputs `build_in_background` that are
    there are changed. A file of over 64 MiB is refused too.
    """
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is past the limit of {_MAX_BYTES >> 20} MiB for a workflow.")
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON ({error}). Save the workflow with Export (API).") from error
    prompt = document.get("prompt", document) if isinstance(document, dict) else None
    if not isinstance(prompt, dict) or not prompt or not all(map(_is_node, prompt.values())):
        raise UserError(f"{path} is not a workflow in the API format. In ComfyUI, save it with Export (API).")
    for node in prompt.values():
        if node["class_type"] in _OUR_NODES and "build_in_background" in node["inputs"]:
            node["inputs"]["build_in_background"] = False  # the server would be stopped with builds unfinished
        if node["class_type"] in _BUILDING_NODES and backend:
            node["inputs"]["backend"] = backend
    return prompt


def _is_node(node: Any) -> bool:
    """Say whether some JSON data has the form of a node in a prompt."""
    return isinstance(node, dict) and isinstance(node.get("class_type"), str) and isinstance(node.get("inputs"), dict)
