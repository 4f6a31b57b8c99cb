"""Where the models, VAEs and ControlNets of a prompt come from, and which nodes they pass through."""

import functools
import graphlib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .boundary.names import node_classes

#: For each type of link, the node that speeds it up.
OUR_NODES = {"MODEL": "ApplyStableFastUnet", "VAE": "ApplyStableFastVAE", "CONTROL_NET": "ApplyStableFastControlNet"}
OURS = {"LoadAOTIBlocks", *OUR_NODES.values()}
_COMPILERS = re.compile(r"compil|tensor_?rt|onediff|velocator", re.IGNORECASE)

#: A node's id, and the number of one of its outputs.
Output = tuple[str, int]


@dataclass(frozen=True)
class Source:
    """An output whose node is not given a link of the same type."""

    node_id: str
    slot: int
    kind: str
    #: It is, or leads to, one of our nodes or another compile node.
    is_already_compiled: bool


def find_sources(prompt: dict[str, Any]) -> list[Source]:
    """Return the outputs at which a prompt's models, VAEs and ControlNets start, if some node takes them.

    Links that ComfyUI would refuse are left out. A prompt that is malformed or has a cycle raises an error.
    """
    graph = PromptGraph(prompt)
    names = {key: prompt[key]["class_type"] for key in graph.classes}
    compilers = {key for key, name in names.items() if name in OURS or _COMPILERS.search(name)}
    leads_to_compiler = {kind: graph.leading_to(compilers, kind) for kind in OUR_NODES}
    sources = []
    for (node_id, slot), users in graph.users.items():
        kind = graph.output_type(node_id, slot)
        if type(kind) is not str or kind not in OUR_NODES or graph.is_given(node_id, kind):
            continue
        if any(graph.takes(*user, kind) for user in users):
            is_already_compiled = node_id in compilers or (node_id, slot) in leads_to_compiler[kind]
            sources.append(Source(node_id, slot, kind, is_already_compiled))
    return sources


def kinds_with_another_compiler(prompt: dict[str, Any]) -> set[str]:
    """Name the types of link that a pack's compile node puts out in this prompt.

    Some compile the network in ways that can't be seen in it, so they are known by their names. ComfyUI's own node
    marks its model, and so need not keep the switch from others. Only MODEL, VAE and CONTROL_NET count, and only nodes
    that another is linked to.
    """
    links = [value for node in prompt.values() for value in node.get("inputs", {}).values() if type(value) is list]
    used = {link[0] for link in links if link and type(link[0]) is str}
    names = {str(prompt[key].get("class_type")) for key in used & prompt.keys()} - {"TorchCompileModel"}
    outputs = [getattr(node_classes().get(name), "RETURN_TYPES", ()) for name in names if _COMPILERS.search(name)]
    return {str(kind) for kinds in outputs for kind in kinds} & OUR_NODES.keys()


def with_only_cached_users(prompt: dict[str, Any], outputs: list[str], cached: set[str]) -> set[str]:
    """Name those of our nodes that were cached, and whose output reaches no node that ran.

    Only nodes that the `outputs` need count. One may get the output at first hand, or within a guider or a
    conditioning.
    """
    needed = _needed_by(outputs, prompt)
    graph = PromptGraph(needed)
    ran = needed.keys() - cached
    carriers = {"MODEL": ["GUIDER"], "VAE": ["GUIDER"], "CONTROL_NET": ["GUIDER", "CONDITIONING"]}
    used = {kind: graph.leading_to(ran, kind, *others) for kind, others in carriers.items()}
    ours = [key for key in cached & needed.keys() if needed[key]["class_type"] in OURS]
    return {key for key in ours if (key, 0) not in used[graph.output_type(key, 0)]}


def for_other_outputs(prompt: dict[str, Any], outputs: list[str]) -> set[str]:
    """Name the nodes that lead only to output nodes which the job has left out, as "Run selected" does."""
    others = [key for key, node in prompt.items() if getattr(node_classes().get(node["class_type"]), "OUTPUT_NODE", 0)]
    return _needed_by(others, prompt).keys() - _needed_by(outputs, prompt).keys()


