"""Whatever changes in ComfyUI or fails in Quickstep, the job gives the result that it gives without us."""

import contextlib
import re
import tempfile
from pathlib import Path

import pytest
import requests
from host_support import ON_GPU

from harness import guest_work
from harness.afternoon import MODELS, Job
from harness.guest_work import GUEST, OFF, ON, environment, free, run
from harness.host import PROJECT, comfyui_path, work_folder
from harness.renaming import names_used, renamed_copy
from harness.server import Server, WorkflowError, distance, saving
from support import needs_recent, swept

PACK = Path(guest_work.__file__).with_name("pack")
FAILURES = (WorkflowError, RuntimeError, TimeoutError, KeyError, AssertionError, requests.RequestException)
SHARES = 6


@contextlib.contextmanager
def server_with_renamed(name, cache, has_quickstep=True):
    """Other packs are taken to have followed the change, and Quickstep not."""
    with tempfile.TemporaryDirectory(dir=work_folder()) as scratch:
        folder = Path(scratch)
        packs = {"harness": renamed_copy(PACK, folder / "pack", name)} | (
            {"quickstep": PROJECT} if has_quickstep else {}
        )
        comfyui, flags = renamed_copy(comfyui_path(), folder / "comfyui", name), [] if ON_GPU else ["--cpu"]
        env = environment(folder / "server") | {"QUICKSTEP_ATTENTION": "Default" if ON_GPU else "Fastest exact"}
        with Server(folder / "server", cache, flags, env, packs, comfyui=comfyui) as server:
            yield server


def on_a_card(server, extra_data, has_nodes=False):
    """Dynamic VRAM pages these 8-bit weights, with their LoRA, out and in again."""
    job = Job("", lora="loaded", eviction="between steps", steps=4, late="side")
    workflows = [MODELS[name].workflow(job, "torchscript" if has_nodes else None) for name in ("int8", "fp8 unscaled")]
    return [server.latent_of(server.queue(saving(each), extra_data=extra_data), 600) for each in workflows]


def results(server, extra_data, has_nodes=False):
    return on_a_card(server, extra_data, has_nodes) if ON_GPU else [run(server, extra_data, has_nodes)]


def assert_survives_renaming(name, cache):
    """Return the server's log, or None if ComfyUI itself can't bear the change, as with a key of its prompts."""
    with contextlib.ExitStack() as stack:
        try:
            expected = results(server := stack.enter_context(server_with_renamed(name, cache)), OFF)
        except FAILURES:
            with pytest.raises(FAILURES), server_with_renamed(name, cache, has_quickstep=False) as alone:
                results(alone, OFF)
            return None
        for extra_data, has_nodes in ((ON, False), (OFF, True)):
            if ON_GPU:
                free(server)  # a paged layer's first use differs from its later ones
            assert max(map(distance, results(server, extra_data, has_nodes), expected)) < (0.024 if ON_GPU else 1e-3)
        free(server)
        with contextlib.suppress(KeyError, ValueError):
            print(f"{name}: {server.status()['compiled_calls']} calls ran compiled")
        return server.log


@pytest.mark.parametrize(
    ("name", "words"), [("cast_bias_weight", "compile blocks"), swept("model_finalizer", "keep its")]
)
def test_a_feature_whose_name_has_changed_is_off_with_a_reason(name, words, cache):
    assert re.search(f"this ComfyUI has changed {name} in .*needs it to {words}", assert_survives_renaming(name, cache))


@pytest.mark.sweep
@pytest.mark.gpu
@needs_recent
@pytest.mark.parametrize("share", range(SHARES))
def test_every_name_of_comfyuis_that_we_use_can_change(share, cache):
    files = [PROJECT / "nodes" / "comfy" / f"{name}.py" for name in ("vram", "weights", "packed")] if ON_GPU else None
    failures = {}
    for name in (names := names_used(files)[share::SHARES]):
        try:
            if assert_survives_renaming(name, cache) is None:
                print(f"{name}: ComfyUI itself fails")
        except (*FAILURES, pytest.fail.Exception) as error:
            print(f"{name}: FAILED")
            failures[name] = f"{type(error).__name__}: {str(error)[:1500]}"
    assert names and not failures, "\n".join(f"{name}: {text}" for name, text in failures.items())


