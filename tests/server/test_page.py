"""The page tells the truth: on the nodes, in the panel, and in a bug report."""

import contextlib
import getpass
import itertools
import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from page_support import choose, open_copy, open_tab, panel, screenshots, start, status_of, switch_to
from playwright.sync_api import expect

from harness import seeded
from harness.browser import front_end, new_page, wait_until_ready
from harness.host import PROJECT
from harness.hub import LoopbackHub
from harness.server import Server, saving, wait_for
from harness.workflows import Node, load_unet, quickstep, sample, seeded_prompt
from quickstep.compilers.cache.store import Store
from quickstep.compilers.support.environment import VERSION
from support import forget

UNET, ALL = "ApplyStableFastUnet", "100% compiled"
MARKUP = "<img src=x onerror=window.injected=1>"
seeds = itertools.count(10)


@pytest.fixture(scope="module")
def loopback():
    with LoopbackHub() as hub:
        yield hub
        hub.goes_on.set()
        hub.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, loopback):
    folder = tmp_path_factory.mktemp("server")
    seeded.unet_file("sd15-tiny"), seeded.controlnet_file("sd15-tiny")
    env = {
        "QUICKSTEP_CONFIG": str(folder / "config"),
        "QUICKSTEP_TRUST": f"fleet/*, https://ada:hunter2@mirror.example/a/b, {Path.home() / 'x'} # y",
        "HF_ENDPOINT": loopback.url.replace("://", "://ada:hunter2@"),
        "HF_HUB_CACHE": str(folder / "downloads"),
        "NO_PROXY": "127.0.0.1",
        "TMPDIR": str(folder),  # clearing the cache also clears the headers there
        "TORCHDYNAMO_DISABLE": "1",  # what TorchCompileModel makes of the model doesn't matter here
    }
    with Server(folder, folder / "cache", env=env, packs={"quickstep (1)": PROJECT}) as server:
        yield server


@pytest.fixture(scope="module")
def errors():
    yield (found := [])
    assert not found


@pytest.fixture(scope="module")
def page(server, errors):
    with front_end(server, errors) as page:
        yield page


@pytest.fixture(autouse=True)
def tidy(page):
    yield
    page.keyboard.press("Escape")


def unet():
    return load_unet(seeded.unet_file("sd15-tiny"))


def open_model(page, model=None, **more):
    name = uuid.uuid4().hex[:6]
    return name, open_tab(page, saving(sample(model or quickstep(unet(), "torchscript"), **more)), name)


def run(page, server):
    choose(page, "KSampler", seed=next(seeds))
    return server.finish(start(page))


def edit(page, code, kind=UNET):
    page.evaluate(f"kind => {{ const node = app.graph.findNodesByType(kind)[0]; {code} }}", kind)


def last_run(page):
    return panel(page).locator(".quickstep-run")


def assert_no_status(page):
    page.wait_for_timeout(600)
    expect(page.locator(".quickstep-status")).to_have_count(0)


def assert_whole_and_under(page, status, kind):
    """No line is cut off, and the status hangs from its node."""
    code = """(element, kind) => {
        const node = app.canvas.graph.nodes.find(each => each.type === kind), box = element.getBoundingClientRect();
        const drawn = document.querySelector(`.lg-node[data-node-id="${node.id}"]`)?.getBoundingClientRect();
        const corner = app.canvasPosToClientPos([node.pos[0], node.pos[1] + node.size[1]]);
        const [x, y] = drawn ? [drawn.left, drawn.bottom] : corner;
        const isWhole = element.scrollHeight <= element.clientHeight + 1;
        return isWhole && Math.abs(box.left - x) < 3 && Math.abs(box.top - y) < 12 * app.canvas.ds.scale;
    }"""
    expect(status).to_be_visible()
    wait_for(lambda: status.evaluate(code, kind), 20, "the status to stand under its node")


