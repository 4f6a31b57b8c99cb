"""A Compare result in words, as a Markdown table, and as a page."""

import base64
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from ...compilers.support.reporter import counted

_PAGE = Path(__file__).with_name("page")
MEDIA_TYPES = {".png": "image/png", ".webm": "video/webm", ".wav": "audio/wav"}


def headline(result: dict[str, Any]) -> str:
    """Return the one sentence that says who won, or that nobody did."""
    plain, ours, *_ = result["contenders"]
    if not result["is_timed"]:
        return "This device is emulated, so its speed was not measured."
    if result["winner"] is None:
        return "Too close to call: the gap is under 3%, or within the spread of the rounds."
    if result["winner"] == ours["name"]:
        times = f"{_seconds(ours['seconds'])} s in place of {_seconds(plain['seconds'])} s"
        return f"Quickstep is {ours['speedup']:.2f}× as fast: {times}."
    return f"Plain ComfyUI is {1 / ours['speedup']:.2f}× as fast here. Please report it."


def markdown(result: dict[str, Any]) -> str:
    """Return a table to post. It holds no prompt, title, file name or error message."""
    setup = result["setup"]
    machine = f"{setup['device']}, {setup['system']}"
    versions = f"Quickstep {setup['quickstep']}, ComfyUI {setup['comfyui']}, torch {setup['torch']}"
    work = [setup["family"], setup["weights"], setup["size"], counted(setup["steps"], "step") if setup["steps"] else ""]
    lines = [_escaped(f"{machine}. {versions}."), "", _escaped(", ".join(filter(None, work)) + "."), ""]
    lines += ["| Contender | Seconds | Speed | Distance | Step error |", "|---|---|---|---|---|"]
    for index, each in enumerate(result["contenders"]):
        seconds = "" if each["seconds"] is None else _seconds(each["seconds"])
        speed = "" if each["speedup"] is None else f"{each['speedup']:.2f}×"
        if speed and index and not each["differs_clearly"]:
            speed += " (within the spread)"
        errors = [_percent(each["distance"]), _percent(each["step_error"])]
        cells = ["failed", "", "", ""] if each["error"] else [seconds, speed, *errors]
        lines.append(f"| {_escaped(each['name'])} | {' | '.join(cells)} |")
    return "\n".join(lines)


def page(result: dict[str, Any], folder: Path, is_one_file: bool) -> str:
    """Return the page's HTML. As one file it holds its media, and otherwise it links to the route that serves them."""
    sources = {file.name: _data_url(file) if is_one_file else f"files/{file.name}" for file in folder.iterdir()}
    html, style, script = ((_PAGE / name).read_text(encoding="utf-8") for name in ("page.html", "page.css", "page.js"))
    parts = {
        "style": style,
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "data": json.dumps(result | {"sources": sources}).replace("<", "\\u003c"),  # so that no text ends the element
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], html)


def _data_url(file: Path) -> str:
    """Return a media file's content as a data URL."""
    return f"data:{MEDIA_TYPES[file.suffix]};base64,{base64.b64encode(file.read_bytes()).decode()}"


def _seconds(seconds: float) -> str:
    """Format seconds with about three digits."""
    return f"{seconds:.{0 if seconds >= 100 else 1 if seconds >= 10 else 2}f}"


def _percent(share: float | None) -> str:
    """Format a share as a percentage. None gives an empty text, zero "0", and a tiny share "under 0.01%"."""
    if share is None:
        return ""
    return f"{share:.2%}" if share >= 1e-4 else "under 0.01%" if share else "0"


def _escaped(text: str) -> str:
    """Return a text as one line of Markdown that stays text. A pack can name its classes as it likes."""
    return re.sub(r"([\\`*_\[\]<>|~&#@!$])", r"\\\1", " ".join(text.split()))
