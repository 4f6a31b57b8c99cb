"""What people type for a repository, and whom the machine trusts."""

import os
import subprocess
import sys

import pytest

from harness.host import PROJECT
from quickstep.cli import main
from quickstep.compilers.hub import trust
from quickstep.compilers.hub.address import Address, parse_address
from quickstep.compilers.support.errors import UserError

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTEP_CONFIG", str(tmp_path))
    return tmp_path / "trusted.txt"


@pytest.mark.parametrize(
    ("text", "revision"),
    [
        (" Fleet/blocks\r\n", ""),
        ('"Fleet/blocks/"', ""),
        ("Fleet / blocks", ""),
        ("Fleet\\blocks", ""),
        ("https://huggingface.co/Fleet/blocks?library=x#top", ""),
        ("HTTPS://HuggingFace.co/Fleet/blocks.git", ""),
        ("hf.co/Fleet/blocks", ""),
        ("hf://Fleet/blocks", ""),
        *[(f"https://huggingface.co/Fleet/blocks/{tab}", "") for tab in ("commits", "discussions", "settings")],
        ("https://huggingface.co/Fleet/blocks/commits/v2", "v2"),
        ("https://huggingface.co/Fleet/blocks/tree/v2/packages", "v2"),
        ("huggingface.co/Fleet/blocks/blob/release%2F1/README.md", "release/1"),
    ],
)
def test_spellings_of_one_repository(text, revision):
    assert parse_address(text) == Address("Fleet/blocks", revision=revision)


@pytest.mark.parametrize(
    ("text", "revision", "cause"),
    [
        ("", "", "not a repository"),
        ("blocks", "", "owner/name"),
        ("a/b/c", "", "not a repository"),
        ("a/*", "", "not a repository"),
        ("a/b\nc/d", "", "line break"),
        ("a" * 2000, "", "at most"),
        ("https://github.com/a/b", "", "not on the Hugging Face Hub"),
        ("https://huggingface.co@example.com/a/b", "", "not on the Hugging Face Hub"),
        ("https://huggingface.co/spaces/a/b", "", "model repositories"),
        ("https://huggingface.co/a/b/tree/v1", "v2", "Keep one"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F1", "", "Pull requests"),
        ("https://huggingface.co/a/b/discussions/3", "", "not a repository"),
        ("a/b", "pr/1", "Pull requests"),
        ("/some/folder", "v1", "no revisions"),
    ],
)
def test_refusals_name_their_cause(text, revision, cause):
    with pytest.raises(UserError, match=cause):
        parse_address(text, revision)


def test_trust_by_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("QUICKSTEP_TRUST", f'" Fleet/*, https://huggingface.co/one/Repo ,,*/*,{tmp_path}/"')
    for name in ("fleet/any", "ONE/repo", str(tmp_path), f"{tmp_path}/sub/.."):
        assert trust.is_trusted(parse_address(name))
    for name in ("fleet2/any", "one/repo2", f"{tmp_path}/sub", f"{tmp_path}/.."):
        assert not trust.is_trusted(parse_address(name))


def test_the_command_keeps_what_the_user_wrote(config, capsys):
    config.write_bytes("\ufeff# mine\r\nold/repo\r\nnot an entry\r\n".encode())
    assert main(["trust", " https://huggingface.co/New/Repo "]) == main(["trust", "new/repo"]) == 0
    assert main(["trust", "--remove", "OLD/repo"]) == 0
    assert config.read_text().splitlines() == ["# mine", "not an entry", "new/repo"]
    config.write_bytes(damaged := b"\xff\xfeo\0")
    assert main(["trust", "a/b"]) == 1 and config.read_bytes() == damaged
    assert "UTF-8" in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="quoting differs")
def test_the_refusal_quotes_a_folder_for_the_shell():
    with pytest.raises(trust.UntrustedError, match="quickstep trust '/my blocks/\\$\\(x\\)'"):
        trust.require_trust(parse_address("/my blocks/$(x)"))


def test_an_entry_that_is_not_understood_is_named(config, caplog):
    config.write_text("fleet blocks\n")
    with pytest.raises(trust.UntrustedError, match="ignored. 'fleet blocks' is not a repository"):
        trust.require_trust(parse_address("fleet/blocks"))
    assert main(["trust"]) == 0 and "'fleet blocks' is not a repository" in caplog.text


def test_a_note_after_a_name_and_a_relative_folder(config, tmp_path):
    (numbered := tmp_path / "set #2").mkdir()
    config.write_text(f"fleet/blocks  # ours\n./blocks\n{numbered}\n{tmp_path} # mine\n")
    notes = []
    assert [entry.name for entry in trust.trusted(notes.append)] == [
        "fleet/blocks",
        str(numbered),
        f"{tmp_path} # mine",
    ]
    assert "line 2 of" in notes[0] and "full path" in notes[0] and "line 4 of" in notes[1] and len(notes) == 2


@pytest.mark.skipif(os.name == "nt", reason="Windows names files in Unicode")
def test_a_folder_that_the_locale_cannot_name(config):
    config.write_text("/srv/blöcks\nfleet/blocks\n", encoding="utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        [sys.executable, PROJECT, "trust"], env=ascii_only, capture_output=True, text=True, check=True
    )
    assert "fleet/blocks" in done.stdout and "line 1 of" in done.stderr and "LC_ALL" in done.stderr
