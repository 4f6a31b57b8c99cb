"""The node "Apply Stable Fast UNet"."""

from typing import Any

from comfy.cli_args import args

from ..compilers.status import STATUS
from . import neighbours

BACKEND_CHOICES = ["auto", "aoti", "inductor", "torchscript"]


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
        background = (
            "Don't wait for builds. Until they finish, the same seed may give a very slightly different picture."
        )
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "LoRAs and patches may come before or after this node."}),
                "enable_cuda_graph": ("BOOLEAN", {"default": True, "tooltip": graphs}),
            },
            "optional": {
                "backend": (BACKEND_CHOICES, {"default": "auto", "tooltip": backend}),
                "build_in_background": ("BOOLEAN", {"default": False, "tooltip": background}),
            },
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    def apply(
        self,
        model: Any,
        enable_cuda_graph: bool,
        backend: str = "auto",
        unique_id: str | None = None,
        build_in_background: bool = False,
    ) -> tuple[Any]:
        from .wrapper import Wrapper

        if enable_cuda_graph and getattr(args, "disable_cuda_graphs", False):
            STATUS.note("CUDA graphs are off, because ComfyUI was started with --disable-cuda-graphs.")
            enable_cuda_graph = False
        clone = model.clone()
        if (present := Wrapper.of(clone)).settings.backend is not None:
            neighbours.note_repeated_node()
        present.changed(
            unique_id, backend=backend, cuda_graph=enable_cuda_graph, background=build_in_background
        ).attach(clone)
        return (clone,)
