"""A node pack that watches what Quickstep does to its neighbours, and that can break Quickstep."""

import copy
import json
import sys
import types
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from comfy.model_base import BaseModel
from comfy_execution.graph_utils import GraphBuilder
from server import PromptServer

import nodes

_routes = PromptServer.instance.routes
_handled: list[str] = []


class LabelledLoader(nodes.UNETLoader):
    """Puts an attribute on its MODEL, which a clone would lack."""

    def load_unet(self, unet_name: str, weight_dtype: str) -> Any:
        (model,) = super().load_unet(unet_name, weight_dtype)
        model.label = unet_name
        return (model,)


class ExpandingLoader(nodes.UNETLoader):
    def load_unet(self, unet_name: str, weight_dtype: str) -> Any:
        graph = GraphBuilder()
        loader = graph.node("UNETLoader", unet_name=unet_name, weight_dtype=weight_dtype)
        return {"result": (loader.out(0),), "expand": graph.finalize()}


class PackCompiler:
    """Its name alone says what it would do."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "run"
    INPUT_TYPES = staticmethod(lambda: {"required": {"model": ("MODEL",)}})

    def run(self, model: Any) -> Any:
        return (model,)


_originals: dict[str, Any] = {}


def _doubled(*args: Any, **kwargs: Any) -> Any:
    return _originals["apply_model"](*args, **kwargs) * (2 if hasattr(args[0].current_patcher, "is_doubled") else 1)


def _patch_class() -> None:
    if BaseModel.apply_model is not _doubled:
        _originals["apply_model"], BaseModel.apply_model = BaseModel.apply_model, _doubled


class ClassPatcher(PackCompiler):
    """Patches the method that the switch wraps, at import and again whenever it finds another's there."""

    def run(self, model: Any) -> Any:
        _patch_class()
        model = model.clone()
        model.is_doubled = True
        return (model,)


class NoModels:
    RETURN_TYPES, OUTPUT_IS_LIST, FUNCTION = ("MODEL",), (True,), "run"
    INPUT_TYPES = staticmethod(lambda: {"required": {}})

    def run(self) -> Any:
        return ([],)


class CountModels:
    RETURN_TYPES, INPUT_IS_LIST, OUTPUT_NODE, FUNCTION = (), True, True, "run"
    INPUT_TYPES = staticmethod(lambda: {"required": {"model": ("MODEL",)}})

    def run(self, model: list[Any]) -> Any:
        return {"ui": {"count": [len(model)]}}


class Record:
    """Shows all that it is given, and notes a seed in the prompt, as nodes that pick one do."""

    RETURN_TYPES, FUNCTION = ("IMAGE",), "run"

    @staticmethod
    def INPUT_TYPES() -> Any:
        given = {"images": ("IMAGE",), "model": ("MODEL",), "vae": ("VAE",), "control_net": ("CONTROL_NET",)}
        hidden = {"prompt": "PROMPT", "graph": "DYNPROMPT", "node_id": "UNIQUE_ID", "extra": "EXTRA_PNGINFO"}
        return {"required": given, "hidden": hidden}

    def run(self, images: Any, model: Any, vae: Any, control_net: Any, **hidden: Any) -> Any:
        prompt, graph, node_id = hidden["prompt"], hidden["graph"], hidden["node_id"]
        loader = prompt[str(int(prompt[node_id]["inputs"]["model"][0]))]
        prompt[node_id]["inputs"]["picked_seed"] = 7
        networks = (model.model, vae.first_stage_model, control_net.control_model)
        patchers = (model, vae.patcher, control_net.control_model_wrapped)
        record = {
            "prompts": [type(prompt).__name__, dict(prompt), copy.deepcopy(prompt), list(prompt.values())],
            "graph": {key: graph.get_node(key) for key in sorted(graph.all_node_ids())},
            "file": [loader["inputs"]["unet_name"], model.label],
            "hidden": [node_id, hidden["extra"], _handled[-1]],
            "attributes": [[repr(type(each)), sorted(vars(each))] for each in (model, vae, control_net, *networks)],
            "patchers": [repr([each.wrappers, each.callbacks, each.attachments, each.parent]) for each in patchers],
            "options": repr(model.model_options),
            "forwards": [name for each in networks for name, part in each.named_modules() if "forward" in vars(part)],
        }
        return {"ui": {"record": [json.dumps(record)]}, "result": (images,)}


def _on_prompt(request: Any) -> Any:
    _handled.append(json.dumps([type(request["prompt"]).__name__, list(request["prompt"].values())]))
    return request


async def _add_last_handler(app: web.Application) -> None:
    PromptServer.instance.add_on_prompt_handler(_on_prompt)


def _package() -> str:
    return nodes.NODE_CLASS_MAPPINGS["LoadAOTIBlocks"].__module__.removesuffix(".nodes.load")


def _functions() -> Iterator[tuple[str, types.FunctionType]]:
    """Yield Quickstep's functions and methods that are loaded, each without its decorators."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{_package()}."):
            classes = [value for value in vars(module).values() if isinstance(value, type)]
            for value in [value for holder in (module, *classes) for value in vars(holder).values()]:
                function = (
                    getattr(value, "__func__", None) or getattr(value, "fget", value) if _is_code(value) else None
                )
                while hasattr(function, "__wrapped__"):
                    function = function.__wrapped__
                if isinstance(function, types.FunctionType) and function.__globals__ is vars(module):
                    yield f"{name.removeprefix(f'{_package()}.')}:{function.__qualname__}", function


def _is_code(value: Any) -> bool:
    return isinstance(value, types.FunctionType | classmethod | staticmethod | property)


def _fail(*args: Any, **kwargs: Any) -> None:
    print("A planted error is raised", flush=True)
    raise RuntimeError("a planted error")


_broken: dict[types.FunctionType, types.CodeType] = {}


@_routes.get("/guest/functions")
async def _list_functions(request: web.Request) -> web.Response:
    return web.json_response(sorted(dict(_functions())))


@_routes.post("/guest/break")
async def _break(request: web.Request) -> web.Response:
    """Mend what was broken, and make the function of this name raise an error, whoever holds it."""
    while _broken:
        function, function.__code__ = _broken.popitem()
    if name := (await request.json()).get("function"):
        function = dict(_functions())[name]
        _broken[function] = function.__code__
        function.__code__ = _fail.__code__.replace(co_freevars=function.__code__.co_freevars)
    return web.json_response({})


_patch_class()
PromptServer.instance.app.on_startup.append(_add_last_handler)
NODE_CLASS_MAPPINGS = {
    each.__name__: each
    for each in (LabelledLoader, ExpandingLoader, PackCompiler, ClassPatcher, NoModels, CountModels, Record)
}
