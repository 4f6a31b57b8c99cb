"""The manual points at things that exist."""

import re

import pytest

from harness.host import PROJECT

pytestmark = pytest.mark.quick


def test_every_field_case_names_a_test():
    named = re.findall(r"`(\w+): (\w+)`", (PROJECT / "docs" / "field-cases.md").read_text(encoding="utf-8"))
    sources = {file: next(PROJECT.glob(f"tests/**/test_{file}.py")).read_text(encoding="utf-8") for file, _ in named}
    assert len(named) > 30 and not [(file, name) for file, name in named if f"def test_{name}" not in sources[file]]


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [PROJECT / "README.md", *PROJECT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            content = (page.parent / file).read_bytes().lower()
            assert not anchor or f"# {anchor.replace('-', ' ')}".encode() in content, (page.name, file, anchor)


def test_the_architecture_names_files_that_exist():
    named = set(
        re.findall(r"`([\w/]+\.(?:py|js))`", (PROJECT / "docs" / "architecture.md").read_text(encoding="utf-8"))
    )
    assert len(named) > 30 and not [name for name in named if not any(PROJECT.glob(f"**/{name}"))]
