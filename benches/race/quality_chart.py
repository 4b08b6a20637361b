"""Draws the quality table as a chart of KL divergence against file size, one panel a model."""

import math
from dataclasses import dataclass
from statistics import mean

import publish
from publish import OUR_COLOUR, PEER_COLOUR, svg_text

WIDTH, HEIGHT, TOP, BOTTOM = 760, 400, 84, 350
# The left and right edges of each model's panel.
PANELS = {"moe": (48, 388), "dense": (440, 736)}
OWN_WEIGHTS = ("q4", "q3")
OWN_COLOUR = "#12803c"
KL_TICKS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)
MIB_STEP = 100
LINE_HEIGHT = 13


@dataclass(frozen=True)
class Point:
    label: str
    mib: float
    divergence: float


def point_of(row: publish.Row, side: int, label: str) -> Point:
    """`side` is 0 for our half of the row's pairs, and 1 for llama.cpp's."""

    def figure(column: str) -> float:
        return float(row[column].split(" / ")[side])

    return Point(label, figure("file MiB"), mean(map(figure, ("prose", "code", "chat"))))


def short_name(kind: str) -> str:
    """A tuned file lies just under the file of the same type, which names it."""
    return "tuned" if kind.endswith("-tuned") else kind.removesuffix("-imatrix")


def ring(x: float, y: float) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5" fill="none" stroke="{PEER_COLOUR}"/>'


def diamond(x: float, y: float) -> str:
    return f'<path d="M{x:.0f} {y - 5:.0f}l5 5-5 5-5-5z" fill="{PEER_COLOUR}"/>'


def dot(x: float, y: float) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3" fill="{OUR_COLOUR}"/>'


def square(x: float, y: float) -> str:
    return f'<rect x="{x - 4:.0f}" y="{y - 4:.0f}" width="8" height="8" fill="{OWN_COLOUR}"/>'


def panel(name: str, rows: list[publish.Row]) -> list[str]:
    """Each panel has its own axes. The KL axis is logarithmic."""
    peers = {row["llama.cpp"]: point_of(row, 1, short_name(row["llama.cpp"])) for row in rows}
    imports = {row["llama.cpp"]: point_of(row, 0, "") for row in rows if row["ours"] == "auto"}
    own = [point_of(row, 0, row["ours"]) for row in rows if row["ours"] in OWN_WEIGHTS]
    points = [*peers.values(), *imports.values(), *own]
    smallest = MIB_STEP * math.floor(min(point.mib for point in points) / MIB_STEP - 0.2)
    largest = MIB_STEP * math.ceil(max(point.mib for point in points) / MIB_STEP + 0.7)
    best = min(point.divergence for point in points) / 1.4
    worst = max(point.divergence for point in points) * 1.4
    left, right = PANELS[name]

    def x_of(mib: float) -> float:
        return left + (right - left) * (mib - smallest) / (largest - smallest)

    def y_of(divergence: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * math.log(divergence / best) / math.log(worst / best)

    middle = (left + right) / 2
    parts = [svg_text(middle, TOP - 8, publish.NAMES[name])]
    parts.append(svg_text(middle, BOTTOM + 38, "file size, MiB"))
    parts.append(f'<path d="M{left} {TOP}V{BOTTOM}H{right}" fill="none" stroke="#999"/>')
    for tick in (tick for tick in KL_TICKS if best <= tick <= worst):
        parts.append(f'<path d="M{left} {y_of(tick):.0f}H{right}" stroke="#e4e4e4"/>')
        parts.append(svg_text(left - 6, y_of(tick) + 4, tick, side="end"))
    for mib in range(smallest, largest + 1, MIB_STEP):
        parts.append(svg_text(x_of(mib), BOTTOM + 18, mib))
    for kind, peer in peers.items():
        x, y = x_of(peer.mib), y_of(peer.divergence)
        parts.append(diamond(x, y) if kind.endswith("-tuned") else ring(x, y))
        label_x = x
        if imported := imports.get(kind):
            our_x, our_y = x_of(imported.mib), y_of(imported.divergence)
            line = f"M{x:.0f} {y:.0f}L{our_x:.0f} {our_y:.0f}"
            parts += [f'<path d="{line}" stroke="#bbb"/>', dot(our_x, our_y)]
            if abs(our_y - y) < LINE_HEIGHT:
                label_x = max(x, our_x)
        parts.append(svg_text(label_x + 9, y + 3, peer.label, PEER_COLOUR, "start"))
    for point in own:
        x, y = x_of(point.mib), y_of(point.divergence)
        parts += [square(x, y), svg_text(x - 8, y + 4, point.label, OWN_COLOUR, "end")]
    return parts


def draw(rows: list[publish.Row]) -> None:
    title = "KL divergence from the unquantized model, the mean over prose, code and chat"
    parts = [svg_text(16, 22, f"{title}. Lower is better.", side="start")]
    legend = (
        (22, ring, "GGUF with importance, in llama.cpp"),
        (286, dot, "its import, in powerinfer2"),
        (480, diamond, "tuned GGUF"),
        (596, square, "our own quantization"),
    )
    for x, marker, meaning in legend:
        parts += [marker(x, 42), svg_text(x + 10, 46, meaning, side="start")]
    calibrated = [row for row in rows if row["llama.cpp"].endswith(("-imatrix", "-tuned"))]
    for name in PANELS:
        if own_rows := [row for row in calibrated if row["model"] == name]:
            parts += panel(name, own_rows)
    publish.write_svg("quality.svg", WIDTH, HEIGHT, parts)
