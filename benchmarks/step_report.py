"""The step benchmark's rows as a table and a chart."""

from typing import Any

_PEERS = {"Best flags": "#4477aa", "TorchCompileModel": "#ee7733", "OpenVINO": "#228833"}
_LEFT, _SCALE, _BAR = 150, 220, 15


def table(rows: list[dict[str, Any]]) -> str:
    heads = [
        "Network",
        "GFLOP",
        "Seconds",
        "Share of peak",
        *[f"Over {peer}" for peer in _PEERS],
        "MB (eager)",
        "Distance",
    ]
    lines = [heads, ["---"] * len(heads)]
    for row in rows:
        gains = [f"{row['gains'][peer]:.2f}×" if peer in row["gains"] else "" for peer in _PEERS]
        share = f"{row['share']:.0%} of {row['peak']:.0f}"
        memory = "{Quickstep:.0f} ({Best flags:.0f})".format_map(row["megabytes"])
        seconds, distance = row["seconds"]["Quickstep"], row["distances"]["Quickstep"]
        lines.append([row["title"], f"{row['gflop']:.0f}", f"{seconds:.2f}", share, *gains, memory, f"{distance:.0e}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows: list[dict[str, Any]]) -> str:
    parts, top = ['<text x="10" y="22" font-weight="bold">Quickstep\'s gain over</text>'], 44
    for index, (peer, colour) in enumerate(_PEERS.items()):
        parts.append(f'<text x="{175 + index * 150}" y="22" fill="{colour}">■ {peer}</text>')
    for row in rows:
        parts.append(f'<text x="{_LEFT - 8}" y="{top + 12}" text-anchor="end">{row["title"]}</text>')
        for peer, gain in row["gains"].items():
            width = round(gain * _SCALE)
            parts.append(f'<rect x="{_LEFT}" y="{top}" width="{width}" height="{_BAR - 2}" fill="{_PEERS[peer]}"/>')
            parts.append(f'<text x="{_LEFT + max(width, _SCALE) + 5}" y="{top + 11}">{gain:.2f}×</text>')
            top += _BAR
        top += 12
    parts.append(f'<path d="M{_LEFT + _SCALE} 36V{top - 6}" stroke="#222" stroke-dasharray="3"/>')
    parts.append(f'<text x="{_LEFT + _SCALE}" y="{top + 10}" text-anchor="middle">same speed</text>')
    longest = max(2, *[gain for row in rows for gain in row["gains"].values()])
    size = f'width="{_LEFT + 60 + round(_SCALE * longest)}" height="{top + 22}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])
