"""How Quickstep answers through ComfyUI's web server, and whom."""

import asyncio
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from aiohttp import web

from ..compilers.support.containment import reason_for
from ..compilers.support.errors import UserError, summary
from ..compilers.support.privacy import without_secrets
from ..compilers.support.reporter import log
from .boundary.names import server

_ROOT = Path(__file__).parents[1]


def serve_files() -> str | None:
    """Have our scripts, help pages and example workflows served, and return the value for `WEB_DIRECTORY`.

    ComfyUI serves our files under our folder's name, and fails to if a link must quote that. The scripts are then
    registered under another name, and the result is None. The page also asks for help under only the part of the name
    before a dot or an @.
    """
    if server() is not None:
        _serve("/extensions", re.split("[.@]", _ROOT.name)[0], "/docs", _ROOT.glob("web/docs/*"))
        _serve("/workflow_templates", _ROOT.name, "", _ROOT.glob("example_workflows/*"))
    if quote(_ROOT.name) == _ROOT.name:
        return "web"
    getattr(sys.modules.get("nodes"), "EXTENSION_WEB_DIRS", {})["quickstep"] = str(_ROOT / "web")
    return None


def _serve(start: str, pack: str, end: str, files: Iterable[Path]) -> None:
    """Add a route that serves these files, and no others, at `<start>/<pack><end>/<file name>`.

    Any character in the link matches one in `pack` that is not a letter, a digit or an underscore.
    """
    by_name = {file.name: file for file in files}
    pattern = re.sub(r"\W", ".", pack)

    async def handle(request: web.Request) -> web.FileResponse:
        """Send the named file, or answer with 404."""
        file = by_name.get(request.match_info["name"])
        if file is None:
            raise web.HTTPNotFound
        return web.FileResponse(file)

    server().routes.get(f"{start}/{{pack:{pattern}}}{end}/{{name}}")(handle)


def as_route(answer: Callable[[web.Request, Any], Any], max_bytes: int = 64 * 2**10) -> Any:
    """Return an aiohttp handler that calls `answer(request, body)` in a thread, and sends the result.

    `body` is the JSON of a POST, of at most `max_bytes`, and otherwise None. A result that is not a response is sent as
    JSON. An error is sent as {"error": message}, with the status 400, 403, 413 or 500. A POST that is not JSON, or
    comes from another site's page, gets 403 before `answer` is called.
    """

    async def handle(request: web.Request) -> web.StreamResponse:
        """Check the request, answer it, and turn any error into a reply."""
        try:
            if request.method == "POST" and not _is_from_our_page(request):
                raise PermissionError("Only ComfyUI's own page, or a script that sends JSON, may change this.")
            body = await _read_body(request, max_bytes) if request.method == "POST" else None
            reply = await asyncio.to_thread(answer, request, body)
            status = 200
        except web.HTTPRequestEntityTooLarge:
            reply = {"error": f"A request may have at most {max_bytes >> 10} KiB."}
            status = 413
        except (PermissionError, UserError, ValueError) as error:
            reply = {"error": without_secrets(str(error))}
            status = 403 if isinstance(error, PermissionError) else 400
        except Exception as error:
            log.error("Quickstep could not answer %s.", request.path, exc_info=error)
            reply = {"error": without_secrets(f"This failed, because {reason_for(error).details}.")}
            status = 500
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply, status=status)

    return handle


async def _read_body(request: web.Request, max_bytes: int) -> Any:
    """Return a request's JSON. Raise UserError if it is not JSON, and aiohttp's 413 if it is too large."""
    try:
        return await request.clone(client_max_size=max_bytes).json()
    except (ValueError, LookupError, RecursionError) as error:
        raise UserError(f"The request can't be read as JSON ({summary(error, 100)}).") from error


def _is_from_our_page(request: web.Request) -> bool:
    """Say whether a script, ComfyUI's own page, or the one page that --enable-cors-header names has sent this.

    Behind a proxy that rewrites Host, only the browser knows that the page is ours, and over plain HTTP it doesn't say.
    Such a request is taken where that flag lets in every origin. A request whose content type is not JSON never passes.
    """
    origin = request.headers.get("Origin")
    site = request.headers.get("Sec-Fetch-Site")
    flags = getattr(sys.modules.get("comfy.cli_args"), "args", None)
    allowed = getattr(flags, "enable_cors_header", None)
    if request.content_type != "application/json":
        return False
    if origin is not None and origin == allowed:
        return True
    if site is not None:
        return site == "same-origin"
    if origin is None or urlsplit(origin).netloc.lower() == request.host.lower():
        return True
    return allowed == "*" and urlsplit(origin).scheme == "http"
