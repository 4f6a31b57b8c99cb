"""The switch: decide for each job whether its networks run compiled. The prompt and the models stay as they are."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from ..compilers.runtime.backlog import BACKLOG
from ..compilers.runtime.status import STATUS
from ..compilers.settings import Settings
from ..compilers.support.errors import MALFORMED, UserError
from ..switch import is_locked, parse_answer, plain_name, read_switch
from .boundary.net import contained
from .jobs import recording
from .old_torch import is_too_old
from .sources import kinds_with_another_compiler

#: The switch's settings that a single job may override.
_WISHES = ("everywhere", "build_in_background")
#: Held during a job. A node may run a prompt of its own, which then belongs to that job.
_job_lock = threading.Lock()
#: Work of ours that waits in ComfyUI's queue, by the id of its empty prompt. It is given the executor.
OWN_JOBS: dict[str, Callable[[Any], None]] = {}


def execute(
    plain: Callable[[], Any],
    executor: Any,
    prompt: Any,
    prompt_id: str,
    extra_data: Any = None,
    *rest: Any,
    **more: Any,
) -> Any:
    """Run one job under the switch's settings, in the place of ComfyUI's `PromptExecutor.execute`.

    `plain` calls the original. For an id in `OWN_JOBS`, that work runs instead. A prompt that starts during another job
    only calls `plain`.
    """
    if not _job_lock.acquire(blocking=False):
        return plain()
    try:
        own_job = OWN_JOBS.pop(prompt_id, None)
        if own_job is not None:
            with BACKLOG.busy():
                return own_job(executor)
        with BACKLOG.busy(), recording(prompt_id):
            switch = read_switch(STATUS)
            wishes = _allowed(_wishes(extra_data or {}), switch)
            return run_switched(plain, prompt, switch | wishes)
    finally:
        _job_lock.release()


def run_switched(plain: Callable[[], Any], prompt: Any, switch: dict[str, Any]) -> Any:
    """Run a prompt, which `plain` does, under these settings of the switch.

    If it is off or torch is too old, this only calls `plain`. Kinds of network that a pack's compile node puts out are
    left alone.
    """
    if not switch["everywhere"] or is_too_old():
        return plain()
    from .comfy.switch import switched_on

    with switched_on(_settings(switch), left_out=kinds_with_another_compiler(prompt)):
        return plain()


def warm_up() -> None:
    """If the switch is on, load now what its first job would otherwise wait for."""
    with contained("The switch's first job"):
        switch = read_switch(STATUS)
        if switch["everywhere"] and not is_too_old():
            from .comfy.warm_up import prepare_for_jobs

            prepare_for_jobs(_settings(switch))


def _settings(switch: dict[str, Any]) -> Settings:
    """Return the compiler's settings for those of the switch, without the repositories that are not trusted."""
    from .repositories import trusted_repositories

    return Settings(
        backend=switch["backend"],
        background=switch["build_in_background"],
        repositories=trusted_repositories(switch["repositories"]),
        attention=switch["attention"],
    )


def _allowed(wishes: dict[str, bool], switch: dict[str, Any]) -> dict[str, bool]:
    """Return the wishes that count. On a locked server, a job can only opt out."""
    if not is_locked(STATUS):
        return wishes
    allowed = {"everywhere": False} if wishes.get("everywhere") is False else {}
    for name in wishes.keys() - allowed.keys():
        if wishes[name] != switch[name]:
            STATUS.note(f'A prompt\'s "{name}" for Quickstep is passed over, because QUICKSTEP_LOCKED is set.')
    return allowed


def _wishes(extra_data: dict[str, Any]) -> dict[str, bool]:
    """Return the switch's settings that a job asks to override.

    The page keeps them in the workflow, and a script sends them beside its prompt. The script's win. Only those in
    `_WISHES` can be overridden. Others are noted and ignored.
    """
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
            name = plain_name(typed)
            if name in _WISHES:
                wishes[name] = _answer(name, value)
            else:
                STATUS.note(f"A prompt's {typed[:40]!r} for Quickstep is passed over. There are: {', '.join(_WISHES)}.")
    return wishes


def _answer(name: str, value: Any) -> bool:
    """Return a wish's value as a boolean. One that can't be read is noted, and taken as False."""
    try:
        return parse_answer(name, value)
    except UserError:
        STATUS.note(f'A prompt\'s "{name}" for Quickstep is neither true nor false, and was taken as false.')
        return False
