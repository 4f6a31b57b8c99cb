"""`transformer_options`: which entries can affect a block, and what a trace sees of them."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import nn

from ...compilers.blocks.callouts import CallOut
from ...compilers.blocks.host import STANDS_FOR_EMPTY, HostOptions
from ...compilers.blocks.values import UNKNOWN, Sealed, describe_data
from . import attention
from .kernels.chooser import Chooser
from .kernels.offer import is_capturable

# These change from call to call and matter only to patches. A trace gets them sealed, so a block that
# does use one is noticed and split.
_BOOKKEEPING = frozenset(
    "sigmas sample_sigmas uuids cond_or_uncond block block_index block_type total_blocks transformer_index "
    "original_shape activations_shape img_slice grid_sizes wrappers callbacks".split()
)
_PATCHES = ("patches", "patches_replace")
_MADE_UP = ("block", "block_index", "patches_replace", attention.OVERRIDE)
_ATTENTION = "comfy.ldm.modules.attention"
# UNet blocks look their own position up in `patches_replace`. Traces all get this one.
_POSITION = ("block", 0)


class ComfyOptions(HostOptions):
    """ComfyUI's `transformer_options` during one run, with the patches and attention kernels in them."""

    name = "transformer_options"
    own_modules = ("torch.", "comfy.", "comfy_kitchen", f"{__package__}.")
    #: Set for a run whose attention kernels we choose.
    chooser: Chooser | None = None

    def view(self, module: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options as this block's trace sees them: with the bookkeeping sealed, and with who attends.

        Blocks of ComfyUI's attention module get nearly all but their patches sealed, and all get one made-up position.
        `options` is not changed.
        """
        view = {name: _sealed(name) if name in _BOOKKEEPING else value for name, value in options.items()}
        if type(module).__module__ == _ATTENTION:  # it copies all the options, for its patches
            view = {name: value if name in _PATCHES or value is None else _sealed(name) for name, value in view.items()}
            view |= {"block": _POSITION, "block_index": 0}  # the position can't be sealed, since it is hashed
            if replaced := options.get("patches_replace"):
                view["patches_replace"] = {name: _mine(module, options, name, each) for name, each in replaced.items()}
        if not options:
            view[STANDS_FOR_EMPTY] = True
        view[attention.ATTENDER] = self._attender(options)
        view[attention.OVERRIDE] = _sealed("wrappers")
        return view

    def traced(self, view: dict[str, Any], call_out: CallOut) -> dict[str, Any]:
        """Return the view with `attention.traced` as its attention override."""
        return view | {attention.OVERRIDE: functools.partial(attention.traced, call_out)}

    def may_read(self, key: Any, module: str) -> bool:
        """Say whether code in this Python module may read an entry of the view.

        We know what ComfyUI does with the entries that the view makes up, but not what a pack would.
        """
        return key not in _MADE_UP or module.startswith("comfy.") or module == attention.__name__

    def replayable(self, options: dict[str, Any]) -> dict[str, Any] | None:
        """Return the options for a CUDA graph of the whole step, or None if they hold a wrapper or more than data.

        In the copy, the bookkeeping is sealed, "wrappers" is empty, and "prefetch_dynamic_vbars" is left out.
        """
        # A replayed step has all its weights in place, and so nothing to prefetch.
        unread = _BOOKKEEPING | {"prefetch_dynamic_vbars"}
        plain = {name: value for name, value in options.items() if name not in unread}
        try:
            if has_wrappers(options) or UNKNOWN in describe_data(plain):
                return None
        except RecursionError:  # they hold themselves
            return None
        return {name: _sealed(name) for name in sorted(_BOOKKEEPING & options.keys())} | plain | {"wrappers": {}}

    def may_capture(self, kernel: str) -> bool:
        """Say whether a CUDA graph may hold a kernel. The chooser answers for its own in `chosen_kernels`."""
        return kernel == attention.CHOOSER or is_capturable(kernel)

    @contextlib.contextmanager
    def choosing(self, options: dict[str, Any]) -> Iterator[bool]:
        """Make the chooser the attention override in this context, unless there is one. Yield whether it chooses.

        Only blocks get the chooser. So the options of the whole step stay plain data, as its graph needs. The override
        is written into `options`, and taken out afterwards. The chooser is also told the noise level.
        """
        if self.chooser is None or attention.OVERRIDE in options:
            if self.chooser is not None and not self._may_choose(options):
                self.chooser.note("another node sets this model's attention")
            yield self._may_choose(options)
            return
        self.chooser.follow(options.get("sigmas"))
        options[attention.OVERRIDE] = self.chooser
        try:
            yield True
        finally:
            if options.get(attention.OVERRIDE) is self.chooser:
                del options[attention.OVERRIDE]

    def chosen_kernels(self, options: dict[str, Any]) -> Hashable:
        """Return a key for the chosen kernels, or None without a chooser. Raise NoGraph if no graph may hold them."""
        if self.chooser is None:
            return None
        self.chooser.follow(options.get("sigmas"))
        return self.chooser.for_graph()

    def _may_choose(self, options: dict[str, Any]) -> bool:
        """Say whether this run has a chooser, and no other node overrides attention."""
        return self.chooser is not None and options.get(attention.OVERRIDE, self.chooser) is self.chooser

    @contextlib.contextmanager
    def answering_first_attention(self, options: dict[str, Any], answer: Any) -> Iterator[None]:
        """Have the first attention call in this context return `answer`, and run no kernel or override.

        This swaps the override in `options`, so only calls that are given that dict count.
        """

        def answer_once(*args: Any, **kwargs: Any) -> Any:
            restore()
            return answer

        def restore() -> None:
            if options.get(attention.OVERRIDE) is answer_once:
                del options[attention.OVERRIDE]
                options.update(before)

        before = {name: value for name, value in options.items() if name == attention.OVERRIDE}
        options[attention.OVERRIDE] = answer_once
        try:
            yield
        finally:
            restore()

    def for_trial(self, options: dict[str, Any], has_patches: bool) -> dict[str, Any]:
        """Copy the options for a run that the user didn't ask for. With `has_patches`, no attention patch runs.

        The chooser stays out too, since it counts its calls. The copy is shallow.
        """
        copy = {name: value for name, value in options.items() if value is None or value is not self.chooser}
        return copy | {attention.OVERRIDE: attention.without_patch} if has_patches else copy

    def _attender(self, options: dict[str, Any]) -> str:
        """Return who attends with these options: CHOOSER, DEFAULT, PATCH, or the name of one of ComfyUI's kernels."""
        if self._may_choose(options):
            return attention.CHOOSER
        if attention.OVERRIDE in options:
            return attention.selected_by(options[attention.OVERRIDE])
        return attention.DEFAULT


def has_wrappers(options: dict[str, Any]) -> bool:
    """Say whether a pack has wrapped the network's own `forward`."""
    return any(options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {}).values())


@functools.lru_cache(maxsize=1024)
def _sealed(name: str) -> Any:
    """Return the stand-in for an option that a trace may only pass on."""
    return Sealed(f'the option "{name}"')


def _mine(module: nn.Module, options: dict[str, Any], name: str, table: dict[Any, Any]) -> dict[Any, Any]:
    """Reduce one dict of `patches_replace` to the entry that applies to this block, under `_POSITION`.

    So blocks without one share their trace. Dicts for anything but attention stay whole.

    It is empty if none applies. If several do, as for a stack of transformer blocks, only the first is kept.
    """
    if name not in ("attn1", "attn2"):
        return table
    position = options.get("block")
    if position is None:
        return {_POSITION: table[None]} if None in table else {}
    inner = getattr(module, "transformer_blocks", None)
    indices = [options.get("block_index", 0)] if inner is None else range(len(inner))
    keys = [position, *[(*position[:2], index) for index in indices]]
    return next(({_POSITION: table[key]} for key in keys if key in table), {})
