"""The places where our code runs in the place of ComfyUI's, comfy_kitchen's or torch's, and the originals behind each.

A substitution is made only while its originals are the ones that we know. They are watched at every call of a block.
"""

import functools
import inspect
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ...compilers.blocks.watch import Watch
from ...compilers.support.digests import digest
from .unfollowed import unfollowed


class Original(NamedTuple):
    """A function that must be the one in its module's file, and so not a pack's."""

    module: str
    path: str
    #: Where we have written its work out again: the `source_digest` of each version that we have read.
    versions: str = ""


def _each(module: str, paths: str) -> list[Original]:
    """Return an `Original`, of any version, for each of a module's space-separated paths."""
    return [Original(module, path) for path in paths.split()]


_ATTENTION = "comfy.ldm.modules.attention"
_UNET = "comfy.ldm.modules.diffusionmodules.openaimodel"
_KITCHEN = "comfy_kitchen.backends.eager"
_LAYERS = {
    "linear": "Linear",
    "conv": "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d",
    "normalization": "GroupNorm LayerNorm RMSNorm",
    "batchnorm": "BatchNorm2d",
}
_HEADS = _each(_ATTENTION, "get_attn_precision _reshape_qkv_to_heads")
_ROPE = Original(f"{_KITCHEN}.rope", "apply_rope1", "6924f7f8a671")
_HALVES = Original(f"{_KITCHEN}.rope", "apply_rope_split_half1", "4cab3dcbb088 d9b808efb246")

#: ComfyUI's call for a layer's weights, which we make before the block runs and again within its trace.
CAST = "cast"
#: A layer that would run torch's `forward` is traced through ComfyUI's casting one, so that both share a trace.
CAST_PATH = "cast path"
#: See `unet.py`, `control.py` and `frames.py`.
SPATIAL_TRANSFORMER, CONTROL_STAGE, KEPT_FRAMES = "spatial transformer", "control stage", "kept frames"

#: An attention kernel that torch's function may stand for goes by its name, and so does an operator.
SUBSTITUTIONS: dict[str, list[Original]] = {
    CAST: _each("comfy.ops", "cast_bias_weight uncast_bias_weight"),
    CAST_PATH: [
        original
        for module, kinds in _LAYERS.items()
        for kind in kinds.split()
        for original in (
            Original(f"torch.nn.modules.{module}", f"{kind}.forward"),
            Original("comfy.ops", f"disable_weight_init.{kind}.forward_comfy_cast_weights"),
        )
    ],
    SPATIAL_TRANSFORMER: [Original(_ATTENTION, "SpatialTransformer.forward", "fb9e5c022164")],
    CONTROL_STAGE: _each(_UNET, "TimestepEmbedSequential.forward forward_timestep_embed"),
    KEPT_FRAMES: [
        *_each("comfy.ldm.wan.vae", "ResidualBlock.forward Resample.forward CausalConv3d.forward"),
        *_each("comfy.ldm.wan.vae2_2", "ResidualBlock.forward Resample.forward"),
        *_each("comfy.ldm.modules.diffusionmodules.model", "conv_carry_causal_3d"),
        *_each("comfy.ldm.lightricks.vae.causal_conv3d", "CausalConv3d.forward"),
    ],
    "attention_pytorch": [Original(_ATTENTION, "attention_pytorch", "354d9ed93844 0773cbaea5ca"), *_HEADS],
    "attention_basic": [Original(_ATTENTION, "attention_basic", "83dbd75305f4 3544add53316"), *_HEADS],
    "attention_split": [Original(_ATTENTION, "attention_split", "a093bd77403d a6408448f8fd"), *_HEADS],
    "attention_sub_quad": [
        Original(_ATTENTION, "attention_sub_quad", "4bbcb1d9be75 c91d6a867048"),
        Original("comfy.ldm.modules.sub_quadratic_attention", "efficient_dot_product_attention"),
        *_HEADS,
    ],
    "comfy_kitchen.apply_rope1.default": [_ROPE],
    "comfy_kitchen.apply_rope.default": [_ROPE, Original(f"{_KITCHEN}.rope", "apply_rope", "4667cd4619de")],
    "comfy_kitchen.apply_rope_split_half1.default": [_HALVES],
    "comfy_kitchen.apply_rope_split_half.default": [
        _HALVES,
        Original(f"{_KITCHEN}.rope", "apply_rope_split_half", "194164692ee6"),
    ],
    "comfy_kitchen.adaln.default": [Original(f"{_KITCHEN}.adaln", "adaln", "809b742daa7e")],
    "comfy_kitchen.rms_adaln.default": [Original(f"{_KITCHEN}.adaln", "rms_adaln", "a71a66d891cc")],
    "comfy_kitchen.quantize_fp8.default": [
        Original(f"{_KITCHEN}.quantization", "quantize_per_tensor_fp8", "f36a5e262041")
    ],
    "comfy_kitchen.int8_linear.default": _each(f"{_KITCHEN}.quantization", "int8_linear"),
}

