"""The ways of running a workflow that Compare can try on this ComfyUI."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...switch import FASTEST
from ..boundary.names import node_classes
from .effects import is_core
from .links import NewNode

_EXACT_ATTENTION = re.compile(r"pytorch|flash|xformers|cudnn|default", re.IGNORECASE)
#: EasyCache's `reuse_threshold`. Its own default is 0.2.
_CACHE_THRESHOLDS = {"mild": 0.1, "strong": 0.4}
_DYNAMIC_COMBO = "COMFY_DYNAMICCOMBO_V3"


@dataclass(frozen=True)
class Contender:
    """One way of running the workflow."""

    name: str
    uses_quickstep: bool = True
    #: The nodes that it adds before each sampler.
    nodes: Sequence[NewNode] = ()
    #: The inputs that it sets on "Apply Stable Fast UNet", or in the switch.
    our_inputs: Mapping[str, Any] = field(default_factory=dict)
    #: Of the contenders in one group, only one can be used at a time.
    group: str | None = None


PLAIN, QUICKSTEP = Contender("Plain ComfyUI", uses_quickstep=False), Contender("Quickstep")


def faster_settings() -> list[Contender]:
    """List the settings that trade some of the picture for speed. Each runs with Quickstep."""
    return [*_attention_kernels(), *_sparse_attention(), *_step_caches()]


def torch_compile() -> list[Contender]:
    """List TorchCompileModel as a contender, if this ComfyUI has it."""
    node = NewNode("TorchCompileModel", {"backend": "inductor"})
    return [Contender("TorchCompileModel", uses_quickstep=False, nodes=[node])] if _has(node.class_type) else []


def best_together(seconds: Mapping[str, float], contenders: Sequence[Contender]) -> Contender | None:
    """Join the fastest of each group that has beaten Quickstep alone. None means that fewer than two have.

    `seconds` is by name, and must hold Quickstep's. Contenders without a group are ignored.
    """
    best: dict[str, Contender] = {}
    for contender in contenders:
        if contender.group and seconds[contender.name] < seconds[best.get(contender.group, QUICKSTEP).name]:
            best[contender.group] = contender
    if len(best) < 2:
        return None
    return Contender(
        " + ".join(each.name for each in best.values()),
        nodes=[node for each in best.values() for node in each.nodes],
        our_inputs={name: value for each in best.values() for name, value in each.our_inputs.items()},
    )


def _attention_kernels() -> Iterator[Contender]:
    """Yield a contender for each approximate attention kernel that a node can select.

    A kernel is taken as approximate by its name. With SageAttention installed, our own "Fastest" is one more.
    """
    if _has("ModelAttentionBackend"):
        for option in _options(node_classes()["ModelAttentionBackend"].INPUT_TYPES()["required"]["attention"]):
            if not _EXACT_ATTENTION.search(option):
                node = _with_defaults("ModelAttentionBackend", attention=option)
                yield Contender(option.capitalize(), nodes=[node], group="attention")
    # ComfyUI has no node that selects SageAttention. Our own setting takes the best of its kernels that is safe.
    registered = getattr(sys.modules.get("comfy.ldm.modules.attention"), "REGISTERED_ATTENTION_FUNCTIONS", ())
    if any("sage" in name for name in registered):
        yield Contender("Fastest attention", our_inputs={"attention": FASTEST}, group="attention")


def _sparse_attention() -> Iterator[Contender]:
    """Yield ComfyUI's sparse attention with its defaults, if this release has it."""
    if _has("BlockSparseAttention"):
        yield Contender("Sparse attention", nodes=[_with_defaults("BlockSparseAttention")], group="sparse")


def _step_caches() -> Iterator[Contender]:
    """Yield EasyCache at a mild and a strong setting, if this release has it."""
    for strength, threshold in _CACHE_THRESHOLDS.items() if _has("EasyCache") else ():
        node = _with_defaults("EasyCache", reuse_threshold=threshold)
        yield Contender(f"EasyCache, {strength}", nodes=[node], group="cache")


def _has(class_type: str) -> bool:
    """Say whether ComfyUI itself, and not a pack, has a node of this name."""
    return class_type in node_classes() and is_core(class_type)


def _with_defaults(class_type: str, **inputs: Any) -> NewNode:
    """Return a new node with these inputs, and the defaults of its other required ones."""
    return NewNode(class_type, _defaults(node_classes()[class_type].INPUT_TYPES()) | inputs)


def _defaults(declared: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values that the page gives a new node's required inputs.

    An input with neither a default nor choices is left out. Those within a dynamic combo get dotted names.
    """
    values: dict[str, Any] = {}
    for name, declaration in declared.get("required", {}).items():
        details = declaration[1] if len(declaration) > 1 else {}
        if declaration[0] == _DYNAMIC_COMBO:  # each option has inputs of its own
            first = details["options"][0]
            values |= {prefix + name: first["key"]} | _defaults(first["inputs"], f"{prefix}{name}.")
        elif "default" in details:
            values[prefix + name] = details["default"]
        elif options := _options(declaration):
            values[prefix + name] = options[0]
    return values


def _options(declaration: Sequence[Any]) -> list[str]:
    """Return the choices of a combo input, in either form of its declaration. Other inputs have none."""
    if isinstance(declaration[0], list):
        return declaration[0]
    return list(declaration[1]["options"]) if declaration[0] == "COMBO" else []
