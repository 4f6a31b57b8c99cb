"""Settings that belong to the machine, and never to a workflow."""

import os
from pathlib import Path

import platformdirs

VERSION = "0.1.0"


def variable(name: str) -> str:
    """Quotes survive `set NAME="..."` in a Windows batch file."""
    return os.environ.get(name, "").strip().strip('"').strip()


def cache_folder() -> Path:
    return _folder("QUICKSTEP_CACHE") or platformdirs.user_cache_path("quickstep", False)


def config_folder() -> Path:
    return _folder("QUICKSTEP_CONFIG") or platformdirs.user_config_path("quickstep", False, roaming=True)


def _folder(name: str) -> Path | None:
    return Path(chosen).expanduser().absolute() if (chosen := variable(name)) else None
