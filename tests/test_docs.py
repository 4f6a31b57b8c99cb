"""The manual points at things that exist."""

import json
import re
import runpy

import pytest

from harness.host import PROJECT
from quickstep.compilers.runtime.catalogue import shared_catalogue
from support import counting

pytestmark = pytest.mark.quick


def test_every_field_case_names_a_test():
    named = re.findall(r"`(\w+): (\w+)`", (PROJECT / "docs" / "field-cases.md").read_text(encoding="utf-8"))
    sources = {file: next(PROJECT.glob(f"tests/**/test_{file}.py")).read_text(encoding="utf-8") for file, _ in named}
    assert len(named) > 30 and not [(file, name) for file, name in named if f"def test_{name}" not in sources[file]]


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [PROJECT / "README.md", *PROJECT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            content = (page.parent / file).read_bytes().lower()
            assert not anchor or f"# {anchor.replace('-', ' ')}".encode() in content, (page.name, file, anchor)


def test_the_architecture_names_files_that_exist():
    pages = [PROJECT / "docs" / "architecture.md", PROJECT / "docs" / "how-to.md", *PROJECT.glob("docs/internals/*")]
    named = {name for page in pages for name in re.findall(r"`([\w/]+\.(?:py|js))`", page.read_text(encoding="utf-8"))}
    assert len(named) > 30 and not [name for name in named if not any(PROJECT.glob(f"**/{name}"))]


def test_the_worked_example_gives_the_program_that_the_architecture_shows(tmp_path, monkeypatch):
    page = (PROJECT / "docs" / "architecture.md").read_text(encoding="utf-8")
    code, shown = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "json"))
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path))
    (tmp_path / "example.py").write_text(code)
    with counting() as moved:
        runpy.run_path(tmp_path / "example.py")
    assert (moved["compiled_calls"], moved["builds"]) == (6, 1)
    store = shared_catalogue().store
    (trace,) = [document for key in store.keys("traces") for document in store.documents("traces", key)]
    assert json.loads(shown).items() <= trace["program"].items()
