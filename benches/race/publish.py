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
OUR_COLOUR, PEER_COLOUR = "#0b6bcb", "#b4530a"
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


def print_last(rows: list[Row]) -> None:
    """Prints the newest row of a growing table, and the titles before the first."""
    print(*table(rows)[-1 if rows[1:] else 0 :], sep="\n", flush=True)


def tables(measured: list[Rows]) -> None:
    """Rewrites the two tables of the benchmarks, and the README's from the first of them."""
    key = ("model", "cap", "prompt")
    merge("thrashing", [rows.thrashing for rows in measured if rows.thrashing], key)
    in_ram = merge("race", [rows.in_ram for rows in measured], key)
    _replace(README, "race", _headline(in_ram))


def _region(marker: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {marker} -->\n)(?:(?!<!--).)*?(?=\n<!-- end -->)", re.DOTALL)


def _replace(page: str, marker: str, lines: list[str]) -> None:
    text = (ROOT / page).read_text(encoding="utf-8")
    text = _region(marker).sub(lambda _: "\n".join(lines), text)
    (ROOT / page).write_text(text, encoding="utf-8")


def merge(marker: str, measured: list[Row], key: tuple[str, ...]) -> list[Row]:
    """Puts rows into a table of the benchmarks, and returns the whole table.

    A measured row replaces the one that agrees with it in the `key` columns. The others stay.
    A new table starts as an empty line between its markers.
    """
    (old,) = _region(marker).findall((ROOT / BENCHMARKS).read_text(encoding="utf-8"))
    titles, *lines = (line[2:-2].split(" | ") for line in old.split("\n"))
    rows = [dict(zip(titles, line, strict=True)) for line in lines[1:]] + measured
    rows = list({tuple(row[title] for title in key): row for row in rows}.values())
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

    parts = [svg_text(left - 32, 22, f"Decode tok/s of {NAMES['moe']}, 4 bits", side="start")]
    work = f"Context {curve.context}, prompt {curve.prompt_tokens}; {curve.machine}"
    parts.append(svg_text(left - 32, 40, work, side="start"))
    parts.append(svg_text((left + right) / 2, bottom + 38, "powerinfer2's memory cap, MiB"))
    parts += [svg_text(x, bottom + 18, cap or "none") for x, cap in zip(xs, speeds, strict=True)]
    for tick in ticks:
        parts.append(f'<path d="M{left} {height(tick):.0f}H{right}" stroke="#e4e4e4"/>')
        parts.append(svg_text(left - 8, height(tick) + 4, tick, side="end"))
    ours, peer, level = OUR_COLOUR, PEER_COLOUR, height(curve.peer_in_ram)
    parts.append(f'<path d="M{left} {level:.0f}H{right}" stroke="{peer}" stroke-dasharray="6 4"/>')
    label = f"llama.cpp with all the memory it wants: {curve.peer_in_ram:.0f}"
    parts.append(svg_text(left + 6, level - 6, label, peer, "start"))
    points = list(zip(xs, speeds.values(), strict=True))
    line = " ".join(f"{x:.0f},{height(speed):.0f}" for x, speed in points)
    parts.append(f'<polyline points="{line}" fill="none" stroke="{ours}" stroke-width="2"/>')
    parts.append(svg_text(right, height(points[-1][1]) + 20, "powerinfer2", ours, "end"))
    for x, speed in points:
        parts.append(f'<circle cx="{x:.0f}" cy="{height(speed):.0f}" r="3" fill="{ours}"/>')
        parts.append(svg_text(x - 6, height(speed) - 8, f"{speed:.{int(speed < 10)}f}", ours))
    write_svg("speed.svg", 640, 340, parts)


def svg_text(x: float, y: float, words: object, colour: str = "#444", side: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" text-anchor="{side}">{words}</text>'


def write_svg(name: str, width: int, height: int, parts: list[str]) -> None:
    """Writes a picture with a white background into the docs."""
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
    opening = f'<svg {frame} font-family="sans-serif" font-size="13">'
    background = f'<rect width="{width}" height="{height}" fill="white"/>'
    (ROOT / "docs" / name).write_text("\n".join([opening, background, *parts, "</svg>\n"]))
