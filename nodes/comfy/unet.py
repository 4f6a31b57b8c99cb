"""A UNet on a GPU, whose activations stay channels-last from block to block."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules import openaimodel
from torch import Tensor, nn

from ...compilers.devices import device_for
from ...compilers.passes.device_pass import ChannelsLastPass
from .host import ComfyBlocks, is_patched
from .options import has_wrappers
from .substitutions import SPATIAL_TRANSFORMER, is_known, is_stock

_HOMES = (openaimodel.__name__, attention.__name__, "comfy.ops")


class UnetBlocks(ComfyBlocks):
    """A UNet's blocks, with the code between them rewritten to keep activations channels-last."""

    def __init__(self, patcher: Any) -> None:
        between = (openaimodel.UNetModel._forward, openaimodel.forward_timestep_embed, openaimodel.apply_control)
        self._is_patched = is_patched(patcher.model.diffusion_model) or not all(map(is_stock, between))
        self._is_patched |= "model_function_wrapper" in patcher.model_options
        #: The options of the call at hand.
        self.options: dict[str, Any] = {}

    @staticmethod
    def suits(patcher: Any, device: torch.device) -> bool:
        """Say whether the model is ComfyUI's own 2D UNet, on a device whose convolutions are compiled channels-last."""
        model = patcher and patcher.model.diffusion_model
        is_unet = type(model) is openaimodel.UNetModel and isinstance(model.input_blocks[0][0], nn.Conv2d)
        return is_unet and device_for(device).device_pass is ChannelsLastPass

    def find(self, model: nn.Module) -> dict[str, nn.Module]:
        """Return the usual blocks by path, and the input norm of each deep transformer too.

        torch's own norm would turn each input of a deep transformer channels-first.
        """
        norms = {stack.norm for stack in self._deep_transformers(model)}
        return super().find(model) | {path: module for path, module in model.named_modules() if module in norms}

    def rewritten(self, model: nn.Module) -> Mapping[nn.Module, Callable[..., Any]]:
        """Return our `forward` for the first convolution, each deep transformer and the last layers."""
        first, last = map(model.get_submodule, ("input_blocks.0.0", "out"))
        stacks = dict.fromkeys(self._deep_transformers(model), _transformer)
        return {first: self._first_convolution, **stacks, last: _last_layers}

    def keeps_layout(self, module: nn.Module) -> bool:
        """Say whether the block is of one of ComfyUI's own classes for UNets, attention or layers."""
        return type(module).__module__ in _HOMES

    def is_seen_by_patch(self, module: nn.Module) -> bool:
        """Say whether a patch, a wrapper or unknown code may get a block's results in the call at hand.

        The answer is the same for all blocks. Attention patches don't count.
        """
        has_patches = any(not name.startswith("attn") for name in self.options.get("patches", ()))
        return self._is_patched or has_patches or has_wrappers(self.options) or not is_known(SPATIAL_TRANSFORMER)

    def _deep_transformers(self, model: nn.Module) -> list[Any]:
        """Return the `SpatialTransformer`s with linear projections that are not blocks themselves.

        There are none if we don't know ComfyUI's `forward` for them.
        """
        kind = attention.SpatialTransformer
        blocks = set(super().find(model).values())
        if not is_known(SPATIAL_TRANSFORMER):
            return []
        stacks = [each for each in model.modules() if type(each) is kind and each not in blocks]
        return [stack for stack in stacks if stack.use_linear]

    def _first_convolution(self, layer: nn.Module, x: Tensor) -> Any:
        """Run the first convolution, and make its result channels-last unless a patch may get it.

        Its result is also the last skip connection, and two layouts would join into channels-first.
        """
        result = type(layer).forward(layer, x)
        return result if self.is_seen_by_patch(layer) else result.contiguous(memory_format=torch.channels_last)


def _last_layers(layers: nn.Module, x: Tensor) -> Any:
    """Run the UNet's last layers, and return a contiguous result, as ComfyUI's would be."""
    return type(layers).forward(layers, x).contiguous()


def _transformer(stack: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run a deep transformer through `_around_blocks`, or through its own `forward` if that has changed."""
    return (_around_blocks if is_known(SPATIAL_TRANSFORMER) else type(stack).forward)(stack, *args, **kwargs)


def _around_blocks(self: Any, x: Tensor, context: Any = None, transformer_options: Any = None) -> Tensor:
    """Compute what `SpatialTransformer.forward` does, without turning activations channels-first.

    Tokens are channels-last pixels. So with such an input this copies nothing, and its result is one too. Like the
    original, it writes "activations_shape" and "block_index" into the options. The projections must be linear.
    """
    options = {} if transformer_options is None else transformer_options
    options["activations_shape"] = list(x.shape)
    tokens = self.proj_in(self.norm(x).movedim(1, 3).flatten(1, 2).contiguous())
    for index, block in enumerate(self.transformer_blocks):
        options["block_index"] = index
        prompt = context[index] if isinstance(context, list) else context
        tokens = block(tokens, context=prompt, transformer_options=options)
    return x + self.proj_out(tokens).unflatten(1, x.shape[2:]).movedim(3, 1)  # type: ignore[no-any-return]
