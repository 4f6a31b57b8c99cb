"""The real front end, in Chromium."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from page_support import choose, click_widget, load, panel, prompt_of, screenshots, status_of, values
from PIL import Image
from playwright.sync_api import expect

from harness import seeded
from harness.browser import front_end, wait_until_ready
from harness.guest_work import free
from harness.host import PROJECT, TOO_OLD
from harness.server import Server, wait_for
from support import IS_RECENT, share_builds

EXAMPLES = sorted((PROJECT / "example_workflows").glob("*.json"))
CHECKPOINT = "v1-5-pruned-emaonly-fp16.safetensors"
FOLDERS = ("checkpoints", "diffusion_models", "loras", "controlnet", "text_encoders", "vae")


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache):
    """Every file that an example names is there, but only SD1.5's checkpoint holds a model."""
    folder = tmp_path_factory.mktemp("server")
    names = {name for example in EXAMPLES for name in re.findall(r"[\w.-]+\.safetensors", example.read_text())}
    for place in [folder / "input", *[folder / "models" / kind for kind in FOLDERS]]:
        place.mkdir(parents=True)
        for name in ["example.png"] if place.name == "input" else names - {CHECKPOINT}:
            (place / name).touch()
    shutil.copy(seeded.checkpoint_file("sd15-tiny"), folder / "models" / "checkpoints" / CHECKPOINT)
    env = {"QUICKSTEP_CONFIG": str(folder / "config"), "HF_HUB_OFFLINE": "1", "QUICKSTEP_WORKERS": "2"}
    with Server(folder, folder / "cache", ["--cpu", "--enable-cors-header"], env) as server:
        yield server
    share_builds(folder / "cache", cache)


@pytest.fixture(scope="module")
def page(server):
    errors = []
    with front_end(server, errors) as page:
        yield page
    assert not errors


def example(name):
    return json.loads((PROJECT / "example_workflows" / f"{name}.json").read_text())


def queue(page):
    choose(page, "EmptyLatentImage", width=128, height=128)
    choose(page, "KSampler", steps=3)
    page.evaluate("app.queuePrompt(0)")


def test_from_an_example_to_a_saved_workflow(page, server):
    load(page, without_our_nodes(example("SD1.5"), "ApplyStableFastVAE"))
    click_widget(page, "ApplyStableFastUnet", "enable_cuda_graph")
    chosen = {"enable_cuda_graph": False, "backend": "auto", "build_in_background": False, "attention": "Default"}
    assert values(page, "ApplyStableFastUnet") == chosen
    queue(page)
    expect(status_of(page, "ApplyStableFastUnet")).to_contain_text(
        re.compile(r"Preparing: \d+%, about \d+ (s|min) left")
    )
    page.wait_for_function("app.graph.findNodesByType('SaveImage')[0].imgs?.length", timeout=600_000)
    expect(status_of(page, "ApplyStableFastUnet")).to_contain_text("compiledThe gain shows once a second run")
    choose(page, "KSampler", seed=12345)
    queue(page)
    result = re.compile(r"\d+% compiledAn estimated \d\.\d+× as fast, [\d.]+ s ")
    expect(status_of(page, "ApplyStableFastUnet")).to_contain_text(result)

    expect(panel(page)).to_contain_text("5 builds")
    expect(panel(page).locator(".quickstep-run")).to_contain_text(re.compile("Backend: aotiCUDA graphs off"))
    assert panel(page).locator(".quickstep-item .quickstep-bar.compiled").count() >= 5
    panel(page).get_by_role("button", name="Copy diagnostics").click()
    expect(page.get_by_text("on the clipboard").last).to_be_visible()
    assert json.loads(page.evaluate("navigator.clipboard.readText()"))["status"]["builds"] == 5

    saved = page.evaluate("JSON.stringify(app.graph.serialize())")
    page.reload()
    wait_until_ready(page)
    load(page, json.loads(saved))
    assert values(page, "ApplyStableFastUnet") == chosen and "% compiled" not in saved


def test_a_workflow_of_the_first_release_keeps_its_values(page):
    stored = PROJECT / "tests" / "stored" / "v1"
    load(page, json.loads((stored / "workflow.json").read_bytes()))
    expected = json.loads((stored / "workflow_api.json").read_bytes())
    expected["3"]["inputs"]["attention"] = "Default"
    assert {key: node["inputs"] for key, node in prompt_of(page).items()} == {
        k: n["inputs"] for k, n in expected.items()
    }
    page.keyboard.press("Escape")


