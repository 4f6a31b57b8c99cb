"""Run the tracer's tests on each release of Python that we promise. Uses the standard library alone.

The tracer reads bytecode, which changes with every release. Its tests need no compiler, so a small torch for the CPU
from conda-forge serves.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .host import PROJECT, work_folder

RELEASES = ("3.10", "3.11", "3.12", "3.13", "3.14")
_PACKAGES = "pytorch=*=cpu* pytest numpy einops psutil filelock platformdirs requests safetensors".split()


def install() -> dict[str, Path]:
    """Return a folder of programs for each release but this Python's own, which runs all the tests anyway."""
    if not shutil.which("micromamba"):
        return {}
    folders = {}
    for release in RELEASES:
        if release == f"{sys.version_info.major}.{sys.version_info.minor}":
            continue
        folder = work_folder() / f"python-{release}"
        stamp = folder / "installed.txt"
        if not stamp.exists() or stamp.read_text() != repr(_PACKAGES):
            print(f"Installing into {folder}.", flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
            subprocess.run([*create, "--prefix", folder, f"python={release}", *_PACKAGES], check=True)
            stamp.write_text(repr(_PACKAGES))
        folders[release] = folder / "bin"
    return folders


def test(comfyui: Path, arguments: Sequence[str]) -> int:
    if not (folders := install()):
        print("The tracer was not tested on other releases of Python, because micromamba was not found.")
        return 0

    def run(release: str) -> int:
        command = [folders[release] / "pytest", "-q", "-p", "no:cacheprovider", "tests/compilers/tracing", *arguments]
        env = os.environ | {"COMFYUI_PATH": str(comfyui), "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            command, cwd=PROJECT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        print(f"Python {release}:\n{done.stdout}", flush=True)
        return done.returncode

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return int(any(list(pool.map(run, folders))))
