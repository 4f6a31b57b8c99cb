"""An afternoon's work with one tiny model on a card, real or soft: the jobs, and a server that runs them in order."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from soft_gpu import Late

from . import hollow, seeded
from .families import FAMILIES, RECENT, skeleton
from .guest_work import free
from .server import Server, saving, wait_for
from .workflows import Node, afresh, quickstep, sample, seeded_prompt

#: ComfyUI's loader takes the width of Wan's prompts for granted. LTX-2 prefetches its blocks' weights itself.
TRANSFORMERS = {
    "Wan": replace(FAMILIES["Wan"].changed(text_dim=4096, num_layers=2), context_width=4096),
    "LTX-2": RECENT["LTX-2"],
}
_CHANNELS = {"Wan": 16, "LTX-2": 128}
UNET = "sd15-tiny"


@dataclass(frozen=True)
class Job:
    name: str
    prompt_seed: int = 1
    tokens: int = 9
    #: The latent's frames, height and width. A UNet's has no frames.
    size: tuple[int, int, int] = (2, 8, 8)
    batch: int = 1
    steps: int = 4
    checkpoint: int = 0
    #: "loaded", "scheduled" or none.
    lora: str = ""
    #: A loaded LoRA is added once at each of these.
    strengths: tuple[float, ...] = (1.0,)
    is_offloaded: bool = False
    #: The most layers that ComfyUI may keep in pinned memory, if that is short.
    most_pins: int = 0
    has_controlnet: bool = False
    #: When ComfyUI takes the weights off the card: "within a step", "between steps" or never.
    eviction: str = ""
    is_cancelled: bool = False
    unloads_first: bool = False
    late: Late = ""

    @property
    def inputs(self) -> tuple[object, ...]:
        """Return all that decides the picture."""
        sizes = self.tokens, self.size, self.batch, self.steps
        return self.prompt_seed, *sizes, self.checkpoint, self.lora, self.strengths, self.has_controlnet


SAMPLINGS = [
    # The step in which blocks are built and checked. Later ones would dilute its error.
    Job("one step with a LoRA", steps=1, lora="loaded"),
    Job("the LoRA again", lora="loaded", late="main"),
    Job("the LoRA off", late="side"),
    Job("another prompt", prompt_seed=3, late="main"),
    Job("a longer prompt, and another size", tokens=14, size=(1, 6, 10), late="side"),
    Job("a batch", batch=2, late="main"),
    Job("a scheduled LoRA", lora="scheduled", late="side"),
    Job("another checkpoint", checkpoint=1, late="main"),
    Job("the first checkpoint again", late="side"),
    Job("a ControlNet", has_controlnet=True, late="main"),
    Job("Cancel", is_cancelled=True, late="side"),
    Job("after Cancel", late="main"),
    Job("after unloading", unloads_first=True, late="side"),
    Job("eviction between steps", eviction="between steps", late="main"),
    Job("eviction within a step", eviction="within a step", late="side"),
    Job("eviction with a LoRA, the main stream late", lora="loaded", eviction="within a step", late="main"),
    Job("eviction with a LoRA, the other streams late", lora="loaded", eviction="between steps", late="side"),
]
_OFFLOADED = Job("", lora="loaded", is_offloaded=True)
#: The card is too small for the model, so ComfyUI applies the LoRA at every step.
OFFLOADED = [
    replace(_OFFLOADED, name="a LoRA", late="main"),
    replace(_OFFLOADED, name="the LoRA again", prompt_seed=3, late="side"),
    replace(_OFFLOADED, name="another strength", strengths=(-1.0,), late="main"),
    replace(_OFFLOADED, name="two LoRAs", strengths=(1.0, 1.5), late="side"),
    replace(_OFFLOADED, name="the LoRA off", lora="", late="main"),
    replace(_OFFLOADED, name="the LoRA on", late="side"),
    replace(_OFFLOADED, name="a scheduled LoRA", lora="scheduled", late="main"),
    replace(_OFFLOADED, name="Cancel", is_cancelled=True, late="side"),
    replace(_OFFLOADED, name="after Cancel", late="main"),
    replace(_OFFLOADED, name="room on the card", is_offloaded=False, late="side"),
    replace(_OFFLOADED, name="eviction", is_offloaded=False, eviction="within a step", steps=6, late="main"),
    replace(_OFFLOADED, name="after unloading", unloads_first=True, late="side"),
]
DECODES = [
    Job("the first video", size=(5, 4, 6)),
    Job("another latent", prompt_seed=3, size=(5, 4, 6), late="main"),
    Job("another size", size=(4, 6, 4), late="side"),
    Job("after unloading", size=(5, 4, 6), unloads_first=True, late="side"),
]


@dataclass(frozen=True)
class Model:
    #: "UNet", "Wan VAE", or one of the transformers.
    network: str
    #: The format in the file, as `hollow.model_file` names it.
    weights: str = "fp16"
    #: What the loader is asked to make of them.
    weight_dtype: str = "default"
    samplings: Sequence[Job] = tuple(SAMPLINGS)

    @property
    def jobs(self) -> list[Job]:
        if self.network == "Wan VAE":
            return DECODES
        jobs = [job for job in self.samplings if self.network == "UNet" or not job.has_controlnet]
        # ComfyUI itself fails to schedule a LoRA on weights that have scales.
        return [job for job in jobs if job.lora != "scheduled" or self.weights not in hollow.QUANTISED]

    def workflow(self, job: Job, backend: str | None) -> Node:
        """Return the node that gives the job's result. Without a backend it is plain ComfyUI's."""
        if self.network == "Wan VAE":
            return _decoding(job, backend)
        model = self._loader(self._file(job.checkpoint))
        for strength in job.strengths if job.lora == "loaded" else ():
            model = Node("LoraLoaderModelOnly", model=model, lora_name=self._lora().name, strength_model=strength)
        if job.is_offloaded:
            model = Node("CountPatching", model=Node("OffloadWeights", model=model))
        if job.most_pins:
            model = Node("LimitPins", model=model, most=job.most_pins)
        if job.eviction:
            model = Node("EvictWeights", model=model, step=2, is_within_step=job.eviction == "within a step")
        if job.is_cancelled:
            model = Node("AwaitCancel", model=model, step=2)
        shape = [4, *job.size[1:]] if self.network == "UNet" else [_CHANNELS[self.network], *job.size]
        latent = _late(job, afresh("BlankLatent", shape=json.dumps([job.batch, *shape])))
        model = quickstep(model, backend) if backend else model
        return sample(model, steps=job.steps, cfg=2.0, prompts=self._prompts(job, backend), latent=latent)

    def _loader(self, file: Path) -> Node:
        if self.weights == "bf16":
            return Node("LoadInBf16", unet_name=file.name)
        return Node("UNETLoader", unet_name=file.name, weight_dtype=self.weight_dtype)

    def _prompts(self, job: Job, backend: str | None) -> tuple[object, object]:
        width = 768 if self.network == "UNet" else TRANSFORMERS[self.network].context_width
        positive, negative = (seeded_prompt(seed, job.tokens, width) for seed in (job.prompt_seed, 2))
        if job.lora == "scheduled":
            hook = Node("CreateHookLora", lora_name=self._lora().name, strength_model=1.0, strength_clip=0.0)
            early = Node("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)
            late = Node("CreateHookKeyframe", strength_mult=-1.0, start_percent=0.4, prev_hook_kf=early)
            hooks = Node("SetHookKeyframes", hooks=hook, hook_kf=late)
            both = {"positive_NEW": positive, "negative_NEW": negative, "strength": 1.0, "set_cond_area": "default"}
            pair = Node("PairConditioningSetProperties", hooks=hooks, **both)
            return pair[0], pair[1]
        if job.has_controlnet:
            control = Node("ControlNetLoader", control_net_name=seeded.controlnet_file(UNET).name)
            if backend:
                control = Node(
                    "ApplyStableFastControlNet", control_net=control, backend=backend, enable_cuda_graph=True
                )
            image = Node("EmptyImage", width=64, height=64, batch_size=1, color=0x804020)
            settings = {"strength": 1.0, "start_percent": 0.0, "end_percent": 1.0, "image": image}
            pair = Node(
                "ControlNetApplyAdvanced", positive=positive, negative=negative, control_net=control, **settings
            )
            return pair[0], pair[1]
        return positive, negative

    def _file(self, seed: int) -> Path:
        if self.network == "UNet":
            return seeded.unet_file(UNET, seed)
        empty = hollow.model_file(f"tiny-{self.network}", TRANSFORMERS[self.network], self.weights)
        return hollow.filled(empty, empty.parent, "cpu", seed)

    def _lora(self) -> Path:
        if self.network == "UNet":
            return seeded.lora_file(UNET)
        family, meta = TRANSFORMERS[self.network], torch.device("meta")
        return seeded.lora_file(f"tiny-{self.network}", network=lambda: skeleton(family, meta).diffusion_model)


def _late(job: Job, latent: Node) -> Node:
    return Node("LateStreams", samples=latent, streams=job.late)


def _decoding(job: Job, backend: str | None) -> Node:
    vae = Node("VAELoader", vae_name=seeded.wan_vae_file(16).name)
    vae = Node("ApplyStableFastVAE", vae=vae, backend=backend) if backend else vae
    latent = afresh("SeededLatent", shape=json.dumps([job.batch, 16, *job.size]), seed=job.prompt_seed)
    return Node("ImagesAsLatent", images=Node("VAEDecode", samples=_late(job, latent), vae=vae))


MODELS = {
    "UNet": Model("UNet"),
    "fp16": Model("Wan"),
    "bf16": Model("Wan", "bf16"),
    "int8": Model("Wan", "int8"),
    "fp8": Model("Wan", "fp8"),
    "fp8 unscaled": Model("Wan", "fp8 unscaled"),
    "fp8 fast": Model("Wan", "fp8 unscaled", "fp8_e4m3fn_fast"),
    "LTX-2 fp8 unscaled": Model("LTX-2", "fp8 unscaled"),
    "video VAE": Model("Wan VAE"),
}


@dataclass(frozen=True)
class Outcome:
    job: Job
    #: None if the job was cancelled.
    result: torch.Tensor | None
    #: How far Quickstep's counters moved.
    moved: Counter[str]
    #: In each step of an offloaded job, the number of weights to which ComfyUI has added a LoRA.
    patched: list[int]


def work_through(
    server: Server, model: Model, backend: str | None, chosen: Callable[[Job], bool] = lambda job: True
) -> Iterator[Outcome]:
    """Run the model's jobs in order, starting with nothing loaded. Plain ComfyUI's streams are never late."""
    free(server)
    for job in filter(chosen, model.jobs):
        job = job if backend else replace(job, late="")
        if job.unloads_first:
            free(server, forgets=False)
        before, start = server.status(), len(server.log)
        prompt_id = server.queue(saving(model.workflow(job, backend)))
        if job.is_cancelled:
            wait_for(lambda start=start: "Awaiting Cancel" in server.log[start:], 600, "the step to cancel")
            server.post("/interrupt")
            events = [name for name, _ in server.finish(prompt_id)["status"]["messages"]]
            assert events[-1] == "execution_interrupted", events
        result = None if job.is_cancelled else server.latent_of(prompt_id)
        after = server.status()
        moved = Counter({name: after[name] - before[name] for name in after if type(after[name]) is int})
        yield Outcome(job, result, moved, list(map(int, re.findall(r"Patched (\d+)", server.log[start:]))))
