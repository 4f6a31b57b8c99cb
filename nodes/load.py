"""The node "Load AOTI Blocks"."""

from typing import Any

from .boundary.names import Feature
from .boundary.net import entry_point
from .passing import passes_on_failure, refuse_unless


class LoadAOTIBlocks:
    """The node that runs a diffusion model on the packages of a trusted repository or folder."""

    DESCRIPTION = "Quickstep, for Linux servers: loads a model's compiled code from a trusted repository or folder."
    CATEGORY = "loaders"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The same model, running on the loaded blocks.",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        """Declare the node's inputs to ComfyUI."""

        def text(tooltip: str) -> Any:
            return ("STRING", {"default": "", "tooltip": tooltip})

        return {
            "required": {
                "model": ("MODEL", {"tooltip": "LoRAs and patches may come before or after this node."}),
                "repo_id": text("owner/name, a link to the Hub, or a folder. It must be trusted on this machine."),
            },
            "optional": {
                "variant": text("A named set of packages, such as fp8. A variant may change the picture."),
                "revision": text("A branch, tag or commit. Empty means main."),
            },
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    @classmethod
    @entry_point("The job")
    def IS_CHANGED(cls, repo_id: str | None = None, **inputs: Any) -> bool | str:
        """Return a value that changes with the repository's trust, so that ComfyUI then runs the node again.

        When trust is withdrawn, the error belongs to this node, and not to the sampler. Saved images keep this value.
        It is whether the repository is trusted, or a short hash of all that is trusted if `repo_id` is a link.
        """
        from ..compilers.hub import trust
        from ..compilers.hub.address import parse_address
        from ..compilers.support.digests import digest

        if repo_id is None:  # a link has no value yet
            return digest([address.identity for address in trust.trusted()])[:4]
        return trust.is_trusted(parse_address(repo_id))

    @passes_on_failure("model", Feature.MODELS)
    def load(
        self, model: Any, repo_id: str, variant: str = "", revision: str = "", unique_id: str | None = None
    ) -> tuple[Any]:
        """Return a clone of the model that takes packages from the repository.

        Raise UserError if the repository is misnamed or not trusted.
        """
        from ..compilers.hub import trust
        from ..compilers.hub.address import parse_address
        from ..compilers.hub.repository import Repository
        from .comfy.wrapper import ApplyModelWrapper, has_diffusion_model

        address = parse_address(repo_id, revision)
        try:
            repository = Repository(address, variant)
        except trust.UntrustedError as error:
            error.args = (f"To use {address.name}, trust it in the Quickstep panel in the sidebar.\n{error}",)
            raise
        refuse_unless(has_diffusion_model(model), "model")
        clone = model.clone()
        present = ApplyModelWrapper.of(clone)
        present.changed(unique_id, repositories=(*present.settings.repositories, repository)).attach(clone)
        return (clone,)
