"""The switch that speeds up every workflow on this machine, and the choices of attention that it shares with a node."""

import json
from pathlib import Path
from typing import Any

from .compilers.support.choices import AS_CHOSEN, BACKEND_NAMES, NO_BACKEND
from .compilers.support.environment import config_folder, split_at_commas, unquoted, variable
from .compilers.support.errors import MALFORMED, UserError, summary
from .compilers.support.reporter import Reporter

FASTEST_EXACT, FASTEST = "Fastest exact", "Fastest"
ATTENTION = (AS_CHOSEN, FASTEST_EXACT, FASTEST)
_ANSWERS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_DEFAULTS = {
    "everywhere": False,
    "attention": AS_CHOSEN,
    "backend": "auto",
    "build_in_background": True,
    "repositories": [],
}
_MAX_REPOSITORIES = 16
_MAX_NAME_LENGTH = 1000
#: Splitting asks the disk about every way to join the pieces, since a folder's path may hold commas.
_MAX_COMMAS = 4 * _MAX_REPOSITORIES


def parse_attention(text: Any) -> str:
    """Return the member of `ATTENTION` that a text names, whatever its case and separators, or raise UserError."""
    words = " ".join(str(text).replace("_", " ").replace("-", " ").split()).capitalize()
    if words not in ATTENTION:
        raise UserError(f"attention is {str(text)[:40]!r}, and must be one of: {', '.join(ATTENTION)}.")
    return words


def parse_setting(name: str, value: Any) -> Any:
    """Return a setting's value in its usual form. Raise UserError for an unknown name or an invalid value."""
    if name not in _DEFAULTS:
        raise UserError(f"There is no setting {name[:40]!r}. There are: {', '.join(_DEFAULTS)}.")
    parsers = {"attention": parse_attention, "backend": _parse_backend, "repositories": _parse_repositories}
    return parsers[name](value) if name in parsers else parse_answer(name, value)


def _parse_backend(text: Any) -> str:
    """Return the backend that a text names, or raise UserError."""
    name = str(text).strip().lower()
    choices = (*BACKEND_NAMES, NO_BACKEND)
    if name not in choices or text is None:  # None would read as the backend "none"
        raise UserError(f"backend is {str(text)[:40]!r}, and must be one of: {', '.join(choices)}.")
    return name


def _parse_repositories(value: Any) -> list[str]:
    """Return the distinct names in a list, or in a text with commas or line ends between them, or raise UserError.

    Empty names are dropped. More than 16 names, or one of over 1,000 characters, are refused.
    """
    if isinstance(value, str) and value.count(",") <= _MAX_COMMAS:
        value = [name for line in value.splitlines() for name in split_at_commas(line)]
    if isinstance(value, list) and all(isinstance(name, str) and len(name) <= _MAX_NAME_LENGTH for name in value):
        names = list(dict.fromkeys(name for name in map(unquoted, value) if name))
        if len(names) <= _MAX_REPOSITORIES:
            return names
    limits = f"at most {_MAX_REPOSITORIES} names or folders, of at most {_MAX_NAME_LENGTH} characters each"
    raise UserError(f"repositories must be a list of {limits}.")


def is_locked(reporter: Reporter) -> bool:
    """Say whether requests may not change this server's cache and settings. A value that can't be read locks them."""
    try:
        return parse_answer("QUICKSTEP_LOCKED", variable("QUICKSTEP_LOCKED") or "0")
    except UserError as error:
        reporter.note(f"{error} It is taken as true.")
        return True


def parse_answer(name: str, value: Any) -> bool:
    """Return the boolean that a value such as "on" or 0 stands for, or raise UserError about the setting `name`."""
    answer = _ANSWERS.get(str(value).strip().lower())
    if answer is None:
        raise UserError(f"{name} is {str(value)[:40]!r}, and must be 1 or 0, or true or false.")
    return answer


def plain_name(typed: str) -> str:
    """Return a setting's name as we spell it: in lower case, with underscores for its spaces and dashes."""
    return "_".join(typed.lower().replace("-", " ").split())


def switch_file() -> Path:
    """Return the path of the file in which the switch's settings are saved."""
    return config_folder() / "switch.json"


def read_switch(reporter: Reporter) -> dict[str, Any]:
    """Return the switch's settings: the defaults, overridden by the file, and then by environment variables.

    The extra entry `fixed` maps each setting that a variable sets to that variable's name. What can't be used is
    reported and ignored, and one invalid value in the file voids the whole file.
    """
    settings = dict(_DEFAULTS)
    fixed = {}
    try:
        saved = saved_switch()
        settings |= {name: parse_setting(name, value) for name, value in saved.items() if name in settings}
        for name in saved.keys() - settings.keys():
            reporter.note(f"{name[:40]!r} in {switch_file()} is passed over. There are: {', '.join(_DEFAULTS)}.")
    except UserError as error:
        reporter.note(f"The switch is off, because {switch_file()} can't be used: {error}")
    for name in _DEFAULTS:
        source = f"QUICKSTEP_{name.upper()}"
        if text := variable(source):
            try:
                settings[name] = parse_setting(name, text)
                fixed[name] = source
            except UserError as error:
                reporter.note(f"{source} is passed over: {error}")
    return settings | {"fixed": fixed}


def saved_switch() -> dict[str, Any]:
    """Return the file's settings, unchecked, or {} if there is no file. Raise UserError if it can't be read."""
    try:
        return {plain_name(name): value for name, value in json.loads(switch_file().read_bytes()).items()}
    except FileNotFoundError:
        return {}
    except (OSError, *MALFORMED) as error:
        raise UserError(f"{switch_file().name} can't be read ({summary(error, 100)}). Mend it or delete it.") from error
