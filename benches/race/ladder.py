"""Turns on one part of the sparse path after another, as in PowerInfer-2's ablation."""

import argparse
import sys
from statistics import median

import cap
from models import REAL, SUBJECTS

import powerinfer2

CONTEXT = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=sorted(SUBJECTS.keys() - REAL), default="synthetic")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=32, help="the length of an answer")
    parser.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 file")
    arguments = parser.parse_args()
    subject = SUBJECTS[arguments.model]
    path = subject.converted(reuse=arguments.reuse)
    try:
        powerinfer2.load(path, memory=1, context=CONTEXT, threads=arguments.threads)
    except powerinfer2.BudgetError as refusal:
        least = refusal.minimum

    steps = {
        "bundles alone": {"memory": least, "bundle_reads": "blocking"},
        "with the cache": {"bundle_reads": "blocking"},
        "with the pipeline": {},
        "the same, two-phase reads": {"bundle_reads": "two-phase"},
    }
    job = {"path": str(path), "context": CONTEXT, "threads": arguments.threads}
    job |= {"prompt": "Once upon a time", "tokens": arguments.tokens}
    results: dict[str, list[dict[str, float]]] = {name: [] for name in steps}
    for seed in range(arguments.rounds):
        for name, options in steps.items():
            step = job | {"seed": seed, "loading": options}
            results[name].append(cap.contest(sys.executable, "powerinfer2", step, subject.cap_mib))

    print(f"{subject.name}, {path.stat().st_size >> 20} MiB, capped at {subject.cap_mib} MiB\n")
    print("| step | decode tok/s | hit rate | MiB read per token |\n|---|---|---|---|")
    for name, runs in results.items():
        keys = ("decode", "hit_rate", "flash_per_token")
        speed, hits, read = (median(run[key] for run in runs) for key in keys)
        print(f"| {name} | {speed:.2f} | {hits:.0%} | {read / 2**20:.0f} |")


if __name__ == "__main__":
    main()
