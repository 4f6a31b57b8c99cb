"""The reports of one network in one job, and the lines that an artist reads about them."""

from collections.abc import Callable, Sequence
from typing import Any

from ..compilers.runtime.report import Report, Source
from ..compilers.support.reasons import Code, Reason
from ..compilers.support.reporter import counted
from .words import URGENT, in_words

_GRAPHS = {"model": "CUDA graphs on", "blocks": "CUDA graphs on, block by block", None: "CUDA graphs off"}
_ABOUT_ATTENTION = (Code.ATTENTION_KEPT, Code.KERNEL_DROPPED)


class Network:
    """The reports of all the runs of one network in one job."""

    def __init__(self, subject: str, name: str, node_ids: Sequence[str], announce: Callable[["Network"], None]) -> None:
        """Start with no runs.

        `subject` is "Model", "VAE" or "ControlNet", and `name` is the network's class. `announce` tells the page of a
        change.
        """
        self.subject = subject
        self.name = name
        self.node_ids = node_ids
        self._announce = announce
        self._reports: list[Report] = []
        self._in_background = False

    @property
    def title(self) -> str:
        """The network's name for the user, such as "Model (Flux)"."""
        return f"{self.subject} ({self.name})"

    @property
    def is_preparing(self) -> bool:
        """Whether work for it goes on in the background, which may outlast its job."""
        return self._in_background and any(report.is_preparing for report in self._reports)

    def begin(self, in_background: bool) -> Report:
        """Start a run, and return its report."""
        self._in_background = in_background
        report = Report()
        self._reports.append(report)
        self.announce()
        return report

    def end(self, report: Report) -> None:
        """Finish a run's report, and tell the page."""
        report.finish()
        self.announce()

    def announce(self) -> None:
        """Tell the page that the status has changed."""
        self._announce(self)

    def pass_over(self, reason: Reason, report: Report | None = None) -> None:
        """Note that the whole network ran without us, in the run of this report or in one of its own.

        That run ends. Without a report, a reason that the network already has is ignored.
        """
        if report is None and any(reason in each.reasons for each in self._reports):
            return
        report = report or self.begin(self._in_background)
        report.fall_back(self.name, reason)
        self.end(report)

    def lines(self, state: str) -> list[str]:
        """Return the status, with its headline first. `state` is the job's."""
        reports = list(self._reports)
        is_running = not reports or not all(report.is_finished for report in reports)
        progress = self._progress()
        background = self._background()
        if is_running and state == "running":
            return ["Running", *background] if self._in_background else [progress or "Running"]
        if is_running or state == "cancelled":
            return [f"Stopped: the job {'was cancelled' if state == 'cancelled' else 'ended early'}", *background]
        return [*self.summary(), *background, *self._explanation()]

    def headline_and_reason(self) -> list[str]:
        """Return how much ran compiled, and why the rest did not."""
        return [self.summary()[0], *self._explanation()]

    def summary(self) -> list[str]:
        """Return how much ran compiled, and the gain.

        These are one or two lines: a percentage of the runs' work, and the gain if any call ran compiled.
        """
        reports = list(self._reports)
        work = sum(report.work for report in reports)
        if work:
            share = sum(report.share * report.work for report in reports) / work
        else:
            share = any(report.share for report in reports)
        if share:
            percent = max(1, int(100 * share + 1e-9))  # rounded down, but not by a floating-point error
            headline = f"{percent}% compiled"
        else:
            headline = "Not compiled in this run"
        return [headline, *self._gain()]

    def for_page(self, state: str) -> dict[str, Any]:
        """Return what the panel shows of this network, as JSON data. `state` is the job's."""
        reasons = self._reasons().items()
        return {
            "title": self.title,
            "lines": self.lines(state),
            "background": self._background(),
            "attention": list(dict.fromkeys(line for report in list(self._reports) for line in _attention(report))),
            "details": list(dict.fromkeys(line for report in list(self._reports) for line in _details(report))),
            "reasons": [
                {"reason": each.details, "code": each.code.value, "blocks": blocks} for each, blocks in reasons
            ],
        }

    def as_numbers(self) -> dict[str, Any]:
        """Return the figures and codes of each run, as JSON data for scripts."""
        runs = [report.as_numbers() for report in list(self._reports)]
        return {"subject": self.subject, "class": self.name, "nodes": list(self.node_ids), "runs": runs}

    def _progress(self) -> str:
        """Return the progress text of the latest run that has one, or ""."""
        return next((report.progress for report in reversed(self._reports) if report.progress), "")

    def _background(self) -> list[str]:
        """Return a line on the work that goes on in the background, if there is any."""
        progress = self._progress()
        return [f"In the background. {progress}"] if progress and self._in_background else []

    def _gain(self) -> list[str]:
        """Return a line with the speedup of the largest run and the seconds saved in all, if any ran compiled.

        If the largest run has no gain yet, the line says only that.
        """
        compiled = sorted([report for report in self._reports if report.compiled_calls], key=lambda each: -each.work)
        gains = list(filter(None, [report.gain() for report in compiled]))
        if not compiled:
            return []
        if compiled[0].gain() is None:
            return ["The gain shows once a second run of this size has been timed"]
        ratio = gains[0].ratio
        saved = sum(gain.seconds_saved for gain in gains)
        if saved >= 0:
            outcome = "saved"
        elif ratio > 1:
            outcome = "spent on preparing, which later runs mostly skip"
        else:
            outcome = "lost"
        return [f"An estimated {ratio:.2f}× as fast, {abs(saved):.1f} s {outcome}"]

    def _reasons(self) -> dict[Reason, list[str]]:
        """Return the blocks that ran eagerly in any run, by reason."""
        found: dict[Reason, list[str]] = {}
        entries = [entry for report in list(self._reports) for entry in list(report.reasons.items())]
        for reason, blocks in entries:
            found[reason] = list(dict.fromkeys([*found.get(reason, []), *blocks]))
        return found

    def _explanation(self) -> list[str]:
        """Explain the most urgent reason, or else the one that holds for the most blocks.

        The list has one line, or none if no block ran eagerly. Preparing comes after all other reasons.
        """
        reasons = self._reasons()
        urgent = [reason for code in URGENT for reason in reasons if reason.code is code]
        usual = sorted(reasons, key=lambda reason: (reason.code is Code.PREPARING, -len(reasons[reason])))
        return [in_words(reason) for reason in [*urgent, *usual][:1]]


def _details(report: Report) -> list[str]:
    """Return the panel's lines on a run's backends, CUDA graphs and comparisons."""
    lines = []
    if report.compiled_calls:
        lines += [f"Backend: {' and '.join(sorted(report.backends))}", _GRAPHS[report.graphs]]
    if report.agreements:
        calls = counted(report.agreements, "call")
        lines.append(f"Compared with ComfyUI's own code: {calls}, at most {report.largest_difference:.3%} apart")
    return lines


def _attention(report: Report) -> list[str]:
    """Return the panel's lines on the attention kernels that a run chose, kept or dropped."""
    lines = []
    if report.kernels:
        ratio = report.ratio_of(Source.ATTENTION)
        gain = f", an estimated {ratio:.2f}× as fast as the default" if ratio not in (None, 1) else ""
        lines.append(f"Attention: {' and '.join(report.kernels)}{gain}")
    return lines + [remark.details for remark in list(report.remarks) if remark.code in _ABOUT_ATTENTION]
