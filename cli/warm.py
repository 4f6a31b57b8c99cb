"""Build a workflow's blocks by running it once on a ComfyUI of our own."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..compilers.support.environment import unquoted, variable
from ..compilers.support.errors import UserError
from ..compilers.support.reasons import Code
from ..compilers.support.reporter import Reporter
from ..compilers.support.switch import read_switch

_BUILDING_NODES = ("ApplyStableFastUnet", "ApplyStableFastControlNet", "ApplyStableFastVAE")
_OUR_NODES = (*_BUILDING_NODES, "LoadAOTIBlocks")
#: The reasons that leave a block without a build which it could have had.
_UNBUILT = {Code.MISSING_TOOLS, Code.BUILD_FAILED, Code.BUILD_DIED, Code.DISK_FULL, Code.NO_MEMORY, Code.NOT_LOADED}
_UNBUILT |= {Code.DIFFERS, Code.DIFFERED_LATE, Code.TRACE_FAILED, Code.OWN_ERROR}
_MOST_BYTES = 64 * 2**20


def warm(file: str, comfyui: str, flags: Sequence[str], only_check: bool, backend: str | None = None) -> Any:
    """Run a workflow, and return the server's status. With a `backend`, all its blocks must be built by that one."""
    prompt = read_workflow(Path(unquoted(file)).expanduser())
    for node in prompt.values() if backend else ():
        if node["class_type"] in _BUILDING_NODES:
            node["inputs"]["backend"] = backend
    if only_check:
        return prompt
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the server is stopped too
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        server = _Server(_find_comfyui(comfyui), Path(folder), flags, backend)
        try:
            status, job = server.run(prompt)
        finally:
            server.process.kill()
            server.process.wait()
    if backend is not None:
        _require_backend(backend, job)
    return status


def _require_backend(backend: str, job: dict[str, Any]) -> None:
    runs = [run for network in job["networks"] for run in network["runs"]]
    for reason in [*[reason for run in runs for reason in run["reasons"]], *job["remarks"]]:
        if Code(reason["code"]) in _UNBUILT:
            raise UserError(f"Not all blocks were built with {backend}: {reason['details'].removesuffix('.')}.")
    if others := {name for run in runs for name in run["backends"]} - {backend}:
        raise UserError(f"Some blocks ran on {' and '.join(sorted(others))} from a repository, and not on {backend}.")


def read_workflow(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise UserError(f"{path} is past the limit of {_MOST_BYTES >> 20} MiB for a workflow.")
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON ({error}). Save the workflow with Export (API).") from error
    prompt = document.get("prompt", document) if isinstance(document, dict) else None
    if not isinstance(prompt, dict) or not prompt or not all(map(_is_node, prompt.values())):
        raise UserError(f"{path} is not a workflow in the API format. In ComfyUI, save it with Export (API).")
    ours = [node for node in prompt.values() if node["class_type"] in _OUR_NODES]
    if not ours and not read_switch(Reporter())["everywhere"]:
        raise UserError(f'{path} has no Quickstep node, so there is nothing to build. Add "Apply Stable Fast UNet".')
    for node in ours:
        if "build_in_background" in node["inputs"]:  # the server would be stopped with builds unfinished
            node["inputs"]["build_in_background"] = False
    return prompt


def _is_node(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("class_type"), str) and isinstance(node.get("inputs"), dict)


def _find_comfyui(chosen: str) -> Path:
    if chosen := unquoted(chosen) or variable("COMFYUI_PATH"):
        folders = [Path(chosen).expanduser().absolute(), Path(chosen, "ComfyUI").expanduser().absolute()]
    else:
        folders = [*Path(__file__).parents, Path.cwd()]
    if folder := next((f for f in folders if (f / "main.py").is_file() and (f / "comfy").is_dir()), None):
        return folder
    raise UserError(f"ComfyUI was not found{f' in {chosen}' if chosen else ''}. Name its folder with --comfyui.")


class _Server:
    def __init__(self, comfyui: Path, scratch: Path, flags: Sequence[str], backend: str | None) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        ours = ["--listen", "127.0.0.1", "--port", str(port), "--disable-auto-launch"]
        # Spare the files of a ComfyUI that is already running.
        ours += ["--output-directory", str(scratch), "--temp-directory", str(scratch)]
        ours += ["--database-url", f"sqlite:///{scratch / 'db'}"]
        # The caller publishes when all is built. An upload under way would be cut off.
        env = {name: value for name, value in os.environ.items() if name != "QUICKSTEP_PUBLISH"}
        env["QUICKSTEP_BUILD_IN_BACKGROUND"] = "0"
        if backend is not None:
            env["QUICKSTEP_BACKEND"] = backend
        self.process = subprocess.Popen([sys.executable, str(comfyui / "main.py"), *flags, *ours], stdout=2, env=env)

    def run(self, prompt: dict[str, Any]) -> tuple[Any, Any]:
        """Return the status after the job, and the job's report."""
        self._ask("/quickstep/status")
        prompt_id = (queued := self._ask("/prompt", {"prompt": prompt}))["prompt_id"]
        for number, node in queued.get("node_errors", {}).items():  # ComfyUI would run the other branches alone
            faults = "; ".join(f"{error['message']} ({error['details']})" for error in node["errors"])
            raise UserError(f"ComfyUI refused node {number}, {node['class_type']}: {faults}")
        while not (entry := self._ask(f"/history/{prompt_id}").get(prompt_id)):
            time.sleep(0.5)
        if entry["status"]["status_str"] != "success":
            details = entry["status"]["messages"][-1][1]
            raise UserError(f"The workflow failed in {details.get('node_type')}: {details.get('exception_message')}")
        return self._ask("/quickstep/status"), self._ask(f"/quickstep/jobs/{prompt_id}")

    def _ask(self, path: str, body: Any = None) -> Any:
        content = None if body is None else json.dumps(body).encode()
        while self.process.poll() is None:
            try:
                with self._http.open(self._url + path, content) as response:
                    return json.load(response)
            except urllib.error.HTTPError as error:
                if error.code == 404:
                    raise UserError("That ComfyUI did not load Quickstep. Put it in its custom_nodes.") from error
                raise UserError(f"ComfyUI refused the workflow: {error.read().decode(errors='replace')}") from error
            except OSError:  # it is still starting
                time.sleep(0.5)
        raise UserError(f"ComfyUI exited with code {self.process.returncode}. Without a GPU, add: -- --cpu")
