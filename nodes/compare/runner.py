"""Run a contender once on ComfyUI's own executor, and measure that run."""

import asyncio
import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import comfy.model_management
import psutil

from ...compilers.devices import device_for
from ...compilers.runtime.status import STATUS
from ...compilers.support.errors import UserError, summary
from ...switch import read_switch
from ..boundary.names import node_classes
from ..comfy.run import suspended
from ..everywhere import run_switched
from ..jobs import recording
from .contenders import Contender
from .effects import CAPTURE, effect_of
from .links import Prompt, own_id
from .workflow import Workflow, title_of

_MEMORY_POLL_SECONDS = 0.05


@dataclass
class Measured:
    """What one run of a contender took and gave."""

    seconds: float = 0.0
    #: By the id and the title of each node that ran.
    node_seconds: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    peak_bytes: int = 0
    #: What each capture got, by its index. A list among a node's outputs gives several values.
    values: dict[int, list[Any]] = field(default_factory=lambda: defaultdict(list))


class Runner:
    """Runs contenders on the thread of ComfyUI's jobs. It shares their cached results, so no model loads twice."""

    def __init__(self, executor: Any, workflow: Workflow, job_id: str, extra_data: Mapping[str, Any]) -> None:
        self._executor, self._workflow, self._job_id, self._extra_data = executor, workflow, job_id, extra_data
        self._device = device_for(comfy.model_management.get_torch_device())

    def run(self, contender: Contender) -> Measured:
        """Run and measure a contender. Raise UserError if the workflow fails, and ComfyUI's own error for Cancel."""
        prompt, outputs = self._workflow.prompt(contender.nodes, contender.our_inputs)
        executor, measured = self._executor, Measured()
        listener = _Listener(executor.server, self._workflow, self._device.clock)
        extra_data = {**self._extra_data, "client_id": self._job_id}
        switch = {"everywhere": contender.uses_quickstep, "build_in_background": False, **contender.our_inputs}

        def execute() -> None:
            type(executor).execute(executor, prompt, self._job_id, extra_data, outputs)

        with contextlib.ExitStack() as stack:
            stack.enter_context(_capturing(measured))
            self._validate(prompt, outputs)
            stack.enter_context(listener.standing_in(executor, self._job_id))
            stack.enter_context(self._watching_memory(measured))
            stack.enter_context(recording(self._job_id))
            if not contender.uses_quickstep:
                stack.enter_context(suspended())
            started = self._device.clock()
            run_switched(execute, prompt, read_switch(STATUS) | switch)
            ended = self._device.clock()
        self._require_success(prompt, listener)

        measured.seconds = ended - started
        for (node_id, start), (_, end) in pairwise([*listener.starts, ("", ended)]):
            if node_id in prompt and node_id not in outputs:
                measured.node_seconds[own_id(node_id), title_of(prompt[node_id])] += end - start
        return measured

    def _validate(self, prompt: Prompt, outputs: list[str]) -> None:
        """Raise UserError if ComfyUI refuses what the outputs need. It also converts inputs to their declared types."""
        validation = sys.modules["execution"].validate_prompt(self._job_id, prompt, outputs)
        is_valid, error, _, by_node = asyncio.run(validation)
        for node_id, node in by_node.items():
            faults = "; ".join(f"{each['message']} ({each['details']})" for each in node["errors"])
            raise UserError(f"ComfyUI refused “{title_of(prompt[node_id])}”: {summary(faults, 300)}.")
        if not is_valid:
            raise UserError(f"ComfyUI refused the workflow: {summary(error['message'], 300)}.")

    def _require_success(self, prompt: Prompt, listener: "_Listener") -> None:
        """Raise if the last run was cancelled, was stopped before a paid node, or failed."""
        events = dict(self._executor.status_messages)
        if "execution_interrupted" in events:
            raise comfy.model_management.InterruptProcessingException
        if listener.refusal:
            raise UserError(listener.refusal)
        if error := events.get("execution_error"):
            message = summary(error["exception_message"].strip().partition("\n")[0], 300).removesuffix(".")
            raise UserError(f"The workflow failed in “{title_of(prompt[error['node_id']])}”: {message}.")

    @contextlib.contextmanager
    def _watching_memory(self, measured: Measured) -> Iterator[None]:
        """Note the peak on the whole card, since dynamic VRAM bypasses torch. On a CPU, note that of this process.

        The bytes go into `measured.peak_bytes`. They are sampled every 50 ms, so a shorter peak may be missed.
        """
        is_over, total = threading.Event(), comfy.model_management.get_total_memory(self._device.place)

        def watch() -> None:
            """Raise the peak to the memory in use, again and again, until the run is over."""
            while True:
                is_gpu = self._device.is_gpu
                used = total - self._device.free_memory() if is_gpu else psutil.Process().memory_info().rss
                measured.peak_bytes = max(measured.peak_bytes, int(used))
                if is_over.wait(_MEMORY_POLL_SECONDS):
                    return

        watcher = threading.Thread(target=watch, daemon=True, name="quickstep-memory")
        watcher.start()
        try:
            yield
        finally:
            is_over.set()
            watcher.join()


