"""Races this installation against another of powerinfer2, and compares their logits bit for bit.

Both run the `q4` file that the other installation converts, unless `--own-files` is given.
"""

import argparse
import contextlib
import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import cap
import models
import numpy as np
import publish
from models import HOME, REAL, SUBJECTS
from rivals import PHASES, Result

# A burst is one prompt, and an answer of this length.
BURST_TOKENS = 32
# Prints a digest of the logits of a prompt, and of its first tokens decoded one by one.
DIGEST = """
import hashlib, json, sys
import powerinfer2

job = json.load(sys.stdin)
with powerinfer2.load(job["path"], context=job["context"]) as model:
    whole, stepwise = model.logits(job["ids"][:256]), model.logits(job["ids"][:24], stepwise=True)
print(hashlib.sha256(whole.tobytes() + stepwise.tobytes()).hexdigest())
"""
CONVERT = "import sys, powerinfer2; powerinfer2.convert(*sys.argv[1:], weights='q4')"


@dataclass(frozen=True)
class Work:
    """One row of the table."""

    name: str
    cap_mib: int | None
    bursts: int
    prompt_tokens: int = 128
    context: int = 512
    compares_logits: bool = False
    kernels: str = "auto"


@dataclass(frozen=True)
class Side:
    """One installation, and the file that it runs."""

    python: Path
    file: Path


def converted_by(other: Path, name: str) -> Path:
    """The other installation's file is made once. Delete it to race a different installation."""
    path = HOME / f"{name}-q4-release.pi2"
    if not path.exists():
        cap.run([other, "-c", CONVERT, SUBJECTS[name].checkpoint(), path], "", None)
    return path


def paired_bursts(sides: list[Side], work: Work, job: Result, number: int) -> list[list[Result]]:
    """One round: both sides stay loaded, each under its own cap, and take turns at going first.

    The machine's speed drifts over seconds, so only bursts that are close in time are comparable.
    """
    pairs = []
    with contextlib.ExitStack() as stack:
        runners = [
            stack.enter_context(
                cap.resident(side.python, job | {"path": str(side.file)}, work.cap_mib)
            )
            for side in sides
        ]
        for seed in range(number * work.bursts, (number + 1) * work.bursts):
            step = -1 if seed % 2 else 1
            pairs.append([run(job | {"seed": seed}) for run in runners[::step]][::step])
    return pairs


def compare(work: Work, sides: list[Side], rounds: int, threads: int) -> publish.Row:
    """Each ratio is the median over the pairs of bursts, and then their quartiles."""
    prompt, ids = models.prompt(sides[0].file, work.prompt_tokens)
    job = {"prompt": prompt, "ids": ids, "context": work.context}
    job |= {"tokens": BURST_TOKENS, "threads": threads, "loading": {"kernels": work.kernels}}
    pairs = [pair for number in range(rounds) for pair in paired_bursts(sides, work, job, number)]

    row = {"model": work.name, "cap": f"{work.cap_mib} MiB" if work.cap_mib else "none"}
    row["prompt"] = str(work.prompt_tokens)
    for phase in PHASES:
        speeds = np.array([[result[phase] for result in pair] for pair in pairs])
        low, middle, high = np.quantile(speeds[:, 0] / speeds[:, 1], (0.25, 0.5, 0.75))
        row[f"{phase} tok/s"] = " / ".join(f"{speed:.1f}" for speed in np.median(speeds, axis=0))
        row[f"{phase} ratio"] = f"{middle:.2f} ({low:.2f} to {high:.2f})"
    if sides[0].file != sides[1].file:
        return row | {"file MiB": " / ".join(str(side.file.stat().st_size >> 20) for side in sides)}
    agree = all(this["answer"] == other["answer"] for this, other in pairs)
    row["answers"] = "equal" if agree else "DIFFER"
    if work.compares_logits:
        request = json.dumps(job | {"path": str(sides[0].file)})
        digests = {cap.run([side.python, "-c", DIGEST], request, None) for side in sides}
        return row | {"logits": "equal" if len(digests) == 1 else "DIFFER"}
    return row | {"logits": "not compared"}


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the Python of the other installation")
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=REAL)
    parser.add_argument("--only", choices=("ram", "capped", "long"), help="do one part only")
    parser.add_argument("--rounds", type=int, default=3, help="each starts both processes anew")
    parser.add_argument(
        "--bursts", type=int, default=6, help="for each side in a round; long has 1"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--kernels", default="auto", help="the instruction set of both sides")
    parser.add_argument(
        "--own-files", action="store_true", help="this installation runs its own last q4 files"
    )
    arguments = parser.parse_args(command_line)
    print(f"Pairs are this installation / the other, on {publish.machine(arguments.threads)}.\n")
    rows: list[publish.Row] = []
    for name in arguments.models:
        other = Side(arguments.other, converted_by(arguments.other, name))
        file = SUBJECTS[name].converted(reuse=True) if arguments.own_files else other.file
        sides = [Side(Path(sys.executable), file), other]
        parts = {"ram": Work(name, None, arguments.bursts, compares_logits=True)}
        if cap_mib := SUBJECTS[name].cap_mib:
            parts["capped"] = Work(name, cap_mib, arguments.bursts)
        if name == "moe":
            parts["long"] = Work(name, None, bursts=1, prompt_tokens=4000, context=8192)
        for work in (work for part, work in parts.items() if arguments.only in (None, part)):
            chosen = replace(work, kernels=arguments.kernels)
            rows.append(compare(chosen, sides, arguments.rounds, arguments.threads))
            publish.print_last(rows)


if __name__ == "__main__":
    main()
