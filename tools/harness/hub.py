"""A Hugging Face Hub on the loopback interface, with the routes that huggingface_hub uses for files."""

import base64
import contextlib
import hashlib
import json
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote, urlsplit

TOKEN = "hf_loopback"


@dataclass
class Repo:
    name: str
    private: bool = False
    gated: bool = False
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    history: list[str] = field(default_factory=list)

    @property
    def files(self) -> dict[str, bytes]:
        return self.commits[self.history[-1]] if self.history else {}

    def commit(self, files: dict[str, bytes], merged: bool = True) -> str:
        sha = hashlib.sha1(repr((self.name, len(self.commits), files)).encode()).hexdigest()
        self.commits[sha] = self.files | files
        self.history += [sha] * merged
        return sha


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[str, Repo] = {}
        self.requests: list[str] = []
        self.rate_limited = self.cutting = False
        #: Seconds to wait in the middle of each package.
        self.pause = 0.0
        #: A request whose path holds this gets no answer until the event is set.
        self.stalling, self.goes_on = "\0", threading.Event()
        self.before_commit: Callable[[], Any] = lambda: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def add(self, name: str, files: dict[str, bytes], **access: bool) -> Repo:
        repo = self.repos[name.lower()] = Repo(name, **access)
        repo.commit(files)
        return repo

    @property
    def downloads(self) -> list[str]:
        return [request for request in self.requests if request.startswith("GET") and request.endswith(".pt2")]


class _Handler(BaseHTTPRequestHandler):
    server: LoopbackHub

    def log_message(self, *args: Any) -> None:
        pass

    def _send(self, code: int, body: Any = None, **headers: str) -> None:
        content = body if isinstance(body, bytes) else json.dumps(body or {} if body != [] else []).encode()
        self.send_response(code)
        for name, value in {"Content_Length": str(len(content)), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            is_cut = self.server.cutting and self.path.endswith(".pt2")
            self.wfile.write(content[: len(content) // 2])
            time.sleep(self.server.pause * self.path.endswith(".pt2"))
            with contextlib.suppress(ConnectionError):  # the client may have been killed
                self.wfile.write(b"" if is_cut else content[len(content) // 2 :])

    def _answer(self) -> None:
        hub, path = self.server, urlsplit(self.path).path
        if hub.stalling in path:
            hub.goes_on.wait()
        hub.requests.append(f"{self.command} {path}")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        has_token = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if hub.rate_limited:
            return self._send(429)
        if path == "/api/validate-yaml":
            return self._send(200)
        if self.command == "POST" and not has_token:
            return self._send(401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            is_new = name.lower() not in hub.repos
            if is_new:
                hub.add(
                    name, {".gitattributes": b""}, private=asked.get("private") or asked.get("visibility") == "private"
                )
            return self._send(200 if is_new else 409, {"url": f"{hub.url}/{name}"})

        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)(?:/(.*))?)?", path)
        repo = hub.repos.get(match[1].lower()) if match else None
        if match is None or repo is None or (repo.private and not has_token):
            return self._send(404 if has_token else 401, X_Error_Code="RepoNotFound")
        route, revision = match[2] or "revision", unquote(match[3] or "main")
        sha = repo.history[-1] if revision == "main" else revision
        if sha not in repo.commits:
            return self._send(404, X_Error_Code="RevisionNotFound")
        if route == "resolve" and repo.gated and not has_token:
            return self._send(401, X_Error_Code="GatedRepo")
        return getattr(self, f"_{route}")(repo, sha, unquote(match[4] or ""), body)

    do_GET = do_HEAD = do_POST = _answer

    def _revision(self, repo: Repo, sha: str, *unused: Any) -> None:
        self._send(200, {"id": repo.name, "sha": sha, "private": repo.private})

    def _commits(self, repo: Repo, *unused: Any) -> None:
        common = {"authors": [], "date": "2020-01-01T00:00:00.000Z", "title": "", "message": ""}
        self._send(200, [{"id": sha} | common for sha in repo.history])

    def _tree(self, repo: Repo, sha: str, *unused: Any) -> None:
        files = repo.commits[sha].items()
        self._send(200, [{"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files])

    def _resolve(self, repo: Repo, sha: str, name: str, body: bytes) -> None:
        if (data := repo.commits[sha].get(name)) is None:
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        return self._send(200, data, ETag=f'"{_oid(data)}"', X_Repo_Commit=sha)

    def _preupload(self, repo: Repo, sha: str, name: str, body: bytes) -> None:
        files = json.loads(body)["files"]
        self._send(200, {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]})

    def _commit(self, repo: Repo, sha: str, name: str, body: bytes) -> None:
        self.server.before_commit()
        header, *files = [json.loads(line)["value"] for line in body.splitlines()]
        if header.get("parentCommit", repo.history[-1]) != repo.history[-1]:
            return self._send(412, {"error": "A commit has happened since."})
        sha = repo.commit({file["path"]: base64.b64decode(file["content"]) for file in files})
        return self._send(200, {"commitUrl": f"{self.server.url}/{repo.name}/commit/{sha}", "commitOid": sha})


def _oid(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
