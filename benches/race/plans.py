"""Checks the planner: its predictions against measurements, and its plans against a sweep."""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import cap
import flagship_weights
from flagship import Flagship
from models import SUBJECTS

import powerinfer2

KIB, MIB, CONTEXT = 1 << 10, 1 << 20, 512
# In MiB. The first of each leaves most of the FFN on flash. The sweep uses the second.
BUDGETS = {
    "dense": (600, 768, 1400),
    "moe": (300, 400, 1100),
    "flagship": (2048, 4096, 8192),
    "synthetic": (2000, 2600, 4800),
}


def command(*arguments: object, cap_mib: int | None = None) -> Any:
    program = [sys.executable, "-m", "powerinfer2", *map(str, arguments), "--json"]
    return json.loads(cap.run(program, "", cap_mib))


def variants(plan: powerinfer2.Plan) -> dict[str, powerinfer2.Plan]:
    """The plan, and what someone might try by hand instead."""
    changes: dict[str, dict[str, Any]] = {"planned": {}}
    cores = sorted(plan.cores)
    for threads in range(1, len(cores) + 1):
        changes[f"{threads} threads"] = {"decode_threads": threads, "io_core": None}
    if len(cores) > 1:
        apart = {"decode_threads": len(cores) - 1, "decode_cores": cores[:-1]}
        changes["an I/O core"] = apart | {"io_core": cores[-1]}
    if plan.predictors:
        for kib in (16, 64, 128, 256):
            changes[f"requests of {kib} KiB"] = {"bundle_request_bytes": kib * KIB}
        changes["two-phase reads"] = {"bundle_reads": "two-phase"}
        changes["a cold segment of 128 MiB"] = {"cold_bytes": 128 * MIB}
    else:
        changes["requests of 128 KiB"] = {"cluster_request_bytes": 128 * KIB}
        for mib in (2, 4, 8, 16, 32):
            changes[f"staging of {mib} MiB"] = {"staging_bytes": mib * MIB}
        changes["chunks of 16"] = {"prefill_chunk": 16}
    plans = {name: replace(plan, **change) for name, change in changes.items()}
    return {name: other for name, other in plans.items() if name == "planned" or other != plan}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("predictions", "sweep"))
    parser.add_argument("--models", nargs="+", choices=BUDGETS, default=["dense", "moe"])
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--tokens", type=int, default=64, help="the length of an answer")
    parser.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 files")
    arguments = parser.parse_args()
    work = ("--prompt-tokens", 16, "--max-tokens", arguments.tokens, "--rounds", 1)

    def predictions(path: Path, caps: tuple[int, ...]) -> list[str]:
        """A first run under each cap is predicted by the probe alone, and teaches nothing. After
        one more run, each is predicted with what earlier runs have taught, under whichever caps."""

        def bench(mib: int, *, learns: bool) -> Any:
            for subject in ("SPEED", "USAGE"):
                os.environ[f"POWERINFER2_LEARN_{subject}"] = str(int(learns))
            cap.evict(path)
            return command("bench", path, "--context", CONTEXT, *work, cap_mib=mib)["decode"]

        command("plan", path, "--remeasure")  # This also forgets the earlier runs.
        by_probe = {mib: bench(mib, learns=False)["predicted"] for mib in caps}
        bench(caps[1], learns=True)
        rounds = [{mib: bench(mib, learns=True) for mib in caps} for _ in range(arguments.rounds)]
        rows = []
        for mib in caps:
            runs = [results[mib] for results in rounds]
            measured = median(run["measured"] for run in runs)
            errors = sorted(run["predicted"] / run["measured"] - 1 for run in runs)
            corrected = f"{median(errors):+.0%} ({errors[0]:+.0%} to {errors[-1]:+.0%})"
            rows.append(
                f"{mib} | {measured:.1f} | {by_probe[mib] / measured - 1:+.0%} | {corrected}"
            )
        return rows

    def sweep(path: Path, budgets: tuple[int, ...]) -> list[str]:
        plans = variants(powerinfer2.make_plan(path, memory=budgets[1] * MIB, context=CONTEXT))
        runs: dict[str, list[float]] = {name: [] for name in plans}
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(arguments.rounds):
                for name, plan in plans.items():
                    plan.save(file := Path(folder, "plan.json"))
                    runs[name].append(
                        command("bench", path, "--plan", file, *work)["decode"]["measured"]
                    )
        speeds = {name: median(results) for name, results in runs.items()}
        return [
            f"{budgets[1]} | {name} | {speed:.2f} | {speed / max(speeds.values()):.0%}"
            for name, speed in speeds.items()
        ]

    titles = ["model", "MiB", "configuration", "decode tok/s", "of the best"]
    if arguments.table == "predictions":
        titles[2:] = ["measured tok/s", "error, probe alone", "error, corrected"]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    for name in arguments.models:
        if name != "flagship":
            path = SUBJECTS[name].converted(reuse=arguments.reuse)
        elif not (path := Flagship(flagship_weights.LAYERS).imported()):
            sys.exit("Import the flagship first, with flagship.py.")
        for row in (sweep if arguments.table == "sweep" else predictions)(path, BUDGETS[name]):
            print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
