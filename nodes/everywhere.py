"""The switch: decide for each job whether its networks run compiled. The prompt and the models stay as they are."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from ..compilers.runtime.status import STATUS
from ..compilers.settings import Settings
from ..compilers.support.errors import MALFORMED, UserError
from ..compilers.support.switch import parse_answer, plain_name, read_switch
from .old_torch import is_too_old
from .sources import kinds_with_another_compiler

_WISHES = ("everywhere", "build_in_background")
#: Held during a job. A node may run a prompt of its own, which then belongs to that job.
_job_lock = threading.Lock()


def execute(
    plain: Callable[[], Any],
    executor: Any,
    prompt: Any,
    prompt_id: str,
    extra_data: Any = None,
    *rest: Any,
    **more: Any,
) -> Any:
    """Stand in for ComfyUI's `PromptExecutor.execute`, which runs one job."""
    if not _job_lock.acquire(blocking=False):
        return plain()
    try:
        switch, wishes = read_switch(STATUS), _wishes(extra_data or {})
        if not wishes.get("everywhere", switch["everywhere"]) or is_too_old():
            return plain()
        from .comfy.switch import switched_on

        settings = Settings(background=wishes.get("build_in_background", True), attention=switch["attention"])
        with switched_on(settings, left_out=kinds_with_another_compiler(prompt)):
            return plain()
    finally:
        _job_lock.release()


def _wishes(extra_data: dict[str, Any]) -> dict[str, bool]:
    """Read what a job asks for. The page keeps that in the workflow, and a script sends it beside its prompt."""
    saved = {}
    with contextlib.suppress(*MALFORMED):
        saved = extra_data["extra_pnginfo"]["workflow"]["extra"]["quickstep"]
    sent = [value for name, value in extra_data.items() if plain_name(name) == "quickstep"]
    wishes = {}
    for given in (saved, *sent):
        if not isinstance(given, dict):
            STATUS.note('A prompt\'s "quickstep" is passed over. It must be an object, such as {"everywhere": true}.')
            continue
        for typed, value in given.items():
            if (name := plain_name(typed)) in _WISHES:
                wishes[name] = _answer(name, value)
            else:
                STATUS.note(f"A prompt's {typed[:40]!r} for Quickstep is passed over. There are: {', '.join(_WISHES)}.")
    return wishes


def _answer(name: str, value: Any) -> bool:
    try:
        return parse_answer(name, value)
    except UserError:
        STATUS.note(f'A prompt\'s "{name}" for Quickstep is neither true nor false, and was taken as false.')
        return False