_lock = threading.Lock()
_latest: tuple[Watch, tuple[str, ...]] | None = None
_held: ContextVar[tuple[str, ...] | None] = ContextVar("quickstep_unknown_originals", default=None)


@unfollowed
def is_stock(function: object) -> bool:
    """Say whether a function is ComfyUI's or torch's own, and not a pack's.

    This goes only by the name of its globals' module. So builtins, partials and comfy_kitchen's functions are not.
    """
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(("comfy.", "torch."))


@unfollowed
def is_known(substitution: str) -> bool:
    """Say whether a substitution may be made now: it is listed, and all its originals are the ones that we know."""
    return substitution in SUBSTITUTIONS and substitution not in unknown_originals()


def unknown_originals() -> tuple[str, ...]:
    """Name the substitutions that must not be made now.

    An original in a module that is not imported counts as known. Within `looking_once`, the answer is the held one.
    """
    global _latest
    if (held := _held.get()) is not None:
        return held
    with _lock:
        if _latest is None or not _latest[0].unchanged():
            watch = Watch()
            originals = {original for each in SUBSTITUTIONS.values() for original in each}
            unknown = {original for original in originals if not _is_as_known(original, watch)}
            _latest = watch, tuple(name for name, each in SUBSTITUTIONS.items() if unknown.intersection(each))
        return _latest[1]


@contextmanager
def looking_once() -> Iterator[None]:
    """Keep the answer of `unknown_originals` fixed within this context, in which no pack's code may run."""
    token = _held.set(unknown_originals())
    try:
        yield
    finally:
        _held.reset(token)


def source_digest(code: types.CodeType) -> str:
    """Hash a function's text, which unlike its bytecode is the same in every release of Python.

    Blank lines and trailing spaces don't count. All functions whose text can't be read give "no source".
    """
    try:
        lines = inspect.getsource(code).splitlines()
    except OSError:
        return "no source"
    return digest([line.rstrip() for line in lines if line.strip()])[:12]


def _is_as_known(original: Original, watch: Watch) -> bool:
    """Say whether an original is the function in its module's file, in a version that we know.

    Also add to the watch all that the answer rests on. It is also True if the module is not imported, or if the
    function is missing and no versions are listed.
    """
    watch.entries(sys.modules, [original.module])
    if (module := sys.modules.get(original.module)) is None:
        return True  # nothing can be running it
    found: Any = module
    for name in original.path.split("."):
        watch.lookup(getattr, found, name)
        if (found := getattr(found, name, None)) is None:
            return not original.versions
    if original.module.startswith(_KITCHEN):  # its registry takes each function from the package
        package = sys.modules[_KITCHEN]
        watch.lookup(getattr, package, original.path)
        exported = getattr(package, original.path, found)
        if inspect.isfunction(exported) and exported is not found:
            return False
    while True:  # through ComfyUI's own decorators
        if type(found) is not types.FunctionType or found.__globals__ is not vars(module):
            return False
        watch.lookup(getattr, found, "__code__")
        if found.__code__ not in _code_in_file(module):
            return False
        if not hasattr(found, "__wrapped__"):
            return not original.versions or source_digest(found.__code__) in original.versions.split()
        found = found.__wrapped__


@functools.cache
def _code_in_file(module: Any) -> frozenset[types.CodeType]:
    """Return all the code objects that a module's file compiles to."""
    return frozenset(_with_inner_code(module.__spec__.loader.get_code(module.__name__)))


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a code object, and all those nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner_code(constant)
