"""Exact attention for some of a call's queries, against which a kernel's result is measured."""

import math

import torch
from torch import Tensor

from ..attention import Attention

#: Roughly how many queries are sampled.
_ROWS = 64
#: How many elements of the keys are held in fp32 at once.
_CHUNK = 2**24
#: The error that rounding explains.
_ROUNDING = {torch.float16: 2e-3, torch.bfloat16: 8e-3}
#: The largest error that an approximate kernel may have.
MAX_ERROR = 0.08


def rounding_error(dtype: torch.dtype) -> float:
    """Return the relative error that rounding explains, for attention in this dtype.

    Any dtype but fp16 and bf16 gets 1e-3.
    """
    return _ROUNDING.get(dtype, 1e-3)


def is_finite(tensor: Tensor) -> bool:
    """Say whether a tensor has neither NaN nor infinity. This reads it once, and copies nothing."""
    return math.isfinite(float(torch.linalg.vector_norm(tensor, math.inf)))


class Exact:
    """A call's attention in fp32, for an evenly spaced sample of its queries."""

    def __init__(self, call: Attention) -> None:
        q, k, v, mask = call.by_heads()
        self._call = call
        tokens = q.shape[2]
        stride = max(1, tokens // _ROWS) | 1  # odd, so that the queries fall on different rows of a kernel's tiles
        # A kernel is likeliest to go wrong in its last, partial tile, so the last query is among them.
        self._rows = slice((tokens - 1) % stride, None, stride)
        if mask is not None:
            mask = mask.expand(*q.shape[:3], k.shape[2])[:, :, self._rows]
        group = q.shape[1] // k.shape[1]  # the query heads that share one head of keys
        step = max(1, _CHUNK // k[:, 0].numel())  # the heads of keys in one chunk
        parts = []
        for first in range(0, k.shape[1], step):
            heads = slice(first * group, (first + step) * group)
            keys, values = (each[:, first : first + step].float() for each in (k, v))
            # Heads that share their keys are taken as more queries of one head.
            queries = q[:, heads, self._rows].float()
            scores = queries.reshape(*keys.shape[:2], -1, call.width) @ keys.mT
            scores = scores.view(*queries.shape[:3], -1) * (call.extras.get("scale") or call.width**-0.5)
            if mask is not None:
                part = mask[:, heads]
                scores = scores.masked_fill(~part, -math.inf) if part.dtype == torch.bool else scores + part
            weights = scores.softmax(-1).view(*keys.shape[:2], -1, keys.shape[2])
            parts.append((weights @ values).view(*queries.shape[:3], -1))
        self._expected = torch.cat(parts, 1)

    def error_of(self, result: Tensor) -> float | None:
        """Return a result's relative L2 distance from the exact one, or infinity if it is not finite.

        None means that the call's own inputs are at fault. That is, the result is not finite, and nor is an input or
        the exact result. The distance covers only the sampled queries.
        """
        call = self._call
        if not is_finite(result):
            return math.inf if all(map(is_finite, (call.q, call.k, call.v, self._expected))) else None
        by_heads = result if call.keeps_heads else result.unflatten(-1, (call.heads, -1)).transpose(1, 2)
        is_defined = self._expected.isfinite()  # a query that may see no key has no exact result
        distance = torch.linalg.vector_norm((by_heads[:, :, self._rows] - self._expected).where(is_defined, 0))
        size = torch.linalg.vector_norm(self._expected.where(is_defined, 0)).clamp(min=1e-20)
        return float((distance / size).nan_to_num(math.inf, math.inf))
