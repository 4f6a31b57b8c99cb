"""Operators for fp32 on a CPU that take any width, so that blocks which differ only in width share a build.

`convolve` has four methods, and picks one by the shape of the weight that it is given.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

#: The padding, stride and dilation of a 1x1 convolution.
ONE_BY_ONE = [[0, 0], [1, 1], [1, 1]]
_WIDE = 1024  # output channels, from which a weight counts as wide
_NARROW = 128  # below this many channels, the transforms cost what the matmuls save
_MAX_PATCHES = 256  # in one matmul of `_by_patches`
_MAX_PIXELS = 4096  # in one sum of `group_moments`
_MIN_TILES = 24  # with fewer, reading the larger weights takes longer than the multiplications that are saved
#: A band of tiles takes one to two times this once transformed. That keeps it in the cache, and its pages mapped.
_BAND_BYTES = 4 * 2**20
#: The bounds on the tiles that a band aims for, whatever their bytes.
_MIN_TILES_IN_BAND = 64
_MAX_TILES_IN_BAND = 128
#: oneDNN packs a weight in another layout for fewer rows than this, and repacking costs more than blank rows do.
_STEADY_ROWS = 64

Matrix = list[list[float]]


class Tiling(NamedTuple):
    """One of Winograd's methods for 3x3 kernels. It computes a square tile of pixels with fewer multiplications."""

    #: The pixels along a tile's side.
    side: int
    #: The matrices that transform a tile's input, a kernel, and the products.
    into: Tensor
    kernel: Tensor
    back: Tensor

    @classmethod
    def of(cls, into: Matrix, kernel: Matrix, back: Matrix) -> "Tiling":
        """Return the tiling whose transforms along each of the two axes are these."""
        matrices = [torch.tensor(rows, dtype=torch.float64, device="cpu") for rows in (into, kernel, back)]
        return cls(len(back), *[torch.kron(matrix, matrix).float() for matrix in matrices])

    @property
    def products(self) -> int:
        """The multiplications for one tile and one pair of channels. Each is a group of the oneDNN convolution."""
        return len(self.into)

    @property
    def bias_place(self) -> int:
        """The index of the product for the point 1 on both axes, which `back` adds once to every pixel."""
        return self.side + 3


