"""The functions that a trace runs without following their Python. What they read is in no guard."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_OF_OTHERS = {
    "comfy.model_management": "throw_exception_if_processing_interrupted cast_to get_free_memory",
    "comfy.ops": "cast_bias_weight uncast_bias_weight",
    "comfy_kitchen.tensor.base": "from_float __new__ __init__ __torch_dispatch__",  # for 8-bit layers outside blocks
    "_thread": "get_ident",  # by which LTX's VAE finds its `frames.State`
    "comfy_aimdo.control": "_native_log",  # dynamic VRAM calls this from within any allocation
}
_names = {(module, name) for module, names in _OF_OTHERS.items() for name in names.split()}


def unfollowed(function: F) -> F:
    """Mark a function of ours as one that traces don't follow. A trace's key or another guard must cover its reads.

    The mark is its module and bare name, so it also covers that module's other functions and methods of that name.
    """
    _names.add((function.__module__, function.__name__))
    return function


def unfollowed_functions() -> frozenset[tuple[str, str]]:
    """Return the module and the name of each such function, ours and other libraries'."""
    return frozenset(_names)