def test_a_workflow_saved_with_comfyui_stable_fast(page, server):
    """That pack's node has one widget, and says in its properties where it came from."""
    workflow = without_our_nodes(example("SD1.5"), "ApplyStableFastVAE")
    node = next(node for node in workflow["nodes"] if node["type"] == "ApplyStableFastUnet")
    node.update(widgets_values=[True], properties={"aux_id": "gameltb/ComfyUI_stable_fast"}, inputs=node["inputs"][:1])
    load(page, workflow)
    assert values(page, "ApplyStableFastUnet") == {
        "enable_cuda_graph": True,
        "backend": "auto",
        "build_in_background": False,
        "attention": "Default",
    }
    choose(page, "KSampler", seed=99)
    before = server.status()["compiled_calls"]
    queue(page)
    page.wait_for_function("app.graph.findNodesByType('SaveImage')[0].imgs?.length", timeout=600_000)
    assert server.status()["compiled_calls"] > before


def nest_the_loader(page):
    """Put the loader two subgraphs deep, as the user would, and return the workflow."""
    load(page, without_our_nodes(example("SD1.5")))
    page.evaluate("""() => {
        const inner = app.graph.convertToSubgraph(new Set(app.graph.findNodesByType('CheckpointLoaderSimple')));
        app.graph.convertToSubgraph(new Set([inner.node]));
    }""")
    load(page, workflow := json.loads(page.evaluate("JSON.stringify(app.graph.serialize())")))
    choose(page, "EmptyLatentImage", width=128, height=128)
    choose(page, "KSampler", steps=3, control_after_generate="fixed")
    page.evaluate("app.canvas.emitBeforeChange(), app.canvas.emitAfterChange()")
    return workflow


def without_our_nodes(workflow, name="ApplyStableFast"):
    ours = {node["id"] for node in workflow["nodes"] if node["type"].startswith(name)}
    origins = {link[3]: link[1:3] for link in workflow["links"] if link[3] in ours}
    links = [
        [link[0], *origins.get(link[1], link[1:3]), *link[3:]] for link in workflow["links"] if link[3] not in ours
    ]
    nodes = [node for node in workflow["nodes"] if node["id"] not in ours]
    for node in nodes:
        for slot, output in enumerate(node.get("outputs", [])):
            output["links"] = [link[0] for link in links if link[1:3] == [node["id"], slot]]
    return workflow | {"nodes": nodes, "links": links}


def picture(page, server):
    """Queue the workflow, and return its picture and how many block calls ran compiled."""
    before = server.status()["compiled_calls"]
    with page.expect_response(re.compile("/prompt$")) as response:
        page.evaluate("app.queuePrompt(0)")
    entry = server.finish(response.value.json()["prompt_id"])
    (saved,) = next(iter(entry["outputs"].values()))["images"]
    return Image.open(server.folder / "output" / saved["filename"]), server.status()["compiled_calls"] - before


def assert_same(a, b):
    assert numpy.abs(numpy.asarray(a, int) - numpy.asarray(b, int)).max() <= 1 < numpy.asarray(a).std()


def test_the_command_wires_subgraphs_in_one_step(page, server):
    nest_the_loader(page)
    before, (expected, _) = prompt_of(page), picture(page, server)
    panel(page).get_by_role("button", name="Speed up this workflow").click()
    expect(page.get_by_text("Added 2 nodes, 2 inside subgraphs").last).to_be_visible()
    after = prompt_of(page)
    added = {node["class_type"]: key for key, node in after.items() if key not in before}
    users = {node["class_type"]: node["inputs"] for node in after.values()}
    assert (
        users["KSampler"]["model"] == [added["ApplyStableFastUnet"], 0] and added["ApplyStableFastUnet"].count(":") == 2
    )
    assert users["VAEDecode"]["vae"] == [added["ApplyStableFastVAE"], 0]

    page.evaluate("app.extensionManager.command.execute('Quickstep.SpeedUp')")
    expect(page.get_by_text("already").last).to_be_visible()
    page.evaluate("""() => { for (const graph of app.graph.subgraphs.values()) for (const node of graph.nodes)
        for (const widget of node.widgets ?? []) if (widget.name === 'backend') widget.value = 'torchscript'; }""")
    actual, compiled_calls = picture(page, server)
    assert compiled_calls > 0
    assert_same(actual, expected)

    nest_the_loader(page)
    before = prompt_of(page)
    page.evaluate("app.extensionManager.command.execute('Quickstep.SpeedUp')")
    wait_for(lambda: len(prompt_of(page)) == len(before) + 2, 60, "the command")
    page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
    wait_for(lambda: prompt_of(page) == before, 60, "the undo")


def speed_up(page):
    page.evaluate("app.extensionManager.command.execute('Quickstep.SpeedUp')")


