"""Publishing and loading, through the real huggingface_hub and a loopback Hub."""

import hashlib
import io
import json
import os
import re
import sys
import threading
import zipfile
from pathlib import Path

import pytest
import torch
from host_support import all_compiled, quickstep, same_picture
from huggingface_hub import HfApi, constants
from plain_models import Net

from harness.families import FAMILIES, make_model, sample, with_lora
from harness.host import PROJECT
from harness.portable import write_program
from harness.server import distance
from quickstep.cli import main
from quickstep.compilers.backends import pt2
from quickstep.compilers.backends.aoti import Aoti
from quickstep.compilers.backends.torchscript import TorchScript
from quickstep.compilers.cache.store import Store
from quickstep.compilers.hub import places, publish, repository
from quickstep.compilers.hub.address import parse_address
from quickstep.compilers.hub.places import Hub
from quickstep.compilers.hub.trust import UntrustedError
from quickstep.compilers.runtime.catalogue import shared_catalogue
from quickstep.compilers.support.errors import UserError
from quickstep.nodes import LoadAOTIBlocks
from support import Compiled, copy_without, counting

pytestmark = pytest.mark.compiler
WAN = FAMILIES["Wan"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A repository's files, with the packages of two families."""
    folder = tmp_path_factory.mktemp("published")
    for family in (WAN, FAMILIES["Flux"]):
        all_compiled(make_model(family), "aoti")
    store = shared_catalogue().store
    chosen = [each for each in publish.cached_packages(store) if re.search("Wan|Stream", each.manifest.block)]
    publish.publish(parse_address(str(folder)), store, chosen)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("[!.]*.*")}


@pytest.fixture
def fresh(files, hub, tmp_path, monkeypatch):
    """A machine with an empty cache, and a compiler that only logs."""
    compiler = write_program(tmp_path / "c++", f"open({str(tmp_path / 'log')!r}, 'w')")
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))
    yield hub.add("fleet/blocks", files)
    assert not (tmp_path / "log").exists()


def loaded(model, repo_id="fleet/blocks", **inputs):
    return LoadAOTIBlocks().load(model, repo_id, **inputs)[0]


def assert_loads(model=None, **inputs):
    model = model or make_model(WAN)
    moved = same_picture(model, compiled=loaded(model, **inputs))
    assert (moved["builds"], moved["eager_calls"]) == (0, 0), moved.fallbacks
    return moved


def refusal(model=None, **inputs):
    model = model or make_model(WAN)
    with counting() as moved:
        assert distance(sample(loaded(model, **inputs)), sample(model)) == 0
    assert moved["builds"] == moved["compiled_calls"] == 0
    return moved.fallbacks


def edit_index(repo, change):
    index = json.loads(repo.files["quickstep.json"])
    for entry in index["packages"]:
        change(entry)
    repo.commit({"quickstep.json": json.dumps(index).encode()})


def test_only_what_fits_is_downloaded_and_then_works_offline(fresh, hub, monkeypatch):
    assert_loads(with_lora(make_model(WAN)), repo_id=f" {hub.url}/Fleet/Blocks/tree/main ")
    assert len(hub.downloads) == 1
    fresh.commit({"notes.txt": b"a later commit"})
    assert_loads()
    assert len(hub.downloads) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert "HF_HUB_OFFLINE" in assert_loads().notes and not hub.requests


def test_a_local_folder(fresh, files, tmp_path, monkeypatch):
    folder = tmp_path / "my blócks"
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    with pytest.raises(UntrustedError):
        loaded(make_model(WAN), str(folder))
    monkeypatch.setenv("QUICKSTEP_TRUST", str(folder))
    assert_loads(repo_id=f'"{folder}/"')


@pytest.mark.parametrize("load_first", [True, False])
def test_chained_with_the_compile_node_the_rest_is_built(load_first, fresh, hub, monkeypatch):
    index = json.loads(fresh.files["quickstep.json"])
    index["packages"] = [entry for entry in index["packages"] if entry["block"] != "SingleStreamBlock"]
    fresh.commit({"quickstep.json": json.dumps(index).encode()})
    model = make_model(FAMILIES["Flux"])
    alone = same_picture(model, compiled=loaded(model))
    assert alone["builds"] == 0 and "single_blocks.1" in alone.fallbacks and "double_blocks" not in alone.fallbacks
    chained = quickstep(loaded(model), cuda_graph=True) if load_first else loaded(quickstep(model, cuda_graph=True))
    moved = same_picture(model, compiled=chained)
    assert (moved["builds"], moved["eager_calls"], len(hub.downloads)) == (1, 0, 1)
    assert chained.get_wrappers("apply_model", "quickstep")[0].settings.cuda_graph


