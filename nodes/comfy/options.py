"""`transformer_options`: which entries can affect a block, and what a trace sees of them."""

import functools
from collections.abc import Container
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import nn

from ...compilers.blocks.callouts import CallOut
from ...compilers.blocks.host import HostOptions
from ...compilers.blocks.values import UNKNOWN, Sealed, describe_data
from . import attention

# These change from call to call and matter only to patches. A trace gets them sealed, so a block that
# does use one is noticed and split.
_BOOKKEEPING = frozenset(
    "sigmas sample_sigmas uuids cond_or_uncond block block_index block_type total_blocks transformer_index "
    "original_shape activations_shape img_slice grid_sizes wrappers callbacks".split()
)
_SEALED: dict[str, Any] = {name: Sealed(f'the option "{name}"') for name in sorted(_BOOKKEEPING)}
_SPECIAL = _BOOKKEEPING | {"patches", "patches_replace"}
# UNet blocks look their own position up in `patches_replace`. Traces all get this one.
_POSITION = ("block", 0)
_NO_INDEX = -1  # no real index, so that a block which sets the index is seen to do so


class ComfyOptions(HostOptions):
    name = "transformer_options"

    def visible(self, module: nn.Module, options: dict[str, Any], names: Container[str]) -> dict[str, Any]:
        result = {name: value for name, value in options.items() if name not in _SPECIAL and name in names}
        if patches := {name: value for name, value in options.get("patches", {}).items() if name in names}:
            result["patches"] = patches
        tables = {name: table for name, table in options.get("patches_replace", {}).items() if name in names}
        tables = {name: _mine(module, options, name, table) for name, table in tables.items()}
        if replacements := {name: table for name, table in tables.items() if table}:
            result["patches_replace"] = replacements
        return result

    def traced(self, module: nn.Module, visible: dict[str, Any], call_out: CallOut) -> dict[str, Any]:
        is_unet = type(module).__module__ == "comfy.ldm.modules.attention"
        options = dict(_SEALED)
        # The position can't be sealed, since it is hashed for that look-up. It is kept from other blocks.
        if is_unet:
            options |= {"block": _POSITION, "block_index": _NO_INDEX}
        options |= visible
        is_overridden = attention.OVERRIDE in visible
        options[attention.OVERRIDE] = functools.partial(attention.traced, call_out, is_overridden)
        return options

    def replayable(self, options: dict[str, Any]) -> dict[str, Any] | None:
        # A replayed step has all its weights in place, and so nothing to prefetch.
        unread = _BOOKKEEPING | {"prefetch_dynamic_vbars"}
        plain = {name: value for name, value in options.items() if name not in unread}
        has_wrappers = any(options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {}).values())
        try:
            if has_wrappers or UNKNOWN in describe_data(plain):
                return None
        except RecursionError:  # they hold themselves
            return None
        return {name: _SEALED[name] for name in sorted(_BOOKKEEPING & options.keys())} | plain | {"wrappers": {}}

    def may_capture(self, kernel: str) -> bool:
        """Some releases of SageAttention launch on the default stream."""
        return kernel.endswith((":attention_pytorch", ":attention_xformers", ":attention_flash"))

    def overrides_are_pure(self, options: dict[str, Any]) -> bool:
        """ComfyUI's own override only picks a kernel."""
        return getattr(options.get(attention.OVERRIDE), "__module__", None) == "comfy.model_patcher"


def _mine(module: nn.Module, options: dict[str, Any], name: str, table: dict[Any, Any]) -> dict[Any, Any]:
    """Keep the replacement that applies to this block, so that blocks without one share their trace."""
    if name not in ("attn1", "attn2"):
        return table
    position = options.get("block")
    if position is None:
        return {_POSITION: table[None]} if None in table else {}
    inner = getattr(module, "transformer_blocks", None)
    indices = [options.get("block_index", 0)] if inner is None else range(len(inner))
    keys = [position, *[(*position[:2], index) for index in indices]]
    return next(({_POSITION: table[key]} for key in keys if key in table), {})
