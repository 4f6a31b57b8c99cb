"""The parts of Compare that need no server."""

import pytest
import torch
from host_support import DEVICE  # noqa: F401  (it makes ComfyUI importable)

from quickstep.nodes.compare import contenders
from quickstep.nodes.compare.contenders import QUICKSTEP, Contender, best_together, faster_settings
from quickstep.nodes.compare.links import NewNode
from quickstep.nodes.compare.outputs import distance
from quickstep.nodes.compare.summary import headline, markdown
from support import needs_recent

pytestmark = pytest.mark.quick


@needs_recent
def test_the_faster_settings_of_a_newer_comfyui(monkeypatch):
    from comfy_api.latest import io

    class Sparse(io.ComfyNode):
        @classmethod
        def define_schema(cls):
            options = [io.DynamicCombo.Option("sol-attn", [io.Float.Input("tau", default=1.3)])]
            inputs = [io.Model.Input("model"), io.DynamicCombo.Input("selection", options=options)]
            return io.Schema("BlockSparseAttention", inputs=[*inputs, io.Int.Input("min_tokens", default=9)])

    class Backend(io.ComfyNode):
        @classmethod
        def define_schema(cls):
            choice = io.Combo.Input("attention", options=["pytorch attention", "comfy kitchen attention"])
            return io.Schema("ModelAttentionBackend", inputs=[io.Model.Input("model"), choice])

    classes = {"BlockSparseAttention": Sparse, "ModelAttentionBackend": Backend}
    monkeypatch.setattr(contenders, "node_classes", lambda: classes)
    monkeypatch.setattr(contenders, "is_core", lambda name: True)
    assert [node for each in faster_settings() for node in each.nodes] == [
        NewNode("ModelAttentionBackend", {"attention": "comfy kitchen attention"}),
        NewNode("BlockSparseAttention", {"selection": "sol-attn", "selection.tau": 1.3, "min_tokens": 9}),
    ]


def test_the_best_of_each_group_are_joined_if_they_gain():
    groups = {"int8": "attention", "sparse": "sparse", "mild": "cache", "strong": "cache"}
    rivals = [QUICKSTEP, *[Contender(name, nodes=[NewNode(name, {})], group=each) for name, each in groups.items()]]
    seconds = {"Quickstep": 10, "int8": 7, "sparse": 11, "mild": 8, "strong": 6}
    together = best_together(seconds, rivals)
    assert (together.name, [node.class_type for node in together.nodes]) == ("int8 + strong", ["int8", "strong"])
    assert best_together(seconds | {"int8": 10.5}, rivals) is None


def test_a_black_or_resized_picture_is_far_away():
    picture = torch.rand(1, 8, 8, 3)
    assert distance(1.5 * picture, picture) == pytest.approx(0.5)
    assert distance(picture * torch.nan, picture) == distance(picture[:, 1:], picture) == 1


def test_a_packs_names_stay_text_in_the_table_and_a_close_result_has_no_winner():
    figures = {"seconds": 2.0, "speedup": 1.01, "differs_clearly": False, "distance": 0.0, "step_error": None}
    rows = [figures | {"name": name, "error": None} for name in ("Plain ComfyUI", "a|b\n<img> [c](d) @e")]
    setup = dict.fromkeys(("device", "system", "quickstep", "comfyui", "torch", "weights", "size"), "x")
    result = {"contenders": rows, "setup": setup | {"family": "<b>", "steps": 4}, "winner": None, "is_timed": True}
    assert markdown(result).endswith(r"| a\|b \<img\> \[c\](d) \@e | 2.00 | 1.01× (within the spread) | 0 |  |")
    assert r"\<b\>, x, x, 4 steps." in markdown(result) and headline(result).startswith("Too close to call")
