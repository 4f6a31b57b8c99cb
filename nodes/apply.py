"""The node "Apply Stable Fast UNet"."""

from typing import Any

BACKEND_CHOICES = ["auto", "aoti"]


class ApplyStableFastUnet:
    DESCRIPTION = "Compiles the model's repeated blocks on first use, for the same picture in less time."
    CATEGORY = "loaders"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The same model, running compiled.",)
    FUNCTION = "apply"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        graphs = "Replay each step as a CUDA graph. Has no effect without an NVIDIA card."
        backend = "The compiler. auto takes the first that works on this machine."
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "LoRAs and patches may come before or after this node."}),
                "enable_cuda_graph": ("BOOLEAN", {"default": True, "tooltip": graphs}),
            },
            "optional": {"backend": (BACKEND_CHOICES, {"default": "auto", "tooltip": backend})},
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    def apply(
        self, model: Any, enable_cuda_graph: bool, backend: str = "auto", unique_id: str | None = None
    ) -> tuple[Any]:
        from .wrapper import Wrapper

        clone = model.clone()
        Wrapper(backend, enable_cuda_graph, unique_id).attach(clone)
        return (clone,)