def test_a_double_click_adds_the_nodes_once_with_the_panels_attention_and_keeps_a_reroute_point(page, server):
    load(page, without_our_nodes(example("SD1.5")))
    page.evaluate("""() => {
        const link = app.graph.links.get(app.graph.findNodesByType('KSampler')[0].inputs[0].link);
        app.graph.createReroute([500, 100], link);
        app.canvas.emitBeforeChange(), app.canvas.emitAfterChange();
    }""")
    before = prompt_of(page)
    with page.expect_response(re.compile("/switch$")):
        panel(page).get_by_label("Attention").select_option("Fastest exact")
    try:
        panel(page).get_by_role("button", name="Speed up this workflow").dblclick()
        speed_up(page)
        expect(page.get_by_text("has a Quickstep node").last).to_be_visible()
    finally:
        server.post("/quickstep/switch", {"attention": "Default"})
    assert len(prompt_of(page)) == len(before) + 2
    assert values(page, "ApplyStableFastUnet")["attention"] == "Fastest exact"
    links = """() => {
        const link = app.graph.links.get(app.graph.findNodesByType('KSampler')[0].inputs[0].link);
        const { reroutes, floatingLinks } = app.graph;
        return [app.graph.getNodeById(link.origin_id).type, reroutes.has(link.parentId), floatingLinks.size];
    }"""
    assert page.evaluate(links) == ["ApplyStableFastUnet", True, 0]
    page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
    wait_for(lambda: prompt_of(page) == before, 60, "the undo")


def test_the_command_mentions_a_bypassed_node_of_ours(page):
    load(page, example("SD1.5"))
    page.evaluate("app.graph.findNodesByType('ApplyStableFastUnet')[0].mode = 4")
    speed_up(page)
    expect(page.get_by_text("is there already, but bypassed").last).to_be_visible()
    assert page.evaluate("app.graph.findNodesByType('ApplyStableFastUnet').length") == 1


def test_new_nodes_are_in_view_and_apart_when_their_subgraph_is_entered(page):
    page.evaluate("app.extensionManager.setting.set('Comfy.VueNodes.Enabled', true)")
    try:
        load(page, without_our_nodes(example("SD1.5")))
        page.evaluate("app.graph.convertToSubgraph(new Set(app.graph.findNodesByType('CheckpointLoaderSimple')))")
        panel(page).get_by_role("button", name="Speed up this workflow").click()
        expect(page.get_by_text("Added 2 nodes, 2 inside subgraphs").last).to_be_visible()
        page.evaluate(
            "() => { const n = app.graph.nodes.find(n => n.subgraph); app.canvas.openSubgraph(n.subgraph, n); }"
        )
        code = """() => {
            const nodes = document.querySelectorAll('.lg-node[data-node-id]');
            const boxes = [...nodes].map(each => each.getBoundingClientRect());
            const left = document.querySelector('.quickstep-panel').getBoundingClientRect().right;
            const room = 80 * app.canvas.ds.scale;
            boxes.sort((a, b) => a.top - b.top);
            return boxes.length === 3 && boxes[0].top > 90 && boxes[2].bottom < innerHeight &&
                boxes.every((box, index) => box.left > left && (!index || box.top > boxes[index - 1].bottom + room));
        }"""
        page.wait_for_function(code, timeout=20_000)
        screenshots(page, "new-nodes")
    finally:
        page.evaluate("app.canvas.setGraph(app.canvas.graph.rootGraph)")
        page.evaluate("app.extensionManager.setting.set('Comfy.VueNodes.Enabled', false)")


@pytest.mark.quick
@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_every_example_links_to_each_of_its_models(file):
    for node in json.loads(file.read_text())["nodes"]:
        named = {value for value in node.get("widgets_values") or () if str(value).endswith(".safetensors")}
        assert named == {model["url"].rpartition("/")[2] for model in node["properties"].get("models", ())}


def test_the_command_spares_nodes_that_are_not_installed(page):
    workflow = without_our_nodes(example("SD1.5"))
    decoder = next(node for node in workflow["nodes"] if node["type"] == "VAEDecode")
    second = decoder | {
        "id": 90,
        "type": "NotInstalled",
        "inputs": [{"name": "vae", "type": "VAE", "link": 91}],
        "outputs": [],
    }
    origin = next(link[1:3] for link in workflow["links"] if link[5] == "VAE")
    next(node for node in workflow["nodes"] if node["id"] == origin[0])["outputs"][origin[1]]["links"].append(91)
    links = [*workflow["links"], [91, *origin, 90, 0, "VAE"]]
    load(
        page, workflow | {"nodes": [*workflow["nodes"], second], "links": links, "last_node_id": 90, "last_link_id": 91}
    )
    page.evaluate("app.extensionManager.command.execute('Quickstep.SpeedUp')")
    page.wait_for_function("app.graph.findNodesByType('ApplyStableFastVAE').length")
    load(page, json.loads(page.evaluate("JSON.stringify(app.graph.serialize())")))
    assert prompt_of(page)["90"]["inputs"]["vae"] == [str(origin[0]), origin[1]]
    page.keyboard.press("Escape")