def test_trust_that_is_withdrawn_stops_a_cached_node(fresh, hub, monkeypatch):
    model = loaded(make_model(WAN))
    monkeypatch.delenv("QUICKSTEP_TRUST")
    with pytest.raises(UntrustedError, match="quickstep trust fleet/blocks"):
        sample(model)
    assert not hub.requests


def test_a_missing_repository_revision_or_variant(fresh):
    assert "no such repository" in refusal(repo_id="fleet/other")
    assert "no such revision" in refusal(revision="v9")
    fresh.commit({"quickstep.Fast.json": fresh.files["quickstep.json"]})
    assert "no variant fp8. It has Fast" in refusal(variant="fp8")
    assert_loads(variant="fast", revision=fresh.history[-1])
    assert "pull request" in refusal(revision=fresh.commit({"notes.txt": b"from a stranger"}, merged=False))


@pytest.mark.parametrize(("access", "message"), [("private", "or it is private"), ("gated", "gated. Accept its terms")])
def test_a_token_is_needed_and_honoured(access, message, fresh, monkeypatch):
    setattr(fresh, access, True)
    with monkeypatch.context() as without:
        without.setenv("HF_TOKEN", "hf_wrong")
        assert message in refusal()
    assert_loads()


def test_offline_with_nothing_cached(fresh, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set, and nothing of this repository has been downloaded" in refusal()


@pytest.mark.parametrize(("trouble", "message"), [("rate_limited", "rate-limiting"), ("cutting", "broke off")])
def test_passing_trouble_is_tried_again_in_a_later_run(trouble, message, fresh, hub, monkeypatch):
    monkeypatch.setattr(repository, "RETRY_SECONDS", 0)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # huggingface_hub's own retries
    model = make_model(WAN)
    node = loaded(model)
    setattr(hub, trouble, True)
    with counting() as moved:
        assert distance(sample(node), sample(model)) == 0
    assert message in moved.fallbacks
    setattr(hub, trouble, False)
    assert same_picture(model, compiled=node)["eager_calls"] == 0


def test_a_wrong_hash(fresh):
    fresh.commit({name: content[:-1] + b"?" for name, content in fresh.files.items() if name.endswith(".pt2")})
    assert "wrong hash" in refusal()


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"torch": "2.1.0"}, f"needs torch 2.1.0, and this machine has {torch.__version__}"),
        ({"device": "cuda", "gpu": "sm_90"}, "needs the device cuda, and this machine has cpu"),
        ({"system": "Windows ARM64"}, "needs Windows ARM64, and this machine has"),
        ({"cpu": "avx9000"}, "needs a CPU with avx9000"),
    ],
)
def test_another_platform(machine, message, fresh, hub):
    edit_index(fresh, lambda entry: entry["machine"].update(machine))
    assert message in refusal() and not hub.downloads


def test_another_model_or_size(fresh):
    assert "WanAttentionBlock) are for another model" in refusal(make_model(FAMILIES["Qwen-Image"]))
    assert "were made for other arguments" in refusal(make_model(WAN.changed(ffn_dim=192)))
    overridden = make_model(WAN)
    overridden.model_options["transformer_options"]["optimized_attention_override"] = lambda f, *a, **k: f(*a, **k)
    assert "as attention does under the attention setting or an override" in refusal(overridden)
    edit_index(fresh, lambda entry: entry["contract"]["required"].append(["Equality", ["dim", 0, 1], 7]))
    assert "does not accept these sizes" in refusal()


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ("archive/data/aotinductor/model/a.wrapper.cpp", "no compiled library"),
        ("archive/data/aotinductor/model/../../../../a.so", "leaves its folder"),
        ("archive/data/aotinductor/model/large.so", "unpacks to more than the limit"),
    ],
)
def test_a_bad_archive(member, message, fresh, monkeypatch):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, bytes(2**21 if "large" in member else 1))
    monkeypatch.setattr(pt2, "MAX_BYTES", 2**20)
    sha256 = hashlib.sha256(content.getvalue()).hexdigest()
    fresh.commit({f"packages/{sha256}.pt2": content.getvalue()})
    edit_index(fresh, lambda entry: entry.update(sha256=sha256))
    assert message in refusal()


