"""The switch that speeds up every workflow on this machine, and the choices of attention that it shares with a node."""

import json
from pathlib import Path
from typing import Any

from .environment import config_folder, variable
from .errors import MALFORMED, UserError, summary
from .reporter import Reporter

AS_CHOSEN, FASTEST_EXACT, FASTEST = ATTENTION = ("Default", "Fastest exact", "Fastest")
_ANSWERS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_DEFAULTS = {"everywhere": False, "attention": AS_CHOSEN}


def parse_attention(text: Any) -> str:
    words = " ".join(str(text).replace("_", " ").replace("-", " ").split()).capitalize()
    if words not in ATTENTION:
        raise UserError(f"attention is {str(text)[:40]!r}, and must be one of: {', '.join(ATTENTION)}.")
    return words


def parse_setting(name: str, value: Any) -> Any:
    if name not in _DEFAULTS:
        raise UserError(f"There is no setting {name[:40]!r}. There are: {', '.join(_DEFAULTS)}.")
    return parse_attention(value) if name == "attention" else parse_answer(name, value)


def parse_answer(name: str, value: Any) -> bool:
    if (answer := _ANSWERS.get(str(value).strip().lower())) is None:
        raise UserError(f"{name} is {str(value)[:40]!r}, and must be 1 or 0, or true or false.")
    return answer


def plain_name(typed: str) -> str:
    """Return a setting's name as we spell it, whatever its letter case and its spaces."""
    return "_".join(typed.lower().replace("-", " ").split())


def switch_file() -> Path:
    return config_folder() / "switch.json"


def read_switch(reporter: Reporter) -> dict[str, Any]:
    """A variable wins over the file. `fixed` names it, under its setting."""
    settings, fixed = dict(_DEFAULTS), {}
    try:
        saved = saved_switch()
        settings |= {name: parse_setting(name, value) for name, value in saved.items() if name in settings}
        for name in saved.keys() - settings.keys():
            reporter.note(f"{name[:40]!r} in {switch_file()} is passed over. There are: {', '.join(_DEFAULTS)}.")
    except UserError as error:
        reporter.note(f"The switch is off, because {switch_file()} can't be used: {error}")
    for name in _DEFAULTS:
        if text := variable(source := f"QUICKSTEP_{name.upper()}"):
            try:
                settings[name], fixed[name] = parse_setting(name, text), source
            except UserError as error:
                reporter.note(f"{source} is passed over: {error}")
    return settings | {"fixed": fixed}


def saved_switch() -> dict[str, Any]:
    try:
        return {plain_name(name): value for name, value in json.loads(switch_file().read_bytes()).items()}
    except FileNotFoundError:
        return {}
    except (OSError, *MALFORMED) as error:
        raise UserError(f"{switch_file().name} can't be read ({summary(error, 100)}). Mend it or delete it.") from error
