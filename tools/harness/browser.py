"""ComfyUI's real front end in Chromium."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Page, sync_playwright

from .server import Server

TAB = ".quickstep-tab-button, [data-testid=quickstep-tab-button]"
_QUIETLY = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]


@contextmanager
def front_end(server: Server, errors: list[str]) -> Iterator[Page]:
    """Open the page, and collect the errors that come from Quickstep's files. Nothing leaves the machine."""
    server.post(
        "/settings",
        {
            "Comfy.TutorialCompleted": True,
            "Comfy.Graph.CanvasInfo": False,
            "Comfy.Workflow.ShowMissingModelsWarning": False,
            "Comfy.Minimap.Visible": False,
            "Comfy.VersionCompatibility.DisableWarnings": True,
        },
    )
    with sync_playwright() as playwright:
        program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
        browser = playwright.chromium.launch(executable_path=program, args=_QUIETLY)
        yield new_page(browser, server, errors)
        browser.close()


def new_page(browser: Browser, server: Server, errors: list[str]) -> Page:
    """It shares nothing with other pages, as in a second browser."""
    context = browser.new_context(
        viewport={"width": 1500, "height": 900}, permissions=["clipboard-read", "clipboard-write"]
    )
    context.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
    context.add_init_script("localStorage.setItem('vueNodesBannerDismissed', 'true')")
    page = context.new_page()
    page.set_default_timeout(60_000)

    def note(text: str) -> None:
        is_expected = "Failed to load resource" in text and not re.search(r"\.(js|css)\b", text)  # such as a refusal
        errors.extend([text] * bool(re.search("quick-?step", text, re.IGNORECASE) and not is_expected))

    page.on("console", lambda message: note(f"{message.text} {message.location}") if message.type == "error" else None)
    page.on("pageerror", lambda error: note(f"{error.message} {error.stack}"))
    page.goto(server.url)
    try:
        wait_until_ready(page)
    finally:
        assert not errors, errors
    return page


def wait_until_ready(page: Page) -> None:
    page.wait_for_function("tab => window.app?.graph?.nodes.length > 0 && !!document.querySelector(tab)", arg=TAB)
