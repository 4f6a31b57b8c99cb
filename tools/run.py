"""Set up a private environment and a ComfyUI outside the checkout, then run a command in it.

python tools/run.py demo [--checkpoint FILE]
python tools/run.py test [pytest's arguments]
python tools/run.py test-oldest [pytest's arguments]    (torch 2.8 and ComfyUI 0.3.75)
python tools/run.py test-newest [pytest's arguments]    (the latest torch at the time of installing)
python tools/run.py test-extras [pytest's arguments]    (torch 2.9.1, with stable-fast and xformers)
python tools/run.py test-pythons [pytest's arguments]   (the tracer on each other Python, from conda-forge)
python tools/run.py test-windows [pytest's arguments]   (Windows' Python and torch 2.9.1, under Wine)
python tools/run.py benchmark [--help]                  (through ComfyUI servers)
python tools/run.py benchmark-step [--help]             (each network's call, beside its peers)
python tools/run.py benchmark-comparison [--help]       (what comparing with eager costs)
python tools/run.py benchmark-compare [--help]          (Compare's ratio, beside one timed from outside)
python tools/run.py benchmark-first-job [--help]        (the switch's first job, on an empty cache)
python tools/run.py benchmark-overhead
python tools/run.py benchmark-api
python tools/run.py benchmark-counts [--help]           (launches, copies and memory, always on the null GPU)
python tools/run.py gpu [--help]                        (ten minutes of tests and benchmarks on a card)
python tools/run.py python [Python's arguments]
python tools/run.py python-windows [Python's arguments]
python tools/run.py lint
python tools/run.py install NAME...                     (sets up these environments side by side)

--soft-gpu, before the command, runs it on a card made of software, which is slow and suits tiny models. With --null-gpu
that card only counts, which suits full-size ones. See docs/soft-gpu.md.
"""

import functools
import os
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import pythons, wine
from harness.host import PROJECT, comfyui_path, is_recent, oldest_comfyui, work_folder
from harness.portable import link_folder
from soft_gpu import Mode, launch

ENVIRONMENTS = {
    "venv": ["torch==2.14.1", "torchvision==0.29.1", "torchao==0.18.0"],
    "newest": ["torch", "torchvision", "torchao"],
    "oldest": ["torch==2.8.0", "torchvision==0.23.0", "torchaudio==2.8.0", "torchao==0.13.0"],
    # stable-fast and xformers are each built for one release of torch.
    "extras": [
        "torch==2.9.1",
        "torchvision==0.24.1",
        "torchaudio==2.9.1",
        "stable-fast-pruna==1.0.8",
        "xformers==0.0.33.post2",
    ],
}
SCRIPTS = {
    "demo": "tools/demo.py",
    "gpu": "tools/gpu.py",
    "benchmark": "benchmarks/sampling.py",
    "benchmark-step": "benchmarks/step.py",
    "benchmark-comparison": "benchmarks/comparison.py",
    "benchmark-compare": "benchmarks/compare.py",
    "benchmark-first-job": "benchmarks/first_job.py",
    "benchmark-overhead": "benchmarks/overhead.py",
    "benchmark-api": "benchmarks/models.py",
    "benchmark-counts": "benchmarks/counts.py",
}
GPU_MODES: dict[str, Mode] = {"--soft-gpu": "numbers", "--null-gpu": "counts"}
# These would pull in another torch, or are only imported.
WITHOUT_DEPENDENCIES = [
    "torchaudio",
    "comfyui-frontend-package==1.32.9",
    "comfyui-embedded-docs==0.3.1",
    "comfy-kitchen==0.2.31",
    "comfy-aimdo==0.4.13",
    "spaces==0.51.3",
]
#: These environments have a torch that only the oldest ComfyUI is known to run on.
WITH_OLDEST_COMFYUI = ("oldest", "extras")


@functools.cache
def host_of(name: str) -> Path:
    return oldest_comfyui() if name in WITH_OLDEST_COMFYUI else comfyui_path()


