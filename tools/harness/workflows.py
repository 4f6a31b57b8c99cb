"""Build API workflows from nested calls."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_nonces = itertools.count()


class Node:
    def __init__(self, kind: str, **inputs: Any) -> None:
        self.kind, self.inputs = kind, inputs

    def __getitem__(self, index: int) -> "Output":
        return Output(self, index)


@dataclass
class Output:
    node: Node
    index: int


def to_prompt(last: Node) -> dict[str, Any]:
    prompt: dict[str, Any] = {}
    ids: dict[Node, str] = {}

    def link(value: Any) -> Any:
        if isinstance(value, Node):
            value = value[0]
        if not isinstance(value, Output):
            return value
        if (node := value.node) not in ids:
            inputs = {name: link(item) for name, item in node.inputs.items()}
            ids[node] = str(len(ids) + 1)
            prompt[ids[node]] = {"class_type": node.kind, "inputs": inputs}
        return [ids[node], value.index]

    link(last)
    return prompt


def load_unet(file: Path) -> Node:
    return Node("UNETLoader", unet_name=file.name, weight_dtype="default")


def quickstep(model: Node, backend: str = "auto", cuda_graph: bool = True) -> Node:
    return Node("ApplyStableFastUnet", model=model, enable_cuda_graph=cuda_graph, backend=backend)


def afresh(kind: str, **inputs: Any) -> Node:
    """Make one of the harness's nodes, which ComfyUI runs again whatever it has cached."""
    return Node(kind, nonce=next(_nonces), **inputs)


def seeded_prompt(seed: int, tokens: int = 77, width: int = 768, **more: Any) -> Node:
    return afresh("SeededPrompt", seed=seed, tokens=tokens, width=width, **more)


def sample(
    model: Node,
    size: tuple[int, int] = (128, 128),
    batch: int = 1,
    steps: int = 2,
    cfg: float = 4.0,
    prompts: tuple[Any, Any] | None = None,
    latent: Node | None = None,
) -> Node:
    positive, negative = prompts or (seeded_prompt(1), seeded_prompt(2))
    latent = latent or Node("EmptyLatentImage", width=size[0], height=size[1], batch_size=batch)
    settings = {"seed": 3, "steps": steps, "cfg": cfg, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return Node("KSampler", model=model, positive=positive, negative=negative, latent_image=latent, **settings)
