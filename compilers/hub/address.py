"""Turn what a user typed or pasted into the name of a repository or a folder. This touches no disk or network."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from ..support.environment import variable
from ..support.errors import UserError
from ..support.privacy import keep_private

_NAME = r"[A-Za-z0-9][\w.-]{0,95}"
_FOLDER = re.compile(r"[/\\~]|\.\.?([/\\]|$)|[A-Za-z]:[/\\]")
_HUBS = ("huggingface.co", "www.huggingface.co", "hf.co")
#: The first words of the Hub's own pages. No owner has one of these names.
_HUB_PAGES = frozenset(
    "api blog collections datasets docs enterprise join learn login models organizations papers posts pricing "
    "settings spaces tasks".split()
)
#: In a link, a revision follows each of these words.
_REVISION_PAGES = ("tree", "blob", "blame", "raw", "resolve", "commit", "commits")
_MAX_LENGTH = 1000


@dataclass(frozen=True)
class Address:
    """Where packages are kept: a repository on the Hub, at some revision, or a folder."""

    #: `owner/name`, or an absolute path.
    name: str
    is_folder: bool = False
    revision: str = ""

    def __post_init__(self) -> None:
        keep_private(self.name, self.revision)

    @property
    def identity(self) -> str:
        """The name in a form that is the same for every spelling of one place.

        It leaves out the revision, and symlinks are not resolved.
        """
        return os.path.normcase(self.name) if self.is_folder else self.name.lower()


def parse_address(text: str, revision: str = "", may_be_owner: bool = False) -> Address:
    """Return the address for `owner/name`, a link to the Hub or a folder's path. Raise UserError for other text.

    With `may_be_owner`, also take `owner/*`. A folder must start with a slash, a backslash, `~`, `.`, `..` or a drive,
    and is made absolute. A link may supply the revision. Pull requests are refused. The name is hidden from diagnostics
    from now on.
    """
    text = text.strip().strip("\"'").strip()
    revision = revision.strip()
    if len(text) > _MAX_LENGTH or len(revision) > _MAX_LENGTH:
        raise UserError(f"A repository or revision may have at most {_MAX_LENGTH} characters.")
    keep_private(repr(text), text if re.search(r"[/\\]", text) else "")
    if not text.isprintable():
        raise UserError(f"{text!r} holds a line break or another character that can't be seen.")
    if _FOLDER.match(text):
        if revision:
            raise UserError(f"The folder {text} has no revisions. Leave the revision empty.")
        try:
            os.fsencode(text)
        except UnicodeError:
            raise UserError(f"The folder {text!a} can't be named in this locale. Set LC_ALL=C.UTF-8.") from None
        return Address(os.path.abspath(os.path.expanduser(text)), is_folder=True)

    path = _path_on_hub(text)
    parts = [unquote(part.strip()) for part in path.replace("\\", "/").strip("/").split("/")]
    if len(parts) > 2 and parts[0] in ("datasets", "spaces"):
        raise UserError(f"{text} is among the Hub's {parts[0]}. Packages are kept in model repositories.")
    if parts[0].lower() in _HUB_PAGES and path != text:
        raise UserError(f"{text} is a page of the Hub, and not a repository. Give owner/name, or a repository's link.")
    if len(parts) > 3 and parts[2] in _REVISION_PAGES:  # owner/name/tree/revision/...
        linked = "/".join(parts[3:6]) if parts[3] == "refs" else parts[3]
        if revision and linked not in (revision, "main"):
            raise UserError(f"The link names the revision {linked}, but the revision is set to {revision}. Keep one.")
        parts = parts[:2]
        revision = revision or linked
    if parts[2:3] in (["tree"], ["commits"], ["discussions"], ["settings"]) and not re.match(r"\d", "".join(parts[3:])):
        parts = parts[:2]  # another tab of the repository's page, but no pull request
    name = "/".join(parts).removesuffix(".git")
    or_wildcard = "|[*]" if may_be_owner else ""
    if not re.fullmatch(rf"{_NAME}/({_NAME}{or_wildcard})", name, re.ASCII) or ".." in name:
        raise UserError(f"{text!r} is not a repository. Give owner/name, a link to the Hub, or a folder's full path.")
    # Anyone can open a pull request, so trust in the owner doesn't reach that far.
    if revision and (not re.fullmatch(r"\w[\w./+-]*", revision) or re.match(r"(refs|pr)/", revision, re.IGNORECASE)):
        raise UserError(f"The revision {revision!r} is not a branch, tag or commit. Pull requests are never loaded.")
    return Address(name, revision=revision)


def _path_on_hub(text: str) -> str:
    """Return the path of a link to the Hub, or the text itself if it is no link. Raise UserError for other links."""
    if text.lower().startswith("hf://"):
        return text[len("hf://") :]
    if "://" not in text and text.partition("/")[0].lower() not in _HUBS:
        return text
    try:
        link = urlsplit(text if "://" in text else f"https://{text}")
    except ValueError:
        raise UserError(f"{text!r} is not a whole link.") from None
    if link.netloc.lower() not in (*_HUBS, urlsplit(variable("HF_ENDPOINT")).netloc.lower()):
        raise UserError(f"{text} is not on the Hugging Face Hub. For a mirror, set HF_ENDPOINT.")
    return link.path
