"""Writes the race's results into the README and the docs."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
README, BENCHMARKS = "README.md", "docs/benchmarks.md"
NAMES = {"moe": "Granite 1B-A400M", "dense": "SmolLM2 1.7B", "small": "SmolLM2 135M"}
NAMES["synthetic"] = "Synthetic sparse 7B"
# The README has only the rows with this context and prompt.
HEADLINE_CONTEXT, HEADLINE_PROMPT = "512", "256"
SYNTHETIC_NOTE = (
    "† Random weights, **lossy** and **not like for like**. powerinfer2 skips the neurons that\n"
    "its predictors do not pick. llama.cpp has no dReLU, and runs the same weights as a\n"
    "different, dense function."
)
SEPARATE_NOTE = (
    "‡ llama.cpp's figures are those of the model's uncapped row, and were not measured in turn\n"
    "with ours."
)
Row = dict[str, str]


@dataclass(frozen=True)
class Rows:
    """One race, against llama.cpp in RAM and, if there is a cap, against llama.cpp under it."""

    in_ram: Row
    thrashing: Row | None


@dataclass(frozen=True)
class Curve:
    """Decode speeds of the mixture, in tokens a second."""

    ours: dict[int | None, float]
    """For each cap in MiB, and last for `None`."""
    peer_in_ram: float
    context: int
    prompt_tokens: int
    machine: str


def two_digits(ratio: float) -> str:
    """Two significant digits. Runs differ too much for a third to mean anything."""
    rounded = float(f"{ratio:.2g}")
    return f"{rounded:.{max(0, 1 - math.floor(math.log10(rounded)))}f}"


def table(rows: list[Row]) -> list[str]:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    titles, *rest = (f"| {' | '.join(cells)} |" for cells in lines)
    return [titles, "|---" * len(rows[0]) + "|", *rest]


def tables(measured: list[Rows]) -> None:
    """Rewrites the two tables of the benchmarks, and the README's from the first of them."""
    _merge("thrashing", [rows.thrashing for rows in measured if rows.thrashing])
    in_ram = _merge("race", [rows.in_ram for rows in measured])
    _replace(README, "race", _headline(in_ram))


def _region(marker: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {marker} -->\n).*?(?=\n<!-- end -->)", re.DOTALL)


def _replace(page: str, marker: str, lines: list[str]) -> None:
    text = (ROOT / page).read_text(encoding="utf-8")
    text = _region(marker).sub(lambda _: "\n".join(lines), text)
    (ROOT / page).write_text(text, encoding="utf-8")


def _merge(marker: str, measured: list[Row]) -> list[Row]:
    """Rows that were not measured again stay."""
    (old,) = _region(marker).findall((ROOT / BENCHMARKS).read_text(encoding="utf-8"))
    titles, _, *lines = (line[2:-2].split(" | ") for line in old.split("\n"))
    rows = [dict(zip(titles, line, strict=True)) for line in lines] + measured
    rows = list({(row["model"], row["cap"], row["prompt"]): row for row in rows}.values())
    _replace(BENCHMARKS, marker, table(rows))
    return rows


def _headline(rows: list[Row]) -> list[str]:
    rows = [r for r in rows if (r["context"], r["prompt"]) == (HEADLINE_CONTEXT, HEADLINE_PROMPT)]
    rows.sort(key=lambda row: (row["model"] == "synthetic", row["cap"] == "none"))
    machines = {row["machine"] for row in rows}
    lines = []
    for row in rows:
        marks = " †" * (row["model"] == "synthetic") + " ‡" * (row["rounds"] != "alternating")
        line = {"model": NAMES[row["model"]] + marks, "our memory cap": row["cap"]}
        for phase in ("decode", "prefill"):
            line[f"{phase} tok/s, ours / llama.cpp"] = row[f"{phase} tok/s"]
            line[f"{phase} vs llama.cpp"] = f"{row[f'{phase} ratio']}x"
        lines.append(line | ({"machine": row["machine"]} if len(machines) > 1 else {}))
    caption = f"The context is {HEADLINE_CONTEXT} tokens, and the prompt {HEADLINE_PROMPT}."
    caption += f" Machine: {min(machines)}." if len(machines) == 1 else ""
    marked = "".join(line["model"] for line in lines)
    notes = [note for note in (SYNTHETIC_NOTE, SEPARATE_NOTE) if note[0] in marked]
    return [caption, "", *table(lines), *(line for note in notes for line in ("", note))]


def chart(curve: Curve) -> None:
    """Our decode speed under each cap, against a level line for llama.cpp with no cap."""
    left, right, top, bottom = 56, 616, 56, 290
    speeds, fastest = curve.ours, max(*curve.ours.values(), curve.peer_in_ram)
    step = 20 * math.ceil(fastest / 120)
    ticks = range(0, math.ceil(fastest) + step, step)
    caps = [cap for cap in speeds if cap]
    places = [*caps, caps[-1] + (caps[-1] - caps[0]) / 4]
    xs = [left + 24 + (right - left - 48) * (p - caps[0]) / (places[-1] - caps[0]) for p in places]

    def height(speed: float) -> float:
        return bottom - (bottom - top) * speed / ticks[-1]

    def text(x: float, y: float, words: object, colour: str = "#444", side: str = "middle") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" text-anchor="{side}">{words}</text>'

    parts = ['<rect width="640" height="340" fill="white"/>']
    parts.append(text(left - 32, 22, f"Decode tok/s of {NAMES['moe']}, 4 bits", side="start"))
    work = f"Context {curve.context}, prompt {curve.prompt_tokens}; {curve.machine}"
    parts.append(text(left - 32, 40, work, side="start"))
    parts.append(text((left + right) / 2, bottom + 38, "powerinfer2's memory cap, MiB"))
    parts += [text(x, bottom + 18, cap or "none") for x, cap in zip(xs, speeds, strict=True)]
    for tick in ticks:
        parts.append(f'<path d="M{left} {height(tick):.0f}H{right}" stroke="#e4e4e4"/>')
        parts.append(text(left - 8, height(tick) + 4, tick, side="end"))
    ours, peer, level = "#0b6bcb", "#b4530a", height(curve.peer_in_ram)
    parts.append(f'<path d="M{left} {level:.0f}H{right}" stroke="{peer}" stroke-dasharray="6 4"/>')
    label = f"llama.cpp with all the memory it wants: {curve.peer_in_ram:.0f}"
    parts.append(text(left + 6, level - 6, label, peer, "start"))
    points = list(zip(xs, speeds.values(), strict=True))
    line = " ".join(f"{x:.0f},{height(speed):.0f}" for x, speed in points)
    parts.append(f'<polyline points="{line}" fill="none" stroke="{ours}" stroke-width="2"/>')
    parts.append(text(right, height(points[-1][1]) + 20, "powerinfer2", ours, "end"))
    for x, speed in points:
        parts.append(f'<circle cx="{x:.0f}" cy="{height(speed):.0f}" r="3" fill="{ours}"/>')
        parts.append(text(x - 6, height(speed) - 8, f"{speed:.{int(speed < 10)}f}", ours))
    frame = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 340" width="640"'
    lines = [f'<svg {frame} font-family="sans-serif" font-size="13">', *parts, "</svg>\n"]
    (ROOT / "docs" / "speed.svg").write_text("\n".join(lines))
