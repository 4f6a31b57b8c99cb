"""Every node that ships with ComfyUI and maps MODEL to MODEL, before and after ours."""

import asyncio
import importlib

import pytest
import torch
from host_support import TOLERANCE, quickstep, same_picture
from safetensors.torch import save_file

from harness.families import FAMILIES, NARROW_UNET, make_model, prompt, sample
from harness.seeded import lora_weights
from harness.server import distance
from support import case

importlib.import_module("utils.install_util")  # before nodes.py puts comfy/, which has a utils.py, on the path
nodes = importlib.import_module("nodes")
asyncio.run(nodes.init_builtin_extra_nodes())

FLUX, WAN, LTX, SD3 = (FAMILIES[name] for name in ("Flux", "Wan", "LTX", "SD3"))
UNET = NARROW_UNET
WHOLE_RUN = {"start_percent": 0.0, "end_percent": 1.0}
LORA = {"lora_name": "lora.safetensors", "clip": None}
LAYERS = WHOLE_RUN | {"double_layers": "1", "single_layers": "0"}

# The family to run on, and the inputs that differ from the node's defaults.
TABLE = {
    "APG": (UNET, {"eta": 0.2}),
    "CFGNorm": (UNET, {"strength": 0.7}),
    "CFGOverride": (UNET, {"cfg": 6.0}),
    "CFGZeroStar": (FLUX, {}),
    "ChromaRadianceOptions": (FAMILIES["Chroma"], {"nerf_tile_size": 8}),
    "ContextWindowsManual": (UNET, {"context_length": 2, "context_overlap": 1}),
    "DifferentialDiffusion": (UNET, {}),
    "EasyCache": (FLUX, WHOLE_RUN | {"reuse_threshold": 3.0}),
    "Epsilon Scaling": (UNET, {"scaling_factor": 1.2}),
    "FluxKVCache": (FLUX, {}),
    "FreSca": (UNET, {"scale_low": 1.5}),
    "FreeU": (UNET, {}),
    "FreeU_V2": (UNET, {}),
    "HyperTile": (UNET, {"tile_size": 32}),
    "HypernetworkLoader": (UNET, {"hypernetwork_name": "hypernetwork.pt"}),
    "LTXVContextWindows": (LTX, {"context_length": 1, "context_overlap": 0}),
    "LTXVModalityGuidance": (LTX, {}),
    "LTXVSpatioTemporalGuidance": (LTX, {"blocks": "1"}),
    "LatentApplyOperationCFG": (UNET, {"operation": lambda latent, **kwargs: latent * 0.5}),
    "LazyCache": (FLUX, WHOLE_RUN | {"reuse_threshold": 3.0}),
    "LoraLoader": (UNET, LORA),
    "LoraLoaderBypass": (UNET, LORA),
    "LoraLoaderBypassModelOnly": (UNET, LORA),
    "LoraLoaderModelOnly": (UNET, LORA),
    "LoraModelLoader": (UNET, {}),
    "Mahiro": (UNET, {}),
    "ModelAttentionBackend": (UNET, {}),
    "ModelComputeDtype": (UNET, {"dtype": "fp32"}),
    "ModelNoiseScale": (SD3, {"noise_scale": 2.0}),
    "ModelSamplingAuraFlow": (FAMILIES["Lumina"], {}),
    "ModelSamplingContinuousEDM": (UNET, {}),
    "ModelSamplingContinuousV": (UNET, {}),
    "ModelSamplingDiscrete": (UNET, {"sampling": "v_prediction"}),
    "ModelSamplingFlux": (FLUX, {"max_shift": 2.0}),
    "ModelSamplingLTXV": (LTX, {"max_shift": 1.0}),
    "ModelSamplingSD3": (SD3, {"shift": 1.0}),
    "ModelSamplingStableCascade": (UNET, {}),
    "MultiGPU_WorkUnits": (UNET, {}),
    "NAGuidance": (FLUX, {}),
    "PatchModelAddDownscale": (UNET, {}),
    "PerpNeg": (UNET, {}),
    "PerturbedAttentionGuidance": (UNET, {}),
    "RenormCFG": (FAMILIES["Lumina"], {"renorm_cfg": 0.5}),
    "RescaleCFG": (UNET, {}),
    "ScaleROPE": (WAN, {"scale_x": 4.0, "scale_y": 4.0}),
    "SelectModelDevice": (UNET, {}),
    "SelfAttentionGuidance": (UNET, {"scale": 2.0}),
    "SkipLayerGuidanceDiT": (FLUX, LAYERS),
    "SkipLayerGuidanceDiTSimple": (FLUX, LAYERS),
    "SkipLayerGuidanceSD3": (SD3, WHOLE_RUN | {"layers": "1"}),
    "TCFG": (UNET, {}),
    "TemporalScoreRescaling": (UNET, {"tsr_k": 0.5}),
    "TomePatchModel": (UNET, {"ratio": 0.6}),
    "UNetCrossAttentionMultiply": (UNET, {"v": 2.0}),
    "UNetSelfAttentionMultiply": (UNET, {"v": 2.0}),
    "UNetTemporalAttentionMultiply": (UNET, {"self_structural": 2.0}),
    "VideoLinearCFGGuidance": (UNET, {}),
    "VideoTriangleCFGGuidance": (UNET, {}),
    "WanContextWindowsManual": (WAN, {"context_length": 1, "context_overlap": 0}),
    "wanBlockSwap": (WAN, {}),
}
MERGES = {
    "Flux1": FLUX,
    "SD3_2B": SD3,
    "SD35_Large": SD3,
    "LTXV": LTX,
    "WAN2_1": WAN,
    "QwenImage": FAMILIES["Qwen-Image"],
}
for name in nodes.NODE_CLASS_MAPPINGS:
    if name.startswith("ModelMerge"):  # all run one implementation, under each family's list of prefixes
        TABLE[name] = (MERGES.get(name.removeprefix("ModelMerge"), UNET), {})

