"""Write results, and their differences from the reference, as files that a browser can show."""

import wave
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import torch
from PIL import Image
from torch import Tensor

from .outputs import Result

_MAX_PICTURES = 4
#: A difference is amplified until its largest value is white, but by no more than this.
_MAX_GAIN = 64
_VP9 = {"crf": "18", "b": "0", "deadline": "realtime", "cpu-used": "8", "row-mt": "1"}


def write_media(result: Result, reference: Result | None, folder: Path, stem: str) -> dict[str, Any]:
    """Write the files that show a result and its difference from a `reference`, and return their names.

    Only the first four pictures or the first sound of a batch are written, and nothing for bare numbers. Only pictures
    and videos of the reference's shape get `differences`, with the `gain` that amplifies them, and `largest_levels`:
    the largest difference out of 255.
    """
    if result.kind == "numbers":
        return {"files": []}
    if result.kind == "audio":
        _write_sound(result.tensor[0], int(result.rate), folder / f"{stem}.wav")
        return {"files": [f"{stem}.wav"]}
    frames = result.tensor if result.kind == "video" else result.tensor[:_MAX_PICTURES]
    media: dict[str, Any] = {"files": _write_frames(frames, result, folder, stem)}
    if reference is not None and reference.tensor.shape == result.tensor.shape:
        pairs = list(zip(frames, reference.tensor, strict=False))
        largest = max(float(_difference(*pair).max()) for pair in pairs)
        gain = max(1, int(1 / max(largest, 1 / _MAX_GAIN)))
        differences = (gain * _difference(*pair) for pair in pairs)
        files = _write_frames(differences, result, folder, f"{stem}-difference")
        media |= {"differences": files, "gain": gain, "largest_levels": 255 * largest}
    return media


def _difference(frame: Tensor, reference: Tensor) -> Tensor:
    """Return the absolute difference of two frames, where a value that is not finite counts as 0."""
    return (frame.float().nan_to_num(0, 0, 0) - reference.float().nan_to_num(0, 0, 0)).abs()


def _levels(frame: Tensor) -> Any:
    """Return a frame on the CPU, with values from 0 to 1, as an array of 8-bit red, green and blue.

    Alpha is dropped, other values are clamped, and those that are not finite become 0.
    """
    levels = frame.float().nan_to_num(0, 0, 0).mul(255).round().clamp(0, 255).to(torch.uint8)
    return levels[..., :3].expand(-1, -1, 3).contiguous().numpy()


def _write_frames(frames: Iterable[Tensor], result: Result, folder: Path, stem: str) -> list[str]:
    """Write frames as one video or as an image each, as the result's kind asks. Return the files' names."""
    if result.kind == "video":
        _write_video(frames, result, folder / f"{stem}.webm")
        return [f"{stem}.webm"]
    names = []
    for number, frame in enumerate(frames):
        names.append(f"{stem}-{number}.png")
        Image.fromarray(_levels(frame)).save(folder / names[-1], compress_level=3)
    return names


def _write_video(frames: Iterable[Tensor], result: Result, file: Path) -> None:
    """Encode frames as a WebM file, with the result's size and frame rate."""
    with av.open(str(file), "w") as container:
        stream: Any = container.add_stream("libvpx-vp9", Fraction(result.rate).limit_denominator(1001), _VP9)
        stream.height, stream.width = result.tensor.shape[1:3]
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(_levels(frame), format="rgb24")))
        container.mux(stream.encode())


def _write_sound(channels: Tensor, rate: int, file: Path) -> None:
    """Write (channels, samples) as a 16-bit WAV file."""
    samples = channels.float().nan_to_num(0, 0, 0).clamp(-1, 1).mul(2**15 - 1).to(torch.int16)
    with wave.open(str(file), "wb") as sound:
        sound.setnchannels(len(samples))
        sound.setsampwidth(samples.itemsize)
        sound.setframerate(rate)
        sound.writeframes(samples.T.contiguous().numpy().tobytes())
