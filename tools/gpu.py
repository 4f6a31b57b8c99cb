"""Ten minutes on a card: the benchmark and the GPU tests, the most valuable first, each reported as soon as it ends.

python tools/gpu.py         Uses this Python's torch, and the ComfyUI in COMFYUI_PATH.
python tools/gpu.py pack    Only for a card's machine without ComfyUI or a network: fills .gpu/, to send along.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import queue
import re
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from pathlib import Path

import psutil

from harness.host import PROJECT, comfyui_path

PACK = PROJECT / ".gpu" / "pack.tar.xz"
PACK_LIMIT = 60 * 2**20
PARTS = ["comfy", "comfy_api", "node_helpers.py", "folder_paths.py"]
PACKAGES = ["platformdirs", "torchsde", "trampoline", "comfy_aimdo"]
UNNEEDED = re.compile(r"__pycache__|hip/_C\.")
GRAPHS = "tests/compilers/cudagraphs"
EDGES = "tests/compilers/backends/test_edge_values.py"
TESTS = {
    "Tests of graphs": [GRAPHS, "-k", "not aoti and not inductor"],
    "Other tests": [
        "tests/nodes/test_attention.py",
        "tests/compilers/backends",
        "tests/api/test_api.py",
        "--ignore",
        EDGES,
    ],
    "Tests at edge values": [EDGES, "-k", "not aoti"],
    "Tests of graphs on inductor": [GRAPHS, "-k", "inductor"],
    "Tests of graphs on aoti": [GRAPHS, "-k", "aoti"],
}
FIRST = ["MiniMax H3 int8", "LTX-2 fp8", "Qwen-Image int8", "Wan VAE", "LTX-2 VAE", "Wan 14B int8", "Flux 2 VAE"]
LATER = ["LTX-2 int8", "Qwen-Image fp8", "Z-Image int8", "Krea 2 int8", "Wan 14B fp8", "Wan 14B fp8, offloaded", "SDXL"]
LATER += [
    "HunyuanVideo VAE",
    "HunyuanVideo 1.5 VAE",
    "MiniMax H3 VAE",
    "Qwen-Image VAE",
    "Wan 2.2 VAE",
    "Flux",
    "SD1.5",
]
#: The most valuable first.
MODELS, ORDER = FIRST + LATER, [*FIRST, *TESTS, *LATER]
JOB_BYTES = 8 * 2**30
READY, RESULT = "Ready to be timed.", "Result: "


def pack() -> int:
    """comfy_kitchen's kernels fit only as xz, and must be those for the Python of the card's machine."""
    with tempfile.TemporaryDirectory() as folder:
        kitchen = f"comfy-kitchen=={importlib.metadata.version('comfy-kitchen')}"
        wanted = ["--python-version=3.12", "--platform=manylinux_2_28_x86_64", "--only-binary=:all:", "--no-deps"]
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", *wanted, "--target", folder, kitchen], check=True)
        sources = {f"comfyui/{part}": comfyui_path() / part for part in PARTS} | {"site": Path(folder)}
        sources |= {f"site/{name}": importlib.util.find_spec(name).submodule_search_locations[0] for name in PACKAGES}
        PACK.parent.mkdir(exist_ok=True)
        with tarfile.open(PACK, "w:xz") as archive:
            for name, source in sources.items():
                archive.add(source, name, filter=lambda member: None if UNNEEDED.search(member.name) else member)
    print(f"{PACK} holds {PACK.stat().st_size / 2**20:.1f} MiB of at most {PACK_LIMIT >> 20}.")
    return PACK.stat().st_size > PACK_LIMIT


class Job:
    """A process whose lines go to a log, and to `events`, where None follows the last."""

    def __init__(self, title: str, words: list[str], env: dict[str, str], log: Path, events: queue.Queue) -> None:
        self.title, self.last_line = title, ""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = psutil.Popen(
            [sys.executable, *words], cwd=PROJECT, env=env, encoding="utf-8", errors="replace", **pipes
        )
        threading.Thread(target=self._listen, args=(log, events), daemon=True).start()

    def _listen(self, log: Path, events: queue.Queue) -> None:
        for line in self.process.stdout:
            with log.open("a", encoding="utf-8") as file:
                print(f"[{self.title}] {line}", end="", file=file)
            self.last_line = line.strip() or self.last_line
            events.put((self, line.strip()))
        events.put((self, None))

    def signal(self, action: str) -> None:
        """Suspend, resume or kill it, with its workers and their compilers."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    getattr(process, action)()


