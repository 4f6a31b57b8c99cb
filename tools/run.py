"""Set up a private environment and a ComfyUI outside the checkout, then run a command in it.

python tools/run.py demo [--checkpoint FILE]
python tools/run.py test [pytest's arguments]
python tools/run.py test-oldest [pytest's arguments]    (torch 2.8)
python tools/run.py test-newest [pytest's arguments]    (the latest torch at the time of installing)
python tools/run.py test-extras [pytest's arguments]    (torch 2.9.1, with stable-fast and xformers)
python tools/run.py test-windows [pytest's arguments]   (Windows' Python and torch 2.9.1, under Wine)
python tools/run.py benchmark [--help]                  (through ComfyUI servers)
python tools/run.py benchmark-step [--help]             (each network's call, beside its peers)
python tools/run.py benchmark-overhead
python tools/run.py benchmark-api
python tools/run.py benchmark-counts [--help]           (launches, copies and memory, always on the null GPU)
python tools/run.py gpu [--help]                        (ten minutes of tests and benchmarks on a card)
python tools/run.py python [Python's arguments]
python tools/run.py python-windows [Python's arguments]
python tools/run.py lint
python tools/run.py install NAME...                     (sets up these environments side by side)

--null-gpu, before the command, runs it on a card that computes nothing. See docs/null-gpu.md.
"""

import os
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import wine
from harness.host import PROJECT, comfyui_path, work_folder
from harness.portable import link_folder
from null_gpu import launch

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
    "benchmark-overhead": "benchmarks/overhead.py",
    "benchmark-api": "benchmarks/models.py",
    "benchmark-counts": "benchmarks/counts.py",
}
# These would pull in another torch, or are only imported.
WITHOUT_DEPENDENCIES = [
    "torchaudio",
    "comfyui-frontend-package==1.32.9",
    "comfyui-embedded-docs==0.3.1",
    "comfy-kitchen==0.2.31",
    "comfy-aimdo==0.4.13",
    "spaces==0.51.3",
]


def environment(name: str) -> Path:
    """Return the folder of programs of an environment, after bringing it up to date."""
    folder, torch = work_folder() / name, ENVIRONMENTS[name]
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    lists = [PROJECT / "requirements.txt", PROJECT / "tools" / "requirements.txt"]
    wanted = "\n".join([*torch, *WITHOUT_DEPENDENCIES, *(file.read_text() for file in lists)])
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {folder}. The first time takes a few minutes and about 6 GB.", flush=True)
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        pip = [str(programs / "python"), "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, *torch, *[f"--requirement={file}" for file in lists]], check=True)
        subprocess.run([*pip, "--no-deps", *WITHOUT_DEPENDENCIES], check=True)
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


def main(command: str = "", *arguments: str, on_null_gpu: bool = False) -> int:
    if command == "install" and arguments and set(arguments) <= set(ENVIRONMENTS):
        with ThreadPoolExecutor() as pool:
            list(pool.map(environment, set(arguments)))
        return 0
    if command in ("test-windows", "python-windows"):
        os.environ["COMFYUI_PATH"] = str(comfyui_path())
        ignored = [f"--ignore=tests/server/test_{name}.py" for name in ("front_end", "page")]  # Wine has no browser
        # -P keeps our nodes/ off the path.
        testing = ["-P", "-m", "pytest", *ignored] if command == "test-windows" else []
        return wine.run(wine.install(WITHOUT_DEPENDENCIES), [*testing, *arguments])
    if command not in ("test", "test-oldest", "test-newest", "test-extras", "lint", "python", *SCRIPTS):
        print(__doc__)
        return 2
    programs = environment(command.removeprefix("test-") if command.startswith("test-") else "venv")
    if command == "lint":
        return lint(programs)
    on_null_gpu |= command == "benchmark-counts"
    env = launch.environment(programs / "python") if on_null_gpu else dict(os.environ)
    env["COMFYUI_PATH"] = str(comfyui_path())
    if on_null_gpu:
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
    sys.exit(main(*[word for word in sys.argv[1:] if word != "--null-gpu"], on_null_gpu="--null-gpu" in sys.argv))
