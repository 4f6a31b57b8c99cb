"""A real ComfyUI server on the loopback interface, driven through its HTTP API."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import requests
import torch
from safetensors.torch import load_file

from .host import PROJECT, comfyui_path, work_folder
from .portable import link_folder
from .workflows import Node, to_prompt


class WorkflowError(Exception):
    pass


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the relative L2 distance."""
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for(condition: Callable[[], Any], seconds: float, what: str) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        waited = time.monotonic() - deadline + seconds
        time.sleep(min(0.5, 0.05 + waited / 100))  # asking often would take a core from what is awaited
    return result


class Server:
    def __init__(
        self,
        folder: Path,
        cache: Path,
        flags: Sequence[str] = ("--cpu",),
        env: Mapping[str, str] | None = None,
        packs: Mapping[str, Path] | None = None,
        models: Mapping[str, Path] | None = None,
        comfyui: Path | None = None,
    ) -> None:
        self.folder = folder
        (folder / "custom_nodes").mkdir(parents=True, exist_ok=True)
        links = {"harness": Path(__file__).with_name("pack"), **(packs or {"Quick-step v1.0": PROJECT})}
        for name, target in links.items():
            if not (link := folder / "custom_nodes" / name).exists():
                link_folder(link, target)
        seeded = {kind: work_folder() / "models" / kind for kind in ("diffusion_models", "loras", "controlnet", "vae")}
        paths = {"harness": {kind: str(path) for kind, path in (seeded | dict(models or {})).items()}}
        (folder / "paths.yaml").write_text(json.dumps(paths))

        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._http = requests.Session()
        self._http.trust_env = False
        options = {
            "--listen": "127.0.0.1",
            "--port": port,
            "--base-directory": folder,
            "--extra-model-paths-config": folder / "paths.yaml",
            "--database-url": f"sqlite:///{folder / 'db'}",
        }
        if front_end := os.environ.get("QUICKSTEP_TEST_FRONT_END"):
            options["--front-end-root"] = front_end
        arguments = [str(word) for pair in options.items() for word in pair]
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, (comfyui or comfyui_path()) / "main.py", *arguments, "--disable-api-nodes", *flags],
                env={**os.environ, "QUICKSTEP_CACHE": str(cache), **(env or {})},
                cwd=folder,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self) -> "Server":
        try:
            wait_for(self._is_up, 300, "the server to start")
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def stop(self) -> None:
        for process in self.children() if self.process.poll() is None else []:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.kill()
        self.process.wait()

    def children(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(encoding="utf-8", errors="replace")

    def get(self, path: str) -> Any:
        if self.process.poll() is not None:
            raise RuntimeError(f"The server has exited with code {self.process.returncode}:\n{self.log[-3000:]}")
        return self._http.get(self.url + path, timeout=300).json()

    def post(self, path: str, body: Any = None, **more: Any) -> requests.Response:
        return self._http.post(self.url + path, json=body or {}, timeout=300, **more)

    def status(self) -> Any:
        return self.get("/quickstep/status")

    def metrics(self) -> str:
        return self._http.get(f"{self.url}/quickstep/metrics", timeout=300).text

    def report(self) -> Any:
        """Return Quickstep's report of the job that was queued last."""
        return self.get(f"/quickstep/jobs/{self.last_prompt_id}")

    def runs(self) -> list[Any]:
        return [run for network in self.report()["networks"] for run in network["runs"]]

    def wait_until_prepared(self) -> None:
        wait_for(lambda: self.report()["is_final"], 1200, "the work in the background")

    def code_for(self, name: str, is_trusted: bool = True) -> str:
        """Ask for the code that allows a change of trust, and read it from the console, as the owner would."""
        assert self.post("/quickstep/trust/check", {"name": name, "trusted": is_trusted}).ok
        return self.last_code

    @property
    def last_code(self) -> str:
        return str(re.findall(r"into the panel: (\S+)", self.log)[-1])

    def queue(self, output: Node, **more: Any) -> str:
        response = self.post("/prompt", {"prompt": to_prompt(output), **more})
        if not response.ok:
            raise WorkflowError(response.text)
        self.last_prompt_id = str(response.json()["prompt_id"])
        return self.last_prompt_id

    def start_compare(self, output: Node | dict[str, Any], **options: Any) -> str:
        prompt = to_prompt(output) if isinstance(output, Node) else output
        response = self.post("/quickstep/compare", {"prompt": prompt, **options})
        if not response.ok:
            raise WorkflowError(response.json()["error"])
        return str(response.json()["id"])

    def finish_compare(self, job: str) -> Any:
        wait_for(lambda: self.get(f"/quickstep/compare/{job}")["progress"] is None, 3600, "Compare")
        return self.get(f"/quickstep/compare/{job}")

    def compare(self, output: Node | dict[str, Any], **options: Any) -> Any:
        """Run Compare, and return the job's last state."""
        return self.finish_compare(self.start_compare(output, **options))

    def finish(self, prompt_id: str, seconds: float = 3600) -> Any:
        """Wait for a prompt and return its history entry."""
        return wait_for(lambda: self.get(f"/history/{prompt_id}").get(prompt_id), seconds, "the workflow")

    def run(self, output: Node) -> Any:
        """Run a workflow and return what its output node shows."""
        return self._shown(self.queue(output))

    def _shown(self, prompt_id: str, seconds: float = 3600) -> Any:
        entry = self.finish(prompt_id, seconds)
        if entry["status"]["status_str"] != "success":
            details = entry["status"]["messages"][-1][1]
            raise WorkflowError(details.get("exception_message", "interrupted") + "".join(details.get("traceback", [])))
        times = {name: details["timestamp"] for name, details in entry["status"]["messages"]}
        self.last_seconds = (times["execution_success"] - times["execution_start"]) / 1000
        return next(iter(entry["outputs"].values()), {})

    def latent(self, samples: Node) -> torch.Tensor:
        return self._saved(self.run(saving(samples)))

    def latent_of(self, prompt_id: str, seconds: float = 3600) -> torch.Tensor:
        """Wait for a queued `saving` workflow."""
        return self._saved(self._shown(prompt_id, seconds))

    def _saved(self, shown: Any) -> torch.Tensor:
        (saved,) = shown["latents"]
        return load_file(self.folder / "output" / saved["subfolder"] / saved["filename"])["latent_tensor"]

    def _is_up(self) -> bool:
        with contextlib.suppress(requests.ConnectionError):
            return bool(self.get("/queue"))
        return False


def saving(samples: Node) -> Node:
    return Node("SaveLatent", samples=samples, filename_prefix="latent")
