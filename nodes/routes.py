"""The routes under /quickstep/."""

import json
import sys
from typing import Any

import comfy.model_management
import filelock
from aiohttp import web

from ..compilers.cache import upkeep
from ..compilers.cache.store import Store, write_whole
from ..compilers.hub import trust
from ..compilers.hub.address import Address, parse_address
from ..compilers.hub.places import download_folder
from ..compilers.runtime.status import STATUS
from ..compilers.support.environment import VERSION, cache_folder
from ..compilers.support.errors import MALFORMED, UserError
from ..compilers.support.machine import unsupported
from ..compilers.support.privacy import anonymiser, keep_private, with_texts, without_secrets
from ..switch import is_locked, parse_setting, plain_name, read_switch, saved_switch, switch_file
from . import metrics, ownership
from .boundary.names import Feature, require, server
from .comfy.kernels.advice import missing_kernels
from .compare import routes as compare_routes
from .everywhere import warm_up
from .jobs import job_report, recent_jobs
from .serving import as_route
from .sources import OUR_NODES, find_sources

#: The limit for a request that holds a whole prompt.
_MAX_PROMPT_BYTES = 4 * 2**20


def register() -> None:
    """Add our routes to ComfyUI's server, if one runs. Raise HostChanged if it lacks what they need."""
    running = server()
    if running is None:
        return
    require(Feature.ROUTES)
    running.routes.get("/quickstep/status")(
        as_route(lambda request, body: with_texts(without_secrets, STATUS.report()))
    )
    running.routes.get("/quickstep/jobs")(as_route(lambda request, body: with_texts(without_secrets, recent_jobs())))
    running.routes.get("/quickstep/jobs/{prompt_id}")(as_route(_job))
    running.routes.get("/quickstep/metrics")(as_route(_metrics))
    running.routes.get("/quickstep/overview")(as_route(_overview))
    running.routes.get("/quickstep/computer")(as_route(_computer))
    running.routes.get("/quickstep/diagnostics")(as_route(_diagnostics))
    running.routes.post("/quickstep/cache/clear")(as_route(_clear_cache))
    running.routes.post("/quickstep/trust")(as_route(_trust))
    running.routes.post("/quickstep/trust/check")(as_route(_check_name))
    running.routes.post("/quickstep/switch")(as_route(_set_switch))
    running.routes.post("/quickstep/places")(as_route(_places, max_bytes=_MAX_PROMPT_BYTES))
    compare_routes.register(running.routes)


def _job(request: web.Request, body: Any) -> Any:
    """Answer with one job's report, or with 404 if the job is not known."""
    report = job_report(request.match_info["prompt_id"].strip())
    if report is None:
        return web.json_response({"error": "There is no report of that job. The last 1,000 are kept."}, status=404)
    return with_texts(without_secrets, report)


def _metrics(request: web.Request, body: Any) -> web.Response:
    """Answer with the metrics, in the text format of Prometheus."""
    return web.Response(body=metrics.metrics().encode(), headers={"Content-Type": metrics.CONTENT_TYPE})


def _require_unlocked() -> None:
    """Raise PermissionError if QUICKSTEP_LOCKED is true, or can't be read."""
    if is_locked(STATUS):
        raise PermissionError("QUICKSTEP_LOCKED is set on this server, so no request can change its cache or settings.")


def _overview(request: web.Request, body: Any) -> dict[str, Any]:
    """Answer with what the panel shows of the cache, trust, the switch and missing attention kernels."""
    cache = upkeep.survey(Store(cache_folder(), STATUS))
    problems: list[str] = []
    try:
        trusted = trust.trusted(problems.append)
    except UserError as error:
        trusted = []
        problems = [str(error)]
    return {
        "cache": {"bytes": cache["bytes"], "limit": cache["limit"], "packages": len(cache["packages"])},
        "downloads": download_folder(),
        "trusted": [address.name for address in trusted],
        "trusted_by_variable": [address.name for address in trust.trusted_by_variable()],
        "trust_problems": problems,
        "switch": _switch(),
        "is_locked": is_locked(STATUS),
        "missing_kernels": missing_kernels(),
    }


def _switch() -> dict[str, Any]:
    """Return the switch's settings without secrets, and keep its repositories' names out of the diagnostics."""
    settings = read_switch(STATUS)
    keep_private(*settings["repositories"])
    return settings | {"repositories": list(map(without_secrets, settings["repositories"]))}


