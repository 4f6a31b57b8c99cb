"""How to turn a stored weight into the one that a package takes. An activation with a recipe is channels-last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ir.sizes import Expr
from . import cpu


@dataclass(frozen=True)
class Recipe:
    """How to convert one input of a program into the form that its package takes."""

    #: The input's index in the program.
    input: int
    #: Padding, stride, dilation and groups of a oneDNN convolution; empty for plain channels-last.
    geometry: list[Any]
    #: The size of the convolution's input, by which oneDNN picks the weight's layout.
    size: list[Expr]
    #: The kernel's positions are folded into its input channels.
    is_folded: bool = False
    #: The weight goes to `cpu.convolve`, in whichever form is fastest for its shape and the size.
    is_adaptive: bool = False

    def takes_as_it_is(self, weight: Tensor, size: Sequence[int]) -> bool:
        """Say whether a weight is fastest as it is stored, with no prepacked copy.

        `size` is that of the convolution's input. Only an adaptive recipe can say yes.
        """
        return self.is_adaptive and cpu.is_wide(weight) and cpu.tiling_for(weight, self.geometry, size) is None

    def stand_in(self, weight: Tensor) -> Tensor:
        """Return the weight in a form that needs no prepacking, and is right but slower.

        That is a channels-last kernel of four axes, which may be a copy, or the weight itself if it is wide and the
        recipe is adaptive.
        """
        if self.is_adaptive and cpu.is_wide(weight):
            return weight
        # The strides must say channels-last even along axes of size 1: oneDNN picks its output layout by them.
        rows = self._as_kernel(weight).permute(0, 2, 3, 1).contiguous()
        return rows.view(-1).view(rows.shape).permute(0, 3, 1, 2)

    def prepared_bytes(self, weight: Tensor, size: Sequence[int]) -> int:
        """Estimate the bytes of the copy that `prepare` would make for an input of this size."""
        tiling = cpu.tiling_for(weight, self.geometry, size) if self.is_adaptive else None
        return weight.nbytes if tiling is None else weight.nbytes * tiling.products // (3 * 3)

    def prepare(self, weight: Tensor, size: Sequence[int], scratch: torch.UntypedStorage) -> tuple[Tensor, bytes]:
        """Return the weight prepacked by oneDNN for an input of this size, and a name for its layout.

        The result is a copy in host RAM, and an opaque oneDNN tensor with no storage or strides. The name is oneDNN's
        serialised descriptor. `scratch` is overwritten, and may grow.
        """
        kernel = self._as_kernel(weight)
        geometry = self.geometry
        if self.is_adaptive:
            kernel, geometry, size = cpu.kernel_for(weight, geometry, size, scratch)
        packed = torch.ops.mkldnn._reorder_convolution_weight(kernel, *geometry, list(size))
        return packed, bytes(torch.ops.mkldnn._get_mkldnn_serialized_md(packed).tolist())

    def _as_kernel(self, weight: Tensor) -> Tensor:
        """Return the weight with the four axes of a 2D convolution's. A matrix becomes a 1x1 kernel."""
        if self.is_folded:
            weight = weight.permute(0, 2, 3, 1).flatten(1)
        return weight if weight.ndim == 4 else weight[:, :, None, None]
