"""Turn a user's prompt into one that can run again and again, and saves nothing."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...compilers.support.errors import MALFORMED, UserError
from ..boundary.names import node_classes
from ..sources import OUR_NODES, Output, PromptGraph, find_sources
from .effects import CAPTURE, effect_of, is_core, is_core_saver, is_output, is_paid
from .links import (
    RESULT_TYPES,
    NewNode,
    Prompt,
    beside,
    classes_along_model,
    downstream,
    insert_after,
    link_past_saving_nodes,
    own_id,
    part_leading_to,
)

#: ComfyUI ignores an input that a node doesn't declare, except that a new value makes the node run again.
_TURN = "quickstep_turn"
_FRAME_RATES = ("fps", "frame_rate")
_MAX_CAPTURES = 6
_turns = itertools.count()


@dataclass(frozen=True)
class Capture:
    """A result that an output node would have got."""

    link: Output
    title: str
    #: Set where that node makes a video of its pictures.
    frame_rate: float | None


class Workflow:
    """The part of a prompt that leads to its results. Raises UserError if there is nothing to compare."""

    def __init__(self, prompt: Any) -> None:
        try:
            self._read(copy.deepcopy(prompt))
        except MALFORMED as error:
            raise UserError("The workflow can't be read, or its links form a circle.") from error

    def _read(self, prompt: Prompt) -> None:
        """Find the prompt's captures and the nodes to repeat, and keep the part that they need."""
        if missing := {node["class_type"] for node in prompt.values()} - node_classes().keys():
            raise UserError(f"The workflow has nodes that are not installed: {', '.join(sorted(missing))[:300]}.")
        outputs = [key for key, node in prompt.items() if is_output(node["class_type"])]
        prompt = part_leading_to(outputs, prompt)
        paid = [key for key, node in prompt.items() if is_paid(node["class_type"])]
        self._paid_part = copy.deepcopy(part_leading_to(paid, prompt))
        self._fixed = _leading_to_cached_effects(prompt)
        link_past_saving_nodes(prompt, self._fixed)
        graph = PromptGraph(prompt)
        workers = _workers(prompt, graph)
        self._repeated = downstream(workers, graph)
        first_workers = {key for key in workers if not graph.origins(key) & self._repeated}
        stops = [key for key in prompt if key in self._repeated and effect_of(prompt[key]["class_type"])]
        left_out = downstream(stops, graph)

        running = self._repeated - left_out
        self.captures = _captures(prompt, graph, running, left_out)
        if not self.captures:  # it may end in a mask or a mesh, so take the last results on the way
            running &= graph.upstream(workers - left_out)
            self.captures = _captures(prompt, graph, running, self._repeated - running)
        if not self.captures:
            raise UserError(_why_nothing_compares([prompt[key] for key in stops if key in first_workers]))
        has_users = {node_id for node_id, _ in graph.users}
        self.notes = [
            f"{_with_its_effect(prompt[key])}, so it and all after it were left out."
            for key in stops
            if key in paid or key in has_users
        ]
        if len(self.captures) > _MAX_CAPTURES:
            self.notes.append(f"The workflow has {len(self.captures)} results. The first {_MAX_CAPTURES} are compared.")
            del self.captures[_MAX_CAPTURES:]
        self._prompt = part_leading_to([capture.link[0] for capture in self.captures], prompt)
        self._first_workers = first_workers & self._prompt.keys()
        #: The outputs from which samplers get their models.
        self.model_outputs = _model_outputs(PromptGraph(self._prompt))

    def prompt(self, nodes: Sequence[NewNode], our_inputs: Mapping[str, Any]) -> tuple[Prompt, list[str]]:
        """Return a prompt whose samplers and VAEs run afresh, and the ids of its captures, which alone are to run.

        The `nodes` go before each sampler, unless its model passes one of that class. Those get their inputs instead.
        `our_inputs` go into each "Apply Stable Fast UNet". Our nodes are set to wait for their builds.
        """
        prompt, turn = copy.deepcopy(self._prompt), next(_turns)
        settings = {OUR_NODES["MODEL"]: our_inputs} | {node.class_type: node.inputs for node in nodes}
        for node in [node for key, node in prompt.items() if key not in self._fixed]:
            if node["class_type"] in OUR_NODES.values() and node["inputs"].get("build_in_background"):
                node["inputs"]["build_in_background"] = False
            node["inputs"].update(settings.get(node["class_type"], {}))
        for key in self._first_workers:
            prompt[key]["inputs"][_TURN] = turn
        for output in self.model_outputs:
            present = classes_along_model(output[0], self._prompt)
            for new_node in reversed(nodes):
                if new_node.class_type not in present:
                    insert_after(output, new_node, prompt)
        ids = [f"{CAPTURE}-{index}" for index in range(len(self.captures))]
        for index, (key, capture) in enumerate(zip(ids, self.captures, strict=True)):
            prompt[key] = {"class_type": CAPTURE, "inputs": {"value": list(capture.link), "index": index}}
        return beside(self._paid_part, prompt), ids

    def expanded(self, node: Mapping[str, Any], parent_id: str) -> Mapping[str, Any]:
        """Return what to run for a node that the prompt's node `parent_id` adds while it runs.

        ComfyUI caches such nodes by their own inputs. So the samplers and VAEs among them are made to run afresh too.
        """
        types = node_classes()[node["class_type"]].RETURN_TYPES
        if own_id(parent_id) in self._repeated and any(str(kind) in RESULT_TYPES for kind in types):
            return {**node, "inputs": {**node["inputs"], _TURN: next(_turns)}}
        return node

    def class_of(self, node_id: str) -> str:
        """Return the class name of one of the prompt's nodes."""
        return str(self._prompt[node_id]["class_type"])