class _Listener:
    """Stands for the server while the executor runs. It notes when each node starts, and tells no client."""

    def __init__(self, server: Any, workflow: Workflow, clock: Callable[[], float]) -> None:
        self._server, self._workflow, self._clock = server, workflow, clock
        self.starts: list[tuple[str, float]] = []
        #: Why it has stopped the run, if it has.
        self.refusal: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)

    @contextlib.contextmanager
    def standing_in(self, executor: Any, client_id: str) -> Iterator[None]:
        """Stand for the executor's server. Samplers send previews through the real one, so it gets an absent client."""
        executor.server, self._server.client_id = self, client_id
        try:
            yield
        finally:
            executor.server, self._server.client_id = self._server, None

    def send_sync(self, event: Any, data: Any, *recipient: Any) -> None:
        """Note a node's start, or raise UserError if it must not run. A cached node sends no "executing".

        No event is passed on to the server.
        """
        if event != "executing" or data["node"] is None:
            return
        live_prompt = sys.modules["comfy_execution.progress"].get_progress_state().dynprompt
        if not self.starts:
            self._follow_expansions(live_prompt)
        node = live_prompt.get_node(data["node"])
        if effect := effect_of(node["class_type"]):
            self.refusal = (
                f"Compare stopped before “{title_of(node)}”, which {effect}. It never runs such a node, so bypass it. "
                "Or set its seed to “fixed”, queue the workflow once, and compare from the panel. That reuses the "
                "node's result, unless ComfyUI runs with --cache-none."
            )
            raise UserError(self.refusal)
        self.starts.append((data["display_node"], self._clock()))

    def _follow_expansions(self, live_prompt: Any) -> None:
        """Pass the nodes that are added during this run through `Workflow.expanded`. Each run has its own prompt."""
        add = live_prompt.add_ephemeral_node

        def add_expanded(node_id: str, node: Mapping[str, Any], parent_id: str, *others: Any) -> None:
            add(node_id, self._workflow.expanded(node, live_prompt.get_real_node_id(parent_id)), parent_id, *others)

        live_prompt.add_ephemeral_node = add_expanded


class _CaptureNode:
    """Hands its input to the run that is being measured."""

    CATEGORY, FUNCTION, RETURN_TYPES = "_for_testing", "take", ()
    OUTPUT_NODE = DEPRECATED = True  # a page that loads meanwhile hides a deprecated node
    measured = Measured()

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        """Declare a value of any type, and the index of its capture."""
        return {"required": {"value": ("*", {}), "index": ("INT", {})}}

    @classmethod
    def VALIDATE_INPUTS(cls, input_types: Any) -> bool:
        """Accept a link of any type."""
        return True

    def take(self, value: Any, index: int) -> tuple[()]:
        """Add a value to the run's captured ones."""
        self.measured.values[index].append(value)
        return ()


@contextlib.contextmanager
def _capturing(measured: Measured) -> Iterator[None]:
    """Within this context, ComfyUI knows the node that captures results."""
    node_classes()[CAPTURE], _CaptureNode.measured = _CaptureNode, measured
    try:
        yield
    finally:
        del node_classes()[CAPTURE]
        _CaptureNode.measured = Measured()
