"""Things that Windows and POSIX do differently. Uses the standard library alone."""

import shutil
import sys
from pathlib import Path


def link_folder(link: Path, target: Path) -> Path:
    if sys.platform == "win32":  # a symbolic link needs a privilege there, and a junction doesn't
        import _winapi

        try:
            _winapi.CreateJunction(str(target), str(link))
        except OSError:  # Wine has none
            shutil.copytree(target, link, ignore=shutil.ignore_patterns(".*", "__pycache__"), dirs_exist_ok=True)
    else:
        link.symlink_to(target, target_is_directory=True)
    return link


def write_program(path: Path, code: str) -> Path:
    """Make a program that runs some Python, and return the path by which to start it."""
    (script := path.with_suffix(".py")).write_text(f"import sys\n{code}\n", encoding="utf-8")
    suffix, head, tail = (".bat", "@", "%*") if sys.platform == "win32" else ("", "#!/bin/sh\nexec ", '"$@"')
    (program := path.with_suffix(suffix)).write_text(f'{head}"{sys.executable}" "{script}" {tail}\n', encoding="utf-8")
    program.chmod(0o755)
    return program
