"""Makes the README's table and chart from the rows of the race."""

import publish
from rivals import PHASES

# In the order of the README's table.
NAMES = {
    "flagship": "35B-A3B, **synthetic** \\*",
    **{name: publish.NAMES[name] for name in ("moe", "dense", "small")},
    "synthetic": "Sparse 7B, **synthetic** †",
}
NOTES = {
    "flagship": "\\* A Q4_K_M file of 20 GiB with Qwen3.6-35B-A3B's shapes, and random weights.",
    "synthetic": "† Random weights, **lossy** and **not like for like**. powerinfer2 skips the "
    "neurons that its predictors\ndo not pick. The peers have no dReLU, and run the same weights "
    "as a different, dense function.",
}
RACE_KEY = ("model", "cap", "prompt", "against")
# The README has only the rows with this prompt, against the peers with all the memory they want.
PROMPT, IN_RAM = "256", " in RAM"
BAR_PITCH, BAR_WIDTH, LABEL_WIDTH, PANEL_WIDTH, TOP = 26, 170, 190, 220, 72


def write(rows: list[publish.Row]) -> None:
    rows = [row for row in rows if row["prompt"] == PROMPT and row["against"].endswith(IN_RAM)]
    rows.sort(key=lambda row: (list(NAMES).index(row["model"]), _cap_mib(row)))
    publish.replace(publish.README, "race", _table(rows))
    if flagship := [row for row in rows if row["model"] == "flagship"]:
        origins = [_origin(row) for row in flagship]
        _chart([row for row in flagship if _origin(row) == max(origins, key=origins.count)])


def _cap_mib(row: publish.Row) -> float:
    return float("inf" if row["cap"] == "none" else row["cap"].split()[0])


def _speed(row: publish.Row, phase: str, *, ours: bool) -> str:
    return row[f"{phase} tok/s"].split(" / ")[not ours]


def _origin(row: publish.Row) -> str:
    return f"commit {row['commit']}; {row['machine']}"


def _table(rows: list[publish.Row]) -> list[str]:
    """Rows from different runs are never joined, and each then says where it is from."""
    origins = {_origin(row) for row in rows}
    peers = {f"vs {row['against'].removesuffix(IN_RAM)}": "" for row in rows}
    lines: dict[tuple[str, ...], publish.Row] = {}
    for row in rows:
        speeds = " / ".join(_speed(row, phase, ours=True) for phase in PHASES)
        start = {"model": NAMES[row["model"]], "our memory cap": row["cap"], "our tok/s": speeds}
        end = {"measured at": _origin(row)} if len(origins) > 1 else {}
        line = lines.setdefault((*start.values(), _origin(row)), start | peers | end)
        ratios = " / ".join(f"{row[f'{phase} ratio']}x" for phase in PHASES)
        line[f"vs {row['against'].removesuffix(IN_RAM)}"] = ratios
    caption = f"Each pair is decode / prefill, with a prompt of {PROMPT} tokens."
    caption += f" Measured at {min(origins)}." if len(origins) == 1 else ""
    notes = [note for name, note in NOTES.items() if any(row["model"] == name for row in rows)]
    table = publish.table(list(lines.values()))
    return [caption, "", *table, *(line for note in notes for line in ("", note))]


def _chart(rows: list[publish.Row]) -> None:
    """A bar for each of our caps and each peer, in a panel for each phase, from one run's rows."""
    bars: dict[str, dict[str, str]] = {}
    for ours in (True, False):
        for row in rows:
            memory = "in RAM" if row["cap"] == "none" else f"in {_cap_mib(row) / 1024:g} GiB"
            label = f"powerinfer2 {memory}" if ours else row["against"]
            bars[label] = {phase: _speed(row, phase, ours=ours) for phase in PHASES}
    title = "A synthetic 35B-A3B model in a 20 GiB Q4_K_M file"
    parts = [
        publish.svg_text(16, y, text, side="start")
        for y, text in ((22, title), (40, _origin(rows[0])))
    ]
    for column, phase in enumerate(PHASES):
        left = LABEL_WIDTH + column * PANEL_WIDTH
        parts.append(publish.svg_text(left, TOP - 8, f"{phase}, tok/s", side="start"))
        fastest = max(float(speeds[phase]) for speeds in bars.values())
        for line, (label, speeds) in enumerate(bars.items()):
            top, width = TOP + line * BAR_PITCH, BAR_WIDTH * float(speeds[phase]) / fastest
            colour = publish.OUR_COLOUR if label.startswith("powerinfer2") else publish.PEER_COLOUR
            size = f'width="{width:.0f}" height="{BAR_PITCH - 8}"'
            parts.append(f'<rect x="{left}" y="{top}" {size} fill="{colour}"/>')
            parts.append(publish.svg_text(left + width + 6, top + 14, speeds[phase], side="start"))
            if column == 0:
                parts.append(publish.svg_text(left - 10, top + 14, label, colour, "end"))
    size = (LABEL_WIDTH + len(PHASES) * PANEL_WIDTH, TOP + len(bars) * BAR_PITCH + 8)
    publish.write_svg("speed.svg", *size, parts)
