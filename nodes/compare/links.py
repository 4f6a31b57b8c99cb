"""Walk and edit the links of a prompt."""

import graphlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..boundary.names import node_classes
from ..sources import Output, PromptGraph
from .effects import is_core_saver

Prompt = dict[str, Any]

RESULT_TYPES = ("LATENT", "IMAGE", "VIDEO", "AUDIO")
#: It ends the id of a changed node that stands beside the user's own.
_CHANGED = "-compared"


@dataclass(frozen=True)
class NewNode:
    """A node that takes a model and gives one."""

    class_type: str
    inputs: Mapping[str, Any]


def own_id(node_id: str) -> str:
    """Return the id that a node of `Workflow.prompt` has in the user's workflow."""
    return node_id.removesuffix(_CHANGED)


def part_leading_to(targets: Iterable[str], prompt: Prompt) -> Prompt:
    """Return the prompt with only these nodes and all that they need."""
    needed = PromptGraph(prompt).upstream(targets)
    return {key: node for key, node in prompt.items() if key in needed}


def downstream(starts: Iterable[str], graph: PromptGraph) -> set[str]:
    """Return these nodes, and all that get something from them."""
    found = set(starts)
    for key in graphlib.TopologicalSorter({key: graph.origins(key) for key in graph.classes}).static_order():
        if graph.origins(key) & found:
            found.add(key)
    return found


def _relink(old: Output, new: Output, nodes: Iterable[Mapping[str, Any]]) -> None:
    """Make each input of these nodes that is linked to the `old` output use the `new` one."""
    for inputs in [node["inputs"] for node in nodes]:
        inputs.update({name: list(new) for name, value in inputs.items() if value == list(old)})


def link_past_saving_nodes(prompt: Prompt, fixed: set[str]) -> None:
    """Link the users of ComfyUI's own saving nodes, which pass their input on, straight to that input.

    The prompt is changed in place, except for the `fixed` nodes. The saving nodes stay in it.
    """
    graph = PromptGraph(prompt)
    changeable = [node for key, node in prompt.items() if key not in fixed]
    for key in [key for key, node in prompt.items() if is_core_saver(node["class_type"])]:
        kind = str(next(iter(graph.classes[key].RETURN_TYPES), None))
        inputs = prompt[key]["inputs"]
        links = [value for name, value in inputs.items() if type(value) is list and graph.takes(key, name, kind)]
        if kind in RESULT_TYPES and len(links) == 1:
            _relink((key, 0), tuple(links[0]), changeable)


def beside(part: Prompt, prompt: Prompt) -> Prompt:
    """Return `prompt` with an unchanged part of the user's own. Its own versions of those get new ids, in place.

    ComfyUI drops the cached results of nodes that a prompt lacks. The user's next job would then pay for them again.
    """
    changed = downstream([key for key in part if prompt.get(key, part[key]) != part[key]], PromptGraph(part))
    for key in changed & prompt.keys():
        for slot in range(len(node_classes()[prompt[key]["class_type"]].RETURN_TYPES)):
            _relink((key, slot), (key + _CHANGED, slot), prompt.values())
        prompt[key + _CHANGED] = prompt.pop(key)
    return part | prompt


def classes_along_model(node_id: str, prompt: Prompt) -> set[str]:
    """Name the classes of a node and of those before and after it, following the inputs called "model"."""
    links = PromptGraph(prompt).users.items()
    origins = {user: origin for (origin, _), users in links for user, name in users if name == "model"}

    def chain(key: str) -> list[str]:
        return [key, *chain(origins[key])] if key in origins else [key]

    return {node["class_type"] for key, node in prompt.items() if key in chain(node_id) or node_id in chain(key)}


def insert_after(output: Output, node: NewNode, prompt: Prompt) -> None:
    """Put a new node between a model's output and all its users."""
    key = f"{node.class_type}-after-{output[0]}-{output[1]}"
    _relink(output, (key, 0), prompt.values())
    prompt[key] = {"class_type": node.class_type, "inputs": {**node.inputs, "model": list(output)}}
