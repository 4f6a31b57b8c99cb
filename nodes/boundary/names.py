"""The names of ComfyUI's on which each feature depends. A feature is off unless all of its names are still there.

Code calls `require` or `has` before it uses a feature's names, or imports a file that does. Names that only some
releases have are read with a default where they are used, and are not listed.
"""

import enum
import functools
import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import Any

from ...compilers.runtime.status import STATUS
from ...compilers.support.errors import Fallback
from ...compilers.support.reasons import Code, Reason


class Feature(enum.Enum):
    """A part of Quickstep that can be off by itself, if ComfyUI lacks a name that it needs.

    Each value ends the sentence "Quickstep needs it to ...".
    """

    BLOCKS = "compile blocks"
    MODELS = "speed up models"
    VAES = "speed up VAEs"
    CONTROLNETS = "speed up ControlNets"
    DYNAMIC_VRAM = "work with dynamic VRAM"
    PINS = "apply a LoRA only once under dynamic VRAM"
    EIGHT_BITS = "compile 8-bit weights"
    UNET_LAYOUT = "rearrange the code between a UNet's blocks"
    KERNELS = "choose attention kernels"
    UNLOADING = "keep its graphs and copies of weights between runs"
    SWITCH = "speed up workflows that have none of its nodes"
    JOBS = "show what it did in each job"
    ROUTES = "show its panel"
    COMPARE = "run a workflow in turns"


#: For each feature, the words that each module's code must hold: names, attributes, keywords and keys. A function that
#: we pass arguments to by position is listed with its first parameters.
NAMES: dict[Feature, dict[str, str]] = {
    Feature.BLOCKS: {
        "comfy.cli_args": "args",
        "comfy.model_management": "InterruptProcessingException throw_exception_if_processing_interrupted cast_to "
        "get_free_memory minimum_inference_memory get_offload_stream current_loaded_models currently_used "
        "model_offloaded_memory device_supports_non_blocking pin_memory(tensor) unpin_memory(tensor)",
        "comfy.ops": "cast_bias_weight(s,input,dtype,device,bias_dtype) uncast_bias_weight(s,weight,bias) offloadable "
        "CastWeightBiasOp disable_weight_init comfy_cast_weights forward_comfy_cast_weights weight_function "
        "bias_function scaled_dot_product_attention",
        "comfy.ldm.modules.attention": "transformer_options optimized_attention_override _inside_attn_wrapper "
        "get_attn_precision attn_precision skip_reshape skip_output_reshape",
        "comfy.patcher_extension": "WrappersMP DIFFUSION_MODEL wrappers",
        "comfy.model_patcher": "current_hooks hook_backup patches_uuid LowVramPatch",
    },
    Feature.MODELS: {
        "comfy.model_patcher": "ModelPatcher model_options load_device get_wrappers add_wrapper_with_key "
        "remove_wrappers_with_key add_callback_with_key remove_callbacks_with_key set_attachments",
        "comfy.patcher_extension": "APPLY_MODEL CallbacksMP ON_PRE_RUN ON_CLEANUP class_obj",
        "comfy.model_base": "diffusion_model current_patcher",
    },
    Feature.VAES: {"comfy.sd": "VAE first_stage_model vae_dtype decode decode_tiled encode encode_tiled"},
    Feature.CONTROLNETS: {
        "comfy.controlnet": "ControlBase ControlLora control_model previous_controlnet pre_run",
        "comfy.model_management": "loaded_models",
        "comfy.model_patcher": "get_callbacks add_callback_with_key remove_callbacks_with_key",
        "comfy.patcher_extension": "CallbacksMP ON_CLEANUP",
    },
    Feature.DYNAMIC_VRAM: {
        "comfy.ops": "_v _v_signature _v_weight _v_bias _prefetch _lowvram_function",
        "comfy.model_patcher": "is_dynamic dynamic_vbars backup backup_buffers object_patches",
        "comfy.model_prefetch": "prefetch_queue_pop(queue,device,module) "
        "cleanup_prefetched_modules(module,comfy_modules)",
        "comfy.model_management": "STREAM_AIMDO_CAST_BUFFERS lora_compute_dtype",
        "comfy.utils": "get_attr set_attr",
        "comfy_aimdo.model_vbar": "vbar_fault vbar_unpin vbar_signature_compare loaded_size free_memory set_watermark "
        "set_watermark_limit get_watermark",
    },
    Feature.PINS: {
        "comfy.pinned_memory": "pin_memory(module,subset,size) get_pin(module,subset) _pins _pin_state pin stack_index "
        "balancer_entry balancer_priority _steal_pin",
        "comfy.memory_management": "interpret_gathered_like(tensors,gathered) vram_aligned_size tensors_to_geometries",
        "comfy.model_management": "cast_to_gathered(tensors,r,non_blocking,stream) sync_stream(device,stream) "
        "get_aimdo_cast_buffer(offload_stream,device)",
        "comfy.model_patcher": "dynamic_pins partially_unload_ram(self,ram_to_unload,subsets) memory_required",
        "comfy.ops": "signature resident",
        "comfy_aimdo.torch": "aimdo_to_tensor",
    },
    Feature.EIGHT_BITS: {
        "comfy.ops": "fp8_linear layout_type",
        "comfy.model_management": "supports_fp8_compute",
    },
    Feature.UNET_LAYOUT: {
        "comfy.ldm.modules.attention": "SpatialTransformer transformer_blocks use_linear activations_shape block_index",
        "comfy.ldm.modules.diffusionmodules.openaimodel": "UNetModel TimestepEmbedSequential forward_timestep_embed "
        "apply_control input_blocks _forward",
        "comfy.samplers": "model_function_wrapper",
    },
    Feature.KERNELS: {"comfy.ldm.modules.attention": "REGISTERED_ATTENTION_FUNCTIONS"},
    Feature.UNLOADING: {
        "comfy.model_management": "LoadedModel real_model model_finalizer cleanup_models",
        "comfy.model_patcher": "ModelPatcher add_callback callbacks",
        "comfy.patcher_extension": "CallbacksMP ON_DETACH",
    },
    Feature.SWITCH: {
        "execution": "PromptExecutor execute(self,prompt,prompt_id,extra_data)",
        "comfy.model_base": "BaseModel apply_model",
        "comfy.model_patcher": "ModelPatcher pre_run cleanup get_attachment",
    },
    Feature.JOBS: {
        "server": "prompt_queue send_sync",
        "execution": "queue currently_running get_history max_items mutex",
    },
    Feature.COMPARE: {
        "execution": "validate_prompt(prompt_id,prompt,partial_execution_list) "
        "execute(self,prompt,prompt_id,extra_data,execute_outputs) executing display_node status_messages "
        "history_result success put delete_queue_item delete_history_item OUTPUT_NODE",
        "server": "number client_id queue_updated API_NODE",
        "comfy_execution.progress": "get_progress_state dynprompt",
        "comfy_execution.graph": "add_ephemeral_node(self,node_id,node_info,parent_id) get_real_node_id",
        "comfy.samplers": "CFGGuider model_patcher",
        "comfy.model_management": "interrupt_current_processing get_total_memory soft_empty_cache",
        "folder_paths": "get_temp_directory",
    },
    Feature.ROUTES: {"server": "PromptServer instance routes app", "comfy.model_management": "get_torch_device"},
}


