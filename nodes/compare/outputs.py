"""What a workflow gives: pictures, videos, sound or bare numbers, and the distance between two of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from .workflow import Capture

Kind = Literal["pictures", "video", "audio", "numbers"]

_CHUNK = 2**22


@dataclass(frozen=True)
class Result:
    """One batch of images, one video, one sound or one latent that a workflow has given."""

    title: str
    kind: Kind
    #: Pictures and frames are (count, height, width, channels), and sound is (batch, channels, samples).
    tensor: Tensor
    #: Frames or samples a second.
    rate: float = 0.0

    @property
    def size(self) -> str:
        """Its size in words, such as "832×480, 81 frames"."""
        if self.kind == "audio":
            return f"{self.tensor.shape[-1] / self.rate:.1f} s of sound"
        if self.kind == "numbers":
            return f"latent {'×'.join(map(str, self.tensor.shape))}"
        count, height, width, _ = self.tensor.shape
        if self.kind == "video":
            return f"{width}×{height}, {count} frames"
        return f"{width}×{height}" if count == 1 else f"{width}×{height}, {count} pictures"


def results_of(captures: Sequence[Capture], values: Mapping[int, list[Any]]) -> list[Result]:
    """Return the results in a run's captured `values`, in the order of the captures.

    Empty tensors, and values of unknown types, are left out.
    """
    return [
        result
        for index, capture in enumerate(captures)
        for value in values.get(index, ())
        for result in _read(value, capture)
        if result.tensor.numel()
    ]


def distance(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 distance. It is 1 for another size, and a number that is not finite counts as 0.

    It is relative to `expected`. If that is all zeros, it is 0 for equal tensors and otherwise 1.
    """
    if actual.shape != expected.shape:
        return 1.0
    error = size = 0.0
    for pair in zip(actual.flatten().split(_CHUNK), expected.flatten().split(_CHUNK), strict=True):
        ours, theirs = (chunk.double().nan_to_num(0, 0, 0) for chunk in pair)
        error += float((ours - theirs).square().sum())
        size += float(theirs.square().sum())
    return math.sqrt(error / size) if size else float(error > 0)


def _read(value: Any, capture: Capture) -> Iterator[Result]:
    """Yield the results that one of ComfyUI's values holds. A video with sound holds two.

    Their tensors are on the CPU. A value of an unknown type holds none.
    """
    if hasattr(value, "get_components"):
        video = value.get_components()
        yield Result(capture.title, "video", video.images.cpu(), float(video.frame_rate))
        yield from _read(video.audio, capture)
    elif isinstance(value, Mapping) and "waveform" in value:
        yield Result(capture.title, "audio", value["waveform"].cpu(), value["sample_rate"])
    elif isinstance(value, Mapping) and "samples" in value:
        samples = value["samples"]  # a latent of video and sound holds two tensors
        parts = samples.unbind() if getattr(samples, "is_nested", False) else [samples]
        yield from (Result(capture.title, "numbers", part.cpu()) for part in parts)
    elif isinstance(value, torch.Tensor) and value.ndim == 4 and value.shape[3] in (1, 3, 4):
        kind: Kind = "video" if capture.frame_rate and len(value) > 1 else "pictures"
        yield Result(capture.title, kind, value.cpu(), capture.frame_rate or 0.0)
    elif isinstance(value, torch.Tensor):
        yield Result(capture.title, "numbers", value.cpu())
