"""A node pack for tests and benchmarks: prompts without a text encoder, and patches like other packs'."""

import functools
import gc
import json
import sys
import time
import weakref
from typing import Any
from unittest import mock

import comfy.lora
import comfy.model_management
import comfy.sd
import folder_paths
import numpy
import psutil
import torch
from comfy.ldm.modules.attention import optimized_attention
from comfy.patcher_extension import WrappersMP
from comfy_execution.graph_utils import GraphBuilder

if not gc.isenabled():  # see prestartup_script.py. What was imported stays, so the collector need never look at it.
    gc.freeze()
    gc.enable()

NODE_CLASS_MAPPINGS: dict[str, type] = {}
_watched: list[weakref.ref[Any]] = []
_steps: list[Any] = []


def _node(returns: tuple[str, ...], **inputs: str) -> Any:
    def declare(function: Any) -> type:
        attributes = {
            "INPUT_TYPES": staticmethod(
                lambda: {"required": {}, "optional": {name: (kind, {}) for name, kind in inputs.items()}}
            ),
            "RETURN_TYPES": returns,
            "OUTPUT_NODE": not returns,
            "FUNCTION": "run",
            "CATEGORY": "_for_testing",
            "run": staticmethod(function),
        }
        return NODE_CLASS_MAPPINGS.setdefault(function.__name__, type(function.__name__, (), attributes))

    return declare


@_node(("CONDITIONING",), seed="INT", tokens="INT", width="INT", nonce="INT", pooled_width="INT", masked="BOOLEAN")
def SeededPrompt(seed: int, tokens: int, width: int, nonce: int, pooled_width: int = 1280, masked: bool = False) -> Any:
    """A new nonce makes ComfyUI sample again."""
    generator = torch.Generator().manual_seed(seed)
    context = torch.randn(1, tokens, width, generator=generator)
    mask = {"attention_mask": torch.ones(1, tokens, dtype=torch.long)} if masked else {}
    return ([[context, {"pooled_output": torch.randn(1, pooled_width, generator=generator), **mask}]],)


@_node(("LATENT",), shape="STRING", nonce="INT")
def BlankLatent(shape: str, nonce: int) -> Any:
    return ({"samples": torch.zeros(json.loads(shape))},)


@_node(("LATENT",), shape="STRING", seed="INT", nonce="INT")
def SeededLatent(shape: str, seed: int, nonce: int) -> Any:
    return ({"samples": torch.randn(json.loads(shape), generator=torch.Generator().manual_seed(seed))},)


@_node(("MODEL",), unet_name="STRING")
def LoadInBf16(unet_name: str) -> Any:
    """Load as with --bf16-unet. The stock loader would run Wan in fp16, whatever its file holds."""
    file = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
    return (comfy.sd.load_diffusion_model(file, {"dtype": torch.bfloat16}),)


@_node(("LATENT",), images="IMAGE")
def ImagesAsLatent(images: Any) -> Any:
    """Let pictures be saved with all their digits."""
    return ({"samples": images},)


@_node(("LATENT",), samples="LATENT", nonce="INT")
def AsVideoLatent(samples: Any, nonce: int) -> Any:
    """Turn SD's latent into one frame of Wan's, whose VAE can be made small."""
    latent = samples["samples"][:, :, None, :4, :4]
    return ({"samples": (latent / latent.std()).repeat(1, 4, 1, 1, 1)},)


@_node(("LATENT",), samples="LATENT", streams="STRING")
def LateStreams(samples: Any, streams: str) -> Any:
    """Choose which of the soft GPU's streams run late from here on. A real card chooses for itself."""
    import soft_gpu

    if soft_gpu.COMPUTES:
        soft_gpu.set_late(streams)
    return (samples,)


def _is_step(options: dict[str, Any], step: int) -> bool:
    return bool(options["sigmas"][0] == options["sample_sigmas"][step])


def _before_step(model: Any, step: int, action: Any) -> None:
    """Act outside the network's call, where no patch keeps a step from being one CUDA graph."""

    def wrapper(executor: Any, network: Any, conds: Any, x: Any, sigmas: Any, options: dict[str, Any]) -> Any:
        if _is_step(options["transformer_options"] | {"sigmas": sigmas}, step):
            action()
        return executor(network, conds, x, sigmas, options)

    model.add_wrapper(WrappersMP.CALC_COND_BATCH, wrapper)


