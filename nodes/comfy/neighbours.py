"""Other compile nodes beside ours. Each case gets a message that says what happens."""

import sys
from pathlib import Path
from typing import Any

from ...compilers.runtime.status import STATUS
from ...compilers.support.reasons import Code, Reason
from ..boundary.names import node_classes

_SHARED_ID = "ApplyStableFastUnet"


def core_compile_reason(patcher: Any) -> Reason | None:
    """Return the reason to give way to ComfyUI's compile node, or None if that is not applied to the model.

    It would try to trace through our routers.
    """
    if "torch_compile_kwargs" not in getattr(patcher, "model_options", {}):
        return None
    return Reason(Code.OTHER_COMPILER, "TorchCompileModel is applied to this model too, and runs instead")


def is_compiled(network: Any) -> bool:
    """Say whether another pack has put torch.compile around a network, or around one of its parts or methods."""
    held = [value for module in network.modules() for value in (module, *vars(module).values()) if callable(value)]
    return any("_torchdynamo_orig_callable" in getattr(value, "__dict__", ()) for value in held)


def note_repeated_node() -> None:
    """Tell the user that our node is applied twice to one model."""
    STATUS.note('"Apply Stable Fast UNet" is applied twice to one model. The later node\'s settings count.')


def note_shared_id(ours: type, is_loading: bool) -> None:
    """Tell the user if another pack has a node with our node's id. `is_loading` means that ours is yet to register.

    ComfyUI_stable_fast registers the same id, and whichever pack loads last gets it.
    """
    holder = node_classes().get(_SHARED_ID, ours)
    if holder is not ours:
        pack = getattr(holder, "RELATIVE_PYTHON_MODULE", holder.__module__).removeprefix("custom_nodes.")
        outcome = "Workflows get Quickstep's" if is_loading else "Workflows get that one, so Quickstep does nothing"
        STATUS.note_for_good(f"{pack} also has a node {_SHARED_ID}. {outcome}. Remove or disable {pack}.")


def yields_to_another_copy() -> bool:
    """Say whether another copy of Quickstep is loaded already, and if so tell the user.

    Two copies would register the same nodes, routes and operators, so only the first to load does.
    """
    if (holder := node_classes().get("ApplyStableFastVAE")) is None:
        return False
    module = sys.modules[holder.__module__]
    first = Path(str(module.__file__)).parents[1]
    ours = Path(__file__).parents[2]
    text = f"Quickstep is installed twice. {first} is in use. Remove it or {ours}."
    # The panel shows the first copy's messages.
    first_status = sys.modules.get(holder.__module__.replace(".nodes.apply", ".compilers.runtime.status"))
    getattr(first_status, "STATUS", STATUS).note_for_good(text)
    return True
