"""What the user reads about a run, and what others must not read."""

import contextlib
from types import SimpleNamespace

import pytest

from harness.host import PROJECT
from quickstep.compilers.devices import toolchain
from quickstep.compilers.hub.address import parse_address
from quickstep.compilers.runtime.report import Gain
from quickstep.compilers.support.errors import UserError
from quickstep.compilers.support.privacy import anonymiser, without_secrets
from quickstep.compilers.support.reasons import Code, Reason
from quickstep.nodes.network import Network
from quickstep.nodes.words import WORDS

pytestmark = pytest.mark.quick


def test_a_networks_runs_in_one_job_add_up(monkeypatch):
    network = Network("Model", "Wan", ["1"], lambda network: None)
    for work, gain in ((30, Gain(1.5, 4.0)), (10, None), (10, Gain(1.1, -1.0))):
        report = network.begin(in_background=False)
        assert network.lines("running") == ["Running"]
        if gain is None:
            report.count_eager(work)
            report.fall_back("a", Reason(Code.UNSUPPORTED_CALL, "autocast is on"))
        else:
            report.count_compiled("aoti", work, work, None)
            monkeypatch.setattr(report, "gain", lambda gain=gain: gain)
        network.end(report)
    reason = "Some parts run as before, because autocast is on. Nothing needs doing."
    assert network.lines("done") == ["80% compiled", "An estimated 1.50× as fast, 3.0 s saved", reason]


def test_background_work_is_followed_after_its_job():
    network = Network("Model", "Wan", ["1"], lambda network: None)
    report = network.begin(in_background=True)
    report.progress, report.is_preparing = "Preparing: 40%", True
    network.end(report)
    assert network.is_preparing and network.lines("done")[1] == "In the background. Preparing: 40%"
    report.progress, report.is_preparing = "", False
    assert not network.is_preparing and network.lines("done") == ["Not compiled in this run"]


@pytest.mark.parametrize(
    "code", [Code.OWN_ERROR, Code.TRACE_FAILED, Code.BUILD_FAILED, Code.DIFFERS, Code.DIFFERED_LATE]
)
def test_our_own_fault_asks_for_a_report_whatever_else_happened(code):
    network = Network("Model", "Wan", ["1"], lambda network: None)
    report = network.begin(in_background=False)
    for label in "abc":
        report.fall_back(label, Reason(Code.SLOWER, "it was slower compiled"))
    report.fall_back("d", Reason(code, "it was slower compiled"))  # the words of the details decide nothing
    network.end(report)
    assert "report it" in network.lines("done")[-1] and "Nothing needs doing" not in network.lines("done")[-1]


def test_each_code_has_words_or_is_a_remark_and_is_in_the_reference():
    codes, reference = list(Code), (PROJECT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert set(WORDS) == set(codes[: codes.index(Code.NO_STEP_GRAPH)])
    assert [code for code in codes if f"`{code.value}`" not in reference] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at https://ada:p@ss/w0rd@mirror.example/a/b now", "at https://***@mirror.example/a/b now"),
        ("'https://ada:hunt", "'https://***"),
        ("'ada:hunter2@hf.co/a/b' is not", "'***@hf.co/a/b' is not"),
        ("'ada:pa/ss@localhost'", "'***@localhost'"),
        ("/file?a=1&X-Amz-Signature=abc&token=def", "/file?a=1&***&***"),
        ("Bearer abc, hf_" + "a" * 34, "Bearer *** ***"),
        *[(text, text) for text in ("http://127.0.0.1:8188/a", "http://[::1]:80", "/My Drive (a@b.org)/x")],
    ],
)
def test_secrets_go(text, expected):
    assert without_secrets(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"in C:\Users\Zoë Smith\AppData and 'c:\\users\\ZOSMIT~1\\Big Brand'", "in *** and '***'"),
        (r"G:\My Drive (ada@mail.example)\x: it is gone", "***: it is gone"),
        ("/data/zoe/cache: full", "***: full"),
        ("torchinductor_zoe, zoetrope", "torchinductor_USER, zoetrope"),
        ("--front-end-zoe, by zoe", "--front-end-zoe, by USER"),
        ("someone/client-blocks: it has moved to new-owner/blocks, which", "***: it has moved to ***, which"),
        ("/data/Smith, John/My blocks: there is no such folder", "***: there is no such folder"),
        ("'Client Work' is not a repository", "*** is not a repository"),
        ("/opt/Acme Compiler was not found at path:/srv/acme/x", "*** was not found at path:***"),
        ("(https://mirror.example/api/models/a/b)", "(https://***"),
        ('File "/srv/Big Brand/comfy/ops.py", line 3', 'File "***/ops.py", line 3'),
        ("input_blocks.1.1 (SpatialTransformer), 2.14.1+cu130", "input_blocks.1.1 (SpatialTransformer), 2.14.1+cu130"),
    ],
)
def test_names_go(text, expected, monkeypatch):
    monkeypatch.setattr("pathlib.Path.home", lambda: type(PROJECT)("/data/zoe"))
    monkeypatch.setenv("CXX", "/opt/Acme Compiler")
    for name in ("/data/Smith, John/My blocks", "Client Work", "gone"):
        with contextlib.suppress(UserError):
            parse_address(name)
    assert anonymiser()(text) == expected


@pytest.mark.parametrize("link", ["https://huggingface.co/settings/tokens", "hf.co/Docs/hub"])
def test_a_page_of_the_hub_is_no_repository(link):
    with pytest.raises(UserError, match="is a page of the Hub"):
        parse_address(link)


def test_advice_on_a_compiler_ends_with_its_command(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(toolchain.shutil, "which", lambda name: None)
    monkeypatch.setattr(toolchain, "sys", SimpleNamespace(platform="linux"))
    assert toolchain.missing_compiler().endswith("Install g++. On Debian or Ubuntu, run `sudo apt install g++`")