def environment(cache: str) -> dict[str, str]:
    is_packed, unpacked = PACK.is_file() and not os.environ.get("COMFYUI_PATH"), Path(cache, "unpacked")
    if is_packed and not unpacked.exists():
        with tarfile.open(PACK) as archive:
            archive.extractall(unpacked, filter="data")
    paths = [PROJECT / "tools", os.environ.get("PYTHONPATH"), is_packed and unpacked / "site"]
    return os.environ | {
        "COMFYUI_PATH": str(unpacked / "comfyui" if is_packed else comfyui_path()),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "QUICKSTEP_WORKERS": os.environ.get("QUICKSTEP_WORKERS", "3"),
        "QUICKSTEP_CACHE": cache,
        "QUICKSTEP_TEST_CACHE": cache,
        "QUICKSTEP_TEST_DEVICE": "cuda",
    }


def run(titles: list[str], passed_on: list[str], seconds: float, out: Path) -> int:
    """Jobs build side by side. While one is timed, all the others are suspended."""
    import torch

    deadline, events = time.monotonic() + seconds, queue.Queue()
    if not torch.cuda.is_available():
        raise SystemExit("This torch finds no card. To rehearse, run `python tools/run.py --null-gpu gpu`.")
    out.mkdir(parents=True, exist_ok=True)

    def report(line: str) -> None:
        print(line, flush=True)
        with (out / "results.txt").open("a", encoding="utf-8") as file:
            print(line, file=file)

    def start(title: str) -> Job:
        words = ["benchmarks/gpu_table.py", title, *passed_on]
        if title in TESTS:  # not `-m pytest`, which would let our nodes/ hide ComfyUI's nodes.py
            main = "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())"
            words = ["-c", main, "-v", "--tb=short", "-m", "gpu", *TESTS[title]]
        return Job(title, words, env, out / "log.txt", events)

    env = environment(os.environ.get("QUICKSTEP_CACHE") or tempfile.mkdtemp())
    card = torch.cuda.get_device_properties(0)
    most = max(1, min(os.cpu_count() * 2 // 3, card.total_memory // JOB_BYTES))
    report(f"{card.name}, torch {torch.__version__}, {Path(env['COMFYUI_PATH']).name}. The log is in {out}.")
    waiting, running, ready, timed, failed = list(titles), [], [], None, False
    try:
        while waiting or running:
            while waiting and len(running) < most and timed is None:
                running.append(start(waiting.pop(0)))
            if ready and timed is None:
                ready.remove(timed := min(ready, key=lambda job: titles.index(job.title)))
                for other in filter(lambda job: job is not timed, running):
                    other.signal("suspend")
                print(file=timed.process.stdin, flush=True)
            job, line = events.get(timeout=max(0, deadline - time.monotonic()))
            if line == READY:
                ready.append(job)
            elif line is None:
                running.remove(job)
                ready = [other for other in ready if other is not job]
                failed |= bool(code := job.process.wait())
                if code or job.title in TESTS:
                    report(f"{job.title}{' FAILED' * bool(code)}: {job.last_line.strip('= ')}")
            elif line.startswith(RESULT) or " FAILED " in line:
                report(f"{job.title}: {line.removeprefix(RESULT)}")
            if job is timed and (line is None or line.startswith(RESULT)):
                timed = None
                for other in running:
                    other.signal("resume")
    except queue.Empty:
        report(f"Out of time for: {'; '.join([job.title for job in running] + waiting)}.")
    finally:
        for job in running:
            job.signal("kill")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["pack", "run"], nargs="?", default="run")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS, metavar="MODEL", help="; ".join(MODELS))
    parser.add_argument("--backend", default="auto", help="the backend to benchmark")
    parser.add_argument("--attention", default="Default", help="the node's input; the log then has each kernel's time")
    parser.add_argument("--peer", action="store_true", help="also time TorchCompileModel, which compiles for minutes")
    parser.add_argument("--profile", action="store_true", help="write each side's longest kernels to the log")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--seconds", type=float, default=580, help="when to stop")
    parser.add_argument("--out", type=Path, help="a folder for results.txt and log.txt")
    options = parser.parse_args()
    if options.action == "pack":
        sys.exit(pack())
    chosen = [title for title in ORDER if title in options.models or (title in TESTS and not options.no_tests)]
    words = [
        "--backend",
        options.backend,
        "--attention",
        options.attention,
        *["--peer"] * options.peer,
        *["--profile"] * options.profile,
    ]
    sys.exit(run(chosen, words, options.seconds, options.out or Path(tempfile.mkdtemp())))
