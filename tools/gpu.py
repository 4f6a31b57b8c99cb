"""The GPU tests and benchmark, for a machine that has torch and pytest but no network.

python tools/gpu.py pack    Where there is a network: fill .gpu/ with what that machine lacks, and send it along.
python tools/gpu.py run     There: finish within ten minutes. Without a card, this rehearses on small models.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.host import PROJECT, comfyui_path

PACK = PROJECT / ".gpu"
PACK_LIMIT = 64 * 2**20
PARTS = ["comfy", "comfy_api/torch_helpers", "node_helpers.py", "folder_paths.py"]
PURE_PYTHON = ["platformdirs", "torchsde", "trampoline"]
TESTS = [f"tests/test_{name}.py" for name in ("graphs", "backends", "api")]
MODELS = ["SD1.5", "SDXL", "Flux"]
BUILD_SECONDS, TOTAL_SECONDS = 450, 585


def pack() -> int:
    shutil.rmtree(PACK, ignore_errors=True)
    for part in PARTS:
        source, target = comfyui_path() / part, PACK / "comfyui" / part
        if source.is_dir():
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, target)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", PACK / "site", *PURE_PYTHON], check=True)
    size = sum(file.stat().st_size for file in PACK.rglob("*"))
    print(f"{PACK} holds {size / 2**20:.1f} MiB of at most {PACK_LIMIT >> 20}.")
    return size > PACK_LIMIT


def run(models: list[str], backend: str, with_tests: bool) -> int:
    import torch

    if not PACK.is_dir():
        raise SystemExit("Run `python tools/gpu.py pack` first, on a machine with a network.")
    started, on_gpu = time.monotonic(), torch.cuda.is_available()
    out = Path(os.environ.get("OUT") or tempfile.mkdtemp())
    cache = tempfile.mkdtemp()
    env = os.environ | {
        "COMFYUI_PATH": str(PACK / "comfyui"),
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(PROJECT / "tools"), str(PACK / "site"), os.getenv("PYTHONPATH")])
        ),
        "PYTHONSAFEPATH": "1",
        "QUICKSTEP_CACHE": cache,
        "QUICKSTEP_TEST_CACHE": cache,
        "QUICKSTEP_TEST_DEVICE": "cuda" if on_gpu else "cpu",
        "QUICKSTEP_WORKERS": "4",
    }

    def start(name: str, *words: str, **pipes: int) -> subprocess.Popen[str]:
        with (out / f"{name}.log").open("w") as log:
            streams = {"stdout": log, "stderr": log, **pipes}
            return subprocess.Popen([sys.executable, *words], cwd=PROJECT, env=env, text=True, **streams)

    def at(seconds: float, action: object) -> None:
        timer = threading.Timer(seconds - (time.monotonic() - started), action)
        timer.daemon = True
        timer.start()

    selection = ["-m", "gpu", "-n", "4"] if on_gpu else ["-m", "gpu", "-k", "not aoti and not inductor"]
    tests = start("tests", "-m", "pytest", "-v", "--tb=short", *selection, *TESTS) if with_tests else None
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    waiting = {name: start(name, "benchmarks/gpu_table.py", name, "--backend", backend, **pipes) for name in models}
    everyone, ready = [*waiting.values(), *filter(None, [tests])], []
    at(BUILD_SECONDS, lambda: [process.kill() for process in everyone if process not in ready])
    at(TOTAL_SECONDS, lambda: [process.kill() for process in everyone])

    def await_ready(process: subprocess.Popen[str]) -> None:
        ready.extend([process] * ("ready\n" in process.stdout))

    with ThreadPoolExecutor(len(MODELS)) as listeners:
        listeners.map(await_ready, waiting.values())
    failed = bool(tests and tests.wait())
    if tests:
        print(*(out / "tests.log").read_text().splitlines()[-25:], sep="\n")

    print(f"\n{torch.cuda.get_device_name() if on_gpu else 'A rehearsal on the CPU'}, torch {torch.__version__}")
    print("| Model | Step, s | Over best flags | Over TorchCompileModel | Over no graphs | Distance | Eager calls |")
    for name, process in waiting.items():
        row = process.communicate("\n")[0] if process in ready else ""
        print(row.rstrip() or f"| {name} failed, or ran out of time. Try it alone: --models {name} --no-tests |")
        failed |= bool(process.wait())
    print(f"{time.monotonic() - started:.0f} s in all. The logs are in {out}.")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["pack", "run"])
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--backend", default="auto", help="the backend to benchmark")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    sys.exit(pack() if options.action == "pack" else run(options.models, options.backend, not options.no_tests))
