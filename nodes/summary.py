"""The lines that a node shows after a run."""

from ..compilers.session import Session

_GRAPHS = {"model": "CUDA graphs on", "blocks": "CUDA graphs on, block by block", None: "CUDA graphs off"}


def summarise(session: Session) -> str:
    tally = session.tally
    if tally.compiled_calls:
        graphs = _GRAPHS[session.replays.level if session.replays else None]
        lines = [f"{' and '.join(tally.backends)}: {int(tally.share * 100)}% of blocks compiled, {graphs}"]
    else:
        lines = ["Not compiled in this run"]
    if gain := tally.gain:
        lines.append(f"Compiled blocks measured {gain:.1f}× as fast")
    if session.progress.is_building:
        lines.append("Building the rest in the background")
    if reasons := list(tally.reasons):
        more = f" The Quickstep panel lists {len(reasons) - 1} more." * (len(reasons) > 1)
        lines.append(f"Some blocks run as before, because {reasons[0]}.{more}")
    return "\n".join(lines + tally.notes)
