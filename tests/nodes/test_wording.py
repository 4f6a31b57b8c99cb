"""What the user reads about a run, and what others must not read."""

import contextlib

import pytest

from harness.host import PROJECT
from quickstep.compilers.hub.address import parse_address
from quickstep.compilers.support.errors import UserError
from quickstep.compilers.support.privacy import anonymiser, without_secrets
from quickstep.nodes.network import Network, Run

pytestmark = pytest.mark.quick


def test_a_networks_runs_in_one_job_add_up():
    network = Network("Model", ["1"], lambda network: None)
    for run in (Run(30, 1.0, (1.5, 4.0)), Run(10, 0.0, None, {"autocast is on": ["a"]}), Run(10, 1.0, (1.1, -1.0))):
        network.begin("Wan", in_background=False, only_loads=False)
        assert network.lines("running") == ["Running"]
        network.end(run)
    reason = "Some parts run as before, because autocast is on. Nothing needs doing."
    assert network.lines("done") == ["80% compiled", "About 1.50× as fast, 3.0 s saved", reason]


def test_a_background_build_is_followed_after_its_job():
    network = Network("Model", ["1"], lambda network: None)
    network.begin("Wan", in_background=True, only_loads=False)
    network.progress("Building 1 of 2")
    network.end(Run(10))
    assert network.is_building and network.lines("done")[1] == "In the background: Building 1 of 2"
    network.progress("Built 2 of 2")
    assert not network.is_building and network.lines("done")[1] == "In the background: Built 2 of 2"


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
