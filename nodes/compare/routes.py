"""The routes under /quickstep/compare."""

from collections.abc import Callable
from typing import Any

from aiohttp import web

from ...compilers.runtime.status import STATUS
from ...compilers.support.errors import UserError
from ...compilers.support.machine import unsupported
from ...compilers.support.privacy import without_secrets
from ...switch import is_locked, parse_answer
from ..boundary.names import Feature, HostChanged, require
from ..serving import as_route
from .contenders import faster_settings, torch_compile
from .job import CompareJob, find_job
from .summary import MEDIA_TYPES, page

_MAX_BYTES = 64 * 2**20


def register(routes: Any) -> None:
    """Add Compare's routes to the server's table."""
    routes.post("/quickstep/compare/plan")(as_route(_plan, _MAX_BYTES))
    routes.post("/quickstep/compare")(as_route(_start, _MAX_BYTES))
    routes.get("/quickstep/compare/{id}")(_for_job(_state))
    routes.post("/quickstep/compare/{id}/cancel")(_for_job(_cancel))
    routes.get("/quickstep/compare/{id}/page")(_for_job(_page))
    routes.get("/quickstep/compare/{id}/files/{name}")(_for_job(_file))


def _new_job(body: Any) -> CompareJob:
    """Return the job that a request asks for, without queueing it. Raise if this server can't run it."""
    if is_locked(STATUS):
        raise PermissionError("QUICKSTEP_LOCKED is set on this server, and Compare would build blocks.")
    if reason := unsupported():
        raise UserError(f"Quickstep can't run here: {reason}.")
    try:
        require(Feature.SWITCH, Feature.JOBS, Feature.BLOCKS, Feature.COMPARE)
    except HostChanged as error:
        raise UserError(f"Compare can't run, because {error}.") from error
    if not isinstance(body, dict) or not isinstance(body.get("prompt"), dict):
        raise UserError('Send {"prompt": ...}, with a workflow in the API format.')
    others = faster_settings() if parse_answer("faster", body.get("faster", False)) else []
    others += torch_compile() if parse_answer("torch_compile", body.get("torch_compile", False)) else []
    # Some packs' nodes read the page's form of the workflow.
    extra_data = {"extra_pnginfo": {"workflow": body["workflow"]}} if "workflow" in body else {}
    return CompareJob(body["prompt"], others, extra_data)


def _plan(request: web.Request, body: Any) -> dict[str, Any]:
    """Say how many runs a job would take, and how long."""
    schedule = _new_job(body).schedule
    return {"runs": schedule.runs, "text": schedule.announcement()}


def _start(request: web.Request, body: Any) -> dict[str, Any]:
    """Queue a job, and return its id."""
    job = _new_job(body)
    announcement = job.schedule.announcement()
    job.start()
    return {"id": job.id, "text": announcement}


def _for_job(answer: Callable[[CompareJob, web.Request], Any]) -> Any:
    """Return a route that calls `answer` with the job that its path names, or gives a 404."""

    def find_and_answer(request: web.Request, body: Any) -> Any:
        if (job := find_job(request.match_info["id"])) is None:
            return _not_found("That Compare job is not known. The last eight are kept until ComfyUI restarts.")
        return answer(job, request)

    return as_route(find_and_answer)


def _not_found(message: str) -> web.Response:
    """Return a 404 with a message for the user."""
    return web.json_response({"error": message}, status=404)


def _state(job: CompareJob, request: web.Request) -> dict[str, Any]:
    """Return a job's state, with its progress, error or result."""
    data = job.as_data()
    return data | {"error": without_secrets(data["error"]) or None}


def _cancel(job: CompareJob, request: web.Request) -> dict[str, Any]:
    """Cancel a job, and return its state. A running job ends a moment later."""
    job.cancel()
    return _state(job, request)


def _page(job: CompareJob, request: web.Request) -> web.Response:
    """Return a job's result as HTML. With `?download` it is one file that holds its media."""
    if job.result is None:
        return _not_found("That Compare job has no result.")
    is_one_file = "download" in request.query
    headers = {"Content-Disposition": 'attachment; filename="quickstep-compare.html"'} if is_one_file else {}
    return web.Response(text=page(job.result, job.folder, is_one_file), content_type="text/html", headers=headers)


def _file(job: CompareJob, request: web.Request) -> web.StreamResponse:
    """Serve one of a job's images, videos or sounds by its name."""
    files = {file.name: file for file in job.folder.iterdir()} if job.result else {}
    if (file := files.get(request.match_info["name"])) is None:
        return _not_found("That Compare job has no such file.")
    return web.FileResponse(file, headers={"Content-Type": MEDIA_TYPES[file.suffix]})
