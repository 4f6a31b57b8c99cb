"""Quickstep's side of ComfyUI's web server."""

import asyncio
import html
import ipaddress
import json
import sys
from collections.abc import Callable, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from aiohttp import web

from ..compilers.cache import upkeep
from ..compilers.cache.store import Store, write_whole
from ..compilers.hub import trust
from ..compilers.hub.address import parse_address
from ..compilers.runtime.status import STATUS
from ..compilers.support.environment import cache_folder
from ..compilers.support.errors import MALFORMED, UserError, summary
from ..compilers.support.installation import command
from ..compilers.support.machine import unsupported
from ..compilers.support.switch import parse_setting, read_switch, saved_switch, switch_file
from .comfy.kernels.advice import missing_kernels
from .everywhere import is_implicit, speed_up
from .sources import OUR_NODES, find_sources

_MOST_BYTES, _MOST_PROMPT_BYTES = 64 * 2**10, 4 * 2**20
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "CF-Connecting-IP", "Via")


def server() -> Any:
    """Return the running server, or None where ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def register(before_prompt: Callable[[], None]) -> None:
    def on_prompt(request: Any) -> Any:
        before_prompt()
        return speed_up(request, server())

    async def on_startup(app: web.Application) -> None:
        server().add_on_prompt_handler(on_prompt)  # after those of all packs, which then see the prompt as it was sent

    if (running := server()) is None:
        return
    running.routes.get("/quickstep/status")(_route(lambda request, body: STATUS.report()))
    running.routes.get("/quickstep/overview")(_route(_overview))
    running.routes.get("/quickstep/computer")(_route(_computer))
    running.routes.get("/quickstep/diagnostics")(_route(_diagnostics))
    running.routes.post("/quickstep/cache/clear")(_route(_clear_cache))
    running.routes.post("/quickstep/trust")(_route(_trust))
    running.routes.post("/quickstep/switch")(_route(_set_switch))
    running.routes.post("/quickstep/places")(_route(_places, _MOST_PROMPT_BYTES))
    running.app.on_startup.append(on_startup)


def web_directory() -> str | None:
    """ComfyUI serves it under our folder's name, and fails to if that has a space, as in "Quickstep (1)"."""
    root = Path(__file__).parents[1]
    if quote(root.name) == root.name:
        return "web"
    getattr(sys.modules.get("nodes"), "EXTENSION_WEB_DIRS", {})["quickstep"] = str(root / "web")
    return None


def write_on_node(text: str, node_ids: Sequence[str]) -> None:
    for node_id in filterfalse(is_implicit, node_ids) if server() is not None else ():
        server().send_progress_text(html.escape(text, quote=False), node_id)  # the page shows it as HTML


def _route(answer: Callable[[web.Request, Any], Any], most_bytes: int = _MOST_BYTES) -> Any:
    async def handle(request: web.Request) -> web.Response:
        try:
            if request.method == "POST" and not _is_from_our_page(request):
                raise PermissionError("Only ComfyUI's own page, or a script that sends JSON, may change this.")
            body = await _read_body(request, most_bytes) if request.method == "POST" else None
            return web.json_response(await asyncio.to_thread(answer, request, body))
        except web.HTTPRequestEntityTooLarge:
            return web.json_response({"error": f"A request may have at most {most_bytes >> 10} KiB."}, status=413)
        except (PermissionError, UserError, ValueError) as error:
            return web.json_response({"error": str(error)}, status=403 if isinstance(error, PermissionError) else 400)

    return handle


async def _read_body(request: web.Request, most_bytes: int) -> Any:
    try:
        return await request.clone(client_max_size=most_bytes).json()
    except (ValueError, LookupError, RecursionError) as error:
        raise UserError(f"The request can't be read as JSON ({summary(error, 100)}).") from error