@pytest.mark.parametrize("is_vue", [False, True], ids=["canvas", "elements"])
def test_a_fallback_is_explained_in_a_subgraph_and_gone_with_its_patch(is_vue, page, server):
    page.evaluate("on => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', on)", is_vue)
    try:
        open_model(page, Node("PerturbedAttentionGuidance", model=quickstep(unet(), "torchscript"), scale=2.0))
        edit(page, "app.graph.convertToSubgraph(new Set([node]))")
        host = page.evaluate("app.graph.nodes.find(node => node.subgraph).type")
        run(page, server)
        expect(status_of(page, host)).to_contain_text(re.compile(r"Quickstep, model: \d\d% compiled"))
        assert_whole_and_under(page, status_of(page, host), host)
        expect(last_run(page)).to_contain_text(re.compile(r"Model \(UNetModel\)\d\d% compiled.*Nothing needs"))

        edit(page, "app.canvas.openSubgraph(node.subgraph, node)", host)
        expect(status_of(page, UNET)).to_contain_text(re.compile("can't be compiled.*Nothing needs doing.$"))
        assert_whole_and_under(page, status_of(page, UNET), UNET)
        assert page.locator(".lg-node", has_text="Apply Stable Fast UNet").count() == is_vue
        screenshots(page, f"subgraph-{is_vue}")

        page.evaluate("app.canvas.setGraph(app.canvas.graph.rootGraph)")
        edit(page, "node.mode = 4", "PerturbedAttentionGuidance")
        run(page, server)
        expect(status_of(page, host)).to_contain_text(ALL)
        expect(last_run(page)).to_contain_text(ALL)
        expect(last_run(page)).not_to_contain_text("not compiled")
    finally:
        page.evaluate("app.extensionManager.setting.set('Comfy.VueNodes.Enabled', false)")


def test_status_belongs_to_the_workflow_that_ran(page, server, errors):
    other, twin = open_model(page)
    name, workflow = open_model(page)
    second = new_page(page.context.browser, server, errors)
    open_copy(second, twin, other)
    run(page, server)
    expect(status_of(page, UNET)).to_contain_text(ALL)
    expect(last_run(second)).to_contain_text(ALL)
    assert_no_status(second)
    open_copy(second, workflow, name)
    expect(status_of(second, UNET)).to_contain_text(ALL)
    second.context.close()

    switch_to(page, other)
    assert_no_status(page)
    open_copy(page, workflow, "a copy")
    assert_no_status(page)
    switch_to(page, name)
    expect(status_of(page, UNET)).to_contain_text(ALL)
    assert "compiled" not in page.evaluate("JSON.stringify(app.graph.serialize())")
    status_of(page, UNET).get_by_label("Hide this status").click()
    expect(status_of(page, UNET)).to_be_hidden()


def test_a_job_without_quickstep_says_so(page, server):
    open_model(page, Node("TorchCompileModel", model=quickstep(unet(), "torchscript"), backend="cudagraphs"), steps=1)
    edit(page, "node.mode = 4", "TorchCompileModel")
    run(page, server)
    expect(status_of(page, UNET)).to_contain_text(ALL)
    server.finish(start(page))
    expect(status_of(page, UNET)).to_contain_text("ComfyUI reused its earlier result")
    edit(page, "node.mode = 4")
    run(page, server)
    expect(status_of(page, UNET)).to_contain_text("Quickstep did not run")
    expect(last_run(page)).to_contain_text("Quickstep did not run in the last job")
    for kind in (UNET, "TorchCompileModel"):
        edit(page, "node.mode = 0", kind)
    prompt_id = start(page)
    expect(last_run(page)).to_contain_text("TorchCompileModel is applied to this model too, and runs instead. Remove")
    expect(status_of(page, UNET)).to_contain_text("TorchCompileModel is applied")
    server.finish(prompt_id)


@pytest.mark.compiler
def test_a_cancelled_build_and_builds_that_die(page, server):
    control = Node("ControlNetLoader", control_net_name=seeded.controlnet_file("sd15-tiny").name)
    control = Node(kind := "ApplyStableFastControlNet", control_net=control, enable_cuda_graph=False, backend="aoti")
    image = Node("EmptyImage", width=128, height=128, batch_size=1, color=0x80C040)
    positive = Node("ControlNetApply", conditioning=seeded_prompt(1), control_net=control, image=image, strength=1.0)
    open_model(page, unet(), prompts=(positive, seeded_prompt(2)))
    prompt_id = start(page)
    expect(status_of(page, kind)).to_contain_text("Preparing")
    server.post("/interrupt")
    server.finish(prompt_id)
    for place in (status_of(page, kind), last_run(page)):
        expect(place).to_contain_text("Stopped: the job was cancelled")
        expect(place).not_to_contain_text("Preparing")

    def kill_workers():
        with contextlib.suppress(psutil.Error):
            for worker in server.children():
                worker.kill()
        return server.get(f"/history/{prompt_id}")

    prompt_id = start(page)
    wait_for(kill_workers, 300, "the job")
    expect(status_of(page, kind)).to_contain_text(
        re.compile(r"Not compiled.*stopped before it had finished.*queue again")
    )


