"""Compare a workflow with and without Quickstep, on a ComfyUI of our own, and write the result as one page."""

import os
import sys
import time
from pathlib import Path
from typing import Any

from ..compilers.support.environment import unquoted
from ..compilers.support.errors import UserError
from .server import Server, own_server
from .warm import read_workflow, require_backend


def compare(options: Any) -> Any:
    """Run Compare on a workflow, write its page, and return the result with the path of that `page`.

    With `--check`, run nothing and return the prompt.
    """
    workflow = Path(unquoted(options.workflow)).expanduser()
    prompt = read_workflow(workflow, options.backend)
    page = _page_for(workflow, options.output)
    if options.check:
        return prompt
    request = {"prompt": prompt, "faster": options.faster, "torch_compile": options.torch_compile}
    with own_server(options.comfyui, options.flags, options.backend) as server:
        job = server.ask("/quickstep/compare", request)
        print(f"{job['text']} Ctrl+C cancels.", file=sys.stderr, flush=True)
        result = _follow(job["id"], server)
        html = server.fetch(f"/quickstep/compare/{job['id']}/page?download")
    try:
        page.write_bytes(html)
    except OSError as error:
        raise UserError(f"{page} can't be written: {error.strerror}. The result was:\n{result['markdown']}") from error
    if options.backend is not None:
        with_quickstep = result["contenders"][1]  # the first is plain ComfyUI
        require_backend(options.backend, {"networks": with_quickstep["networks"], "remarks": []})
    return result | {"page": str(page)}


def _page_for(workflow: Path, chosen: str) -> Path:
    """Return where to write the page: `chosen`, or WORKFLOW-compare.html in that folder, or here if it is "".

    Raise UserError, before the long work, for a path that can't be written or is not HTML. An existing page passes.
    """
    page = Path(unquoted(chosen) or ".").expanduser().absolute()
    if page.is_dir():
        page /= f"{workflow.stem}-compare.html"
    if page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output must name a folder that exists, or a file that ends in .html, and not {chosen}.")
    if not page.parent.is_dir() or not os.access(page if page.exists() else page.parent, os.W_OK):
        raise UserError(f"{page} can't be written. Choose another place with --output.")
    return page


def _follow(job_id: str, server: Server) -> Any:
    """Print the job's progress after each run, and return its result. Raise UserError if it fails or is cancelled."""
    shown = None
    while True:
        job = server.ask(f"/quickstep/compare/{job_id}")
        progress = job["progress"]
        if not progress:
            break
        if progress["share"] != shown:
            shown = progress["share"]
            print(f"Compare: {shown:.0%}. {progress['text']}.", file=sys.stderr, flush=True)
        time.sleep(1)
    if job["result"] is None:
        raise UserError(job["error"] or "Compare was cancelled.")
    return job["result"]
