"""Writes the race's results into the README and the docs."""

import math
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
NAMES = {"moe": "Granite 1B-A400M", "dense": "SmolLM2 1.7B", "small": "SmolLM2 135M"}
NAMES["synthetic"] = "Synthetic sparse 7B"
Row = dict[str, str]


def table(rows: list[Row]) -> list[str]:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    titles, *rest = (f"| {' | '.join(cells)} |" for cells in lines)
    return [titles, "|---" * len(rows[0]) + "|", *rest]


def tables(measured: list[Row]) -> None:
    """Rows that were not measured again stay."""
    old = (ROOT / "docs/benchmarks.md").read_text().partition("<!-- race -->\n")[2]
    titles, _, *lines = (line[2:-2].split(" | ") for line in old.partition("\n<!--")[0].split("\n"))
    rows = [dict(zip(titles, line, strict=True)) for line in lines] + measured
    rows = list({(row["model"], row["cap"], row["prompt"]): row for row in rows}.values())
    short = [row for row in rows if row["prompt"] == rows[0]["prompt"]]
    headline = [
        {
            "model": NAMES[row["model"]],
            "memory": row["cap"].replace("none", "enough"),
            "decode tok/s": row["decode tok/s"].partition(" /")[0],
            "times llama.cpp's": row["decode ratio"],
            "prefill tok/s": row["prefill tok/s"].partition(" /")[0],
            "times its": row["prefill ratio"],
        }
        for row in sorted(short, key=lambda row: row["cap"] == "none")
    ]
    for page, content in (("README.md", headline), ("docs/benchmarks.md", rows)):
        marked = "\n".join(["<!-- race -->", *table(content), "<!-- end -->"])
        text = (ROOT / page).read_text()
        (ROOT / page).write_text(re.sub("<!-- race -->.*?<!-- end -->", marked, text, flags=re.S))


def chart(speeds: dict[int | None, list[float]]) -> None:
    """Both engines' decode speeds under each cap, of which `None` is the last."""
    left, right, top, bottom = 56, 616, 44, 290
    step = 20 * math.ceil(max(map(max, speeds.values())) / 120)
    ticks = range(0, math.ceil(max(map(max, speeds.values()))) + step, step)
    caps = [cap for cap in speeds if cap]
    places = [*caps, caps[-1] + (caps[-1] - caps[0]) / 4]
    xs = [left + 24 + (right - left - 48) * (p - caps[0]) / (places[-1] - caps[0]) for p in places]

    def height(speed: float) -> float:
        return bottom - (bottom - top) * speed / ticks[-1]

    def text(x: float, y: float, words: object, colour: str = "#444", side: str = "middle") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" text-anchor="{side}">{words}</text>'

    parts = ['<rect width="640" height="340" fill="white"/>']
    parts.append(text(left - 32, 22, f"Decode tok/s of {NAMES['moe']}, 4 bits", side="start"))
    parts.append(text((left + right) / 2, bottom + 38, "memory cap, MiB"))
    parts += [text(x, bottom + 18, cap or "none") for x, cap in zip(xs, speeds, strict=True)]
    for tick in ticks:
        parts.append(f'<path d="M{left} {height(tick):.0f}H{right}" stroke="#e4e4e4"/>')
        parts.append(text(left - 8, height(tick) + 4, tick, side="end"))
    for index, (name, colour) in enumerate((("powerinfer2", "#0b6bcb"), ("llama.cpp", "#b4530a"))):
        points = [(x, pair[index]) for x, pair in zip(xs, speeds.values(), strict=True)]
        line = " ".join(f"{x:.0f},{height(speed):.0f}" for x, speed in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(text(left + 12, top + 18 + 18 * index, name, colour, "start"))
        for x, speed in points:
            parts.append(f'<circle cx="{x:.0f}" cy="{height(speed):.0f}" r="3" fill="{colour}"/>')
            parts.append(text(x - 6, height(speed) - 8, f"{speed:.{int(speed < 10)}f}", colour))
    frame = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 340" width="640"'
    lines = [f'<svg {frame} font-family="sans-serif" font-size="13">', *parts, "</svg>\n"]
    (ROOT / "docs" / "speed.svg").write_text("\n".join(lines))
