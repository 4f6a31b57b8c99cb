"""Specs of arguments, and results that share memory."""

import pytest
import torch

from quickstep.compilers.blocks.arguments import Call, flatten, is_complete, without_values
from quickstep.compilers.tracing.tracer import _overlap

pytestmark = pytest.mark.quick


def test_a_key_is_not_taken_for_a_kind_of_value():
    assert is_complete(flatten({"sealed": 1.5}, [])) and not is_complete(flatten({"a": object()}, []))
    number, other_number, nothing = (without_values(flatten({"float": each}, [])) for each in (1.5, 2.5, None))
    assert number == other_number != nothing


def test_views_of_different_dtypes_overlap_by_their_bytes():
    whole = torch.zeros(8)
    assert _overlap(whole[:4], whole.view(torch.uint8)[15:]) and _overlap(whole.view(torch.uint8)[15:], whole[:4])
    assert not _overlap(whole[:4], whole.view(torch.uint8)[16:])


def test_a_positional_dict_is_not_taken_for_options_that_are_keyword_only():
    class Block(torch.nn.Module):
        def forward(self, *args, options):
            return args[0]

    options = {"a": 1}
    assert Call(Block(), (torch.ones(2), {"b": 2}), {"options": options}, "options").options is options
