"""Quickstep's side of ComfyUI's web server."""

import sys
from collections.abc import Callable
from typing import Any

from aiohttp import web

from ..compilers.status import STATUS


def _server() -> Any:
    """Return the running server, or None where ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def register(before_prompt: Callable[[], None]) -> None:
    def on_prompt(request: Any) -> Any:
        before_prompt()
        return request

    if (server := _server()) is not None:
        server.routes.get("/quickstep/status")(_status)
        server.add_on_prompt_handler(on_prompt)


def write_on_node(text: str, node_id: str | None) -> None:
    if node_id is not None and (server := _server()) is not None:
        server.send_progress_text(text, node_id)


async def _status(request: web.Request) -> web.Response:
    return web.json_response(STATUS.report())
