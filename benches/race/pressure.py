"""Takes memory from a model that was given no `memory`, and sees who is killed.

Under one cap, another process takes memory at a steady rate, holds it and frees it: while the model
generates, and while it is an idle server. In the third scenario, two `run`s start together.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from statistics import median

import cap
import models
import publish
from pressure_trial import MOST_RETURN_SECONDS, Job

import powerinfer2

TRIAL = Path(__file__).with_name("pressure_trial.py")
SCENARIOS = ("generating", "idle-server", "two-runs")


def trial(job: Job, cap_mib: int) -> Job:
    cap.evict(Path(job["path"]))
    result = json.loads(cap.run([sys.executable, TRIAL], json.dumps(job), cap_mib))
    print(f"{job['scenario']}: {json.dumps(result)}", file=sys.stderr, flush=True)
    return result


def spread(values: list[float], digits: int = 1) -> str:
    """The median, and then the range."""
    if not values:
        return "-"
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def neighbour_row(results: list[Job]) -> publish.Row:
    def figures(key: str) -> list[float]:
        return [result[key] for result in results if key in result]

    def ended(key: str) -> str:
        return str(sum(result[key] is not None for result in results))

    ratios = [result["after"] / result["before"] for result in results if "after" in result]
    return {
        "model killed": ended("engine_status"),
        "neighbour killed": ended("neighbour_status"),
        "same tokens": str(sum(figures("is_unchanged"))),
        **{f"tok/s {phase}": spread(figures(phase)) for phase in ("before", "during", "after")},
        "after / before": spread(ratios, 2),
        f"returned within {MOST_RETURN_SECONDS} s": str(len(figures("return_seconds"))),
        "seconds to return": spread(figures("return_seconds")),
    }


def two_runs_row(results: list[Job]) -> publish.Row:
    return {
        "both finished": str(sum(result["statuses"] == [0, 0] for result in results)),
        "same text": str(sum(result["is_unchanged"] for result in results)),
        "seconds": spread([result["seconds"] for result in results]),
    }


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models.SUBJECTS, default="moe")
    parser.add_argument("--file", type=Path, help="a .pi2 file to use in place of --model")
    parser.add_argument("--only", choices=SCENARIOS, nargs="+", default=SCENARIOS)
    parser.add_argument("--trials", type=int, default=20, help="of each scenario")
    parser.add_argument("--cap", type=int, default=700, help="MiB, for all processes together")
    parser.add_argument("--take", type=int, default=350, help="MiB that the neighbour takes")
    parser.add_argument("--rate", type=float, default=100, help="MiB a second")
    arguments = parser.parse_args(command_line)

    # Expert usage that earlier trials had saved would change the later ones.
    os.environ.setdefault("POWERINFER2_LEARN_USAGE", "0")
    path = arguments.file or models.SUBJECTS[arguments.model].converted(reuse=True)
    powerinfer2.make_plan(path)  # Measures the device, if need be, outside the cap.
    job = {"path": str(path), "take_mib": arguments.take, "mib_per_second": arguments.rate}
    for scenario in arguments.only:
        own = job | {"scenario": scenario}
        results = [trial(own, arguments.cap) for _ in range(arguments.trials)]
        row = {"scenario": scenario, "cap": f"{arguments.cap} MiB", "trials": str(len(results))}
        row |= (two_runs_row if scenario == "two-runs" else neighbour_row)(results)
        print(*publish.table([row]), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
