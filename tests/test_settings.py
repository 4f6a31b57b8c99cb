"""Settings as people type them work, or get a message that names the cause."""

import json

import pytest
import torch

from harness.host import PROJECT
from quickstep.compilers.building.packages import _room_for_workers
from quickstep.compilers.hub import trust
from quickstep.compilers.hub.address import parse_address
from quickstep.compilers.runtime.status import STATUS
from quickstep.compilers.support.environment import cache_folder, misspelt_variables
from quickstep.compilers.support.errors import UserError
from quickstep.nodes.everywhere import _wishes
from quickstep.nodes.repositories import trusted_repositories
from quickstep.switch import is_locked, parse_setting, read_switch
from support import counting

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CONFIG", str(tmp_path))


@pytest.mark.parametrize("form", ["'{}'", ' "{}" ', "“{}”", "\"'{}'\"", "{}\r"])
def test_a_folder_in_quotes(form, tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CACHE", form.format(tmp_path / "Ada's cache"))
    assert cache_folder() == tmp_path / "Ada's cache"


def test_the_switchs_file(tmp_path):
    saved = {"Everywhere": "Yes", " ATTENTION ": "fastest_exact", "everywere": False}
    (tmp_path / "switch.json").write_text(json.dumps(saved), encoding="utf-16")
    with counting() as moved:
        assert read_switch(STATUS).items() >= {"everywhere": True, "attention": "Fastest exact", "fixed": {}}.items()
    assert "'everywere' in" in moved.notes


def test_the_switchs_repositories_and_backend(tmp_path, monkeypatch):
    (folder := tmp_path / "Smith, John").mkdir()
    monkeypatch.setenv("QUICKSTEP_REPOSITORIES", f' "https://huggingface.co/a/b/tree/v2 , {folder},, c/d,c/d\r\n" ')
    monkeypatch.setenv("QUICKSTEP_BACKEND", " None ")
    monkeypatch.setenv("QUICKSTEP_TRUST", f"a/b,{folder}")
    settings = read_switch(STATUS)
    with counting() as moved:
        addresses = [each.address for each in trusted_repositories(settings["repositories"])]
    assert [(each.name, each.revision) for each in addresses] == [("a/b", "v2"), (str(folder), "")]
    assert settings["backend"] == "none" and "c/d: it holds native code and is not trusted" in moved.notes


@pytest.mark.parametrize(
    "value", [5, None, [1], {"a/b": 1}, ["a" * 1001], [f"a/{n}" for n in range(17)], "," * 10**6], ids=range(7)
)
def test_repositories_that_are_refused(value):
    with pytest.raises(UserError, match="at most 16"):
        parse_setting("repositories", value)


@pytest.mark.parametrize(("value", "expected"), [("", False), ("off", False), (" 'Yes' ", True), ("cache", True)])
def test_a_lock_that_can_not_be_read_is_shut(value, expected, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_LOCKED", value)
    assert is_locked(STATUS) == expected


def test_a_requests_wishes():
    with counting() as moved:
        wishes = _wishes({"Quickstep": {"Everywhere": "on", "build in background": 0, "every": 1}, "quickstep": True})
    assert wishes == {"everywhere": True, "build_in_background": False}
    assert "'every' for Quickstep is passed over" in moved.notes and "must be an object" in moved.notes


def test_variables_that_are_passed_over(monkeypatch):
    assert not misspelt_variables()
    for name in ("QUICKSTEP_EVERYWERE", "QUICKSTEP_CACHE ", "QUICKSTEP_WORKERS"):
        monkeypatch.setenv(name, "two")
    assert [message.split()[-1] for message in misspelt_variables()] == ["QUICKSTEP_EVERYWHERE?", "QUICKSTEP_CACHE?"]
    with counting() as moved:
        assert _room_for_workers(torch.device("cpu"), STATUS) >= 1
    assert "QUICKSTEP_WORKERS is 'two'" in moved.notes


@pytest.mark.parametrize(
    "path",
    [
        "/data/Smith, John/blocks",
        r"D:\Smith,John\blocks",
        "./a,b/*",
        "~/x, y, z/w",
        "clients/a/Smith, John/blocks",
        r"models\Smith, John\blocks",
        "tests/Smith, John/blocks",
    ],
)
@pytest.mark.parametrize("form", ["{}", '"{}"', "team/first, '{}'", "{}, https://huggingface.co/team/first"])
def test_a_path_with_a_comma_trusts_no_repository(path, form, monkeypatch):
    monkeypatch.chdir(PROJECT)
    monkeypatch.setenv("QUICKSTEP_TRUST", form.format(path))
    notes = []
    assert [each.name for each in trust.trusted(notes.append) if not each.is_folder] == ["team/first"] * (
        "team" in form
    )
    assert "could be part of a path with a comma" in notes[-1]


@pytest.mark.parametrize("text", ["/data/a;/data/b", "/data/a:/data/b"])
def test_folders_that_are_separated_as_in_path(text, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_TRUST", text)
    trust.trusted((notes := []).append)
    assert "Put commas between entries" in notes[0]


def test_a_folder_with_a_comma_is_trusted_whole(tmp_path, monkeypatch):
    (folder := tmp_path / "Smith, John" / "blocks").mkdir(parents=True)
    monkeypatch.setenv("QUICKSTEP_TRUST", f"team/*, {folder},{tmp_path / 'other'}")
    notes = []
    assert [each.name for each in trust.trusted(notes.append)] == ["team/*", str(folder), str(tmp_path / "other")]
    assert not notes and not trust.is_trusted(parse_address(str(tmp_path / "Smith")))
