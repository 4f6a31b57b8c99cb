"""ComfyUI's blocks, and how its user hears from a run and cancels it."""

from collections.abc import Sequence

import comfy.model_management
from torch import nn

from ...compilers.blocks.host import HostBlocks, HostUser
from ...compilers.passes.host import HostPasses
from ..boundary.names import is_cancel
from ..jobs import network_for
from ..unused import note_use
from .adapters import adapter_for
from .kitchen import decompositions
from .kitchen.folding import with_activations_folded
from .substitutions import is_stock

PASSES = HostPasses(with_activations_folded, decompositions.__file__)


def is_patched(network: nn.Module) -> bool:
    """Say whether another pack's code runs in a network, through a hook or in the place of a `forward`.

    Any forward hook, or `forward` set on an instance, counts, even if it is ComfyUI's own.
    """
    modules = list(network.modules())
    has_hooks = any("forward" in vars(each) or each._forward_hooks or each._forward_pre_hooks for each in modules)
    return has_hooks or not all(map(is_stock, {type(each).forward for each in modules}))


class ComfyBlocks(HostBlocks):
    """The blocks of a network in ComfyUI, with adapters for packages that were made from diffusers' blocks."""

    adapter = staticmethod(adapter_for)
    max_builds = 4  # a pack may change a strength at every step


class ComfyUser(HostUser):
    """ComfyUI's user, who follows one network on the page and may cancel the job."""

    def __init__(self, network: nn.Module, node_ids: Sequence[str] = (), subject: str = "Model") -> None:
        self.network = network_for(subject, node_ids, type(network).__name__)
        note_use(node_ids)

    def poll(self) -> None:
        """Raise ComfyUI's interruption if the user has cancelled."""
        comfy.model_management.throw_exception_if_processing_interrupted()

    def progress(self, text: str) -> None:
        """Tell the page that there is news of this network. The text itself is not sent."""
        self.network.announce()

    def must_propagate(self, error: Exception) -> bool:
        """Say whether an error is Cancel, which alone is passed on.

        A shortage of memory would fail the job, though the eager block may still fit.
        """
        return is_cancel(error)