@_node(("MODEL",), model="MODEL", step="INT", is_within_step="BOOLEAN")
def EvictWeights(model: Any, step: int, is_within_step: bool) -> Any:
    """Have ComfyUI take the weights off the card in the middle of a run, as it does when memory runs short."""
    model = model.clone()
    network = weakref.ref(model.model)

    def evict() -> None:
        patcher = network().current_patcher
        print(f"Evicted {patcher.partially_unload(patcher.offload_device, patcher.loaded_size() // 2)}", flush=True)

    def between_unet_blocks(h: Any, options: dict[str, Any]) -> Any:
        if options["block"] == ("input", 1) and _is_step(options, step):
            evict()
        return h

    def around_transformer_block(inputs: dict[str, Any], extra: dict[str, Any]) -> Any:
        if _is_step(inputs["transformer_options"], step):
            evict()
        return extra["original_block"](inputs)

    if is_within_step:
        model.set_model_input_block_patch(between_unet_blocks)
        model.set_model_patch_replace(around_transformer_block, "dit", "double_block", 1)
    else:
        _before_step(model, step, evict)
    return (model,)


@_node(("MODEL",), model="MODEL")
def OffloadWeights(model: Any) -> Any:
    """Keep weights off the card from the first step on, as if it were too small."""
    model = model.clone()

    def offload() -> None:
        patcher = comfy.model_management.loaded_models(only_currently_used=True)[0]
        patcher.partially_unload(patcher.offload_device, patcher.loaded_size())
        for pages in getattr(patcher.model, "dynamic_vbars", {}).values():
            pages.set_watermark(0)

    _before_step(model, 0, offload)
    return (model,)


@_node(("MODEL",), model="MODEL", most="INT")
def LimitPins(model: Any, most: int) -> Any:
    """Let dynamic VRAM pin only so many layers, as when the host is short of memory."""
    model = model.clone()

    def wrapper(executor: Any, network: Any, *args: Any) -> Any:
        pins = network.dynamic_pins[network.current_patcher.load_device]["weights"][1]
        with mock.patch.object(comfy.model_management, "ensure_pin_budget", lambda *_, **__: len(pins) < most):
            return executor(network, *args)

    model.add_wrapper(WrappersMP.CALC_COND_BATCH, wrapper)
    return (model,)


@_node(("MODEL",), model="MODEL")
def CountPatching(model: Any) -> Any:
    """Print how many weights ComfyUI has patched during each step."""
    model = model.clone()

    def wrapper(executor: Any, *args: Any) -> Any:
        with mock.patch.object(comfy.lora, "calculate_weight", wraps=comfy.lora.calculate_weight) as counted:
            result = executor(*args)
        print(f"Patched {counted.call_count}", flush=True)
        return result

    model.add_wrapper(WrappersMP.CALC_COND_BATCH, wrapper)
    return (model,)


@_node(("MODEL",), model="MODEL", step="INT")
def AwaitCancel(model: Any, step: int) -> Any:
    """Hold the run before a step until the user has cancelled it."""

    def wait() -> None:
        print("Awaiting Cancel", flush=True)
        deadline = time.monotonic() + 60
        while not comfy.model_management.processing_interrupted() and time.monotonic() < deadline:
            time.sleep(0.02)

    model = model.clone()
    _before_step(model, step, wait)
    return (model,)


@_node((), samples="LATENT", images="IMAGE")
def Discard(samples: Any = None, images: Any = None) -> Any:
    return {}


@_node(("MODEL",), model="MODEL")
def CountSteps(model: Any) -> Any:
    """Read the null GPU's counters after each step."""
    from soft_gpu import counters

    model = model.clone()
    model.set_model_sampler_post_cfg_function(lambda step: _steps.append(counters.snapshot()) or step["denoised"])
    return (model,)


@_node(("MODEL",), model="MODEL")
def ListWorkers(model: Any) -> Any:
    """Print after each step how many processes the server has started."""

    def count(step: dict[str, Any]) -> Any:
        print(
            f"Workers: {sum(child.status() != psutil.STATUS_ZOMBIE for child in psutil.Process().children())}",
            flush=True,
        )
        return step["denoised"]

    model = model.clone()
    model.set_model_sampler_post_cfg_function(count)
    return (model,)


@_node((), nonce="INT", model="MODEL", vae="VAE")
def ReadCounters(nonce: int, **kept: Any) -> Any:
    """Show the counters after each step and now, and start anew. What is passed stays in ComfyUI's cache."""
    from soft_gpu import counters

    readings = [vars(reading) for reading in (*_steps, counters.snapshot())]
    _steps.clear()
    counters.reset_peak()
    return {"ui": {"readings": readings}}


