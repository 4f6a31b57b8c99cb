"""Look for the tools that builds need, without running them."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

_COMPILERS = {
    "win32": (
        "cl",
        'Visual Studio Build Tools ("Desktop development with C++"), and start ComfyUI from its x64 prompt',
    ),
    "darwin": ("clang++", "the Xcode command line tools (`xcode-select --install`)"),
    "linux": ("g++", "g++ (on Debian or Ubuntu, `sudo apt install g++`)"),
}


def missing_compiler() -> str | None:
    usual, remedy = _COMPILERS.get(sys.platform, _COMPILERS["linux"])
    compiler = os.environ.get("CXX", usual)
    if shutil.which(compiler):
        return None
    origin = ", which CXX names," if "CXX" in os.environ else ""
    return f"the C++ compiler {compiler}{origin} was not found. Install {remedy}"


def missing_cuda_toolkit() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    if shutil.which("nvcc") or any(home and Path(home, "include", "cuda.h").is_file() for home in homes):
        return None
    return "the CUDA toolkit was not found. Install the version that torch was built for, and set CUDA_HOME"


def missing_python_headers() -> str | None:
    if Path(sysconfig.get_path("include"), "Python.h").is_file():
        return None
    if sys.platform == "win32":
        return "Python's headers were not found. Copy `include` and `libs` from a full Python beside python.exe"
    return "Python's headers were not found. Install them (on Debian or Ubuntu, `sudo apt install python3-dev`)"