def test_a_node_that_the_job_left_out_and_one_that_leads_nowhere(page, server):
    open_model(page)
    code = """() => {
        const [image, preview, vae] = ['EmptyImage', 'PreviewImage', 'ApplyStableFastVAE'].map(kind => {
            const node = LiteGraph.createNode(kind);
            node.pos = [1100, 600];
            return app.graph.add(node);
        });
        image.connect(0, preview, 0);
        return String(preview.id);
    }"""
    preview = page.evaluate(code)
    run(page, server)
    expect(status_of(page, "ApplyStableFastVAE")).to_contain_text("leads to VAE Decode or VAE Encode")
    page.evaluate("id => app.queuePrompt(0, 1, [id])", preview)
    expect(status_of(page, UNET)).to_contain_text("not part of the last job")


def test_the_nodes_attention_wins_and_notes_stay_with_their_job(page, server):
    open_model(page)
    server.post("/quickstep/switch", {"everywhere": True, "attention": "Fastest"})
    try:
        run(page, server)
        expect(last_run(page)).to_contain_text("counts in place of the panel's")

        panel(page).get_by_label("But not this workflow").check()
        open_model(page)
        assert not panel(page).get_by_label("But not this workflow").is_checked()
    finally:
        server.post("/quickstep/switch", {"everywhere": False, "attention": "Default"})
    server.post("/history", {"clear": True})
    run(page, server)
    assert not any("in place of the panel's" in note for note in server.get("/quickstep/jobs")["notes"])


def test_the_status_stays_through_save_as_and_then_needs_no_frames(page, server):
    name, _ = open_model(page)
    for new_name in (f"{name} saved", f"{name} saved again"):
        run(page, server)
        expect(status_of(page, UNET)).to_contain_text(ALL)
        page.evaluate("void app.extensionManager.command.execute('Comfy.SaveWorkflowAs')")
        page.get_by_role("dialog").get_by_role("textbox").fill(new_name)
        page.keyboard.press("Enter")
        page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=new_name)
        page.wait_for_timeout(600)
        expect(status_of(page, UNET)).to_contain_text(ALL)
    is_idle = """async () => {
        const { requestAnimationFrame: original } = window, callers = [];
        window.requestAnimationFrame = (draw) => { callers.push(new Error().stack); return original(draw); };
        await new Promise(resolve => setTimeout(resolve, 300));
        window.requestAnimationFrame = original;
        return !callers.some(stack => stack.includes('labels.js'));
    }"""
    wait_for(lambda: page.evaluate(is_idle), 20, "the labels to rest")


def test_work_for_an_earlier_job_stays_in_the_panel_with_details_open(page, server):
    open_model(page)
    run(page, server)
    answer = server.get("/quickstep/jobs")
    (last,) = answer["jobs"][-1:]
    earlier = last | {"prompt_id": "earlier", "is_final": False, "networks": [dict(last["networks"][0], title="VAE")]}
    page.route(
        "**/quickstep/jobs", lambda route: route.fulfill(json=answer | {"jobs": [earlier, last | {"prompt_id": "x"}]})
    )
    try:
        for percent in (10, 20):
            earlier["networks"][0]["background"] = [f"In the background. Preparing: {percent}%"]
            server.post("/queue", {"clear": True})  # any change of the queue makes the page ask again
            expect(last_run(page)).to_contain_text(f"VAE, of an earlier job. In the background. Preparing: {percent}%")
            if percent == 10:
                last_run(page).locator("details").evaluate("details => { details.open = true; }")
        expect(last_run(page).get_by_text("Backend: torchscript")).to_be_visible()
    finally:
        page.unroute("**/quickstep/jobs")
        page.reload()
        wait_until_ready(page)


def paste_code(page, code):
    dialog = page.get_by_role("dialog").filter(has_text="Paste the code")
    dialog.get_by_role("textbox").fill(code)
    dialog.get_by_role("button", name="Confirm").click()
    expect(dialog).to_have_count(0)


