"""Draws a job's loss and loss scale as SVG.

usage: python3 plot.py RUN/history.jsonl > run.svg
"""

import json
import math
import statistics
import sys
from pathlib import Path

WIDTH, LEFT, RIGHT, PANEL = 720, 50, 700, 110
Points = list[tuple[float, float]]


def panel(title: str, top: int, curve: Points, marks: Points, tick: str) -> str:
    """`tick` formats the values at the edges, which are whole numbers."""
    values = [value for _, value in curve + marks]
    low = math.floor(min(values))
    high = max(low + 1, math.ceil(max(values)))
    last = curve[-1][0]

    def place(step: float, value: float) -> tuple[int, int]:
        height = PANEL * (high - value) / (high - low)
        return round(LEFT + (RIGHT - LEFT) * step / last), round(top + height)

    parts = [f'<text x="{LEFT}" y="{top - 8}" font-weight="bold">{title}</text>']
    for value in (low, high):
        y = place(0, value)[1]
        parts.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#ccc"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{tick % value}</text>')
    line = " ".join(dict.fromkeys("{},{}".format(*place(*point)) for point in curve))
    parts.append(f'<polyline points="{line}" fill="none" stroke="#1f6feb" stroke-width="1.5"/>')
    parts += ['<circle cx="{}" cy="{}" r="3" fill="#d1242f"/>'.format(*place(*m)) for m in marks]
    return "\n".join(parts)


def main() -> None:
    events = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    attempts = [event for event in events if event["event"] == "attempt"]
    applied = [attempt for attempt in attempts if attempt["verdict"] == "apply"]
    span = max(1, len(applied) // 300)
    runs = [applied[first : first + span] for first in range(0, len(applied), span)]
    loss = [(run[-1]["step"], statistics.mean(a["loss"] for a in run)) for run in runs]
    scale = [(a["step"], math.log2(a["loss_scale"])) for a in applied]
    faults = [(a["step"], math.log2(a["loss_scale"])) for a in attempts if a["verdict"] != "apply"]
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} 320"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        panel("Training loss", 28, loss, [], "%d"),
        panel(f"Loss scale, with {len(faults)} attempts not applied", 182, scale, faults, "2^%d"),
        f'<text x="{RIGHT}" y="310" text-anchor="end">step {applied[-1]["step"]:,}</text>',
        "</svg>",
        sep="\n",
    )


if __name__ == "__main__":
    main()
