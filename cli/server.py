"""A ComfyUI of our own, on which a command runs a workflow."""

import contextlib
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
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..compilers.support.environment import unquoted, variable
from ..compilers.support.errors import MALFORMED, UserError


@contextlib.contextmanager
def own_server(comfyui: str, flags: Sequence[str], backend: str | None) -> Iterator["Server"]:
    """Start ComfyUI, wait without a time limit until it answers, and kill it after the context.

    Its outputs are deleted then. From now on, SIGTERM makes this process raise SystemExit.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the server is stopped too
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        server = Server(_find_comfyui(comfyui), Path(folder), flags, backend)
        try:
            server.ask("/quickstep/status")
            yield server
        finally:
            server.process.kill()
            server.process.wait()


def _find_comfyui(chosen: str) -> Path:
    """Return ComfyUI's folder, or raise UserError.

    It is sought in `chosen` or else COMFYUI_PATH. With neither, it is a folder above this file, or the current one.
    """
    chosen = unquoted(chosen) or variable("COMFYUI_PATH")
    if chosen:
        folders = [Path(chosen).expanduser().absolute(), Path(chosen, "ComfyUI").expanduser().absolute()]
    else:
        folders = [*Path(__file__).parents, Path.cwd()]
    for folder in folders:
        if (folder / "main.py").is_file() and (folder / "comfy").is_dir():
            return folder
    raise UserError(f"ComfyUI was not found{f' in {chosen}' if chosen else ''}. Name its folder with --comfyui.")


class Server:
    """A ComfyUI process on a free local port, which writes its outputs into `scratch`."""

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

    def ask(self, path: str, body: Any = None) -> Any:
        """Send a request as `fetch` does, and return the reply's JSON."""
        return json.loads(self.fetch(path, body))

    def fetch(self, path: str, body: Any = None) -> bytes:
        """GET a path, or POST `body` to it as JSON, and return the reply.

        A GET is tried again for as long as the process lives, and a POST is sent only once. Raise UserError if the
        server refuses the request, has exited, or does not answer a POST.
        """
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, content, {"Content-Type": "application/json"})
        while self.process.poll() is None:
            try:
                with self._http.open(request) as response:
                    return bytes(response.read())
            except urllib.error.HTTPError as error:
                raise UserError(_refusal(path, error)) from error
            except OSError as error:
                if content is not None:  # it may have arrived, and must not queue the workflow twice
                    raise UserError(f"ComfyUI did not answer ({error}).") from error
                time.sleep(0.5)  # it is still starting
        raise UserError(f"ComfyUI exited with code {self.process.returncode}. Without a GPU, add: -- --cpu")


def _refusal(path: str, error: urllib.error.HTTPError) -> str:
    """Return the message for the user about a request that the server refused."""
    if error.code in (404, 405):
        return "That ComfyUI did not load this Quickstep. Put it in its custom_nodes."
    text = error.read().decode(errors="replace")
    with contextlib.suppress(*MALFORMED):
        if path.startswith("/quickstep/"):
            return str(json.loads(text)["error"])
    return f"ComfyUI refused the workflow: {text}"