def test_a_file_past_the_limit_is_not_downloaded(fresh, hub, monkeypatch):
    monkeypatch.setattr(pt2, "MAX_BYTES", 1000)
    assert "past the limit" in refusal() and not hub.downloads


@pytest.mark.parametrize(("index", "message"), [(b'{"format": 2}', "Update Quickstep"), (b'{"format": 1', "damaged")])
def test_an_unreadable_index_is_reported_and_never_overwritten(index, message, fresh, cache, monkeypatch, capsys):
    fresh.commit({"quickstep.json": index})
    assert message in refusal()
    monkeypatch.setenv("QUICKSTEP_CACHE", str(cache))
    assert main(["publish", "fleet/blocks", "--all"]) == 1 and message in capsys.readouterr().err
    assert fresh.files["quickstep.json"] == index


def test_publishers_do_not_erase_each_other(files, hub):
    theirs = json.loads(files["quickstep.json"])
    for entry in theirs["packages"]:
        entry["machine"]["torch"], entry["added_later"] = "2.8.0", True

    def another_publisher():
        hub.before_commit = lambda: None
        hub.repos["fleet/new"].commit({"quickstep.json": json.dumps(theirs).encode()})

    hub.before_commit = another_publisher
    assert main(["publish", "fleet/new", "--all"]) == main(["publish", "fleet/new", "--all"]) == 0
    repo = hub.repos["fleet/new"]
    entries = json.loads(repo.files["quickstep.json"])["packages"]
    assert entries[: len(theirs["packages"])] == theirs["packages"] and len(entries) >= 2 * len(theirs["packages"])
    assert repo.private and len(repo.history) == 3  # its creation, theirs, and ours in one commit
    assert b"| 2.8.0 |" in repo.files["README.md"] and torch.__version__.encode() in repo.files["README.md"]


def test_a_users_own_card_stays(files, hub):
    repo = hub.add("fleet/new", {"README.md": b"Mine"})
    assert main(["publish", "fleet/new", "--all"]) == main(["publish", "fleet/open", "--public", "--all"]) == 0
    assert repo.files["README.md"] == b"Mine" and "quickstep.json" in repo.files
    assert not hub.repos["fleet/open"].private


def test_nothing_published_holds_weights_or_paths(files, cache):
    contents = [content for name, content in files.items() if not name.endswith(".pt2")]
    for package in [content for name, content in files.items() if name.endswith(".pt2")]:
        with zipfile.ZipFile(io.BytesIO(package)) as archive:
            contents += map(archive.read, archive.namelist())
    secrets = [
        os.fsencode(path) for path in (PROJECT, cache, sys.prefix, f"{Path.home()}{os.sep}.", "quickstep-scratch")
    ]
    secrets += [w.detach().numpy().tobytes()[:32] for w in make_model(WAN).model.diffusion_model.blocks[0].parameters()]
    assert not [secret for secret in secrets if any(secret in content for content in contents)]
    assert not [
        path for content in contents for path in re.findall(rb"[\0 ]/(?:tmp|home|root|usr|opt|var)/\S{1,80}", content)
    ]
    assert not [content for content in contents if b"#include" in content]


def test_only_the_chosen_blocks_are_sent(files, hub, capsys):
    def published(*words, code=0):
        assert main(["publish", "fleet/new", *words, "--json"]) == code
        return json.loads(capsys.readouterr().out)

    assert re.search("Nothing was sent.*--all.*WanAttentionBlock", published(code=1)["error"], re.DOTALL)
    assert "no block 'Wan'" in published("--block", "SingleStreamBlock, Wan", code=1)["error"]
    shown = published("--block", " singlestreamblock", "--dry-run")
    assert {each["block"] for each in shown["packages"]} == {"SingleStreamBlock"} and not hub.requests
    assert published("--block", shown["packages"][0]["id"])["published"] == 1
    sent = b"".join(hub.repos["fleet/new"].files[name] for name in ("README.md", "quickstep.json"))
    assert b"SingleStreamBlock" in sent and b"Wan" not in sent and b"DoubleStream" not in sent


