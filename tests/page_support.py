"""Helpers for tests of the page. QUICKSTEP_SCREENSHOTS names a folder for pictures of it."""

import json
import os
import re
import uuid
from pathlib import Path

from playwright.sync_api import expect

from harness.browser import TAB
from harness.workflows import to_prompt

expect.set_options(timeout=60_000)


def load(page, workflow):
    page.evaluate("workflow => app.loadGraphData(workflow)", workflow)


def values(page, kind):
    code = "kind => app.graph.findNodesByType(kind)[0].widgets.map(w => [w.name, w.value])"
    return {name: value for name, value in page.evaluate(code, kind) if not name.startswith("$$")}


def choose(page, kind, **chosen):
    code = """([kind, chosen]) => {
        for (const widget of app.graph.findNodesByType(kind)[0].widgets)
            if (widget.name in chosen) widget.value = chosen[widget.name];
    }"""
    page.evaluate(code, [kind, chosen])


def click_widget(page, kind, name):
    code = """([kind, name]) => {
        const node = app.graph.findNodesByType(kind)[0], widget = node.widgets.find(w => w.name === name);
        return app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + widget.last_y + 10]);
    }"""
    page.wait_for_function("kind => app.graph.findNodesByType(kind)[0].widgets[0].last_y > 0", arg=kind)
    page.locator("#graph-canvas").hover()  # waits until nothing covers it
    places = [None, page.evaluate(code, [kind, name])]
    while places[-1] != places[-2]:  # the view glides to a workflow that has just been loaded
        page.wait_for_timeout(200)
        places.append(page.evaluate(code, [kind, name]))
    page.mouse.click(*places[-1])


def panel(page):
    if not page.locator(".quickstep-panel").is_visible():
        page.locator(TAB).click()
    return page.locator(".quickstep-panel")


def screenshots(page, name):
    for theme in ("light", "dark") if (folder := os.environ.get("QUICKSTEP_SCREENSHOTS")) else ():
        page.evaluate("theme => app.extensionManager.setting.set('Comfy.ColorPalette', theme)", theme)
        page.wait_for_timeout(1000)
        page.screenshot(path=Path(folder, f"{name}-{theme}.png"))


def prompt_of(page):
    return page.evaluate("async () => (await app.graphToPrompt()).output")


def open_tab(page, output, name):
    """Open a workflow of the harness's in a new tab, with a row for each node so that no status hides another."""
    code = """async (prompt) => {
        await app.extensionManager.command.execute('Comfy.NewBlankWorkflow');
        await app.loadApiJson(prompt, 'harness');
        for (const [index, node] of app.graph.nodes.entries()) {
            node.pos = [400 + 330 * (index % 3), 140 + 330 * Math.floor(index / 3)];
            for (const each of node.widgets ?? []) if (each.name === 'control_after_generate') each.value = 'fixed';
        }
        return JSON.stringify(app.graph.serialize());
    }"""
    workflow = json.loads(page.evaluate(code, to_prompt(output))) | {"id": str(uuid.uuid4())}
    workflow["extra"]["ds"] = {"scale": 1, "offset": [0, 0]}
    open_copy(page, workflow, name)
    return workflow


def open_copy(page, workflow, name):
    page.evaluate("([workflow, name]) => app.loadGraphData(workflow, true, true, name)", [workflow, name])


def switch_to(page, name):
    page.locator(".workflow-tab", has_text=name).first.click()
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.path.includes(name)", arg=name)


def start(page):
    with page.expect_response(re.compile("/prompt$")) as response:
        page.evaluate("app.queuePrompt(0)")
    return response.value.json()["prompt_id"]


def status_of(page, kind):
    """Find the status of the first node of this type in the graph that is in view."""
    number = page.evaluate("kind => app.canvas.graph.nodes.find(node => node.type === kind).id", kind)
    return page.locator(f'.quickstep-status[data-node="{number}"]')