def test_two_settings_that_are_sent_at_once_are_both_saved(server):
    with ThreadPoolExecutor(2) as pool:
        for attention, backend in [("Fastest exact", "torchscript"), ("Default", "auto")] * 20:
            changes = [{"attention": attention}, {"backend": backend}]
            assert all(reply.ok for reply in pool.map(lambda change: server.post("/quickstep/switch", change), changes))
            saved = server.get("/quickstep/overview")["switch"]
            assert (saved["attention"], saved["backend"]) == (attention, backend)


def test_the_switch_in_the_panel(page, server):
    nest_the_loader(page)
    saved, (expected, compiled_calls) = prompt_of(page), picture(page, server)
    assert compiled_calls == 0
    try:
        with page.expect_response(re.compile("/switch$")):
            panel(page).get_by_label("Speed up every workflow").check()
        with page.expect_response(re.compile("/switch$")):
            panel(page).get_by_label("Attention").select_option("Fastest exact")
        waiting = {"prompt": saved, "extra_data": {"quickstep": {"build_in_background": False}}}
        free(server)  # or ComfyUI would reuse its result
        server.finish(server.post("/prompt", waiting).json()["prompt_id"])
        free(server)
        actual, compiled_calls = picture(page, server)
        assert compiled_calls > 0 and prompt_of(page) == saved
        assert_same(actual, expected)
        assert not re.search("ApplyStableFast|quickstep-", actual.info["workflow"] + actual.info["prompt"])
        expect(panel(page).locator(".quickstep-run")).to_contain_text(re.compile(r"Model.*\d+% compiled.*VAE"))
        expect(panel(page).locator(".quickstep-run").get_by_text("Attention: ")).to_be_visible()
        panel(page).get_by_text("All since ComfyUI started").click()
        expect(panel(page).get_by_role("table").first).to_contain_text(re.compile(r"\(won\)[\d.]+ ms[\d.]+%"))
        screenshots(page, "switch")

        panel(page).get_by_label("But not this workflow").check()
        load(page, json.loads(page.evaluate("JSON.stringify(app.graph.serialize())")))
        choose(page, "KSampler", seed=5)
        assert picture(page, server)[1] == 0
    finally:
        server.post("/quickstep/switch", {"everywhere": False})


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_every_example_passes_validation(file, page, server):
    kinds = {node["type"] for node in json.loads(file.read_text())["nodes"]}
    assert kinds > {"ApplyStableFastUnet", "ApplyStableFastVAE"} and Image.open(file.with_suffix(".jpg")).width == 400
    if not IS_RECENT and file.stem.startswith(("MiniMax", "LTX", "Krea", "Qwen")):
        pytest.skip(TOO_OLD)
    load(page, json.loads(file.read_text()))
    prompt = prompt_of(page)
    response = server.post("/prompt", {"prompt": prompt})
    assert response.ok and not response.json()["node_errors"], response.text
    server.post("/queue", {"clear": True})
    server.post("/interrupt")


@pytest.mark.parametrize(
    ("route", "headers"),
    [
        ("cache/clear", {"Origin": "https://elsewhere.example"}),
        ("cache/clear", {"Sec-Fetch-Site": "same-site"}),
        ("cache/clear", {"Content-Type": "text/plain"}),
        ("switch", {"Origin": "https://elsewhere.example"}),
        ("trust", {"Origin": "null"}),
    ],
)
def test_other_origins_change_nothing(route, headers, server):
    body = {"name": "a/b", "trusted": True, "code": server.code_for("a/b")}
    assert server.post(f"/quickstep/{route}", body, headers=headers).status_code == 403
    assert "a/b" not in server.get("/quickstep/overview")["trusted"]


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://studio.example", "Sec-Fetch-Site": "same-origin"}, {"Origin": "http://studio.example"}],
)
def test_our_page_works_behind_a_proxy_that_rewrites_host(headers, server):
    assert server.post("/quickstep/switch", {"attention": "Default"}, headers=headers).ok


def test_every_node_has_tooltips_and_a_help_page(server):
    ours = {name: node for name, node in server.get("/object_info").items() if "Quick-step" in node["python_module"]}
    assert len(ours) >= 2
    for name, node in ours.items():
        help_page = (PROJECT / "web" / "docs" / f"{name}.md").read_text(encoding="utf-8")
        for input_name, (_, options) in (node["input"]["required"] | node["input"]["optional"]).items():
            assert options["tooltip"] and f"`{input_name}`" in help_page