class HostChanged(Fallback):
    """This ComfyUI lacks a name that a feature needs."""

    code = Code.HOST_CHANGED


def require(*features: Feature) -> None:
    """Raise HostChanged if ComfyUI lacks a name that any of these features needs."""
    for feature in features:
        if name := _first_missing(feature):
            raise HostChanged(
                f"this ComfyUI has changed {name}, and Quickstep needs it to {feature.value}. Update Quickstep"
            )


def has(feature: Feature) -> bool:
    """Say whether a feature is on. If it is not, tell the user why."""
    try:
        require(feature)
    except HostChanged as error:
        STATUS.remark(Reason(error.code, f"A feature is off, because {error}."))
        return False
    return True


def read_ahead() -> bool:
    """Look up the names of all features now, and say whether blocks can be compiled."""
    missing = {feature: _first_missing(feature) for feature in NAMES}
    return missing[Feature.BLOCKS] is None


def server() -> Any:
    """Return the running server, or None where ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def node_classes() -> dict[str, Any]:
    """Return the classes of all nodes that ComfyUI has loaded, by their ids in a prompt.

    This is ComfyUI's own dict and not a copy, or {} if its nodes are not imported.
    """
    return getattr(sys.modules.get("nodes"), "NODE_CLASS_MAPPINGS", {})


def is_cancel(error: BaseException) -> bool:
    """Say whether this is the error that ComfyUI raises when the user cancels a job."""
    return isinstance(error, getattr(sys.modules.get("comfy.model_management"), "InterruptProcessingException", ()))


@functools.cache
def _first_missing(feature: Feature) -> str | None:
    """Return "<name> in <module>" for the first of a feature's names that ComfyUI lacks, or None if it has all."""
    for module, words in NAMES[feature].items():
        for word in words.split():
            if word not in _words_of(module):
                return f"{word.partition('(')[0]} in {module}"
    return None


@functools.cache
def _words_of(module: str) -> frozenset[str]:
    """Return the words in a module's compiled code, or none if there is no such module.

    The module itself would not do: packs replace its functions with their own.
    """
    try:
        spec: Any = importlib.util.find_spec(module)
    except ImportError:
        return frozenset()
    return frozenset(_words_in(spec.loader.get_code(module)) if spec else ())


def _words_in(code: types.CodeType) -> Iterator[str]:
    """Yield the names, the strings that are identifiers and the signatures in some code and all that it nests.

    A function `f(a, b)` gives both "f(a)" and "f(a,b)", so that one which gains a parameter still matches.
    """
    yield from (*code.co_names, *code.co_varnames, *code.co_cellvars)
    for count in range(1, code.co_argcount + 1):
        yield f"{code.co_name}({','.join(code.co_varnames[:count])})"
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _words_in(constant)
        else:
            members = constant if isinstance(constant, tuple) else (constant,)
            yield from (member for member in members if isinstance(member, str) and member.isidentifier())
