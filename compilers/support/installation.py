"""How ComfyUI's Python is installed, and commands for it that a user can paste."""

import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

PORTABLE, DESKTOP, PLAIN = "the portable build", "the desktop app", "a plain environment"
_BARE = re.compile(r"[\w.:\\/*=~+-]+")
#: cmd or PowerShell reads these even between quotes, or PowerShell passes them to cmd without their quotes.
_UNQUOTABLE = re.compile(r'[&^%$`;,=!"“”„]')


def installation() -> str:
    """Return how this Python is installed: `PORTABLE`, `DESKTOP` or `PLAIN`.

    The desktop app sets its variable only for the server, so its files count too.
    """
    if any(Path(sys.executable).parent.glob("python*._pth")):
        return PORTABLE
    base = Path(sys.prefix).parent
    is_laid_out = (
        Path(sys.prefix).name == ".venv" and (base / "custom_nodes").is_dir() and not (base / "main.py").exists()
    )
    return DESKTOP if is_laid_out or "__COMFYUI_DESKTOP_VERSION__" in os.environ else PLAIN


def spelled(words: Sequence[str]) -> str:
    """Return a command between backticks, quoted for this platform's shell.

    On Windows it runs in both cmd and PowerShell, or else " in PowerShell" follows it.
    """
    if sys.platform != "win32":
        return f"`{shlex.join(words)}`"
    quoted = [word if _BARE.fullmatch(word) else '"' + re.sub(r"(\\+)$", r"\1\1", word) + '"' for word in words]
    if any(_UNQUOTABLE.search(word) for word in words if not _BARE.fullmatch(word)):
        literal = ["'" + re.sub("(['‘’])", r"\1\1", word) + "'" for word in words]
        return f"`& {' '.join(literal)}` in PowerShell"
    # PowerShell runs a quoted path only after &, which cmd refuses. Both can start cmd.
    is_program_quoted = quoted[0] != words[0]
    prefix = "cmd /c call " if is_program_quoted else ""
    return f"`{prefix}{' '.join(quoted)}`"


def command(*words: str) -> str:
    """Spell out a `quickstep` command, between backticks, for a message.

    A copy in custom_nodes puts no program on the PATH. Then a longer form follows, with this machine's full paths.
    """
    short = spelled(["quickstep", *words])
    if shutil.which("quickstep"):
        return short
    return f"{short} (here: {spelled([*_python(), str(Path(__file__).parents[2]), *words])})"


def installing(requirement: str) -> str:
    """Spell out how to install a package into this Python. One that uv has made may have no pip."""
    pip = spelled([*_python(), "-m", "pip", "install", requirement])
    return pip if importlib.util.find_spec("pip") else f"{spelled([*_python(), '-m', 'ensurepip'])}, and then {pip}"


def _python() -> list[str]:
    """Return the words of the command that starts this Python.

    The portable build starts without the user's own packages, so pip must not count those.
    """
    if installation() == PORTABLE:
        return [sys.executable, "-s"]
    return [sys.executable]
