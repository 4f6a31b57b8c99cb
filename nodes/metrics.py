"""The process's status in the text format of Prometheus."""

from collections.abc import Mapping

from ..compilers.runtime.backlog import BACKLOG
from ..compilers.runtime.status import STATUS
from ..compilers.support.reasons import Code

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_COUNTERS = {
    "runs": "Runs of a network, such as one sampling or one decode.",
    "builds": "Packages that were built.",
    "comparisons": "Block calls that were compared with the eager block.",
    "captures": "CUDA graphs that were captured.",
    "replays": "Replays of CUDA graphs.",
    "timed_kernels": "Times that an attention kernel was timed.",
}


def metrics() -> str:
    """Return all metrics. Their labels are our own constants, and never hold a user's text."""
    status = STATUS.report()
    calls = {f'outcome="{outcome}"': status[f"{outcome}_calls"] for outcome in ("compiled", "eager")}
    phases = {f'phase="{phase}"': seconds for phase, seconds in status["seconds"].items()}
    codes = {f'code="{code.value}"': status["codes"].get(code.value, 0) for code in Code}
    saved = {"": status["estimated_seconds_saved"]}
    families = [_family(f"{name}_total", "counter", text, {"": status[name]}) for name, text in _COUNTERS.items()]
    families += [
        _family("block_calls_total", "counter", "Calls of blocks.", calls),
        _family("work_seconds_total", "counter", "Time spent on Quickstep's own work.", phases),
        _family("reasons_total", "counter", "Runs, and events outside runs, that had this code.", codes),
        _family("estimated_saved_seconds", "gauge", "The estimated time saved, less the overhead.", saved),
        _family("backlog", "gauge", "Block calls that are still being prepared in the background.", {"": BACKLOG.size}),
    ]
    return "".join(families)


def _family(name: str, kind: str, text: str, samples: Mapping[str, float]) -> str:
    """Return the text of one metric. `samples` maps each label, or "" for none, to its value."""
    name = f"quickstep_{name}"
    lines = [f"# HELP {name} {text}", f"# TYPE {name} {kind}"]
    lines += [f"{name}{{{label}}} {value}" if label else f"{name} {value}" for label, value in samples.items()]
    return "\n".join(lines) + "\n"
