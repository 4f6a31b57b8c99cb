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
    def __init__(self, address: Address, ignored: list[str]) -> None:
        super().__init__(
            f"Did not load {address.name}: it holds native code and is not trusted on this machine. "
            f"If you trust its owner, run {command('trust', address.name)} and try again. {' '.join(ignored)}".strip()
        )


def trusted(note: Callable[[str], None] = log.debug) -> list[Address]:
    """`note` hears of each entry that is ignored."""
    entries = _in_variable(note)
    entries += [_entry(line, note, f"line {n} of {_file()}") for n, line in enumerate(_saved_lines(), 1)]
    return list({entry.identity: entry for entry in entries if entry}.values())


def trusted_by_variable() -> list[Address]:
    """List those that QUICKSTEP_TRUST names, which no request can withdraw."""
    return [entry for entry in _in_variable(log.debug) if entry]


def is_trusted(address: Address, note: Callable[[str], None] = log.debug) -> bool:
    names = {address.identity} if address.is_folder else {address.identity, address.identity.partition("/")[0] + "/*"}
    return any(entry.identity in names for entry in trusted(note))


def require_trust(address: Address) -> None:
    ignored: list[str] = []
    if not is_trusted(address, ignored.append):
        raise UntrustedError(address, ignored)


def doubt_about(address: Address) -> str | None:
    is_missing = address.is_folder and not os.path.isdir(address.name)
    return f"There is no folder {address.name} now. Check its name." if is_missing else None


def grant(address: Address) -> None:
    _edit(lambda lines: [*_without(lines, address), address.name])


def revoke(address: Address) -> None:
    _edit(lambda lines: _without(lines, address))
    if is_trusted(address):
        raise UserError(f"{address.name} is still trusted, through QUICKSTEP_TRUST or an owner/* entry.")


def _file() -> Path:
    return config_folder() / "trusted.txt"


def _saved_lines() -> list[str]:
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
    """Read QUICKSTEP_TRUST. Its commas may lie within a path, whose parts could then pass for repositories."""
    listed = variable("QUICKSTEP_TRUST")
    entries, has_commas, follows_path = list[Address | None](), "," in listed, False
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
    return "\\" in text or os.path.isdir(as_path(text).partition("/")[0])


def _entry(line: str, note: Callable[[str], None] = log.debug, where: str = "") -> Address | None:
    text, *remark = re.split(r"(?:^|\s)#", line, maxsplit=1)
    try:
        if not text.strip():
            return None
        if not (address := parse_address(text, may_be_owner=True)).is_folder:
            return address
        if text.strip(" \t\"'").startswith(".") and where != "QUICKSTEP_TRUST":
            raise UserError(f"{text.strip()!r} depends on where ComfyUI is started. Give the folder's full path.")
        if remark and not os.path.isdir((address := parse_address(line)).name):  # a folder's name may hold a #
            note(f"In {where}, all of {line.strip()!r} is read as a folder. A note needs a line of its own.")
        return address
    except UserError as error:
        is_secret = "@" in (variable(where) if where == "QUICKSTEP_TRUST" else line)
        hidden = "It names no repository, and is not shown because it may hold a password."
        note(f"An entry in {where} is ignored. {hidden if is_secret else error}")
        return None


def _without(lines: list[str], address: Address) -> list[str]:
    return [line for line in lines if (entry := _entry(line)) is None or entry.identity != address.identity]


def _edit(change: Callable[[list[str]], list[str]]) -> None:
    """Comments, and lines that aren't understood, stay."""
    try:
        config_folder().mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(_file().with_suffix(".lock")):
            write_whole(_file(), "\n".join([*change(_saved_lines() or [_HEADER]), ""]).encode())
    except OSError as error:
        raise UserError(f"The trust list {_file()} can't be written ({error}). Set QUICKSTEP_TRUST instead.") from error
