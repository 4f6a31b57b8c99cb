"""The nodes that compile a diffusion model, a ControlNet and a VAE."""

from typing import Any

from ..compilers.settings import Settings
from ..compilers.support.choices import AS_CHOSEN, BACKEND_NAMES
from ..compilers.support.errors import UserError
from ..switch import ATTENTION, parse_attention
from .boundary.names import Feature
from .boundary.net import entry_point
from .passing import passes_on_failure, refuse_unless

_GRAPH_TIP = "Record a step once and replay it, which helps most with small models. It needs an NVIDIA or AMD card."
_GRAPH = ("BOOLEAN", {"default": True, "tooltip": _GRAPH_TIP})
_BACKGROUND = "Don't wait for compiling. Until it is done, the same seed may give a very slightly different picture."
_ATTENTION_TIP = (
    "Default keeps what you or ComfyUI chose. Fastest exact times this card's exact kernels, and takes the best. "
    "Fastest also tries approximate ones, such as SageAttention, which change the picture a little."
)


def _inputs(**required: Any) -> dict[str, Any]:
    """Return a node's `INPUT_TYPES`: these required inputs, and the optional and hidden ones that all three share."""
    backend = {"default": "auto", "tooltip": "Which compiler to use. auto takes the best that works on this computer."}
    return {
        "required": required,
        "optional": {
            "backend": (list(BACKEND_NAMES), backend),
            "build_in_background": ("BOOLEAN", {"default": False, "tooltip": _BACKGROUND}),
        },
        "hidden": {"unique_id": "UNIQUE_ID"},
    }


class ApplyStableFastUnet:
    """The node that compiles a diffusion model."""

    DESCRIPTION = "Quickstep: the same picture, sooner. It compiles the model for your card once, on first use."
    CATEGORY = "loaders"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The same model, running compiled.",)
    FUNCTION = "apply"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        """Declare the node's inputs to ComfyUI."""
        model = ("MODEL", {"tooltip": "LoRAs and patches may come before or after this node."})
        inputs = _inputs(model=model, enable_cuda_graph=_GRAPH)
        inputs["optional"]["attention"] = (list(ATTENTION), {"default": AS_CHOSEN, "tooltip": _ATTENTION_TIP})
        return inputs

    @classmethod
    @entry_point("The job", lambda *args, **kwargs: True)
    def VALIDATE_INPUTS(cls, attention: Any = None) -> bool | str:
        """Return True if `attention` is valid in any spelling, or else the message for ComfyUI to show.

        None, which a link gives, is valid too.
        """
        try:
            return attention is None or bool(parse_attention(attention))  # a link has no value yet
        except UserError as error:
            return str(error)

    @passes_on_failure("model", Feature.MODELS)
    def apply(
        self,
        model: Any,
        enable_cuda_graph: bool,
        backend: str = "auto",
        unique_id: str | None = None,
        build_in_background: bool = False,
        attention: str = AS_CHOSEN,
    ) -> tuple[Any]:
        """Return a clone of the model that runs compiled. Nothing is built until it is used."""
        from .comfy import neighbours
        from .comfy.run import wants_graphs
        from .comfy.wrapper import ApplyModelWrapper, has_diffusion_model

        refuse_unless(has_diffusion_model(model), "model")
        clone = model.clone()
        present = ApplyModelWrapper.of(clone)
        if present.settings.backend is not None:
            neighbours.note_repeated_node()
        chosen = {"backend": backend, "background": build_in_background, "attention": parse_attention(attention)}
        present.changed(unique_id, cuda_graph=wants_graphs(enable_cuda_graph), **chosen).attach(clone)
        return (clone,)


class ApplyStableFastControlNet:
    """The node that compiles a ControlNet."""

    DESCRIPTION = "Quickstep: speeds up a ControlNet by compiling it once, on first use."
    CATEGORY = "loaders"
    RETURN_TYPES = ("CONTROL_NET",)
    OUTPUT_TOOLTIPS = ("The same ControlNet, running compiled.",)
    FUNCTION = "apply"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        """Declare the node's inputs to ComfyUI."""
        control_net = ("CONTROL_NET", {"tooltip": "From the loader. Pass the output on to Apply ControlNet."})
        return _inputs(control_net=control_net, enable_cuda_graph=_GRAPH)

    @passes_on_failure("ControlNet", Feature.CONTROLNETS)
    def apply(
        self,
        control_net: Any,
        enable_cuda_graph: bool,
        backend: str = "auto",
        build_in_background: bool = False,
        unique_id: str | None = None,
    ) -> tuple[Any]:
        """Return the ControlNet in a form that runs compiled."""
        from .comfy.control import compiled_control
        from .comfy.run import wants_graphs

        settings = Settings(backend, wants_graphs(enable_cuda_graph), build_in_background)
        node_ids = [unique_id] if unique_id else []
        return (compiled_control(control_net, settings, node_ids),)


class ApplyStableFastVAE:
    """The node that compiles a VAE."""

    DESCRIPTION = "Quickstep: speeds up decoding and encoding, whole or tiled, by compiling the VAE once."
    CATEGORY = "loaders"
    RETURN_TYPES = ("VAE",)
    OUTPUT_TOOLTIPS = ("The same VAE, running compiled.",)
    FUNCTION = "apply"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        """Declare the node's inputs to ComfyUI."""
        return _inputs(vae=("VAE", {"tooltip": "From the loader. Pass the output on to VAE Decode or VAE Encode."}))

    @passes_on_failure("VAE", Feature.VAES)
    def apply(
        self, vae: Any, backend: str = "auto", build_in_background: bool = False, unique_id: str | None = None
    ) -> tuple[Any]:
        """Return the VAE in a form that runs compiled, without CUDA graphs."""
        from .comfy.vae import compiled_vae, is_comfy_vae

        refuse_unless(is_comfy_vae(vae), "VAE")
        settings = Settings(backend, cuda_graph=False, background=build_in_background)
        node_ids = [unique_id] if unique_id else []
        return (compiled_vae(vae, settings, node_ids),)