def test_trusting_a_folder_that_is_made_later(page, server):
    folder, kind = server.folder / MARKUP.strip("<>" if sys.platform == "win32" else ""), "LoadAOTIBlocks"
    open_model(page, Node(kind, model=unet(), repo_id=str(folder)))

    def assert_refused():
        event, error = run(page, server)["status"]["messages"][-1]
        first_line = f"To use {folder}, trust it in the Quickstep panel in the sidebar."
        assert (event, error["node_type"]) == ("execution_error", kind)
        assert error["exception_message"].splitlines()[0] == first_line
        expect(status_of(page, kind)).to_contain_text(first_line)
        page.keyboard.press("Escape")

    assert_refused()
    expect(last_run(page)).to_contain_text(f"To use {folder}, trust it")
    assert "trust it in the Quickstep panel" in server.get("/quickstep/diagnostics")["last_failure"]
    screenshots(page, "untrusted")
    last_run(page).get_by_role("button", name="Trust it").click()
    expect(page.get_by_role("dialog").filter(has_text=f"{folder} holds native code")).to_be_visible()
    paste_code(page, "BBBB-BBBB-BBBB")
    box, dialog = panel(page).get_by_label("Repository to trust"), page.get_by_role("dialog").filter(has_text="native")
    box.fill("not a name")
    box.press("Enter")
    expect(page.get_by_text("'not a name' is not a repository").last).to_be_visible()
    assert dialog.count() == 0
    box.fill(str(folder))
    box.press("Enter")
    paste_code(page, "AAAA-AAAA-AAAA")
    expect(page.get_by_text("That is not the code").last).to_be_visible()
    box.press("Enter")
    expect(dialog).to_contain_text(f"{folder} holds native code")
    screenshots(page, "code")
    paste_code(page, server.last_code)
    expect(page.get_by_text(f"There is no folder {folder} now").last).to_be_visible()
    expect(box).to_have_value("")

    run(page, server)
    expect(status_of(page, kind)).to_contain_text(f"{folder}: there is no such folder")
    expect(last_run(page)).to_contain_text(f"{folder}: there is no such folder")
    assert "fleet" not in str(list(server.get("/history").values())[-1])  # a picture keeps that prompt
    screenshots(page, "fallback")
    folder.mkdir()
    run(page, server)
    expect(status_of(page, kind)).to_contain_text("it has no package for this block")
    assert page.evaluate("window.injected") is None

    panel(page).locator(".quickstep-row", has_text=folder.name).get_by_role("button", name="Remove").dblclick()
    expect(page.get_by_role("dialog").filter(has_text="Stop trusting")).to_have_count(1)
    paste_code(page, server.last_code)
    expect(panel(page).locator(".quickstep-trusted")).not_to_contain_text(folder.name)
    assert_refused()


def test_a_slow_hub_shows_progress_and_diagnostics_hold_no_secrets(page, server, loopback):
    loopback.add("fleet/blocks", {"quickstep.json": b"{}"})
    loopback.stalling = "quickstep.json"
    open_model(page, Node("LoadAOTIBlocks", model=unet(), repo_id="fleet/blocks"))
    prompt_id = start(page)
    expect(status_of(page, "LoadAOTIBlocks")).to_contain_text("Fetching from fleet/blocks")
    loopback.goes_on.set()
    server.finish(prompt_id)
    expect(status_of(page, "LoadAOTIBlocks")).to_contain_text("Not compiled in this run")
    expect(panel(page)).to_contain_text(f"They are in {server.folder / 'downloads'}")

    panel(page).get_by_role("button", name="Copy diagnostics").click()
    expect(page.get_by_text("on the clipboard").last).to_be_visible()
    report = json.loads(text := page.evaluate("navigator.clipboard.readText()"))
    assert "may hold a password" in text and "has no package" in text and "hunter2" not in panel(page).inner_text()
    user = rf"(?<!--front-end-)\b{getpass.getuser()}\b"  # not the end of the flag --front-end-root
    assert not re.search(
        rf"hunter2|fleet|onerror|{server.folder.name}|\bada\b|{user}|{re.escape(str(Path.home()))}", text
    )
    assert report["quickstep"] == VERSION and re.fullmatch(r"\d+\.\d+\.\d+", report["front_end"])