@_node(("MODEL",), model="MODEL", strength="FLOAT")
def SigmaAttention(model: Any, strength: float) -> Any:
    """Replace every cross-attention, and weigh a second one by sigma, as IPAdapter does."""

    def replacement(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
        weight = strength * (1 if options["sigmas"][0].item() > 2 else 0.5)
        heads = options["n_heads"]
        return optimized_attention(q, k, v, heads) + weight * optimized_attention(q, k[:, :4], v[:, :4], heads)

    model = model.clone()
    for part in ("input", "middle", "output"):
        for number in range(12):
            model.set_model_attn2_replace(replacement, part, number)
    return (model,)


@_node(("MODEL",), model="MODEL")
def FunctionWrapper(model: Any) -> Any:
    model = model.clone()
    model.set_model_unet_function_wrapper(lambda apply, call: 0.8 * apply(call["input"], call["timestep"], **call["c"]))
    return (model,)


@_node(("MODEL", "VAE", "CONTROL_NET"))
def StrangeLoader() -> Any:
    """Packs give these names to things of their own."""
    return "a language model", None, {}


@_node((), model="MODEL", vae="VAE", control_net="CONTROL_NET")
def ShowInputs(**inputs: Any) -> Any:
    return {"ui": {name: [repr(value)] for name, value in inputs.items()}}


@_node(("MODEL",), model="MODEL")
def Accelerate(model: Any) -> Any:
    """Compile the first transformer, as a pack whose name doesn't say so."""
    path, model = "diffusion_model.input_blocks.1.1.transformer_blocks.0", model.clone()
    model.add_object_patch(path, torch.compile(model.get_model_object(path), backend="eager"))
    return (model,)


@_node(("MODEL",), model="MODEL")
def StallWrites(model: Any) -> Any:
    """From now on, a package that has been written never gets its final name."""

    def stall(event: str, args: Any) -> None:
        if event == "os.rename" and "packages" in str(args[0]):
            time.sleep(3600)

    sys.addaudithook(stall)
    return (model,)


@_node(("LATENT",), samples="LATENT")
def PaidFor(samples: Any) -> Any:
    """Stand for a node that calls a paid service."""
    print("Charged", flush=True)
    return (samples,)


@_node(("IMAGE",), images="IMAGE")
def PaidForImage(images: Any) -> Any:
    """Do the same with a picture."""
    print("Charged", flush=True)
    return (images,)


PaidFor.API_NODE = PaidForImage.API_NODE = True


@_node(("LATENT",), samples="LATENT")
def RandomLatent(samples: Any) -> Any:
    """Give other values in each job."""
    return ({"samples": torch.from_numpy(numpy.random.default_rng().random(samples["samples"].shape)).float()},)


RandomLatent.IS_CHANGED = lambda **inputs: float("nan")


@_node(("LATENT",), model="MODEL", positive="CONDITIONING", latent_image="LATENT")
def ExpandingSampler(**links: Any) -> Any:
    """Add a sampler to the prompt while it runs, as the packs with loops do."""
    graph = GraphBuilder()
    settings = {"seed": 1, "steps": 1, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    sampler = graph.node("KSampler", **links, negative=links["positive"], **settings)
    return {"result": (sampler.out(0),), "expand": graph.finalize()}


_linked = ExpandingSampler.INPUT_TYPES()["optional"]
ExpandingSampler.INPUT_TYPES = lambda: {"required": {name: (_linked[name][0], {"rawLink": True}) for name in _linked}}
NODE_CLASS_MAPPINGS["SavingSampler"] = type("SavingSampler", (ExpandingSampler,), {"OUTPUT_NODE": True})


@_node((), factor="FLOAT", nonce="INT")
def SpoilBlocks(factor: float, nonce: int) -> Any:
    """Scale each compiled block's result from now on, at a point that Quickstep's own comparison doesn't see."""
    plan = next(module.Plan for name, module in sys.modules.items() if name.endswith(".compilers.runtime.plan"))
    finish = getattr(plan.finish, "__wrapped__", plan.finish)
    plan.finish = functools.wraps(finish)(lambda self, call, outputs: finish(self, call, [factor * t for t in outputs]))
    return {}


@_node((), model="MODEL")
def OwnSampler(model: Any) -> Any:
    """Call the network with none of ComfyUI's sampling around it."""
    comfy.model_management.load_models_gpu([model])
    model.model.diffusion_model(torch.zeros(1, 4, 8, 8), torch.ones(1), torch.zeros(1, 2, 768))
    return {}


@_node((), model="MODEL")
def LoadNow(model: Any) -> Any:
    """Load the weights, so that a timed run doesn't, and watch whether they are ever freed."""
    comfy.model_management.load_models_gpu([model])
    network = model.model.diffusion_model
    _watched.extend(map(weakref.ref, [network, *network.parameters()]))
    return {}


@_node((), nonce="INT", model="MODEL")
def CountSurvivors(nonce: int, model: Any = None) -> Any:
    """Passing the model keeps it in ComfyUI's cache of node outputs."""
    gc.collect()
    packed = sum(type(thing) is torch.Tensor and thing.is_mkldnn for thing in gc.get_objects())
    return {"ui": {"watched": [sum(reference() is not None for reference in _watched)], "packed": [packed]}}
