"""Races this installation against another of powerinfer2, and compares their logits bit for bit."""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import cap
import models
import publish
from models import REAL, SUBJECTS
from speed import ANSWER_TOKENS, PHASES, machine

# Prints a digest of the logits of a prompt, and of its first tokens decoded one by one.
DIGEST = """
import hashlib, json, sys
import powerinfer2

job = json.load(sys.stdin)
with powerinfer2.load(job["path"], context=job["context"]) as model:
    whole, stepwise = model.logits(job["ids"][:256]), model.logits(job["ids"][:24], stepwise=True)
print(hashlib.sha256(whole.tobytes() + stepwise.tobytes()).hexdigest())
"""


@dataclass(frozen=True)
class Work:
    """One row of the race against llama.cpp."""

    name: str
    cap_mib: int | None
    prompt_tokens: int = 256
    context: int = 512


def compare(work: Work, other: Path, rounds: int, threads: int) -> publish.Row:
    """Each ratio is the median of the rounds' ratios. The two take turns at going first."""
    path = SUBJECTS[work.name].converted(reuse=True)
    prompt, ids = models.prompt(path, work.prompt_tokens)
    job = {"path": str(path), "prompt": prompt, "ids": ids, "context": work.context}
    job |= {"tokens": ANSWER_TOKENS, "threads": threads}
    pythons = {"this": sys.executable, "other": str(other)}
    results = []
    for seed in range(rounds):
        order = list(pythons.items())[:: 1 if seed % 2 else -1]
        seeded = job | {"seed": seed}
        results.append(
            {
                side: cap.contest(python, "powerinfer2", seeded, work.cap_mib)
                for side, python in order
            }
        )

    row = {"model": work.name, "cap": f"{work.cap_mib} MiB" if work.cap_mib else "none"}
    row["prompt"] = str(work.prompt_tokens)
    for phase in PHASES:
        speeds = (median(result[side][phase] for result in results) for side in pythons)
        ratios = [result["this"][phase] / result["other"][phase] for result in results]
        row[f"{phase} tok/s"] = " / ".join(f"{speed:.1f}" for speed in speeds)
        row[f"{phase} ratio"] = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    agree = all(result["this"]["answer"] == result["other"]["answer"] for result in results)
    row["answers"] = "equal" if agree else "DIFFER"
    if work == Work(work.name, cap_mib=None):
        digests = {cap.run([p, "-c", DIGEST], json.dumps(job), None) for p in pythons.values()}
        return row | {"logits": "equal" if len(digests) == 1 else "DIFFER"}
    return row | {"logits": "not compared"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the Python of the other installation")
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=REAL)
    parser.add_argument("--only", choices=("ram", "capped", "long"), help="do one part only")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    print(f"Pairs are this installation / the other, on {machine(arguments.threads)}.\n")
    rows: list[publish.Row] = []
    for name in arguments.models:
        parts = {"ram": Work(name, cap_mib=None)}
        if cap_mib := SUBJECTS[name].cap_mib:
            parts["capped"] = Work(name, cap_mib)
        if name == "moe":
            parts["long"] = Work(name, cap_mib=None, prompt_tokens=4000, context=8192)
        for work in (work for part, work in parts.items() if arguments.only in (None, part)):
            rows.append(compare(work, arguments.other, arguments.rounds, arguments.threads))
            print(*publish.table(rows)[-1 if rows[1:] else 0 :], sep="\n", flush=True)


if __name__ == "__main__":
    main()