def _is_from_our_page(request: web.Request) -> bool:
    """This holds even where --enable-cors-header opens ComfyUI's own routes."""
    origin = request.headers.get("Origin")
    is_same = origin is None or urlsplit(origin).netloc.lower() == request.host.lower()
    site = request.headers.get("Sec-Fetch-Site", "same-origin")
    return is_same and site == "same-origin" and request.content_type == "application/json"


def _is_local(request: web.Request) -> bool:
    """The host's name counts too, since another site's name can be made to resolve to this machine."""

    def is_loopback(name: str | None) -> bool:
        try:
            return name == "localhost" or ipaddress.ip_address(name or "").is_loopback
        except ValueError:
            return False

    is_relayed = any(header in request.headers for header in _PROXY_HEADERS)
    return is_loopback(request.remote) and is_loopback(request.url.host) and not is_relayed


def _overview(request: web.Request, body: Any) -> dict[str, Any]:
    cache = upkeep.survey(Store(cache_folder(), STATUS))
    return {
        "cache": {"bytes": cache["bytes"], "limit": cache["limit"], "packages": len(cache["packages"])},
        "trusted": [address.name for address in trust.trusted(STATUS.note)],
        "may_trust": _is_local(request),
        "switch": read_switch(STATUS),
        "missing_kernels": missing_kernels(),
    }


def _set_switch(request: web.Request, body: Any) -> dict[str, Any]:
    if not isinstance(body, dict):
        raise UserError('Send {"everywhere": true or false}, {"attention": "Fastest exact"} or both.')
    changes = {name: parse_setting(name, value) for name, value in body.items()}
    for name, source in read_switch(STATUS)["fixed"].items():
        if name in changes:
            raise UserError(f"The variable {source} sets this, on the machine that runs ComfyUI.")
    try:
        write_whole(switch_file(), json.dumps(saved_switch() | changes).encode())
    except OSError as error:
        raise UserError(f"The setting can't be saved ({error.strerror}). Set QUICKSTEP_CONFIG to a folder.") from error
    return _overview(request, body)


def _places(request: web.Request, body: Any) -> dict[str, Any]:
    """Say where "Speed up this workflow" is to put our nodes."""
    try:
        sources = find_sources(body["prompt"])
    except MALFORMED as error:
        raise UserError("The workflow can't be read, or its links form a circle.") from error
    open_ones = [source for source in sources if not (source.reaches_our_node or source.reaches_another_compiler)]
    places = [{"node": each.node_id, "slot": each.slot, "add": OUR_NODES[each.kind][0]} for each in open_ones]
    return {"places": places, "sources": len(sources)}


def _computer(request: web.Request, body: Any) -> dict[str, Any]:
    if reason := unsupported():
        return {"machine": {}, "best": None, "next_step": f"{reason}."}
    from ..compilers.runtime.diagnosis import diagnose  # loads the compiler

    return diagnose(probing=False)


def _diagnostics(request: web.Request, body: Any) -> dict[str, Any]:
    comfyui = getattr(sys.modules.get("comfyui_version"), "__version__", None)
    flags = [word for word in sys.argv[1:] if word.startswith("--") and "=" not in word]
    return {"comfyui": comfyui, "flags": flags, **_computer(request, body), "status": STATUS.report()}


def _clear_cache(request: web.Request, body: Any) -> dict[str, Any]:
    upkeep.clear(Store(cache_folder(), STATUS))
    return _overview(request, body)


def _trust(request: web.Request, body: Any) -> dict[str, Any]:
    if not _is_local(request):
        remedy = command("trust", "OWNER/NAME")
        raise PermissionError(f"Trust is set on the machine that runs ComfyUI. There, run {remedy}.")
    if not isinstance(body, dict) or not isinstance(body.get("name"), str) or type(body.get("trusted")) is not bool:
        raise UserError('Send {"name": "owner/name", "trusted": true or false}.')
    (trust.grant if body["trusted"] else trust.revoke)(parse_address(body["name"], may_be_owner=True))
    return _overview(request, body)
