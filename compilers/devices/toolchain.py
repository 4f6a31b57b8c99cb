"""Look for the tools that builds need, without running them."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

_BUILD_TOOLS = 'Visual Studio Build Tools ("Desktop development with C++"), and start ComfyUI from its x64 prompt'
_COMPILERS = {
    "win32": ("cl", _BUILD_TOOLS),
    "darwin": ("clang++", "the Xcode command line tools (`xcode-select --install`)"),
    "linux": ("g++", "g++ (on Debian or Ubuntu, `sudo apt install g++`)"),
}


def fingerprint(programs: Sequence[str], variables: Sequence[str]) -> list[object]:
    """Describe the tools closely enough that installing or replacing one shows."""
    tools = [shutil.which(name) for name in (_compiler()[0], "gcc", "as", "ld", *programs)]
    names = ("CC", "CXX", *variables, "INCLUDE", "LIB", "LD_LIBRARY_PATH")
    triton = importlib.util.find_spec("triton")
    files = [file for file in (*tools, triton and triton.origin, sys.executable) if file]
    return [[(file, os.stat(file).st_mtime) for file in files], [os.environ.get(name) for name in names]]


def _compiler() -> tuple[str, str]:
    usual, remedy = _COMPILERS.get(sys.platform, _COMPILERS["linux"])
    return os.environ.get("CXX", usual), remedy


def missing_compiler() -> str | None:
    compiler, remedy = _compiler()
    if shutil.which(compiler):
        return None
    origin = ", which CXX names," if "CXX" in os.environ else ""
    return f"the C++ compiler {compiler}{origin} was not found. Install {remedy}"


def missing_cuda_toolkit() -> str | None:
    """Look where torch will: it takes the first of these that is set, whether or not a toolkit is there."""
    beside_nvcc = (nvcc := shutil.which("nvcc")) and Path(nvcc).parents[1]
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or beside_nvcc or "/usr/local/cuda"
    if Path(home, "include", "cuda.h").is_file():
        return None
    return "the CUDA toolkit was not found. Install the version that torch was built for, and set CUDA_HOME"


def missing_triton() -> str | None:
    if importlib.util.find_spec("triton") is not None:
        return None
    package = "triton-windows" if sys.platform == "win32" else "triton"
    command = f'"{sys.executable}" -m pip install {package}'
    return f"Triton was not found. Install the version that goes with your torch ({command})"


def missing_python_headers() -> str | None:
    if Path(sysconfig.get_path("include"), "Python.h").is_file():
        return None
    if sys.platform == "win32":
        # ComfyUI's portable build has an embedded Python, which comes without them.
        source = f"a full Python {sysconfig.get_python_version()} into {sys.base_prefix}"
        return f"Python's headers were not found. Copy the folders include and libs from {source}"
    return "Python's headers were not found. Install them (on Debian or Ubuntu, `sudo apt install python3-dev`)"
