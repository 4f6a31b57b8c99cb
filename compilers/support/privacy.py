"""Take secrets out of what other people will read."""

import contextlib
import getpass
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .environment import variable

_HIDDEN = "***"
_SECRETS = re.compile(
    r"""(?<=://)\S{1,500}(?=@)  # what precedes a link's host
    | (?<=://)[^\s/:\[]{1,100}:(?!\d+\b)[^\s'"]+  # the same, in a link that was cut short
    | (?<![^\s'"])[\w.-]{2,100}:(?!//)\S{1,200}(?=@)  # and in one that lacks its start
    | (?<=[?&])[\w-]{0,40}(token|key|secret|signature|credential|password)=[^\s&'"]+
    | (?<=Bearer\ )\S+ | \bhf_[A-Za-z0-9]{20,}""",
    re.IGNORECASE | re.VERBOSE,
)
_EMAIL = re.compile(r"[\w.+-]{1,64}@[A-Za-z][\w-]*\.[\w.-]+")
_HOME = re.compile(r"""([A-Z]:)?[\\/]{1,2}(Users|home)[\\/]{1,2}[^\\/'",\n]+""", re.IGNORECASE)


def without_secrets(text: str) -> str:
    return _SECRETS.sub(_HIDDEN, text.replace(token, _HIDDEN) if len(token := variable("HF_TOKEN")) > 7 else text)


def anonymous(text: str) -> str:
    """Also take out who the user is."""
    home = r"[\\/]{1,2}".join(map(re.escape, re.split(r"[\\/]", str(Path.home()))))
    text = _HOME.sub(
        "~", re.sub(rf"{home}(?!\w)", "~", _EMAIL.sub(_HIDDEN, without_secrets(text)), flags=re.IGNORECASE)
    )
    names = [Path.home().name]
    with contextlib.suppress(OSError, KeyError):  # a container's user may have no name
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "USER", text, flags=re.IGNORECASE)
    return text


def with_texts(change: Callable[[str], str], item: Any) -> Any:
    """Change each text among the values of some JSON data."""
    if isinstance(item, dict):
        return {key: with_texts(change, value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [with_texts(change, member) for member in item]
    return change(item) if isinstance(item, str) else item
