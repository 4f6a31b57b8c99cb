"""Warm the contenders up, let them take turns, and gather what each has shown."""

import contextlib
import functools
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import comfy.model_management
import torch

from ...compilers.devices import device_for
from ...compilers.support.environment import VERSION, variable
from ...compilers.support.errors import UserError
from ...compilers.support.machine import processor_name
from ...compilers.support.turns import differ_clearly, speedup, take_turns
from ..comfy.memory import release_all
from ..jobs import networks_of
from .contenders import PLAIN, QUICKSTEP, Contender, best_together
from .media import write_media
from .outputs import Result, distance, results_of
from .runner import Measured, Runner
from .schedule import Schedule
from .steps import ReferenceSteps
from .workflow import Workflow


@dataclass
class _Findings:
    """What is known of one contender so far."""

    contender: Contender
    seconds: list[float] = field(default_factory=list)
    node_seconds: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    warm_seconds: float = 0.0
    peak_bytes: int | None = None
    distances: list[float] = field(default_factory=list)
    step_error: float | None = None
    media: list[dict[str, Any]] = field(default_factory=list)
    #: What Quickstep did for each network, in words and in numbers.
    lines: list[str] = field(default_factory=list)
    networks: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None


class Measurement:
    """Runs all contenders of one Compare job, and writes their media into its folder."""

    def __init__(self, runner: Runner, workflow: Workflow, schedule: Schedule, job_id: str, folder: Path) -> None:
        self._runner, self._workflow, self._schedule = runner, workflow, schedule
        self._job_id, self._folder = job_id, folder
        self._steps, self._reference = ReferenceSteps(), list[Result]()
        self._findings: dict[str, _Findings] = {}
        #: An emulated device's times would say nothing about a real one.
        self._is_timed = not variable("QUICKSTEP_EMULATED")

    def take(self, others: Sequence[Contender]) -> dict[str, Any]:
        """Measure plain ComfyUI, Quickstep and the `others`. Return the result as plain data.

        The fastest of the `others` may also be tried together. One of them that fails is only noted, but a failure of
        the first two raises UserError.
        """
        self._warm_up_reference()
        self._schedule.set_rounds(self._findings[PLAIN.name].warm_seconds if self._is_timed else None)
        for contender in (QUICKSTEP, *others):
            self._warm_up(contender)
        working = [each for each in self._findings.values() if each.error is None]
        seconds = {each.contender.name: each.warm_seconds for each in working}
        if self._is_timed and (together := best_together(seconds, [each.contender for each in working])):
            self._schedule.contenders += 1
            self._warm_up(together)
        entrants = {name: functools.partial(self._take_turn, each) for name, each in self._findings.items()}
        times = take_turns(entrants, self._schedule.rounds)
        for name, findings in self._findings.items():
            findings.seconds = times[name] if self._is_timed and findings.error is None else []
        if any(self._findings[PLAIN.name].distances):  # some of each step error is then the workflow's own
            self._follow_reference(self._findings[PLAIN.name], "Checking")
        return self._result()

    def _run(self, contender: Contender, activity: str) -> Measured:
        """Run a contender once, as a step of the schedule. Raise if the user has cancelled."""
        with self._schedule.run(f"{activity} {contender.name}"):
            comfy.model_management.throw_exception_if_processing_interrupted()
            return self._runner.run(contender)

    def _warm_up_reference(self) -> None:
        """Run plain ComfyUI twice, and keep the second run as the reference. Its memory holds nothing of ours.

        Raise UserError if it gives no result.
        """
        release_all()
        self._run(PLAIN, "Warming up")
        with self._steps.recording():
            measured = self._run(PLAIN, "Warming up")
        self._reference = results_of(self._workflow.captures, measured.values)
        if not self._reference:
            raise UserError("The workflow gave no picture, video, sound or latent, so there is nothing to compare.")
        findings = self._findings[PLAIN.name] = _Findings(PLAIN, step_error=0.0 if self._steps.count else None)
        findings.warm_seconds, findings.peak_bytes = measured.seconds, measured.peak_bytes
        findings.media = [self._media(0, number, each, None) for number, each in enumerate(self._reference)]

    def _warm_up(self, contender: Contender) -> None:
        """Run a contender twice: once to build, and once to end Quickstep's own timings and measure its step error."""
        findings = self._findings[contender.name] = _Findings(contender)
        with self._unless_it_fails(findings):
            self._run(contender, "Warming up")
            findings.warm_seconds = self._follow_reference(findings, "Warming up")

    def _follow_reference(self, findings: _Findings, activity: str) -> float:
        """Run a contender along the reference's steps, note its step error, and return the run's seconds."""
        with self._steps.following() as mean_error:
            seconds = self._run(findings.contender, activity).seconds
        findings.step_error = mean_error()
        return seconds

    def _take_turn(self, findings: _Findings) -> float:
        """Make one timed run of a contender, and return its seconds, or 0 if it has failed.

        The results of its first turn are kept, and their media written.
        """
        if findings.error is None:
            with self._unless_it_fails(findings):
                measured = self._run(findings.contender, "Timing" if self._is_timed else "Running")
                for node, seconds in measured.node_seconds.items():
                    findings.node_seconds[node].append(seconds)
                if not findings.distances:
                    self._keep_results(findings, measured)
                return measured.seconds
        return 0.0

    @contextlib.contextmanager
    def _unless_it_fails(self, findings: _Findings) -> Iterator[None]:
        """Note a faster setting's failure within this context, and go on. That of the first two ends the job.

        Only a UserError counts as a failure. Other errors pass through.
        """
        try:
            yield
        except UserError as error:
            if findings.contender is PLAIN:
                raise
            if findings.contender is QUICKSTEP:
                raise UserError(f"{error} That happened only with Quickstep.") from error
            findings.error = str(error)
            self._schedule.contenders -= 1

    def _keep_results(self, findings: _Findings, measured: Measured) -> None:
        """Note a run's distances from the reference, its memory and its reports, and write its media.

        For plain ComfyUI only the distances are noted. Raise UserError if the number of results has changed.
        """
        results = results_of(self._workflow.captures, measured.values)
        if len(results) != len(self._reference):
            raise UserError("The workflow gives another number of results from run to run.")
        pairs = list(zip(results, self._reference, strict=True))
        findings.distances = [distance(result.tensor, reference.tensor) for result, reference in pairs]
        if findings.contender is PLAIN:
            return
        place = list(self._findings).index(findings.contender.name)
        findings.media = [self._media(place, number, *pair) for number, pair in enumerate(pairs)]
        findings.peak_bytes = measured.peak_bytes
        networks = networks_of(self._job_id) if findings.contender.uses_quickstep else []
        findings.lines = [f"{each.title}: {'. '.join(each.headline_and_reason())}" for each in networks]
        findings.networks = [each.as_numbers() for each in networks]

    def _media(self, place: int, number: int, result: Result, reference: Result | None) -> dict[str, Any]:
        """Write the files of result `number` of the contender at `place`, and return their names."""
        return write_media(result, reference, self._folder, f"{place}-{number}")

    def _result(self) -> dict[str, Any]:
        """Return all findings as plain data, with the winner between plain ComfyUI and Quickstep."""
        contenders = [self._as_data(findings) for findings in self._findings.values()]
        plain, ours, *_ = contenders
        winner = (ours if ours["speedup"] > 1 else plain)["name"] if ours["differs_clearly"] else None
        places = self._workflow.model_outputs
        return {
            "contenders": contenders,
            "winner": winner,
            "is_timed": self._is_timed,
            "rounds": self._schedule.rounds,
            "outputs": [{"title": each.title, "kind": each.kind, "size": each.size} for each in self._reference],
            "places": [{"node": key, "slot": slot, "type": self._workflow.class_of(key)} for key, slot in places],
            "notes": self._workflow.notes,
            "setup": self._setup(),
        }

    def _as_data(self, findings: _Findings) -> dict[str, Any]:
        """Return one contender's entry of the result. docs/reference.md lists its fields."""
        contender, seconds, reference = findings.contender, findings.seconds, self._findings[PLAIN.name].seconds
        node_seconds = findings.node_seconds if seconds else {}
        return {
            "name": contender.name,
            "seconds": statistics.median(seconds) if seconds else None,
            "distance": None if findings.error else max(findings.distances),
            "step_error": findings.step_error,
            "all_seconds": seconds,
            "speedup": speedup(seconds, reference) if seconds else None,
            "differs_clearly": bool(seconds) and differ_clearly(seconds, reference),
            "peak_bytes": findings.peak_bytes,
            "nodes": [
                {"id": node_id, "title": title, "seconds": statistics.median(each)}
                for (node_id, title), each in node_seconds.items()
                if 2 * len(each) > len(seconds)  # the others ran only because ComfyUI had dropped a cached result
            ],
            "media": [] if findings.error else findings.media,
            "lines": findings.lines,
            "networks": findings.networks,
            "error": findings.error,
            "change": {
                "uses_quickstep": contender.uses_quickstep,
                "nodes": list(map(asdict, contender.nodes)),
                "our_inputs": dict(contender.our_inputs),
            },
        }

    def _setup(self) -> dict[str, Any]:
        """Describe the machine and the work, with nothing that the user has typed or named."""
        device = device_for(comfy.model_management.get_torch_device())
        return {
            "device": device.model_name if device.is_gpu else processor_name(),
            "is_gpu": device.is_gpu,
            "system": device.description["system"],
            "quickstep": VERSION,
            "comfyui": getattr(sys.modules.get("comfyui_version"), "__version__", "unknown"),
            "torch": str(torch.__version__),
            "family": ", ".join(self._steps.families),
            "weights": ", ".join(self._steps.weight_formats),
            "size": self._reference[0].size,
            "steps": self._steps.count,
        }