def test_a_server_publishes_only_what_it_has_built(files, hub, cache, tmp_path, monkeypatch):
    copy_without(cache, tmp_path / "cache")
    monkeypatch.setenv("QUICKSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("QUICKSTEP_PUBLISH", "fleet/new")
    Compiled(Net(), "aoti", options={"cpp.min_chunk_size": 2}).check_compiled(torch.randn(2, 5, 8), builds=1)
    for thread in [each for each in threading.enumerate() if each.name == "quickstep-publish"]:
        thread.join()
    shared_catalogue().packages.builder.stop()
    assert len(publish.cached_packages(shared_catalogue().store)) > 3
    assert [entry["block"] for entry in json.loads(hub.repos["fleet/new"].files["quickstep.json"])["packages"]] == [
        "Block"
    ]


def test_a_new_commit_that_does_not_arrive_leaves_the_old_one_working_offline(fresh, hub, monkeypatch):
    assert_loads()
    edit_index(fresh, lambda entry: entry.update(added_later=True))
    Hub(parse_address("fleet/blocks"), shared_catalogue().store).listing()  # and then the process is killed
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in assert_loads().notes


@pytest.mark.parametrize("stalling", ["/api/models/fleet/blocks", "/tree/", "quickstep.json", ".pt2"])
def test_a_hub_that_stalls_does_not_hold_up_sampling(stalling, fresh, hub, monkeypatch):
    monkeypatch.setattr(places, "PATIENCE_SECONDS", 2.0)
    hub.stalling = stalling
    try:
        assert "too slow to answer" in refusal()
    finally:
        hub.goes_on.set()


def test_a_rate_limit_that_begins_within_a_listing_is_named(fresh, hub, monkeypatch):
    monkeypatch.setattr(places, "PATIENCE_SECONDS", 1.0)
    list_files = HfApi.list_repo_tree

    def retrying(*args, **kwargs):  # as huggingface_hub does, for minutes
        hub.rate_limited = True
        hub.goes_on.wait()
        return list_files(*args, **kwargs)

    monkeypatch.setattr(HfApi, "list_repo_tree", retrying)
    try:
        assert "rate-limiting" in refusal()
    finally:
        hub.goes_on.set()


def test_publishing_to_a_hub_that_stalls_ends(hub, cache, monkeypatch):
    monkeypatch.setattr(places, "PATIENCE_SECONDS", 0.1)
    hub.stalling = "/api/repos/create"
    try:
        with pytest.raises(UserError, match="Could not publish to fleet/new: the Hub is too slow"):
            publish.publish(parse_address("fleet/new"), Store(cache), [])
    finally:
        hub.goes_on.set()


def test_a_large_or_wordy_index_gets_a_short_refusal(fresh, hub):
    entry = json.loads(fresh.files["quickstep.json"])["packages"][0]
    wordy = [entry | {"machine": entry["machine"] | {"torch": "9" * length}} for length in (10**6, 1900)]
    for packages, message in [
        (["." * 63 * 2**20], "limit of 16 MiB"),
        ([0] * 10**6, "limit of 10000"),
        (wordy, "other machines"),
    ]:
        fresh.commit({"quickstep.json": json.dumps({"format": 1, "packages": packages}).encode()})
        assert message in (reasons := refusal()) and len(reasons) < 3 * 700


def test_packages_of_an_earlier_revision_are_passed_over_with_a_message(fresh, monkeypatch):
    model = make_model(WAN)
    assert "earlier Quickstep" not in same_picture(model).notes
    for backend in (Aoti, TorchScript):
        monkeypatch.setattr(backend, "revision", lambda *args: 1)
    assert "an earlier Quickstep built them" in (reasons := refusal()) and "publish them again" in reasons
    moved = same_picture(model)
    assert moved["builds"] == 1 and "an earlier Quickstep built them" in moved.notes
    assert "earlier Quickstep" not in same_picture(model).notes
