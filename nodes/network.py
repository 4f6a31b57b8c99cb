"""What one network did in one job, in an artist's words."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

UNUSED = (
    "Nothing went through this node, or another pack runs the model in its own way.",
    "Check that the node's output leads to the sampler.",
)
_NOTHING = "Nothing needs doing."
#: The first pattern that a reason has gives its plain form, and what to do. {reason} is the reason itself.
EXPLANATIONS = {
    "TorchCompileModel": ("Another compile node, TorchCompileModel, runs instead.", "Remove it to use Quickstep."),
    "were never called": UNUSED,
    "this ComfyUI has changed": ("It runs as before, because {reason}.", "Your picture is right."),
    "error of its own": (
        "Quickstep met an error of its own, so the job ran as it does without it.",
        "Please report it with Copy diagnostics in the panel.",
    ),
    "were not found|was not found|does not fit|does not build|needs Triton": (
        "The chosen compiler can't run here: {reason}.",
        "Set the node's backend to auto.",
    ),
    "slower compiled": ("Some parts are faster as they were, so they stay so.", _NOTHING),
    "result differs": (
        "Some parts gave another result when compiled, so they run as before.",
        "Your picture is right. Please report it with Copy diagnostics in the panel.",
    ),
    "differed from the eager block only after": (
        "A part gave another result when compiled, and this was found only in mid-run. It now runs as before.",
        "Make the picture of that run again, and please report it with Copy diagnostics in the panel.",
    ),
    "fused kernels of its own": ("ComfyUI already runs this VAE in a faster way, so it stays so.", _NOTHING),
    "too little free memory|too little memory": (
        "There was too little memory to run some parts compiled.",
        "Close other programs, or use a smaller size.",
    ),
    "MB free|disk space": ("The disk is too full to compile.", "Free a few GB, and queue again."),
    "the build died": (
        "The compiler stopped before it had finished, perhaps for lack of memory.",
        "Close other programs, and queue again.",
    ),
    "the build failed|did not load|failed when compiled": (
        "The compiler failed on some parts, so they run as before.",
        "Try another backend on the node, and report it with Copy diagnostics in the panel.",
    ),
    "keeps changing": (
        "A node changes a value inside the model at every step, and each value would need compiling.",
        "Give that node a fixed strength, or leave it as it is.",
    ),
    "its parts are compiled": (
        "Another node, or the model itself, has code that can't be compiled. The rest is compiled around it.",
        _NOTHING,
    ),
    "": ("Some parts run as before, because {reason}.", _NOTHING),
}
_NOT_LOADED = (
    "Some parts were not loaded. {reason}.",
    'Correct that, or add "Apply Stable Fast UNet" to compile them.',
)


@dataclass(frozen=True)
class Run:
    """One sampling, or one decode."""

    work: int = 0
    share: float = 0.0
    #: How many times as fast a step was, and the seconds saved after those spent on preparing. None means not timed.
    gain: tuple[float, float] | None = None
    #: Why blocks were not compiled, with their names.
    reasons: dict[str, list[str]] = field(default_factory=dict)
    #: The backend, CUDA graphs and attention.
    details: Sequence[str] = ()


class Network:
    def __init__(self, subject: str, node_ids: Sequence[str], announce: Callable[["Network"], None]) -> None:
        self.subject, self.node_ids, self._announce = subject, node_ids, announce
        self._runs: list[Run] = []
        self._name = self._progress = ""
        self._is_running = self._in_background = self._only_loads = False

    @property
    def is_building(self) -> bool:
        return self._in_background and self._progress.startswith("Building")

    def begin(self, name: str, in_background: bool, only_loads: bool) -> None:
        self._name, self._is_running, self._in_background, self._only_loads = name, True, in_background, only_loads
        self._announce(self)

    def progress(self, text: str) -> None:
        if text != self._progress:
            self._progress = text
            self._announce(self)

    def end(self, run: Run) -> None:
        self._runs.append(run)
        self._is_running = False
        self._announce(self)

    def pass_over(self, reason: str) -> None:
        if self._is_running or not self._runs:
            self.end(Run(reasons={reason: ["the whole model"]}))

    def lines(self, state: str) -> list[str]:
        """`state` is the job's. A build in the background outlasts it."""
        if (self._is_running or not self._runs) and state == "running":
            return [self._progress or "Running"]
        progress = [f"In the background: {self._progress}"] if self._in_background and self._progress else []
        if state == "cancelled" or self._is_running or not self._runs:
            return [f"Stopped: the job {'was cancelled' if state == 'cancelled' else 'ended early'}", *progress]
        work = sum(run.work for run in self._runs)
        share = sum(run.share * run.work for run in self._runs) / work if work else self._runs[-1].share
        failures = [self._progress] if "failed" in self._progress and not progress else []
        headline = f"{max(1, int(100 * share + 1e-9))}% compiled" if share else "Not compiled in this run"
        return [headline, *self._gain(), *progress, *failures, *self._explanation()]

    def report(self, state: str) -> dict[str, Any]:
        return {
            "title": f"{self.subject} ({self._name})" if self._name else self.subject,
            "lines": self.lines(state),
            "details": list(dict.fromkeys(line for run in self._runs for line in run.details)),
            "reasons": [{"reason": reason, "blocks": blocks} for reason, blocks in self._reasons().items()],
        }

    def _gain(self) -> list[str]:
        """The ratio is that of the largest run."""
        if not (gains := [run.gain for run in sorted(self._runs, key=lambda run: -run.work) if run.gain]):
            return []
        ratio, saved = gains[0][0], sum(seconds for _, seconds in gains)
        outcome = "saved" if saved >= 0 else "spent on preparing, which later runs mostly skip" if ratio > 1 else "lost"
        return [f"About {ratio:.2f}× as fast, {abs(saved):.1f} s {outcome}"]

    def _reasons(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for reason, blocks in [entry for run in self._runs for entry in run.reasons.items()]:
            found[reason] = list(dict.fromkeys([*found.get(reason, []), *blocks]))
        return found

    def _explanation(self) -> list[str]:
        """Explain the reason that holds for the most blocks."""
        if not (reasons := self._reasons()):
            return []
        reason = max(reasons, key=lambda each: len(reasons[each]))
        words = next(words for pattern, words in EXPLANATIONS.items() if re.search(pattern, reason))
        is_about_loading = self._only_loads and re.match(r"\S*[/\\].*: ", reason)
        return [" ".join(_NOT_LOADED if is_about_loading else words).replace("{reason}", reason)]