# These run like the rest, but can't be expected to move this picture.
NO_EFFECT = {
    "ChromaRadianceOptions": "only Chroma Radiance reads its options",
    "ContextWindowsManual": "the UNet treats a batch's pictures separately",
    "DifferentialDiffusion": "acts on a mask",
    "FluxKVCache": "acts on reference images",
    "LTXVModalityGuidance": "acts on audio",
    "LTXVSpatioTemporalGuidance": "only LTX's model with audio reads its option",
    "ModelAttentionBackend": "picks an exact kernel",
    "ModelComputeDtype": "half precision has its own test",
    "MultiGPU_WorkUnits": "there is one device",
    "SelectModelDevice": "there is one device",
    "wanBlockSwap": "does nothing",
}
NEEDS_MORE_MODELS = "needs a trained side model and a VAE or encoder for it"
SKIPPED = {
    "ARVideoI2V": "is for causal Wan, with a VAE",
    "AnimaLLLiteApply": NEEDS_MORE_MODELS,
    "HiDreamO1PatchSeamSmoothing": "is for HiDream-O1, which is not among the tested families",
    "LTXVReferenceAudio": NEEDS_MORE_MODELS,
    "MiniMaxH3SigmaShift": "is for MiniMax H3, which is not among the tested families",
    "QwenImageDiffsynthControlnet": NEEDS_MORE_MODELS,
    "SUPIRApply": NEEDS_MORE_MODELS,
    "TorchCompileModel": "Quickstep steps aside for it; see test_neighbours.py",
    "TrainLoraNode": "trains, and with gradients every block runs eagerly",
    "TripoSplatSamplingPreview": "is for TripoSplat, with its VAE",
    "USOStyleReference": NEEDS_MORE_MODELS,
    "WanAnimate2Cache": "is for Wan Animate 2, with pose input",
    "WanInfiniteTalkToVideo": NEEDS_MORE_MODELS,
    "WanUni3CControlnetApply": NEEDS_MORE_MODELS,
    "ZImageFunControlnet": NEEDS_MORE_MODELS,
}


def required(node):
    return node.INPUT_TYPES().get("required", {})


MODEL_NODES = [
    name
    for name, node in nodes.NODE_CLASS_MAPPINGS.items()
    if "MODEL" in node.RETURN_TYPES and any(kind == "MODEL" for kind, *_ in required(node).values())
]


def default(kind, options=None):
    options = options or {}
    choices = options.get("options", kind if isinstance(kind, list) else None)
    return options.get("default", choices[0] if choices else None)


def apply(name, model, chosen):
    node, family = nodes.NODE_CLASS_MAPPINGS[name], model.model.family
    inputs = {}
    for key, spec in required(node).items():
        by_type = {
            "MODEL": lambda key=key: make_model(family, seed=1) if key == "model2" else model,
            "LORA_MODEL": lambda: lora_weights(model.model.diffusion_model, 0),
            "CONDITIONING": lambda: prompt(family, 3),
        }
        make = by_type.get(spec[0]) if isinstance(spec[0], str) else None
        inputs[key] = chosen[key] if key in chosen else make() if make else default(*spec)
        if name.startswith("ModelMerge") and spec[0] == "FLOAT":
            inputs[key] = 0.6
    if hasattr(node, "PREPARE_CLASS_CLONE"):
        return node.PREPARE_CLASS_CLONE(None).execute(**inputs)[0]
    return getattr(node(), node.FUNCTION)(**inputs)[0]


@pytest.fixture(scope="module", autouse=True)
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_file(lora_weights(make_model(UNET).model.diffusion_model, 0), folder / "lora.safetensors")
    layers = {"linear.0.weight": torch.randn(768, 768) / 30, "linear.0.bias": torch.zeros(768)}
    torch.save({768: [layers, layers]}, folder / "hypernetwork.pt")
    for kind in ("loras", "hypernetworks"):
        importlib.import_module("folder_paths").add_model_folder_path(kind, str(folder))


def test_every_model_node_is_accounted_for():
    assert len(MODEL_NODES) > 50
    assert not set(MODEL_NODES) - set(TABLE) - set(SKIPPED)


def cases():
    for name in TABLE:
        is_another_merge = name.startswith("ModelMerge") and name not in ("ModelMergeSimple", "ModelMergeFlux1")
        yield case(name, is_swept=is_another_merge, is_available=name in MODEL_NODES)


@pytest.mark.parametrize("name", list(cases()))
def test_before_and_after_ours(name):
    family, chosen = TABLE[name]
    model = make_model(family)
    is_batched = name.startswith(("Video", "Context"))
    run = {
        "steps": 6 if "Cache" in name else 2,
        "batch": 3 if is_batched else 1,
        "size": (16, 16) if family is UNET else (8, 8),
    }
    plain, patched = sample(model, **run), apply(name, model, chosen)
    for compiled in (quickstep(patched), apply(name, quickstep(model), chosen)):
        result = same_picture(apply(name, model, chosen), compiled=compiled, **run).result
    assert name in NO_EFFECT or distance(result, plain) > 2 * TOLERANCE