def _needed_by(outputs: list[str], prompt: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a prompt that these nodes need. Unlike `PromptGraph`, this reads nothing of the rest."""
    needed: dict[str, Any] = {}
    waiting = list(outputs)
    while waiting:
        key = waiting.pop()
        if key not in needed:
            needed[key] = prompt[key]
            waiting += [value[0] for value in prompt[key]["inputs"].values() if type(value) is list]
    return needed


class PromptGraph:
    """The nodes of a prompt that this ComfyUI has, and the links between them."""

    def __init__(self, prompt: dict[str, Any]) -> None:
        self._prompt = prompt
        known = node_classes()
        self.classes = {
            key: known[node["class_type"]] for key, node in prompt.items() if node.get("class_type") in known
        }
        self._links: dict[str, dict[str, Output]] = {
            key: {name: (link[0], link[1]) for name, link in prompt[key]["inputs"].items() if self._is_link(link)}
            for key in self.classes
        }
        #: For each output, the id of each node that it goes to, and the name of the input there.
        self.users: dict[Output, list[tuple[str, str]]] = defaultdict(list)
        for node_id, links in self._links.items():
            for name, output in links.items():
                self.users[output].append((node_id, name))
        origins = {node_id: [origin for origin, _ in links.values()] for node_id, links in self._links.items()}
        graphlib.TopologicalSorter(origins).prepare()  # raises CycleError if the links form a cycle
        self._declared = functools.cache(_declared_inputs)  # a loader lists its folder for each answer

    def _is_link(self, value: Any) -> bool:
        """Say whether an input's value is `[node id, slot]` for an output that exists."""
        if type(value) is not list or list(map(type, value)) != [str, int]:
            return False
        node_id, slot = value
        return node_id in self.classes and 0 <= slot < len(self.classes[node_id].RETURN_TYPES)

    def origins(self, node_id: str) -> set[str]:
        """Name the nodes that a node gets its inputs from."""
        return {origin for origin, _ in self._links[node_id].values()}

    def upstream(self, targets: Iterable[str]) -> set[str]:
        """Name these nodes, and all that they need."""
        found: set[str] = set()
        waiting = list(targets)
        while waiting:
            node_id = waiting.pop()
            if node_id not in found:
                found.add(node_id)
                waiting += self.origins(node_id)
        return found

    def output_type(self, node_id: str, slot: int) -> Any:
        """Return the type that a node's class declares for an output, such as "MODEL"."""
        return self.classes[node_id].RETURN_TYPES[slot]

    def input_type(self, node_id: str, name: str) -> Any:
        """Return the type that a node's class declares for an input, or "*" if it declares none."""
        return self._declared(self.classes[node_id]).get(name, ["*"])[0]

    def takes(self, node_id: str, name: str, kind: str) -> bool:
        """Say whether a node's input accepts a link of this type."""
        return _may_be(self.input_type(node_id, name), kind)

    def is_given(self, node_id: str, kind: str) -> bool:
        """Say whether any link into a node has this type, at the output or at the input."""
        linked = [name for name, value in self._prompt[node_id]["inputs"].items() if type(value) is list]
        received = [self.output_type(*link) for link in self._links[node_id].values()]
        return kind in map(str, received + [self.input_type(node_id, name) for name in linked])

    def leading_to(self, targets: Iterable[str], *kinds: str) -> set[Output]:
        """Find the outputs of these kinds that reach a target, through patches, switches and reroutes.

        A target is a node's id. An output of a wildcard type counts as any kind.
        """
        found: set[Output] = set()
        waiting = list(targets)
        met = set(waiting)
        while waiting:
            for output in self._links.get(waiting.pop(), {}).values():
                if any(_may_be(self.output_type(*output), kind) for kind in kinds):
                    found.add(output)
                    origin, _ = output
                    if origin not in met:
                        met.add(origin)
                        waiting.append(origin)
        return found


def _declared_inputs(node_class: Any) -> dict[str, Any]:
    """Return a node class's required and optional inputs, by name."""
    declared = node_class.INPUT_TYPES()
    return {**declared.get("optional", {}), **declared.get("required", {})}


def _may_be(declared: Any, kind: str) -> bool:
    """Say whether a declared type admits `kind`. It may be a wildcard, or several types with commas between them."""
    return any(name.strip() in (kind, "*") or name.startswith("COMFY_MATCHTYPE") for name in str(declared).split(","))
