"""The switch: put our nodes after each source of a prompt, on its way to ComfyUI's queue."""

import contextlib
from typing import Any

from ..compilers.runtime.status import STATUS
from ..compilers.support.digests import digest
from ..compilers.support.errors import MALFORMED, UserError
from ..compilers.support.switch import parse_setting, read_switch
from .comfy import neighbours
from .sources import OUR_NODES, find_sources

_PREFIX = "quickstep-"


def is_implicit(node_id: str | None) -> bool:
    """Say whether the switch added this node. A loop's copy of it has the id within its own."""
    return _PREFIX in str(node_id)


class Rewired(dict[str, Any]):
    """A prompt that runs with our nodes, and is saved without them.

    ComfyUI runs a prompt by looking its nodes up. It writes the same object into pictures, videos and the history as
    JSON, for which `json` asks for `items`. So those still open on a machine that has no Quickstep.
    """

    def __init__(self, prompt: dict[str, Any]) -> None:
        super().__init__(prompt)
        #: The nodes as they were sent, where we have changed them. None stands for one that we have added.
        self._sent: dict[str, Any] = {}

    def items(self) -> Any:
        nodes = {key: self._sent.get(key, node) for key, node in super().items()}
        return {key: node for key, node in nodes.items() if node is not None}.items()

    def insert(self, node_id: str, node: dict[str, Any], users: list[tuple[str, str]]) -> None:
        self[node_id], self._sent[node_id] = node, None
        for user, name in users:
            self._sent.setdefault(user, self[user])
            self[user] = self[user] | {"inputs": self[user]["inputs"] | {name: [node_id, 0]}}


def speed_up(request: Any, server: Any) -> Any:
    """A request that can't be understood goes on as it is, and gets ComfyUI's own answer."""
    if (switch := read_switch(STATUS))["everywhere"]:
        with contextlib.suppress(*MALFORMED):
            wishes = _wishes(request.get("extra_data") or {})
            if _is_wanted(wishes, "everywhere"):
                if hasattr(server, "node_replace_manager"):  # ComfyUI would do this later, to the nodes as sent
                    server.node_replace_manager.apply_replacements(request["prompt"])
                in_background = _is_wanted(wishes, "build_in_background")
                request["prompt"] = _rewired(request["prompt"], switch["attention"], in_background)
    return request


def _wishes(extra_data: dict[str, Any]) -> dict[str, Any]:
    """The page keeps them in the workflow, and a script sends them beside its prompt."""
    wishes: dict[str, Any] = {}
    with contextlib.suppress(*MALFORMED):
        wishes |= extra_data["extra_pnginfo"]["workflow"]["extra"]["quickstep"]
    return wishes | dict(extra_data.get("quickstep", {}))


def _is_wanted(wishes: dict[str, Any], name: str) -> bool:
    try:
        return bool(parse_setting("everywhere", wishes.get(name, True)))
    except UserError:
        STATUS.note(f'A prompt\'s "{name}" for Quickstep is neither true nor false, and was taken as false.')
        return False


def _rewired(prompt: dict[str, Any], attention: str, in_background: bool) -> Rewired:
    rewired = Rewired(prompt)
    for source in find_sources(prompt):
        origin, (class_type, name) = prompt[source.node_id], OUR_NODES[source.kind]
        if source.reaches_another_compiler:
            STATUS.note(f"The switch leaves the {source.kind} of {origin['class_type']} to another compile node.")
        elif neighbours.holds_our_node(class_type):
            inputs = {name: [source.node_id, source.slot], "build_in_background": in_background}
            inputs |= {"enable_cuda_graph": True} if source.kind != "VAE" else {}
            inputs |= {"attention": attention} if source.kind == "MODEL" else {}
            # The id is part of the key of ComfyUI's cached results, so it must not follow the prompt's own numbering.
            values = sorted(str(entry) for entry in origin["inputs"].items() if type(entry[1]) is not list)
            node_id = _PREFIX + digest([origin["class_type"], values, source.slot])[:12]
            while node_id in rewired:
                node_id += "+"
            rewired.insert(node_id, {"class_type": class_type, "inputs": inputs}, source.users)
    return rewired
