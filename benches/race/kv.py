"""Prices `kv="q8"` on a long prompt: its bytes, its KL divergence from f16, and its decode speed.

The engine is deterministic, but it rounds activations to 8 bits, so any change at all sends later
roundings another way. That is f16's own noise. It is measured as the divergence of f16 from f16 in
a copy of the model whose norms' epsilon is a hundredth larger, which hardly changes the exact
result.
"""

import argparse
import json
import shutil
import struct
import sys
import tempfile
import zlib
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import contestant
import models
import numpy as np
import publish
from divergence import divergence

import powerinfer2
from powerinfer2 import _core
from powerinfer2._planning.limits import Limits

# The magic, the version, and the header's checksum, offset and length: see docs/format.md.
PREAMBLE = struct.Struct("<8sIIQI")
EPSILON_FACTOR = 1.01
ANSWER_TOKENS = 32
PRECISIONS = ("f16", "q8")


def write_nudged_copy(path: Path, copy: Path) -> None:
    shutil.copyfile(path, copy)
    with copy.open("r+b") as file:
        magic, version, _, offset, length = PREAMBLE.unpack(file.read(PREAMBLE.size))
        file.seek(offset)
        header = json.loads(file.read(length))
        header["architecture"]["norm_epsilon"] *= EPSILON_FACTOR
        text = json.dumps(header).encode()
        file.seek(offset)
        file.write(text)
        file.truncate()
        start = PREAMBLE.pack(magic, version, zlib.crc32(text), offset, len(text))
        file.seek(0)
        file.write(start + struct.pack("<I", zlib.crc32(start)))


def cache_bytes(model: powerinfer2.Model) -> int:
    """The pages that a full context takes."""
    plan = model.plan
    limits = Limits(memory=plan.memory, context=plan.context, kv=plan.kv)
    costs = _core.ModelCosts(_core.ModelFacts.read(model.path, None), limits, plan.decode_threads)
    return costs.layout(plan).full_kv_cache


def decode_speeds(
    loaded: dict[str, powerinfer2.Model], ids: list[int], pairs: int
) -> dict[str, list[float]]:
    """Each model computes the prompt once, and reuses it. They take turns to go first."""
    speeds: dict[str, list[float]] = {kv: [] for kv in PRECISIONS}
    for seed in range(pairs):
        job = {"prompt": ids, "tokens": ANSWER_TOKENS, "seed": seed}
        for kv in PRECISIONS[:: -1 if seed % 2 else 1]:
            speeds[kv].append(contestant.timed(loaded[kv], job)["decode"])
    return speeds


def measure(path: Path, text: str, arguments: argparse.Namespace) -> publish.Row:
    def load(file: Path, kv: str) -> powerinfer2.Model:
        context = arguments.tokens + 2 * ANSWER_TOKENS
        options = {"threads": arguments.threads, "memory": arguments.memory, "speculate": False}
        return powerinfer2.load(file, kv=kv, context=context, **options)

    def last_rows(model: powerinfer2.Model) -> np.ndarray:
        return model.logits(ids)[-arguments.rows :].copy()

    row = {}
    with load(path, "f16") as f16, load(path, "q8") as q8:
        if len(ids := f16.tokenize(text)[: arguments.tokens]) < arguments.tokens:
            sys.exit(f"The text has only {len(ids)} tokens; lower --tokens.")
        wide, narrow = cache_bytes(f16), cache_bytes(q8)
        row["MiB, f16 / q8"] = f"{wide / 2**20:.0f} / {narrow / 2**20:.0f}"
        row["share of the bytes"] = f"{narrow / wide:.1%}"
        if arguments.only != "speed":
            expected = last_rows(f16)
            row["KL of q8"] = f"{divergence(expected, last_rows(q8)):.4f}"
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                write_nudged_copy(path, copy := Path(folder, "nudged.pi2"))
                with load(copy, "f16") as nudged:
                    row["KL of f16's noise"] = f"{divergence(expected, last_rows(nudged)):.4f}"
        if arguments.only != "quality":
            speeds = decode_speeds({"f16": f16, "q8": q8}, ids, arguments.pairs)
            ratios = [ours / base for base, ours in zip(speeds["f16"], speeds["q8"], strict=True)]
            row["decode tok/s, f16 / q8"] = " / ".join(f"{median(s):.1f}" for s in speeds.values())
            row["q8 / f16"] = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return row


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.SUBJECTS, default=["moe", "dense"])
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--tokens", type=int, default=4000, help="the prompt's length")
    parser.add_argument("--rows", type=int, default=1000, help="how many last tokens are scored")
    parser.add_argument("--pairs", type=int, default=6, help="of timed answers")
    parser.add_argument(
        "--only",
        choices=("quality", "speed"),
        help="quality computes the prompt three times, and speed twice",
    )
    parser.add_argument("--memory", default="3GiB", help="for each of up to three loaded models")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args(command_line)

    # A text that repeats itself would be predicted almost surely at any precision.
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    rows = []
    for name in arguments.models:
        row = measure(models.SUBJECTS[name].converted(reuse=True), text, arguments)
        subject = {"model": name, "tokens": str(arguments.tokens)}
        rows.append(subject | row | {"machine": publish.machine(arguments.threads)})
        publish.print_last(rows)


if __name__ == "__main__":
    main()