def title_of(node: Mapping[str, Any]) -> str:
    """Return a node's title as the user sees it, or else its class name, cut to 100 characters."""
    meta = node.get("_meta")
    return str((isinstance(meta, dict) and meta.get("title")) or node["class_type"])[:100]


def _with_its_effect(node: Mapping[str, Any]) -> str:
    """Say why a node must not run again, as in "“Upscale” is paid for"."""
    return f"“{title_of(node)}” {effect_of(node['class_type'])}"


def _why_nothing_compares(workers_with_effects: Sequence[Mapping[str, Any]]) -> str:
    """Return the message for a workflow without a result that can be made again."""
    if workers_with_effects:
        return (
            f"{_with_its_effect(workers_with_effects[0])}, so Compare can't run it again. "
            "Compare a workflow that has ComfyUI's own nodes in its place."
        )
    return (
        "This workflow makes no picture, video, sound or latent with a model or a VAE on this computer, "
        "so there is nothing to compare."
    )


def _workers(prompt: Prompt, graph: PromptGraph) -> set[str]:
    """Return the nodes that give a picture, video, sound or latent, and lie after a model, a VAE or a ControlNet.

    Those that only prepare a sampler's input, as by encoding a picture, are left out. A new seed doesn't repeat them.
    """
    users = [key for each in find_sources(prompt) for key, _ in graph.users[each.node_id, each.slot]]
    workers = {key for key in downstream(users, graph) if _gives(graph, key, RESULT_TYPES)}
    samplers = {key for key in workers if graph.is_given(key, "MODEL") or graph.is_given(key, "GUIDER")}
    may_sample = samplers | {key for key in workers if not is_core(prompt[key]["class_type"])}
    return workers - (graph.upstream(samplers) - downstream(may_sample, graph))


def _gives(graph: PromptGraph, node_id: str, types: Sequence[str]) -> bool:
    """Say whether a node has an output of one of these types."""
    return any(str(kind) in types for kind in graph.classes[node_id].RETURN_TYPES)


def _leading_to_cached_effects(prompt: Prompt) -> set[str]:
    """Return the nodes with effects before the samplers, other than ComfyUI's savers, and all that they need.

    These must stay unchanged, or ComfyUI would not find their cached results.
    """
    graph = PromptGraph(prompt)
    early = prompt.keys() - downstream(_workers(prompt, graph), graph)
    classes = {key: prompt[key]["class_type"] for key in early}
    return graph.upstream(key for key, name in classes.items() if effect_of(name) and not is_core_saver(name))


def _captures(prompt: Prompt, graph: PromptGraph, repeated: set[str], left_out: set[str]) -> list[Capture]:
    """List the results that go from repeated nodes into those that are left out. Latents come last.

    Only inputs that take a latent, an image, a video or sound count.
    """
    found: dict[Output, Capture] = {}
    for link, users in graph.users.items():
        for user, name in users if link[0] in repeated else ():
            if user in left_out and any(graph.takes(user, name, kind) for kind in RESULT_TYPES):
                rates = [prompt[user]["inputs"].get(each) for each in _FRAME_RATES]
                rate = next((_frame_rate(each) for each in rates if each is not None), None)
                if link not in found or rate:
                    found[link] = Capture(link, title_of(prompt[user]), rate)
    return sorted(found.values(), key=lambda capture: graph.output_type(*capture.link) == "LATENT")


def _frame_rate(value: Any) -> float:
    """Return a frame rate input as a number. A link, or anything but a number above 0 and up to 240, gives 16."""
    return float(value) if type(value) in (int, float) and 0 < value <= 240 else 16.0


def _model_outputs(graph: PromptGraph) -> list[Output]:
    """Find the outputs from which samplers and guiders get a model, except those that lie after another such."""
    outputs = [
        link
        for link, users in graph.users.items()
        if any(
            str(graph.input_type(user, name)) == "MODEL" and _gives(graph, user, (*RESULT_TYPES, "GUIDER"))
            for user, name in users
        )
    ]
    return [link for link in outputs if not graph.leading_to([link[0]], "MODEL") & set(outputs)]
