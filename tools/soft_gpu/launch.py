"""Build the soft GPU, and make the environment that loads it. Uses the standard library alone."""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.host import work_folder

from . import Mode

HERE = Path(__file__).resolve().parent
NATIVE = HERE / "native"
DRIVER = ["counting.cpp", "computing.cpp", "runtime.cpp", "libraries.cpp"]
OPERATORS = ["operators.cpp", "aoti.cpp"]
COMPILER = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", "-O1"]
STUBBED = re.compile(r"\b(?:__cuda|cuda|cublas|cudnn|cufft|cusolver|cusparse|cu)[A-Z]\w+")
# The real libraries answer these without a card.
LEFT_ALONE = re.compile(
    r"(cuda|cudnn|cublas\w*)Get(Last)?(ErrorString|ErrorName|Version|CudartVersion|Property)|cudaRuntimeGet"
)


def find_packages(python: Path) -> Path:
    """Return the folder that holds this Python's torch."""
    question = "import importlib.util as u; print(u.find_spec('torch').origin)"
    packages = Path(subprocess.check_output([python, "-c", question], text=True).strip()).parent.parent
    if not (packages / "torch/lib/libtorch_cuda.so").is_file():
        sys.exit(f"The soft GPU needs Linux and a torch for CUDA, which {python} does not have.")
    return packages


def catch_all(packages: Path, header: Path) -> str:
    """Return C that answers "success" to all that torch imports and the driver declares. The driver overrides it."""
    libraries = (packages / "torch/lib").glob("*.so")
    text = subprocess.run(["nm", "-Du", *libraries], capture_output=True, text=True, check=True).stdout
    names = {*STUBBED.findall(text), *re.findall(r"\bcu[A-Z]\w+", header.read_text(errors="replace"))}
    return "".join(
        f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in sorted(names) if not LEFT_ALONE.match(name)
    )


def build_driver(packages: Path) -> Path:
    """Return the folder of a driver for this torch, which is built on first use."""
    wheels = [*packages.glob("nvidia/cu[0-9]*/include"), packages / "triton/backends/nvidia/include"]
    includes = [folder for folder in (*wheels, Path("/usr/local/cuda/include")) if folder.is_dir()]
    headers = {header.name: header for folder in reversed(includes) for header in sorted(folder.iterdir())}
    sources = (*sorted(NATIVE.iterdir()), HERE / "launch.py", packages / "torch/version.py")
    key = b"".join([*map(bytes, headers.values()), *map(Path.read_bytes, sources)])
    cache = work_folder() / "soft-gpu"
    folder = cache / hashlib.sha256(key).hexdigest()[:16]
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        (built := Path(scratch, "built")).mkdir()
        # With the headers from torch's wheels, the folder also serves as a CUDA toolkit.
        (built / "include").mkdir()
        for name, header in headers.items():
            (built / "include" / name).symlink_to(header)
        (built / "lib64").symlink_to(".")
        (built / "libcuda.so").symlink_to("libcuda.so.1")
        (built / "catch_all.c").write_text(catch_all(packages, headers["cuda.h"]))
        flags = ["-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", "-Iinclude"]
        files = [*[NATIVE / name for name in DRIVER], "-x", "c", "catch_all.c"]
        subprocess.run([*COMPILER, *flags, *files, "-o", "libcuda.so.1", "-ldl"], cwd=built, check=True)
        try:
            built.rename(folder)
        except OSError:  # another run was quicker
            if not folder.is_dir():
                raise
    return folder


def build_operators(python: Path, packages: Path, folder: Path) -> None:
    """Add the library that makes torch's operators compute to a driver's folder, unless it is there."""
    if (library := folder / "operators.so").exists():
        return
    question = "import sysconfig; print(sysconfig.get_path('include'))"
    python_headers = subprocess.check_output([python, "-c", question], text=True).strip()
    includes = [f"-I{each}" for each in (folder / "include", packages / "torch/include", python_headers)]
    files = [*[NATIVE / name for name in OPERATORS], folder / "libcuda.so.1"]
    libraries = [f"-L{packages}/torch/lib", "-ltorch_cpu", "-lc10_cuda", "-lc10"]
    partial = library.with_suffix(f".{os.getpid()}")
    subprocess.run([*COMPILER, *includes, *files, *libraries, "-o", partial], check=True)
    partial.replace(library)


def mode_variables(folder: Path, mode: Mode) -> dict[str, str]:
    """Return the variables that differ between the modes.

    Tuning on this card means nothing, and in the mode "numbers" a kernel's binary is Triton's IR. So each mode keeps
    its builds in caches of its own, apart from those that a real card would use.
    """
    caches = ("QUICKSTEP_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_HOME")
    return {"SOFT_GPU_MODE": mode} | {name: str(folder / mode / name.lower()) for name in caches}


def environment(python: Path, mode: Mode) -> dict[str, str]:
    """Return the variables under which this Python, and all that it starts, finds the card."""
    folder = build_driver(packages := find_packages(python))
    if mode == "numbers":
        build_operators(python, packages, folder)
    paths = os.pathsep.join(map(str, [HERE / "site", HERE.parent]))
    lists = {"LD_PRELOAD": folder / "libcuda.so.1", "LIBRARY_PATH": folder, "PYTHONPATH": paths}
    added = {name: os.pathsep.join(filter(None, [str(first), os.environ.get(name)])) for name, first in lists.items()}
    added |= dict.fromkeys(("CUDA_HOME", "TRITON_LIBCUDA_PATH", "SOFT_GPU"), str(folder))
    added["AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL"] = "O0"  # it builds sooner, and launches the same
    added["QUICKSTEP_EMULATED"] = "1"
    return dict(os.environ) | added | mode_variables(folder, mode)
