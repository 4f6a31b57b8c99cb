"""Keep blocks' weights in CPU memory, and copy each block's to the device while the block before it runs."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

#: Each weight starts at a multiple of this many bytes, as one that CUDA allocates by itself would.
_ALIGNMENT = 256


class Offload:
    """Copies each block's weights to the device for its call. The model's other weights move there for good.

    Blocks take turns in two buffers, so each block's weights are always at the same addresses.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        self._blocks = list(blocks)
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._lock = threading.Lock()
        self._buffers = [torch.empty(0, dtype=torch.uint8, device=device)] * 2
        #: For each buffer, the index of the block that it holds, and the copies of that block's weights.
        self._staged: dict[int, tuple[int, list[Tensor]]] = {}
        #: Each weight of the running block, with the data that it gets back afterwards.
        self._homes: list[tuple[Tensor, Tensor]] = []
        inside = {id(tensor) for block in blocks for tensor in _tensors(block)}
        for tensor in _tensors(model):
            if id(tensor) not in inside:
                tensor.data = tensor.data.to(device)
            # Pinning copies, which would end the sharing of a mapped file. Its storage can't be resized.
            elif self._stream is not None and tensor.untyped_storage().resizable():
                tensor.data = tensor.data.cpu().pin_memory()

    @contextmanager
    def staging(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """Hook these blocks for one call of the model, so that each runs on copies of its weights on the device."""
        with self._lock, ExitStack() as stack:
            self._blocks = list(blocks)
            size = max(sum(_room(tensor) for tensor in _tensors(block)) for block in self._blocks)
            if size > len(self._buffers[0]):
                with torch.inference_mode(False):
                    self._buffers = [torch.empty(size, dtype=torch.uint8, device=self._device) for _ in range(2)]
            self._staged.clear()
            for index, block in enumerate(self._blocks):
                stack.enter_context(block.register_forward_pre_hook(lambda *_, i=index: self._enter(i), prepend=True))
                stack.enter_context(block.register_forward_hook(lambda *_: self._leave(), always_call=True))
            yield

    def _enter(self, index: int) -> None:
        """Point a block's weights at their copies on the device, and start to copy the next block's."""
        copies = self._stage(index)
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        if index + 1 < len(self._blocks):
            self._stage(index + 1)
        for tensor, copy in zip(_tensors(self._blocks[index]), copies, strict=True):
            self._homes.append((tensor, tensor.data))
            tensor.data = copy

    def _leave(self) -> None:
        """Point the weights back at the memory that they had before `_enter`."""
        while self._homes:
            tensor, home = self._homes.pop()
            tensor.data = home

    def _stage(self, index: int) -> list[Tensor]:
        """Start to copy a block's weights into its buffer, unless they are there already. Return the copies."""
        holder, copies = self._staged.get(index % 2, (None, []))
        if holder != index:
            copies, start = [], 0
            if self._stream is not None:  # the buffer's last user must have finished
                self._stream.wait_stream(torch.cuda.current_stream(self._device))
            with nullcontext() if self._stream is None else torch.cuda.stream(self._stream), torch.no_grad():
                for tensor in _tensors(self._blocks[index]):
                    place = self._buffers[index % 2][start : start + tensor.nbytes].view(tensor.dtype)
                    copies.append(place.view(tensor.shape).copy_(tensor, non_blocking=True))
                    start += _room(tensor)
            self._staged[index % 2] = index, copies
        return copies


def _tensors(module: nn.Module) -> list[Any]:
    """Return a module's parameters and buffers."""
    return [*module.parameters(), *module.buffers()]


def _room(tensor: Tensor) -> int:
    """Return the bytes that a tensor takes in a buffer: its own, rounded up to the alignment."""
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