def _set_switch(request: web.Request, body: Any) -> dict[str, Any]:
    """Save the settings in the request, and answer with the overview.

    Raise UserError for an invalid value, an untrusted repository, or a change to what an environment variable sets.
    Raise PermissionError on a locked server. Settings that are not sent stay, and a switch that is on is warmed up.
    """
    _require_unlocked()
    if not isinstance(body, dict):
        raise UserError('Send the settings to change, such as {"everywhere": true, "attention": "Fastest exact"}.')
    given = {plain_name(name): value for name, value in body.items()}
    present = read_switch(STATUS)
    changes = {name: parse_setting(name, value) for name, value in given.items() if name != "fixed"}
    for name in changes.get("repositories", ()):
        trust.require_trust(parse_address(name))
    for name, source in present["fixed"].items():
        if changes.pop(name, present[name]) != present[name]:
            raise UserError(f"The variable {source} sets this, on the machine that runs ComfyUI.")
    try:
        (file := switch_file()).parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(file.with_suffix(".lock")):  # or two requests at once would lose one's change
            write_whole(file, json.dumps(saved_switch() | changes).encode())
    except OSError as error:
        raise UserError(f"The setting can't be saved ({error.strerror}). Set QUICKSTEP_CONFIG to a folder.") from error
    warm_up()
    return _overview(request, body)


def _places(request: web.Request, body: Any) -> dict[str, Any]:
    """Say where "Speed up this workflow" is to put our nodes.

    `places` leaves out the sources that already lead to a compile node, and `sources` counts all. Raise UserError for a
    malformed prompt.
    """
    try:
        sources = find_sources(body["prompt"])
    except MALFORMED as error:
        raise UserError("The workflow can't be read, or its links form a circle.") from error
    uncompiled = [source for source in sources if not source.is_already_compiled]
    places = [{"node": source.node_id, "slot": source.slot, "add": OUR_NODES[source.kind]} for source in uncompiled]
    return {"places": places, "sources": len(sources), "switch": _switch()}


def _computer(request: web.Request, body: Any) -> dict[str, Any]:
    """Answer with what works on this machine and what to install next, without building a test."""
    if reason := unsupported():
        return {"machine": {}, "best": None, "next_step": f"{reason}."}
    from ..compilers.runtime.diagnosis import diagnose  # loads the compiler

    return diagnose(probing=False, device=comfy.model_management.get_torch_device())


def _diagnostics(request: web.Request, body: Any) -> dict[str, Any]:
    """Answer with the anonymised versions, flags, settings and last job, for a bug report."""
    versions = {"quickstep": VERSION, "comfyui": getattr(sys.modules.get("comfyui_version"), "__version__", None)}
    flags = [word for word in sys.argv[1:] if word.startswith("--") and "=" not in word]
    overview = _overview(request, body)
    jobs = recent_jobs()["jobs"][-1:]  # the last one, if there is any
    state = {name: overview[name] for name in ("switch", "trust_problems")}
    state["last_run"] = [job["networks"] for job in jobs]
    state["last_failure"] = next((job["failure"]["message"] for job in jobs if job["failure"]), None)
    report = {**_computer(request, body), **state, "status": STATUS.report()}
    return {**versions, "flags": flags, **with_texts(anonymiser(), report)}


def _clear_cache(request: web.Request, body: Any) -> dict[str, Any]:
    """Clear the cache, and answer with the overview.

    Raise PermissionError on a locked server.
    """
    _require_unlocked()
    upkeep.clear(Store(cache_folder(), STATUS))
    return _overview(request, body)


def _trust(request: web.Request, body: Any) -> dict[str, Any]:
    """Grant or withdraw trust, and answer with the overview. Raise PermissionError without the console's code."""
    address = _address_to_trust(body)
    ownership.spend(body.get("code"), address, body["trusted"])
    if body["trusted"]:
        trust.grant(address)
    else:
        trust.revoke(address)
    return _overview(request, body) | {"warning": trust.warning_about(address) if body["trusted"] else None}


def _check_name(request: web.Request, body: Any) -> dict[str, Any]:
    """Say what the same request to /quickstep/trust would name, and have the console show its code.

    Only the owner may learn whether a folder exists. So only a request with the right code gets the `warning`. That
    code is not used up, nor shown again.
    """
    address = _address_to_trust(body)
    warning = trust.warning_about(address) if body["trusted"] else None
    if ownership.is_right(body.get("code"), address, body["trusted"]):
        return {"name": address.name, "warning": warning}
    ownership.show_code(address, body["trusted"], warning)
    return {"name": address.name, "warning": None}


def _address_to_trust(body: Any) -> Address:
    """Return the address in a request about trust.

    Raise PermissionError on a locked server, and UserError for a malformed request.
    """
    _require_unlocked()
    if not isinstance(body, dict) or not isinstance(body.get("name"), str) or type(body.get("trusted")) is not bool:
        raise UserError('Send {"name": "owner/name", "trusted": true or false, "code": ...}.')
    return parse_address(body["name"], may_be_owner=True)
