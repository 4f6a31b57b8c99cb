"""Compare on a real server: by its routes, by the command, and in Chromium."""

import json
import re
import subprocess
import sys

import pytest
from page_support import choose, open_tab, panel, prompt_of, screenshots, start
from playwright.sync_api import expect

from harness import seeded
from harness.browser import front_end
from harness.host import PROJECT, comfyui_path
from harness.server import Server, WorkflowError, saving, wait_for
from harness.workflows import Node, afresh, load_unet, quickstep, sample, seeded_prompt, to_prompt
from support import needs_recent

MARKUP = "</script><img src=x onerror=top.injected=1>|{{script}}"
VARIABLES = {"QUICKSTEP_BACKEND": "torchscript"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("server")
    unet(), decoded(sample(unet()))
    with Server(folder, cache, env=VARIABLES | {"QUICKSTEP_CONFIG": str(folder / "config")}) as server:
        yield server


@pytest.fixture(scope="module")
def page(server):
    errors = []
    with front_end(server, errors) as page:
        yield page
    assert not errors


def unet():
    return load_unet(seeded.unet_file("sd15-tiny"))


def sampled(model=None, **settings):
    return sample(model or unet(), (64, 64), **settings)


def decoded(samples):
    vae = Node("VAELoader", vae_name=seeded.wan_vae_file(8).name)
    return Node("VAEDecode", samples=Node("AsVideoLatent", samples=samples, nonce=0), vae=vae)


def picture(samples):
    return Node("SaveImage", images=decoded(samples), filename_prefix="secret-name")


def titled(output, kind, title=MARKUP):
    prompt = to_prompt(output)
    for node in prompt.values():
        node["_meta"] = {"title": title if node["class_type"] == kind else node["class_type"]}
    return prompt


def state_of(server):
    """All that Compare must leave as it was."""
    routes = ("/queue", "/history", "/settings")
    files = sorted(path for name in ("output", "config") for path in (server.folder / name).rglob("*"))
    kinds = [kind for kind in server.get("/object_info") if "Capture" in kind]
    return [*map(server.get, routes), server.get("/quickstep/overview")["switch"], files, kinds]


def test_a_workflow_runs_plainly_and_compiled_and_only_its_samplers_and_decoders_repeat(server):
    lora = seeded.lora_file("sd15-tiny").name
    model = Node("LoraLoaderModelOnly", model=quickstep(unet(), "torchscript"), lora_name=lora, strength_model=1.0)
    before, status = state_of(server), server.status()
    job = server.compare(titled(picture(sampled(model)), "KSampler"))
    assert job["state"] == "done", job["error"]
    result, (plain, ours) = job["result"], job["result"]["contenders"]
    assert (plain["name"], ours["name"]) == ("Plain ComfyUI", "Quickstep")
    assert plain["distance"] == 0 < ours["distance"] < 1e-3 and plain["step_error"] == 0 < ours["step_error"] < 1e-3
    for each in (plain, ours):
        assert len(each["all_seconds"]) == result["rounds"] and each["seconds"] > 0 < each["peak_bytes"]
        assert [node["title"] for node in each["nodes"]] == [MARKUP, "AsVideoLatent", "VAEDecode"]

    runs = [run for network in ours["networks"] for run in network["runs"]]
    calls = sum(run["compiled_calls"] + run["eager_calls"] for run in runs)
    moved = sum(server.status()[name] - status[name] for name in ("compiled_calls", "eager_calls"))
    assert [run["share"] for run in runs] == [1, 1] and moved == (2 + result["rounds"]) * calls  # none in plain's runs
    assert "SD15, float32, 32×32, 2 steps." in result["markdown"]
    assert not re.search("secret|img|safetensors|KSampler", result["markdown"])
    assert state_of(server) == before


def test_a_wrong_block_shows_as_a_distance(server):
    server.compare(saving(sampled(steps=1)))
    server.run(afresh("SpoilBlocks", factor=1.2))
    try:
        ours = server.compare(picture(sampled(steps=1)))["result"]["contenders"][1]
    finally:
        server.run(afresh("SpoilBlocks", factor=1.0))
    assert ours["distance"] > 0.01 and ours["step_error"] > 0.01 and ours["media"][0]["largest_levels"] > 2


def test_workflows_that_cannot_be_compared(server):
    blank = Node("EmptyImage", width=8, height=8, batch_size=1, color=0)
    with pytest.raises(WorkflowError, match="makes no picture, video, sound or latent with a model"):
        server.compare(Node("SaveImage", images=blank, filename_prefix="a"))
    with pytest.raises(WorkflowError, match="not installed: Missing"):
        server.compare(Node("Missing"))
    circle = to_prompt(saving(sampled()))
    circle["1"]["inputs"]["unet_name"] = ["5", 0]
    for prompt in (circle, {"1": 5}, {"1": {"class_type": "SaveLatent"}}):
        with pytest.raises(WorkflowError, match="can't be read"):
            server.compare(prompt)

    before = state_of(server)
    narrow = (seeded_prompt(1, width=5), seeded_prompt(2, width=5))
    failed = server.compare(titled(saving(sampled(prompts=narrow)), "KSampler", "My sampler"))
    assert failed["state"] == "failed" and failed["error"].startswith("The workflow failed in “My sampler”: mat1")
    refused = server.compare(saving(sampled(Node("UNETLoader", unet_name="none", weight_dtype="default"))))
    assert refused["error"].startswith("ComfyUI refused “UNETLoader”: Value not in list")
    assert state_of(server) == before


def test_a_paid_node_never_runs(server):
    latent = Node("PaidFor", samples=Node("EmptyLatentImage", width=64, height=64, batch_size=1))
    needed = saving(sampled(latent=latent, steps=1))
    assert server.compare(needed)["error"].startswith("Compare stopped before “PaidFor”, which is paid for")
    afterwards = server.compare(saving(Node("PaidFor", samples=sampled(steps=1))))["result"]
    assert afterwards["notes"] == ["“PaidFor” is paid for, so it and all after it were left out."]
    assert "Charged" not in server.log

    server.run(needed)
    assert "Going by your last job" in server.post("/quickstep/compare/plan", {"prompt": to_prompt(needed)}).text
    assert server.compare(needed)["state"] == "done" and server.log.count("Charged") == 1


def test_the_next_job_does_not_pay_again_for_what_was_cached(server):
    beside = Node("PaidFor", samples=Node("EmptyLatentImage", width=72, height=64, batch_size=1))
    (ours := quickstep(unet(), "torchscript")).inputs["build_in_background"] = True
    after = Node("PaidFor", samples=sampled(ours, steps=1))
    prompt = to_prompt(saving(Node("LatentBatch", samples1=after, samples2=beside)))
    charges = server.log.count("Charged")
    for _ in range(2):
        assert server.finish(server.post("/prompt", {"prompt": prompt}).json()["prompt_id"])["status"]["completed"]
        assert server.log.count("Charged") == charges + 2
        assert server.compare(prompt)["result"]["contenders"][1]["lines"] == ["Model (UNetModel): 100% compiled"]


@needs_recent
def test_previews_and_saves_within_a_workflow_are_passed(server):
    vae = Node("VAELoader", vae_name=seeded.wan_vae_file(8).name)
    images = Node("PreviewImage", images=Node("EmptyImage", width=32, height=32, batch_size=1, color=5))
    encoded = Node("VAEEncode", pixels=Node("PaidForImage", images=images), vae=vae)
    server.run(paid := Node("PreviewImage", images=Node("VAEDecode", samples=encoded, vae=vae)))
    assert server.compare(paid)["state"] == "done"

    text = Node("PreviewAny", source=Node("PrimitiveString", value="abc"))
    (first := sampled(steps=1)).inputs["seed"] = Node("StringLength", string=text)
    saved = Node("SaveImage", images=decoded(first), filename_prefix=Node("PrimitiveString", value="a"))
    before = state_of(server)
    result = server.compare(saving(Node("VAEEncode", pixels=saved, vae=vae)))["result"]
    assert [each["title"] for each in result["outputs"]] == ["SaveImage", "SaveLatent"] and state_of(server) == before


def test_a_sampler_that_a_node_adds_runs_again_and_one_that_saves_is_named(server):
    latent = Node("EmptyLatentImage", width=64, height=64, batch_size=1)
    inputs = {"model": unet(), "positive": seeded_prompt(1), "latent_image": latent}
    ours = server.compare(saving(Node("ExpandingSampler", **inputs)))["result"]["contenders"][1]
    assert 0 < ours["distance"] < 1e-3 and ours["lines"] == ["Model (UNetModel): 100% compiled"]
    with pytest.raises(WorkflowError, match="“SavingSampler” may save or send something, so Compare can't run it"):
        server.compare(saving(Node("SavingSampler", **inputs)))


def test_encoding_for_a_sampler_is_not_repeated_and_a_mask_is_compared_as_its_picture(server):
    vae = Node("VAELoader", vae_name=seeded.wan_vae_file(8).name)
    encoded = Node("VAEEncode", pixels=Node("EmptyImage", width=64, height=64, batch_size=1, color=9), vae=vae)
    size = Node("GetImageSize", image=Node("VAEDecode", samples=encoded, vae=vae))
    latent = Node("EmptyLatentImage", width=size[0], height=size[1], batch_size=1)
    mask = Node("ImageToMask", image=decoded(sampled(latent=latent, steps=1)), channel="red")
    result = server.compare(Node("MaskPreview", mask=mask))["result"]
    assert [node["title"] for node in result["contenders"][1]["nodes"]] == ["KSampler", "AsVideoLatent", "VAEDecode"]
    assert [(each["title"], each["kind"]) for each in result["outputs"]] == [("ImageToMask", "pictures")]


def test_a_workflows_own_randomness_shows_in_the_row_of_plain_comfyui(server):
    latent = Node("RandomLatent", samples=Node("EmptyLatentImage", width=64, height=64, batch_size=1))
    plain, ours = server.compare(saving(sampled(latent=latent, steps=1)))["result"]["contenders"]
    assert plain["distance"] > 0 and plain["step_error"] > ours["step_error"] / 3 > 0


def test_each_model_gets_one_step_cache(server):
    settings = {"reuse_threshold": 0.25, "start_percent": 0.15, "end_percent": 0.95, "verbose": False}
    first = sampled(Node("EasyCache", model=unet(), **settings), steps=1)
    assert server.compare(saving(sampled(latent=first, steps=1)), faster=True)["state"] == "done"
    thresholds = re.findall(r"EasyCache enabled - threshold: ([\d.]+)", server.log)
    assert thresholds.count("0.4") == thresholds.count("0.1") == thresholds.count("0.25") > 0


def test_a_job_that_waits_can_be_cancelled_or_cleared(server):
    held = server.queue(saving(sampled(Node("AwaitCancel", model=unet(), step=0))))
    cancelled, cleared = (server.start_compare(saving(sampled())) for _ in range(2))
    assert server.post(f"/quickstep/compare/{cancelled}/cancel").json()["state"] == "cancelled"
    assert [item[1] for item in server.get("/queue")["queue_pending"]] == [cleared]
    server.post("/queue", {"clear": True})
    assert server.finish_compare(cleared)["state"] == "cancelled"
    assert [item[1] for item in server.get("/queue")["queue_running"]] == [held]
    wait_for(lambda: server.post("/interrupt") and server.get(f"/history/{held}"), 60, "the job to end")


def test_the_command_writes_one_file_and_json(server, page, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CACHE", str(cache))
    (file := tmp_path / "my work.json").write_text(json.dumps(titled(picture(sampled(steps=1)), "SaveImage")))
    flags = ["--cpu", "--base-directory", server.folder, "--extra-model-paths-config", server.folder / "paths.yaml"]
    command = [sys.executable, PROJECT, "compare", f' "{file}" ', "--json", "--comfyui", comfyui_path()]
    refused = subprocess.run([*command, "--output", file], stdout=subprocess.PIPE, check=False)
    assert refused.returncode == 1 and "ends in .html" in json.loads(refused.stdout)["error"]

    command += ["--backend", "TorchScript", "--", *flags, "--disable-api-nodes"]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert [each["name"] for each in result["contenders"]] == ["Plain ComfyUI", "Quickstep"]
    assert all(each["seconds"] > 0 <= each["distance"] < 1e-3 for each in result["contenders"])
    alone = page.context.browser.new_page()
    alone.goto((tmp_path / "my work-compare.html").as_uri())
    expect(alone.get_by_role("heading", name=f"{MARKUP} (32×32)")).to_be_visible()
    alone.wait_for_function("() => [...document.images].filter(each => each.naturalWidth === 32).length === 5")
    assert alone.evaluate("window.injected") is None and alone.get_by_role("button", name="Apply").count() == 0
    alone.close()


def confirm(page):
    dialog = page.get_by_role("dialog").filter(has_text="Compare runs the workflow about")
    dialog.get_by_role("button", name="Confirm").click()


def result_page(page):
    expect(page.locator("dialog.quickstep-result")).to_be_visible(timeout=300_000)
    return page.frame_locator("dialog.quickstep-result iframe")


def test_comparing_a_subgraph_and_applying_a_faster_setting(page, server):
    open_tab(page, picture(sampled(steps=8)), "picture")
    code = """title => {
        const [sampler] = app.graph.findNodesByType('KSampler');
        sampler.title = title;
        app.graph.convertToSubgraph(new Set([sampler, ...app.graph.findNodesByType('UNETLoader')]));
        app.canvas.emitBeforeChange(), app.canvas.emitAfterChange();
    }"""
    page.evaluate(code, MARKUP)
    before = prompt_of(page)
    panel(page).get_by_role("button", name="Compare", exact=True).dblclick()
    confirm(page)
    expect(panel(page).get_by_role("progressbar")).to_be_visible()
    frame = result_page(page)
    expect(frame.get_by_role("heading", name=MARKUP)).to_be_visible()
    frame.get_by_label("Wipe between the two").fill("20")
    expect(frame.locator(".slider .above")).to_have_css("clip-path", re.compile("20%"))
    frame.get_by_role("button", name="Copy result").click()
    expect(frame.get_by_role("button", name="Copied")).to_be_visible()
    assert "| Plain ComfyUI |" in page.evaluate("navigator.clipboard.readText()")
    assert page.evaluate("window.injected") is None

    frame.get_by_role("button", name="Try faster settings").click()
    confirm(page)
    expect((frame := result_page(page)).get_by_role("img", name="Step error against seconds")).to_be_visible()
    assert prompt_of(page) == before
    screenshots(page, "compare-faster")
    frame.get_by_label("Apply EasyCache, mild").click()
    expect(page.get_by_text("Applied “EasyCache, mild”").last).to_be_visible()
    page.wait_for_timeout(500)  # the front end folds what changes just after a step into that step
    mild = prompt_of(page)
    panel(page).get_by_role("button", name="Show result").click()
    result_page(page).get_by_label("Apply EasyCache, strong").click()
    expect(page.get_by_text("Applied “EasyCache, strong”").last).to_be_visible()
    after = prompt_of(page)
    chain, node = [], next(node for node in after.values() if node["class_type"] == "KSampler")
    while "model" in node["inputs"]:
        chain.append(node := after[node["inputs"]["model"][0]])
    assert [node["class_type"] for node in chain] == ["EasyCache", "ApplyStableFastUnet", "UNETLoader"]
    assert chain[0]["inputs"]["reuse_threshold"] == 0.4

    for node in after.values():  # no build with a compiler is needed to show that it runs
        node["inputs"].update({"backend": "torchscript"} if "backend" in node["inputs"] else {})
    server.last_prompt_id = server.post("/prompt", {"prompt": after}).json()["prompt_id"]
    assert server.finish(server.last_prompt_id)["status"]["completed"] and server.runs()[0]["compiled_calls"] > 0
    for earlier in (mild, before):
        page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
        wait_for(lambda earlier=earlier: prompt_of(page) == earlier, 60, "the undo")


def test_comparing_a_video_with_sound(page, server):
    sound = Node("EmptyAudio", duration=0.5, sample_rate=8000, channels=2)
    video = Node("CreateVideo", images=decoded(sampled(batch=4, steps=1)), audio=sound, fps=8.0)
    open_tab(page, Node("SaveVideo", video=video, filename_prefix="a", format="auto", codec="auto"), "video")
    panel(page).get_by_role("button", name="Compare", exact=True).click()
    confirm(page)
    frame = result_page(page)
    expect(frame.get_by_role("heading", name="32×32, 4 frames")).to_be_visible()
    players = frame.locator("video, audio")
    wait_for(lambda: players.evaluate_all("all => all.map(each => each.duration)") == [0.5] * 7, 60, "the media")
    frame.locator("video").first.evaluate("video => { video.currentTime = 0.25; }")
    times = "all => all.map(each => each.currentTime)"
    wait_for(lambda: frame.locator("video").evaluate_all(times) == [0.25] * 5, 60, "the others to follow")
    screenshots(page, "compare-video")
    page.get_by_role("button", name="Close", exact=True).last.click()


@pytest.mark.parametrize("button", ["ours", "ComfyUI's"])
def test_cancel_leaves_all_as_it_was(button, page, server):
    open_tab(page, picture(sampled(Node("AwaitCancel", model=unet(), step=1))), f"cancel {len(button)}")
    before, prompt, waits = state_of(server), prompt_of(page), server.log.count("Awaiting Cancel")
    panel(page).get_by_role("button", name="Compare", exact=True).click()
    confirm(page)
    wait_for(lambda: server.log.count("Awaiting Cancel") > waits, 120, "the first run")
    if button == "ours":
        panel(page).get_by_role("button", name="Cancel").click()
    else:
        server.post("/interrupt")
    expect(panel(page)).to_contain_text("Compare was cancelled.")
    assert state_of(server) == before and prompt_of(page) == prompt
    choose(page, "AwaitCancel", step=2)
    assert server.finish(start(page))["status"]["completed"]
