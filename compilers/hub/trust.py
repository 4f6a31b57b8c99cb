"""Which repositories and folders may supply native code on this machine."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import filelock

from ..cache.store import write_whole
from ..support.environment import as_path, config_folder, split_at_commas, variable
from ..support.errors import UserError
from ..support.installation import command
from ..support.reporter import log
from .address import Address, parse_address

_HEADER = "# Quickstep trust list, format 1. One owner/name, owner/* or folder on each line."


class UntrustedError(UserError):
    """A repository or folder is not trusted. The message also tells of trust entries that were ignored."""

    def __init__(self, address: Address, ignored: list[str]) -> None:
        super().__init__(
            f"Did not load {address.name}: it holds native code and is not trusted on this machine. "
            f"If you trust its owner, run {command('trust', address.name)} and try again. {' '.join(ignored)}".strip()
        )


def trusted(note: Callable[[str], None] = log.debug) -> list[Address]:
    """Return the entries of QUICKSTEP_TRUST and of the trust list, without duplicates.

    `note` hears of each entry that is ignored. Both are read anew in each call. Raise UserError if the list can't be
    read.
    """
    entries = _in_variable(note)
    entries += [_entry(line, note, f"line {n} of {_file()}") for n, line in enumerate(_saved_lines(), 1)]
    return list({entry.identity: entry for entry in entries if entry}.values())


def trusted_by_variable() -> list[Address]:
    """Return the entries of QUICKSTEP_TRUST, which no request can withdraw."""
    return [entry for entry in _in_variable(log.debug) if entry]


def is_trusted(address: Address, note: Callable[[str], None] = log.debug) -> bool:
    """Say whether an address is trusted, itself or through `owner/*`. `note` hears of each ignored entry.

    The revision plays no part, and trust in a folder doesn't cover its subfolders. Raise UserError if the trust list
    can't be read.
    """
    names = {address.identity}
    if not address.is_folder:
        owner = address.identity.partition("/")[0]
        names.add(owner + "/*")
    return any(entry.identity in names for entry in trusted(note))


def require_trust(address: Address) -> None:
    """Raise UntrustedError if the address is not trusted."""
    ignored: list[str] = []
    if not is_trusted(address, ignored.append):
        raise UntrustedError(address, ignored)


def warning_about(address: Address) -> str | None:
    """Return a warning if the address names a folder that doesn't exist, and otherwise None."""
    is_missing = address.is_folder and not os.path.isdir(address.name)
    return f"There is no folder {address.name} now. Check its name." if is_missing else None


def grant(address: Address) -> None:
    """Add an address to the trust list on the disk, for all its revisions. Raise UserError if that fails."""
    _edit(lambda lines: [*_without(lines, address), address.name])


def revoke(address: Address) -> None:
    """Remove an address from the trust list. Raise UserError if something else still makes it trusted."""
    _edit(lambda lines: _without(lines, address))
    if is_trusted(address):
        raise UserError(f"{address.name} is still trusted, through QUICKSTEP_TRUST or an owner/* entry.")


def _file() -> Path:
    """Return the path of the trust list."""
    return config_folder() / "trusted.txt"


def _saved_lines() -> list[str]:
    """Return the lines of the trust list, or none if it doesn't exist. Raise UserError if it can't be read."""
    try:
        return _file().read_text(encoding="utf-8-sig").splitlines()
    except FileNotFoundError:
        return []
    except UnicodeError as error:
        remedy = "It may be UTF-16, which PowerShell's > writes. Open it in Notepad, and save it as UTF-8"
        raise UserError(f"The trust list {_file()} is not UTF-8 text. {remedy}.") from error
    except OSError as error:
        raise UserError(f"The trust list {_file()} can't be read ({error.strerror}).") from error


def _in_variable(note: Callable[[str], None]) -> list[Address | None]:
    """Return the entries of QUICKSTEP_TRUST, with None for a blank or invalid one.

    Its commas may lie within a path, whose parts could then pass for repositories. Such parts are left out.
    """
    listed = variable("QUICKSTEP_TRUST")
    entries: list[Address | None] = []
    has_commas = "," in listed
    follows_path = False
    for text in split_at_commas(listed):
        entry = _entry(text, note, "QUICKSTEP_TRUST")
        if entry is None or entry.is_folder:
            follows_path = follows_path or bool(text.strip())
            if entry is not None and re.search(";|.:/", entry.name[2:]) and not os.path.isdir(entry.name):
                note(f"In QUICKSTEP_TRUST, all of {text.strip()!r} is read as one folder. Put commas between entries.")
        elif has_commas and "://" not in text and (follows_path or _starts_like_a_path(text)):
            note(
                f"In QUICKSTEP_TRUST, {entry.name} is ignored, because it could be part of a path with a comma. "
                "If it is a repository, put it first, or give its link. If it is a folder, give its full path."
            )
            follows_path = True
            continue
        follows_path = follows_path or "#" in text  # the rest belongs to a remark
        entries.append(entry)
    return entries


def _starts_like_a_path(text: str) -> bool:
    """Say whether a text holds a backslash, or its first part names a folder that exists.

    That folder is looked for from the working directory.
    """
    return "\\" in text or os.path.isdir(as_path(text).partition("/")[0])


def _entry(line: str, note: Callable[[str], None] = log.debug, where: str = "") -> Address | None:
    """Parse one trust entry. Return None for a blank line, a comment or an invalid entry.

    `note` hears what is wrong with the entry, and `where` names its source for that message. A folder that starts with
    "." is valid only if `where` is "QUICKSTEP_TRUST".
    """
    text, *remark = re.split(r"(?:^|\s)#", line, maxsplit=1)
    try:
        if not text.strip():
            return None
        address = parse_address(text, may_be_owner=True)
        if not address.is_folder:
            return address
        if text.strip(" \t\"'").startswith(".") and where != "QUICKSTEP_TRUST":
            raise UserError(f"{text.strip()!r} depends on where ComfyUI is started. Give the folder's full path.")
        if remark:
            address = parse_address(line)  # a folder's name may hold a #
            if not os.path.isdir(address.name):
                note(f"In {where}, all of {line.strip()!r} is read as a folder. A note needs a line of its own.")
        return address
    except UserError as error:
        is_secret = "@" in (variable(where) if where == "QUICKSTEP_TRUST" else line)
        hidden = "It names no repository, and is not shown because it may hold a password."
        note(f"An entry in {where} is ignored. {hidden if is_secret else error}")
        return None


def _without(lines: list[str], address: Address) -> list[str]:
    """Return the lines that don't name this address."""
    kept = []
    for line in lines:
        entry = _entry(line)
        if entry is None or entry.identity != address.identity:
            kept.append(line)
    return kept


def _edit(change: Callable[[list[str]], list[str]]) -> None:
    """Apply `change` to the trust list's lines, under a lock. Raise UserError if it can't be read or written.

    Comments, and lines that aren't understood, stay.
    """
    try:
        config_folder().mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(_file().with_suffix(".lock")):
            lines = change(_saved_lines() or [_HEADER])
            write_whole(_file(), "\n".join([*lines, ""]).encode())
    except OSError as error:
        raise UserError(f"The trust list {_file()} can't be written ({error}). Set QUICKSTEP_TRUST instead.") from error