def without_dependencies(host: Path) -> list[str]:
    """Return those packages, at the releases that this ComfyUI pins where it does."""
    lines = (host / "requirements.txt").read_text(encoding="utf-8").splitlines() if is_recent(host) else []
    pins = {line.partition("==")[0]: line.strip() for line in lines if "==" in line}
    return [pins.get(package.partition("==")[0], package) for package in WITHOUT_DEPENDENCIES]


def environment(name: str) -> Path:
    """Return the folder of programs of an environment, after bringing it up to date."""
    alone = without_dependencies(host_of(name))
    folder, torch = work_folder() / name, ENVIRONMENTS[name]
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    lists = [PROJECT / "requirements.txt", PROJECT / "tools" / "requirements.txt"]
    wanted = "\n".join([*torch, *alone, *(file.read_text() for file in lists)])
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {folder}. The first time takes a few minutes and about 6 GB.", flush=True)
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        pip = [str(programs / "python"), "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, *torch, *[f"--requirement={file}" for file in lists]], check=True)
        subprocess.run([*pip, "--no-deps", *alone], check=True)
        stamp.write_text(wanted)
    return programs


def lint(programs: Path) -> int:
    failed = subprocess.call([programs / "ruff", "check", "."], cwd=PROJECT)
    failed |= subprocess.call([programs / "ruff", "format", "--check", "."], cwd=PROJECT)
    with tempfile.TemporaryDirectory() as folder:  # these two name a package after its folder
        link_folder(Path(folder, "quickstep"), PROJECT)
        settings = PROJECT / "pyproject.toml"
        failed |= subprocess.call([programs / "lint-imports", settings, "--no-cache"], cwd=folder)
        mypy = [programs / "mypy", "--config-file", settings, "--cache-dir", work_folder() / "mypy"]
        return failed | subprocess.call(mypy, cwd=folder)


def main(command: str = "", *arguments: str, gpu_mode: Mode | None = None) -> int:
    if command == "install" and arguments and set(arguments) <= {*ENVIRONMENTS, "pythons"}:
        oldest_comfyui()  # before two threads both download it
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda name: pythons.install() if name == "pythons" else environment(name), set(arguments)))
        return 0
    if command == "test-pythons":
        return pythons.test(oldest_comfyui(), arguments)
    if command in ("test-windows", "python-windows"):
        os.environ["COMFYUI_PATH"] = str(comfyui_path())
        ignored = [f"--ignore=tests/server/test_{name}.py" for name in ("front_end", "page")]  # Wine has no browser
        # -P keeps our nodes/ off the path.
        testing = ["-P", "-m", "pytest", *ignored] if command == "test-windows" else []
        return wine.run(wine.install(without_dependencies(comfyui_path())), [*testing, *arguments])
    if command not in ("test", "test-oldest", "test-newest", "test-extras", "lint", "python", *SCRIPTS):
        print(__doc__)
        return 2
    name = command.removeprefix("test-") if command.startswith("test-") else "venv"
    programs = environment(name)
    if command == "lint":
        return lint(programs)
    gpu_mode = "counts" if command == "benchmark-counts" else gpu_mode
    env = launch.environment(programs / "python", gpu_mode) if gpu_mode else dict(os.environ)
    env["COMFYUI_PATH"] = str(host_of(name))
    if gpu_mode:
        env["QUICKSTEP_TEST_DEVICE"] = "cuda"
    if command.startswith("test"):
        # Not `python -m pytest`, which would let our nodes/ hide ComfyUI's nodes.py.
        return subprocess.call([programs / "pytest", *arguments], cwd=PROJECT, env=env)
    if command == "benchmark-step":  # without its dependencies, which include telemetry
        subprocess.run(
            [programs / "python", "-m", "pip", "install", "--quiet", "--no-deps", "openvino==2026.5.1"], check=True
        )
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PROJECT / "tools"), env.get("PYTHONPATH")]))
    script = [PROJECT / SCRIPTS[command]] if command in SCRIPTS else []
    return subprocess.call([programs / "python", *script, *arguments], env=env)


if __name__ == "__main__":
    modes = [GPU_MODES[word] for word in sys.argv[1:] if word in GPU_MODES]
    sys.exit(main(*[word for word in sys.argv[1:] if word not in GPU_MODES], gpu_mode=modes[-1] if modes else None))
