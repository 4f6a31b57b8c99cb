"""One small job with a model, a LoRA, a ControlNet and a VAE, for tests of what Quickstep must not break."""

from pathlib import Path
from typing import Any

import torch

from . import seeded
from .server import Server, saving
from .workflows import Node, afresh, load_unet, quickstep, sample, seeded_prompt

MODEL = "sd15-tiny"
OFF = {"quickstep": {"everywhere": False}}
ON = {"quickstep": {"everywhere": True, "build_in_background": False}}
GUEST = Path(__file__).with_name("guest")


def environment(folder: Path) -> dict[str, str]:
    """Return the variables of a server that has no compiler, and trusts one empty folder."""
    (folder / "blocks").mkdir(parents=True, exist_ok=True)
    places = {"CXX": "missing", "QUICKSTEP_CONFIG": "config", "QUICKSTEP_TRUST": "blocks"}
    return {name: str(folder / place) for name, place in places.items()}


def controlnet() -> Node:
    return Node("ControlNetLoader", control_net_name=seeded.controlnet_file(MODEL).name)


def vae() -> Node:
    return Node("VAELoader", vae_name=seeded.wan_vae_file(16).name)


def picture(model: Node, control: Node, autoencoder: Node) -> Node:
    """Sample one step. The latent's channels are then spread over those that the VAE takes."""
    image = Node("EmptyImage", width=64, height=64, batch_size=1, color=0x80C040)
    positive = Node("ControlNetApply", conditioning=seeded_prompt(1, 9), control_net=control, image=image, strength=1.0)
    latent = sample(model, (64, 64), steps=1, cfg=1.0, prompts=(positive, seeded_prompt(2, 9)))
    return Node("VAEDecode", samples=afresh("AsVideoLatent", samples=latent), vae=autoencoder)


def run(server: Server, extra_data: Any, has_nodes: bool = False) -> torch.Tensor:
    model, control, autoencoder = load_unet(seeded.unet_file(MODEL)), controlnet(), vae()
    model = Node("LoraLoaderModelOnly", model=model, lora_name=seeded.lora_file(MODEL).name, strength_model=1.0)
    if has_nodes:
        model = Node("LoadAOTIBlocks", model=quickstep(model, "torchscript"), repo_id=str(server.folder / "blocks"))
        control = Node("ApplyStableFastControlNet", control_net=control, enable_cuda_graph=True, backend="torchscript")
        autoencoder = Node("ApplyStableFastVAE", vae=autoencoder, backend="torchscript")
    output = saving(Node("ImagesAsLatent", images=picture(model, control, autoencoder)))
    return server.latent_of(server.queue(output, extra_data=extra_data), seconds=180)


def free(server: Server, forgets: bool = True) -> None:
    """Unload all models, and see that jobs still run. If it `forgets`, ComfyUI also reads their files anew."""
    server.post("/free", {"unload_models": True, "free_memory": forgets})
    for _ in range(2):  # the server unloads between two prompts
        entry = server.finish(server.queue(Node("Discard", samples=afresh("BlankLatent", shape="[1]"))), 60)
        assert entry["status"]["status_str"] == "success"
