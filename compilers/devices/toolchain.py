"""Look for the tools that builds need, without running them."""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import torch

from ..support.installation import installing
from ..support.machine import torch_release

_BUILD_TOOLS = 'Visual Studio Build Tools ("Desktop development with C++"), and start ComfyUI from its x64 prompt'
_COMPILERS = {
    "win32": ("cl", _BUILD_TOOLS),
    "darwin": ("clang++", "the Xcode command line tools, with `xcode-select --install`"),
    "linux": ("g++", "g++. On Debian or Ubuntu, run `sudo apt install g++`"),
}
#: The release of Triton that each release of torch is made for.
_TRITON: dict[tuple[int, ...], str] = {
    (2, 8): "3.4",
    (2, 9): "3.5",
    (2, 10): "3.6",
    (2, 11): "3.6",
    (2, 12): "3.7",
    (2, 13): "3.7",
    (2, 14): "3.8",
}
_HEADERS = "github.com/woct0rdho/triton-windows/releases/v3.0.0-windows.post1"


def fingerprint(programs: Sequence[str], variables: Sequence[str]) -> list[object]:
    """Describe the tools closely enough that installing or replacing one shows.

    Return the path and modification time of each tool that is found, and the variables' values. The compilers, Triton,
    Python and the usual variables are always included, beside those given.
    """
    compiler, _ = _compiler()
    tools = [shutil.which(name) for name in (compiler, "gcc", "as", "ld", *programs)]
    names = ("CC", "CXX", *variables, "INCLUDE", "LIB", "LD_LIBRARY_PATH")
    triton = importlib.util.find_spec("triton")
    files = [file for file in (*tools, triton and triton.origin, sys.executable) if file]
    return [[(file, os.stat(file).st_mtime) for file in files], [os.environ.get(name) for name in names]]


def _compiler() -> tuple[str, str]:
    """Return the C++ compiler's command, which CXX overrides, and what to install to get this platform's usual one."""
    usual, remedy = _COMPILERS.get(sys.platform, _COMPILERS["linux"])
    return os.environ.get("CXX", usual), remedy


def missing_compiler() -> str | None:
    """Say how to get a C++ compiler. None means that it was found."""
    compiler, remedy = _compiler()
    if shutil.which(compiler):
        return None
    if "CXX" in os.environ:
        return f"the C++ compiler {compiler}, which CXX names, was not found. Correct or unset CXX"
    return f"the C++ compiler {compiler} was not found. Install {remedy}"


def missing_cuda_toolkit() -> str | None:
    """Say how to get the CUDA toolkit. None means that it was found.

    Look where torch will: it takes the first that is set of CUDA_HOME, CUDA_PATH, nvcc's installation and
    /usr/local/cuda, whether or not a toolkit is there.
    """
    nvcc = shutil.which("nvcc")
    beside_nvcc = Path(nvcc).parents[1] if nvcc else None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or beside_nvcc or "/usr/local/cuda"
    if Path(home, "include", "cuda.h").is_file():
        return None
    return "the CUDA toolkit was not found. Install the version that torch was built for, and set CUDA_HOME"


def missing_rocm() -> str | None:
    """Say how to get ROCm's headers. None means that they were found."""
    home = os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm"
    if Path(home, "include", "hip").is_dir():
        return None
    return "ROCm's headers were not found. Install the version that torch was built for, and set ROCM_HOME"


def is_windows() -> bool:
    """Say whether this is Windows."""
    return sys.platform == "win32"


def has_triton() -> bool:
    """Say whether Triton is installed, without importing it."""
    return importlib.util.find_spec("triton") is not None


def missing_triton() -> str | None:
    """Say how to get Triton. None means that it was found.

    Each maker of GPUs has a Triton of its own, so the advice names no package.
    """
    return None if has_triton() else "Triton was not found. Install the one that the makers of your torch offer with it"


def missing_triton_for_cuda() -> str | None:
    """Say how to get the Triton that fits this torch on an NVIDIA GPU. None means that it was found.

    Its version is checked only on Windows.
    """
    package = "triton-windows" if is_windows() else "triton"
    release = _TRITON.get(torch_release())
    present = next((each.version for each in importlib.metadata.distributions(name=package)), None)
    may_fit = None in (present, release) or f"{present}.".startswith(f"{release}.")
    if has_triton() and (not is_windows() or may_fit):
        return None
    fault = f"{package} {present} does not fit torch {torch.__version__}" if has_triton() else "Triton was not found"
    if release is None:
        return f"{fault}. Look up which {package} fits torch {torch.__version__} at pypi.org/project/{package}"
    return f"{fault}. Close ComfyUI, and run {installing(f'{package}=={release}.*')}"


def missing_python_headers() -> str | None:
    """Say how to get Python's headers. None means that they were found.

    The portable build's Python comes without them. A compiler on Windows also needs the library to link to.
    """
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    if not is_windows():
        remedy = "Install them. On Debian or Ubuntu, run `sudo apt install python3-dev`"
        return None if has_headers else f"Python's headers were not found. {remedy}"
    if has_headers and any(Path(sys.base_prefix, "libs").glob("python3?*.lib")):
        return None
    version = sysconfig.get_python_version()
    return (
        f"Python's headers and libraries were not found. Copy the folders include and libs of Python {version} into "
        f"{sys.base_prefix}, and leave its folder Lib as it is. They are in any full installation of Python {version}, "
        f"and in the zip file for that version at {_HEADERS}"
    )