#: F(4x4, 3x3) on the points 0, 1, -1, 2, -2 and infinity: 36 products in place of 144, from 4 times the weights.
_LARGE_TILES = Tiling.of(
    into=[
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    kernel=[[1 / n, p / n, p * p / n] for p, n in ((0, 4), (1, -6), (-1, -6), (2, 24), (-2, 24))] + [[0, 0, 1]],
    back=[[p**power for p in (0, 1, -1, 2, -2)] + [power == 3] for power in range(4)],
)
#: F(2x2, 3x3) on the points 0, 1, -1 and infinity: 16 products in place of 36, from 1.8 times the weights.
_SMALL_TILES = Tiling.of(
    into=[[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]],
    kernel=[[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
    back=[[1, 1, 1, 0], [0, 1, -1, 1]],
)
_TILINGS = {tiling.products: tiling for tiling in (_LARGE_TILES, _SMALL_TILES)}


def is_wide(weight: Tensor) -> bool:
    """Say whether `convolve` takes the weight as it is stored faster than in oneDNN's direct form.

    That is so for a 3x3 kernel with at least `_WIDE` output channels.
    """
    return weight.shape[0] >= _WIDE and weight.shape[2:] == (3, 3)


def tiling_for(weight: Tensor, geometry: list[Any], size: Sequence[int]) -> Tiling | None:
    """Return the tiling by which a convolution is fastest, or None if none helps. Wide weights get the smaller copy.

    `geometry` is the padding, stride, dilation and groups, and `size` is the input's, as NCHW. Only a 3x3 kernel with
    padding and stride 1 can be tiled. The choice goes by sizes, and nothing is timed.
    """
    outputs, inputs, *kernel = weight.shape
    batch, _, height, width = size
    padding_and_stride = geometry[:2]
    if [kernel, *padding_and_stride] != [[3, 3], [1, 1], [1, 1]] or min(inputs, outputs) < _NARROW:
        return None
    candidates = [_SMALL_TILES] if is_wide(weight) else [_LARGE_TILES, _SMALL_TILES]
    for tiling in candidates:
        if math.prod(_band(tiling, batch, height, width, max(inputs, outputs))) >= _MIN_TILES:
            return tiling
    return None


def kernel_for(
    weight: Tensor, geometry: list[Any], size: Sequence[int], scratch: torch.UntypedStorage
) -> tuple[Tensor, list[Any], list[int]]:
    """Return the weight, geometry and input size of the oneDNN convolution that does the work fastest.

    With a tiling, the weight is a larger, transformed copy for a grouped 1x1 convolution. It lies in `scratch`, which
    grows to fit. Otherwise it is `weight` itself.
    """
    outputs, inputs = weight.shape[:2]
    batch, _, height, width = size
    if (tiling := tiling_for(weight, geometry, size)) is None:
        return weight, geometry, [batch, inputs, height, width]
    tiles = math.prod(_band(tiling, batch, height, width, max(inputs, outputs)))
    groups = tiling.products
    transformed = weight.new_empty(0).set_(scratch, 0, (groups, outputs * inputs), (outputs * inputs, 1))
    torch.mm(tiling.kernel, weight.detach().reshape(-1, 3 * 3).T, out=transformed)
    return (
        transformed.view(groups * outputs, inputs, 1, 1),
        [*ONE_BY_ONE, groups],
        [1, groups * inputs, _padded_rows(tiles), 1],
    )


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor, kernel: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> Tensor:
    """Run `quickstep::convolve`: a 2D convolution with a channels-last result.

    The weight's shape picks the method: Winograd's tiles if `kernel_for` has transformed it, a matmul of patches if it
    is wide, and else oneDNN's direct convolution. The bias is required, and there are no groups or dilation. `kernel`
    serves only the fake implementation.
    """
    if weight.shape[0] != bias.shape[0]:
        return _by_tiles(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)
    if is_wide(weight):
        return _by_patches(x.permute(0, 2, 3, 1), weight, bias, padding, stride).permute(0, 3, 1, 2)
    result = torch.ops.mkldnn._convolution_pointwise(x, weight, bias, padding, stride, [1, 1], 1, "none", [], "")
    return result.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # type: ignore[no-any-return]


def _blank_result(
    x: Tensor, weight: Tensor, bias: Tensor, kernel: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> Tensor:
    """Return an uninitialised result of `convolve`, as its fake implementation."""
    return x.new_empty(x.shape[0], *_sides(x.shape[2:], kernel, padding, stride), bias.shape[0]).permute(0, 3, 1, 2)


def group_moments(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Return, for each channel, its group's mean and variance. Inductor's own are slow on channels-last images.

    `x` is NCHW, and both results are [N, C]. The variance has no Bessel's correction.
    """
    # On channels-last images torch adds pixels one by one in fp32, which is exact enough only for a band.
    rows = x.shape[2] if x.is_contiguous() else max(1, _MAX_PIXELS // x.shape[3])
    bands = [band for each in x.split(1) for band in each.split(rows, 2)]
    moments = [torch.batch_norm_update_stats(band, None, None, 0.0) for band in bands]
    shape = (len(x), -1, groups, x.shape[1] // groups)
    means, variances = (torch.stack(each).view(shape) for each in zip(*moments, strict=True))
    shares = x.new_tensor([min(rows, x.shape[2] - top) / x.shape[2] for top in range(0, x.shape[2], rows)])[:, None]
    mean = (means.mean(3) * shares).sum(1)
    variance = ((variances + (means - mean[:, None, :, None]).square()).mean(3) * shares).sum(1)
    return mean.repeat_interleave(means.shape[3], 1), variance.repeat_interleave(means.shape[3], 1)


def _blank_moments(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Return uninitialised results of `group_moments`, as its fake implementation."""
    return x.new_empty(x.shape[:2]), x.new_empty(x.shape[:2])


def _by_patches(x: Tensor, weight: Tensor, bias: Tensor, padding: Sequence[int], stride: Sequence[int]) -> Tensor:
    """Convolve NHWC images with a 3x3 kernel, as a matmul of their unfolded patches. The result is NHWC too.

    Wide layers work on small images, whose short rows starve oneDNN's direct convolution. The patches take the weight's
    part in the matmul. oneDNN then packs them, and the weight needs no copy.
    """
    x = pad(x, [0, 0, padding[1], padding[1], padding[0], padding[0]])
    patches = x.unfold(1, 3, stride[0]).unfold(2, 3, stride[1])
    result = x.new_empty(*patches.shape[:3], len(bias))
    if not weight.is_contiguous():
        weight, patches = weight.permute(0, 2, 3, 1), patches.permute(0, 1, 2, 4, 5, 3)
    rows = max(1, _MAX_PATCHES // (patches.shape[0] * patches.shape[2]))
    for band, target in zip(patches.split(rows, 1), result.split(rows, 1), strict=True):
        products = _multiply(weight.flatten(1), band.reshape(-1, weight[0].numel(), 1, 1), None, 1)
        torch.add(products.T.view(target.shape), bias, out=target)
    return result


def _by_tiles(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Convolve NHWC images by Winograd's method, a band of tiles at a time. The result is NHWC too.

    The weight is one that `kernel_for` has transformed.
    """
    batch, height, width, inputs = x.shape
    tiling = _TILINGS[weight.shape[0] // len(bias)]
    side = tiling.side
    count = tiling.products
    images, rows, columns = _band(tiling, batch, height, width, max(inputs, len(bias)))
    tiles = images * rows * columns
    into = tiling.into.expand(tiles, -1, -1)
    back = tiling.back.expand(tiles, -1, -1)
    biases = pad(bias[None], [0, 0, tiling.bias_place, count - 1 - tiling.bias_place]).flatten()
    result = x.new_empty(batch, height, width, len(bias))
    transformed = x.new_empty(_padded_rows(tiles), count, inputs)
    transformed[tiles:] = 0
    for first in range(0, batch, images):
        for top in range(0, height, side * rows):
            # A tile reads one more pixel on each side. Zeros stand for those outside the image.
            band = x[first : first + images, max(top - 1, 0) : top + side * rows + 1]
            above = 1 if top == 0 else 0
            band = pad(band, [0, 0, 1, side * columns + 1 - width, above, side * rows + 2 - band.shape[1] - above])
            patches = band.unfold(1, side + 2, side).unfold(2, side + 2, side).permute(0, 1, 2, 4, 5, 3)
            torch.bmm(into, patches.reshape(tiles, count, -1), out=transformed[:tiles])
            products = _multiply(transformed.flatten(1), weight, biases, count)[:tiles]
            pixels = torch.bmm(back, products.view(tiles, count, -1))
            pixels = pixels.view(images, rows, columns, side, side, -1).transpose(2, 3)
            target = result[first : first + images, top : top + side * rows]
            if target.numel() == pixels.numel():
                target.view(pixels.shape).copy_(pixels)
            else:  # the tiles reach past the image's edge
                target.copy_(pixels.reshape(images, side * rows, side * columns, -1)[:, : target.shape[1], :width])
    return result


def _band(tiling: Tiling, batch: int, height: int, width: int, channels: int) -> tuple[int, int, int]:
    """Return the images, rows and columns of tiles to take at once. All bands are alike, for one layout."""
    rows, columns = -(-height // tiling.side), -(-width // tiling.side)  # rounded up
    fitting = _BAND_BYTES // (tiling.products * torch.float32.itemsize * channels)
    least = min(max(fitting, _MIN_TILES_IN_BAND), _MAX_TILES_IN_BAND)
    if batch * rows * columns < 2 * least:
        return batch, rows, columns
    bands = min(rows, max(1, rows * columns // least))
    return 1, -(-rows // bands), columns


def _padded_rows(tiles: int) -> int:
    """Return the rows to multiply for so many tiles: `_STEADY_ROWS` if they fill over half of that, but not all.

    Otherwise return `tiles`.
    """
    return _STEADY_ROWS if _STEADY_ROWS // 2 < tiles < _STEADY_ROWS else tiles


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """Return `rows` times the transposed weight, plus the bias, computed as a grouped 1x1 convolution of oneDNN's."""
    image = rows.contiguous().view(1, len(rows), 1, -1).permute(0, 3, 1, 2)
    result = torch.ops.mkldnn._convolution_pointwise(image, weight, bias, *ONE_BY_ONE, groups, "none", [], "")
    return result.permute(0, 2, 3, 1).reshape(len(rows), -1).contiguous()  # type: ignore[no-any-return]


def _sides(sides: Sequence[int], kernel: Sequence[int], padding: Sequence[int], stride: Sequence[int]) -> list[int]:
    """Return the height and width of a convolution's result."""
    return [(n + 2 * p - k) // s + 1 for n, k, p, s in zip(sides, kernel, padding, stride, strict=True)]


def _register(function: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Register a function as the operator `quickstep::<its name>`, with its fake implementation.

    Not by `custom_op`, which on torch 2.8 looks at each argument's storage. A prepacked weight has none.
    """
    if not hasattr(torch.ops.quickstep, function.__name__):  # this file may be loaded under two names
        name = f"quickstep::{function.__name__}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)


_register(convolve, _blank_result)
_register(group_moments, _blank_moments)
