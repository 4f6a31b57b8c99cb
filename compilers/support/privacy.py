"""Take secrets out of what other people will read."""

import contextlib
import getpass
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .environment import cache_folder, config_folder, variable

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
#: Stands for a known name while the rest of its path is found.
_MARK = "_KNOWN_NAME_"
_SLASH = r"[\\/]+"
#: A full path. Each folder's name may hold spaces, and so may the last name, if a quote ends it.
_PATH = re.compile(
    rf"""(?<![\w/.*~-])(?!(?<=:)//)(?:[A-Z]:|~|{_MARK}|\.\.?)?{_SLASH}(?=[^\s\\/])
    (?:[^\\/\n"`:]{{1,255}}{_SLASH})*
    (?P<last>[^\\/\n'"`:]{{1,255}}(?=['"`](?!\w))|[^\s\\/'"`:,;)]*)""",
    re.IGNORECASE | re.VERBOSE,
)
#: A link, a repository's name, or a part of a path.
_REPOSITORY = re.compile(r"(?<=://)[^\s'\"`]+|(?<![\w./\\*-])[\w-][\w.-]{0,95}[/\\][\w*][^\s'\"`:,;)]*")
_CODE_FILE = re.compile(r"[\w.+-]+\.(py|pyd|so|dll|exe|h|cpp|lib)\b.*", re.IGNORECASE)
_FOLDER_VARIABLES = "CXX CC CUDA_HOME CUDA_PATH TMPDIR TEMP HF_HOME HF_HUB_CACHE QUICKSTEP_DEBUG".split()
#: These tell nothing of a person, and are ordinary words too.
_COMMON_USERS = ("root", "user", "admin", "administrator", "comfy", "comfyui")
_MAX_NAMES = 1000
_MAX_NAME_LENGTH = 1000
#: A shorter HF_TOKEN is no real one, and hiding it would garble ordinary words.
_MIN_TOKEN_LENGTH = 8
#: What users have typed as repositories and folders, the oldest first.
_private: dict[str, None] = {}


def keep_private(*names: str) -> None:
    """Have these names left out of the diagnostics. No pattern could find them all, as they may hold any letter.

    "main" and names of under three characters are ignored. Only the latest 1,000 names are kept, each cut to 1,000
    characters.
    """
    _private.update(dict.fromkeys(name[:_MAX_NAME_LENGTH] for name in names if len(name) > 2 and name != "main"))
    if len(_private) > _MAX_NAMES:
        for oldest in list(_private)[:-_MAX_NAMES]:
            _private.pop(oldest, None)


def without_secrets(text: str) -> str:
    """Return a text with its passwords and tokens replaced by ***.

    It finds only HF_TOKEN's value, Hub and Bearer tokens, and those in links. Paths and names stay.
    """
    token = variable("HF_TOKEN")
    if len(token) >= _MIN_TOKEN_LENGTH:
        text = text.replace(token, _HIDDEN)
    return _SECRETS.sub(_HIDDEN, text)


def anonymiser() -> Callable[[str], str]:
    """Return a function that takes secrets, the user's name, paths and repositories' names out of a text.

    They and e-mail addresses become ***, and the user's name USER. A code file's own name stays, and so does a common
    user name such as root. Names given to `keep_private` after this call are not known to it.
    """
    places = [*_private, *map(str, (cache_folder(), config_folder(), Path.home(), Path.cwd(), sys.prefix))]
    places += [value for value in map(variable, _FOLDER_VARIABLES) if re.search(_SLASH, value)]
    # An error may quote a path as `repr` does, with its backslashes doubled.
    spellings = {form for place in places if len(place) > 2 for form in (place, repr(place)[1:-1])}
    known = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    users = [Path.home().name]
    with contextlib.suppress(OSError, KeyError):  # a container's user may have no name
        users.append(getpass.getuser())
    named = re.compile(rf"(?<!\w)(?:{known})(?!\w)", re.IGNORECASE)
    personal = [name for name in users if name and name.lower() not in _COMMON_USERS]
    names = "|".join(map(re.escape, personal)) or "(?!)"  # which matches nothing
    user = re.compile(rf"(?P<flag>(?<![\w-])--[a-z][a-z-]*)|(?<![^\W_])(?:{names})(?![^\W_])", re.IGNORECASE)

    def hide_path(path: re.Match[str]) -> str:
        return f"{_HIDDEN}/{path['last']}" if _CODE_FILE.fullmatch(path["last"]) else _HIDDEN

    def anonymous(text: str) -> str:
        """Return the text without anything that tells who the user is."""
        text = without_secrets(text)
        text = _EMAIL.sub(_HIDDEN, text)
        text = named.sub(_MARK, text)
        text = _PATH.sub(hide_path, text)
        text = _REPOSITORY.sub(_HIDDEN, text)
        text = text.replace(_MARK, _HIDDEN)
        return user.sub(lambda match: match["flag"] or "USER", text)

    return anonymous


def with_texts(change: Callable[[str], str], item: Any) -> Any:
    """Return a copy of some JSON data with `change` applied to each string among its values. Keys stay.

    Tuples become lists.
    """
    if isinstance(item, dict):
        return {key: with_texts(change, value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [with_texts(change, member) for member in item]
    return change(item) if isinstance(item, str) else item
