"""Windows' Python and torch under Wine. Uses the standard library alone. See docs/development.md for its limits."""

import os
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath

from .host import PROJECT, work_folder

_PYTHON = "3.12"
_COMPILER = "x86_64-w64-mingw32-gcc"
_TOOLS = {"wine": "wine wine64", _COMPILER: "gcc-mingw-w64-x86-64-win32", "micromamba": ""}
# pip would read the requirements of these with Linux's markers, and ask for NVIDIA's libraries.
_NEED_TORCH = ("torchsde", "kornia", "spandrel", "peft")
_ALONE = ["torch==2.9.1", "torchvision==0.24.1", "torchaudio==2.9.1", "torchao==0.14.1", "accelerate", *_NEED_TORCH]
_THEIR_NEEDS = ["sympy", "networkx", "jinja2", "fsspec", "setuptools", "kornia_rs", "trampoline", "colorama"]
_NOT_NEEDED = ("torch", "ruff", "mypy", "import-linter")
# Wheels written in Rust ask for this function, which Wine 8 lacks.
_RANDOM_BYTES = """
__declspec(dllimport) unsigned char SystemFunction036(void *buffer, unsigned long length);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long length) {
    return SystemFunction036(buffer, length) != 0;
}
"""


def windows_path(path: Path) -> str:
    return str(PureWindowsPath("Z:", path))


def install(without_dependencies: list[str]) -> Path:
    """Return the folder of a Windows Python that has all the tests need."""
    home = work_folder() / "wine"
    lists = [PROJECT / "requirements.txt", PROJECT / "tools" / "requirements.txt"]
    lines = [line.strip() for file in lists for line in file.read_text().splitlines()]
    listed = [line for line in lines if line[:1].isalpha() and line.partition("==")[0] not in _NEED_TORCH + _NOT_NEEDED]
    groups = [[*listed, *_THEIR_NEEDS], ["--no-deps", *_ALONE, *without_dependencies]]
    python, stamp = home / "python", home / "installed.txt"
    if stamp.exists() and stamp.read_text() == repr(groups):
        return python
    for program, packages in _TOOLS.items():
        if not shutil.which(program):
            sys.exit(f"This needs {program}. " + (f"On Debian: apt install {packages}" if packages else ""))
    print(f"Installing Windows' Python into {home}. It takes a few minutes and about 3 GB.", flush=True)
    shutil.rmtree(home, ignore_errors=True)
    conda = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", "--platform", "win-64"]
    subprocess.run([*conda, "--prefix", python, f"python={_PYTHON}", "pip"], check=True)
    (python / "DLLs" / "_wmi.pyd").unlink()  # Wine can't answer its questions, and Python does without it
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary", ":all:"]
    pip += ["--platform", "win_amd64", "--python-version", _PYTHON, "--target", python / "Lib" / "site-packages"]
    for group in groups:
        subprocess.run([*pip, *group], check=True)
    # Wine 8 lacks this function too, and shutil does without it.
    (python / "Lib" / "site-packages" / "wine.pth").write_text("import _winapi; vars(_winapi).pop('CopyFile2', None)")
    env = environment(python)
    subprocess.run(["wine", "winecfg", "/v", "win10"], env=env, check=True, capture_output=True)
    library = home / "prefix" / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll"
    build = [_COMPILER, "-shared", "-o", library, "-xc", "-", "-ladvapi32"]
    subprocess.run(build, input=_RANDOM_BYTES, text=True, check=True)
    stamp.write_text(repr(groups))
    return python


def environment(python: Path) -> dict[str, str]:
    dropped = ("PYTHON", "TMP", "TEMP", "HF_HUB_ETAG_TIMEOUT")  # a long timeout doesn't fit Windows' sockets
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    folders = ("COMFYUI_PATH", "QUICKSTEP_CACHE", "QUICKSTEP_TEST_CACHE")
    return kept | {
        **{name: windows_path(Path(kept[name]).absolute()) for name in folders if name in kept},
        "QUICKSTEP_DEV": windows_path(work_folder()),
        "WINEPREFIX": str(python.with_name("prefix")),
        "WINEPATH": ";".join(map(windows_path, (python, python / "Library" / "bin"))),
        "WINEDEBUG": "-all",
        # Wine's own C runtime lacks some of what numpy calls, and its C++ runtime crashes on torch's exceptions.
        "WINEDLLOVERRIDES": "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;winedbg.exe=d",
        "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine says that it made a link, and makes none
        "KMP_AFFINITY": "disabled",  # OpenMP can't read Wine's processors
        "LC_ALL": "C.UTF-8",  # for the names of files
        "PYTHONPYCACHEPREFIX": windows_path(python.with_name("bytecode")),
    }


def run(python: Path, arguments: list[str]) -> int:
    """Python does not start on Wine's console, so its output goes through a pipe."""
    command = ["wine", python / "python.exe", *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=PROJECT, env=environment(python), **pipes) as process:
        while output := process.stdout.read1():
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    return process.returncode
