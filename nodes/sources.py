"""Where the models, VAEs and ControlNets of a prompt come from, and which nodes they pass through."""

import graphlib
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

#: For each type of link, the node that speeds it up and that node's input.
OUR_NODES = {
    "MODEL": ("ApplyStableFastUnet", "model"),
    "VAE": ("ApplyStableFastVAE", "vae"),
    "CONTROL_NET": ("ApplyStableFastControlNet", "control_net"),
}
OURS = {"LoadAOTIBlocks", *[name for name, _ in OUR_NODES.values()]}
# Some compile nodes change the loader's network in place, so they must be known before they run, by their names.
_COMPILERS = re.compile(r"compil|tensor_?rt|onediff|velocator", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """An output whose node is not given a link of the same type."""

    node_id: str
    slot: int
    kind: str
    #: The nodes that it is linked to, each with the name of its input.
    users: list[tuple[str, str]]
    reaches_our_node: bool
    reaches_another_compiler: bool


def find_sources(prompt: dict[str, Any]) -> list[Source]:
    """Links that ComfyUI would refuse are left out. A prompt that is malformed or has a cycle raises an error."""
    graph = _Graph(prompt)
    sources = []
    for (node_id, slot), users in graph.users.items():
        kind = graph.output_type(node_id, slot)
        if type(kind) is not str or kind not in OUR_NODES or graph.is_given(node_id, kind):
            continue
        fitting = [user for user in users if graph.takes(*user, kind)]
        names = {prompt[each]["class_type"] for each in graph.downstream(node_id, slot, kind) | {node_id}}
        if fitting:
            sources.append(Source(node_id, slot, kind, fitting, bool(names & OURS), any(map(_COMPILERS.search, names))))
    return sources


def users_of(prompt: dict[str, Any], node_id: str, outputs: list[str]) -> set[str]:
    """Name the nodes that get the output of one of ours, at first hand or within something else, and lead somewhere."""
    needed, waiting = dict[str, Any](), list(outputs)
    while waiting:
        if (key := waiting.pop()) not in needed:
            needed[key] = prompt[key]
            waiting += [value[0] for value in prompt[key]["inputs"].values() if type(value) is list]
    kind = (graph := _Graph(needed)).output_type(node_id, 0)
    return graph.downstream(node_id, 0, kind, "GUIDER", *["CONDITIONING"] * (kind == "CONTROL_NET"))


class _Graph:
    def __init__(self, prompt: dict[str, Any]) -> None:
        self._prompt, known = prompt, sys.modules["nodes"].NODE_CLASS_MAPPINGS
        self._classes = {
            key: known[node["class_type"]] for key, node in prompt.items() if node.get("class_type") in known
        }
        self._links = {
            key: {name: link for name, link in prompt[key]["inputs"].items() if self._is_link(link)}
            for key in self._classes
        }
        self.users: dict[tuple[str, int], list[tuple[str, str]]] = defaultdict(list)
        for node_id, links in self._links.items():
            for name, (origin, slot) in links.items():
                self.users[origin, slot].append((node_id, name))
        origins = {node_id: [origin for origin, _ in links.values()] for node_id, links in self._links.items()}
        graphlib.TopologicalSorter(origins).prepare()

    def _is_link(self, value: Any) -> bool:
        is_pair = type(value) is list and list(map(type, value)) == [str, int] and value[0] in self._classes
        return is_pair and 0 <= value[1] < len(self._classes[value[0]].RETURN_TYPES)

    def output_type(self, node_id: str, slot: int) -> Any:
        return self._classes[node_id].RETURN_TYPES[slot]

    def _input_type(self, node_id: str, name: str) -> Any:
        declared = self._classes[node_id].INPUT_TYPES()
        return {**declared.get("optional", {}), **declared.get("required", {})}.get(name, ["*"])[0]

    def takes(self, node_id: str, name: str, kind: str) -> bool:
        return _may_be(self._input_type(node_id, name), kind)

    def is_given(self, node_id: str, kind: str) -> bool:
        linked = [name for name, value in self._prompt[node_id]["inputs"].items() if type(value) is list]
        received = [self.output_type(*link) for link in self._links[node_id].values()]
        return kind in map(str, received + [self._input_type(node_id, name) for name in linked])

    def downstream(self, node_id: str, slot: int, *kinds: str) -> set[str]:
        """Follow an output through patches, switches and reroutes."""
        found, waiting = set[str](), [(node_id, slot)]
        while waiting:
            for user in {user for user, _ in self.users.get(waiting.pop(), [])} - found:
                found.add(user)
                outputs = enumerate(self._classes[user].RETURN_TYPES)
                waiting += [(user, index) for index, output in outputs if any(_may_be(output, kind) for kind in kinds)]
        return found


def _may_be(declared: Any, kind: str) -> bool:
    return any(name.strip() in (kind, "*") or name.startswith("COMFY_MATCHTYPE") for name in str(declared).split(","))
