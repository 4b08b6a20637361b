"""Writes the race's results into the README and the docs."""

import math
import platform
import re
import subprocess
from pathlib import Path

from powerinfer2 import _core

ROOT = Path(__file__).parents[2]
README, BENCHMARKS = "README.md", "docs/benchmarks.md"
NAMES = {"moe": "Granite 1B-A400M", "dense": "SmolLM2 1.7B", "small": "SmolLM2 135M"}
OUR_COLOUR, PEER_COLOUR = "#0b6bcb", "#b4530a"
Row = dict[str, str]


def machine(threads: int) -> str:
    """Each row names its own, because a table keeps the rows that were not measured again."""
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.+)", info, re.MULTILINE)
    words = re.sub(r"\((R|TM)\)|Processor|@.*", "", name[1] if name else platform.machine())
    return f"{threads} threads, {' '.join(words.split())}, {_core.topology('auto').kernels}"


def commit() -> str:
    """The last commit that changed the product, with a plus if the product has changed since."""

    def git(*arguments: str) -> str:
        product = ["crates", "python", "Cargo.toml", "Cargo.lock", ":!*/tests.rs", ":!*/tests/*"]
        command = ["git", *arguments, "--", *product]
        return subprocess.check_output(command, cwd=ROOT, text=True).strip()

    return git("log", "-1", "--format=%h") + "+" * bool(git("status", "--porcelain"))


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


def _region(marker: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {marker} -->\n)(?:(?!<!--).)*?(?=\n<!-- end -->)", re.DOTALL)


def replace(page: str, marker: str, lines: list[str]) -> None:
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
    replace(BENCHMARKS, marker, table(rows))
    return rows


def svg_text(x: float, y: float, words: object, colour: str = "#444", side: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" text-anchor="{side}">{words}</text>'


def write_svg(name: str, width: int, height: int, parts: list[str]) -> None:
    """Writes a picture with a white background into the docs."""
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
    opening = f'<svg {frame} font-family="sans-serif" font-size="13">'
    background = f'<rect width="{width}" height="{height}" fill="white"/>'
    (ROOT / "docs" / name).write_text("\n".join([opening, background, *parts, "</svg>\n"]))