def test_the_trust_list_follows_its_file(page, server):
    command = [sys.executable, PROJECT, "trust", "https://huggingface.co/studio/blocks/commits/main"]
    expect(panel(page)).to_contain_text("fleet/*From QUICKSTEP_TRUST")
    panel(page).get_by_label("Repository to trust").fill("studio/*")
    panel(page).get_by_role("button", name="Trust", exact=True).click()
    expect(page.get_by_role("dialog").filter(has_text="covers all repositories of studio")).to_be_visible()
    page.keyboard.press("Escape")
    subprocess.run(command, env=os.environ | {"QUICKSTEP_CONFIG": str(server.folder / "config")}, check=True)
    expect(panel(page).locator(".quickstep-trusted")).to_contain_text("studio/blocksRemove")
    (file := server.folder / "config" / "trusted.txt").write_text("studio/blocks\r\n", encoding="utf-16")
    expect(panel(page)).to_contain_text(f"{file} is not UTF-8 text. It may be UTF-16")
    expect(panel(page).get_by_label("Speed up every workflow")).to_be_visible()
    assert not server.post("/quickstep/trust", {"name": "a/b", "trusted": True, "code": server.code_for("a/b")}).ok
    assert file.read_text(encoding="utf-16").split() == ["studio/blocks"]
    file.unlink()
    expect(panel(page)).not_to_contain_text("UTF-16")


def test_clearing_the_cache_clears_timings(page, server):
    open_model(page)
    run(page, server)
    run(page, server)
    expect(status_of(page, UNET)).to_contain_text("An estimated")
    panel(page).get_by_role("button", name="Clear").click()
    page.get_by_role("dialog").get_by_role("button", name="Confirm").click()
    expect(panel(page)).to_contain_text("0 builds,")
    run(page, server)
    expect(status_of(page, UNET)).to_contain_text(ALL)
    expect(status_of(page, UNET)).to_contain_text("once a second run")
    store = Store(server.folder / "cache")
    forget(store, "ResBlock", "SpatialTransformer", "Upsample")
    expect(panel(page)).to_contain_text("1 build,")


def test_this_computer_gives_doctors_answer_and_its_step(page, server):
    answer = server.get("/quickstep/computer")
    expect(part := panel(page).locator(".quickstep-computer")).to_contain_text(answer["best"])
    expect(part).to_contain_text(f"torch {answer['machine']['torch']}, a plain environment")
    command = r"C:\python.exe -m pip install triton-windows==3.5.*"
    step = {"best": "torchscript", "next_step": f"inductor may be faster, but it lacks Triton. Run `{command}`."}
    page.route("**/quickstep/computer", lambda route: route.fulfill(json=answer | step))
    page.reload()
    wait_until_ready(page)
    panel(page).get_by_role("button", name="Copy", exact=True).click()
    expect(page.get_by_text("on the clipboard").last).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == command
    screenshots(page, "computer")
    page.unroute("**/quickstep/computer")


def test_another_extensions_tab_replaces_ours(page):
    panel(page).get_by_label("Repository to trust").fill("kept")
    page.evaluate("""() => app.extensionManager.registerSidebarTab(
        { id: 'other', icon: 'pi pi-star', type: 'custom', render: (place) => place.append('Their panel') })""")
    page.locator(".other-tab-button, [data-testid=other-tab-button]").click()
    expect(page.get_by_text("Their panel")).to_be_visible()
    expect(page.locator(".quickstep-panel")).to_have_count(0)
    expect(panel(page).get_by_label("Repository to trust")).to_have_value("kept")
    expect(page.get_by_text("Their panel")).to_have_count(0)


@pytest.mark.parametrize("words", ["Quickstep", "compile"])
def test_searching_finds_our_nodes(words, page):
    page.evaluate("app.extensionManager.command.execute('Comfy.NewBlankWorkflow')")
    page.wait_for_function("!app.graph.nodes.length")
    page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
    page.get_by_role("search").locator("input").first.fill(words)
    for name in ("Stable Fast UNet", "Stable Fast VAE", "Stable Fast ControlNet", "Load AOTI Blocks"):
        expect(page.get_by_role("option").filter(has_text=name)).to_be_visible()


def test_help_and_templates_open_from_a_folder_with_a_space(page, server):
    names = server.get("/workflow_templates")["quickstep (1)"]
    paths = [f"/api/workflow_templates/quickstep (1)/{name}.{kind}" for name in names for kind in ("json", "jpg")]
    assert len(names) > 3 and {page.request.get(server.url + path).status for path in paths} == {200}

    open_model(page)
    if page.locator(".quickstep-panel").is_visible():
        page.evaluate("app.extensionManager.sidebarTab.toggleSidebarTab('quickstep')")
    edit(page, "app.canvas.selectItems([node])")
    page.get_by_test_id("info-button").or_(page.get_by_role("button", name="Node Info")).click()
    expect(item := page.get_by_role("listitem").filter(has_text="build_in_background")).to_be_visible()
    assert item.bounding_box()["width"] > 150
    screenshots(page, "help")