@pytest.fixture(scope="module")
def breakable(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("server")
    env = environment(folder) | {"QUICKSTEP_ATTENTION": "Fastest exact"}
    with Server(folder, cache, env=env, packs={"quickstep": PROJECT, "guest": GUEST}) as server:
        server.expected = run(server, OFF)
        for extra_data, has_nodes in ((ON, False), (OFF, True)):
            before = server.status()["compiled_calls"]
            assert distance(run(server, extra_data, has_nodes), server.expected) < 1e-3
            assert server.status()["compiled_calls"] > before
        assert "error of its own" not in server.log and "has changed" not in server.log
        yield server


def is_reached_and_survived(function, server, jobs=((ON, False), (OFF, True))):
    """Make a function of ours raise an error. Say whether any job called it."""
    start = len(server.log)
    assert server.post("/guest/break", {"function": function}).ok
    try:
        for extra_data, has_nodes in jobs:
            assert distance(run(server, extra_data, has_nodes), server.expected) < 1e-3, function
            if has_nodes or "memory" in function:
                free(server, forgets="nodes.comfy" not in function)  # so that our nodes run again
    finally:
        server.post("/guest/break", {})
    return "A planted error is raised" in server.log[start:]


#: What the boundary calls first, for each way in.
WITH_THE_SWITCH = ["nodes.everywhere:execute"] + [
    f"nodes.comfy.switch:{name}"
    for name in "_start_model _apply_model _clean_up _use_vae _start_control _call_control _Job.end_runs_of".split()
]
WITH_NODES = [
    "nodes.load:LoadAOTIBlocks.IS_CHANGED",
    "nodes.apply:ApplyStableFastUnet.VALIDATE_INPUTS",
    "nodes.comfy.wrapper:ApplyModelWrapper.start_run",
    "nodes.comfy.wrapper:_call_compiled",
    "nodes.comfy.wrapper:ApplyModelWrapper.clean_up",
    "nodes.comfy.vae:_use",
    "nodes.comfy.control:_call",
    "nodes.comfy.memory:_on_detach",
    *[f"nodes.apply:ApplyStableFast{kind}.apply" for kind in ("Unet", "VAE", "ControlNet")],
    "nodes.load:LoadAOTIBlocks.load",
]
WITHIN_A_RUN = [
    "nodes.comfy.run:CompiledRun._start",
    "nodes.comfy.run:CompiledRun.close",
    "nodes.comfy.kernels.chooser:Chooser._attend",
    *[f"compilers.runtime.session:Session.{name}" for name in ("_run_step", "_try_compiled")],
    "compilers.runtime.report:Report.count_compiled",
    "nodes.comfy.attention:preferences",
    "nodes.comfy.host:ComfyUser.poll",
]


@pytest.mark.parametrize("function", WITH_THE_SWITCH + WITHIN_A_RUN + WITH_NODES)
def test_an_error_at_an_entry_point_leaves_the_job_as_it_is(function, breakable):
    if ".apply" in function or ".load" in function:
        free(breakable)
    start = len(breakable.log)
    job = (OFF, True) if function in WITH_NODES else (ON, False)
    assert is_reached_and_survived(function, breakable, [job]), breakable.log[start:]
    assert "a planted error" in str(breakable.status())


@pytest.mark.sweep
@pytest.mark.parametrize("share", range(2))
def test_an_error_in_any_function_of_ours_leaves_the_job_as_it_is(share, breakable):
    """Left out are the boundary, the shims that lead to it, the nodes' declarations, and a stand-in for a `forward`."""
    spared = re.compile(
        r"boundary\.net|is_cancel|INPUT_TYPES|:_inputs|_call_next_wrapper|_with_own_options|Chooser.__call__|Session._call"
    )
    spared_too = ("Session._is_in_foreign_capture", "Session._is_capturing", "Session._contained", "Session._on_error")
    chosen = [
        name for name in breakable.get("/guest/functions") if re.match(r"nodes|compilers.runtime.(sess|report)", name)
    ]
    failures, reached = {}, 0
    for name in [name for name in chosen if not spared.search(name) and not name.endswith(spared_too)][share::2]:
        try:
            reached += is_reached_and_survived(name, breakable)
        except FAILURES as error:
            print(f"{name}: FAILED")
            failures[name] = str(error)[-700:]
    print(f"{reached} functions were reached")
    assert reached > 40 and not failures, "\n".join(f"{name}: {text}" for name, text in failures.items())


def test_a_route_that_fails_says_so(breakable):
    breakable.post("/guest/break", {"function": "nodes.jobs:recent_jobs"})
    try:
        assert "error of its own (RuntimeError: a planted error)" in breakable.get("/quickstep/jobs")["error"]
    finally:
        breakable.post("/guest/break", {})
    assert breakable.get("/quickstep/jobs")["jobs"]


def test_without_our_requirements_a_workflow_with_our_nodes_still_runs(breakable, cache, tmp_path):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack" / "prestartup_script.py").write_text("import sys\nsys.modules['platformdirs'] = None")
    (tmp_path / "pack" / "__init__.py").write_text(
        "import sys\nsys.modules['filelock'] = None\nNODE_CLASS_MAPPINGS = {}"
    )
    packs, env = {"a pack": tmp_path / "pack", "quickstep": PROJECT}, environment(tmp_path / "server")
    with Server(tmp_path / "server", cache, env=env | {"QUICKSTEP_CONFIG": ""}, packs=packs) as server:
        assert distance(run(server, ON, has_nodes=True), breakable.expected) < 1e-3
        missing = "goes on without Quickstep, because the package (filelock|platformdirs) is not installed. Run"
        assert re.search(missing, server.log) and "Please report it" not in server.log
