"""Measures what each option of `load` gains or costs, under a memory cap."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import cap
import models
import publish
from models import SUBJECTS

CONTEXT = 512
QUOTE = "{0}\n\nThe same text again, with every sentence in the present tense:\n\n{0:.40}"
# The model, the cap, and what differs from the defaults.
TRIALS: dict[str, tuple[str, int | None, dict[str, Any]]] = {
    "aio-moe": ("moe", 400, {"reader": "aio"}),
    "aio-synthetic": ("synthetic", 2600, {"reader": "aio"}),
    "pread-moe": ("moe", 400, {"reader": "pread"}),
    "pread-synthetic": ("synthetic", 2600, {"reader": "pread"}),
    "fast": ("moe", 500, {"mode": "fast"}),
    "draft": ("dense", 768, {"draft": "small", "speculate": True}),
    "draft-ram": ("dense", None, {"draft": "small", "speculate": True}),
    "4-samples": ("dense", 768, {}),
    "lookup": ("dense", 768, {"speculate": True}),
    "lookup-rewriting": ("dense", 768, {"speculate": True}),
    "lookup-moe": ("moe", 400, {"speculate": True}),
    "lookup-small": ("small", None, {"speculate": True}),
}


def compare(name: str, file: Callable[[str], Path], rounds: int, tokens: int) -> publish.Row:
    subject, mib, loading = TRIALS[name]
    loading = loading | ({"draft": str(file(loading["draft"]))} if "draft" in loading else {})
    prompt, _ = models.prompt(file(subject), 32 if subject == "synthetic" else 160)
    job = {"path": str(file(subject)), "context": CONTEXT, "threads": 2, "tokens": tokens}
    job["prompt"] = QUOTE.format(prompt) if "rewriting" in name else prompt
    job["temperature"] = 0.7 if "speculate" in loading else 1.0
    change = {"samples": 4} if name == "4-samples" else {"loading": loading}
    pairs = [
        [
            cap.contest(sys.executable, "powerinfer2", job | own | {"seed": seed}, mib)
            for own in ({}, change)
        ]
        for seed in range(rounds)
    ]
    if loading and "mode" not in loading:
        assert all(plain["answer"] == other["answer"] for plain, other in pairs)
    plain, other = (median(pair[side]["decode"] for pair in pairs) for side in (0, 1))
    return {
        "trial": name,
        "model": subject,
        "cap": f"{mib} MiB" if mib else "none",
        "decode tok/s, with / without": f"{other:.1f} / {plain:.1f}",
        "ratio": f"**{other / plain:.2f}**",
        "tokens guessed": f"{median(pair[1]['accepted'] for pair in pairs):.0%}",
    }


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "powerinfer2", *map(str, arguments)]


def hit_rate(path: Path, rounds: int, tokens: int, share: float = 0.375) -> str:
    """With the most whole MiB at which the plan's hot segment holds no more than `share`."""

    def cached(mib: int) -> float:
        plan = command("plan", path, "--context", CONTEXT, "--threads", 2, "--memory", mib << 20)
        return int(re.findall(r"(\d+)% of the FFN", subprocess.check_output(plan, text=True))[0])

    low, high = 250, 700
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if cached(middle) <= 100 * share else (low, middle)
    job = {"path": str(path), "context": CONTEXT, "threads": 2, "tokens": tokens, "warm_up": False}
    job |= {"prompt": models.prompt(path, 160)[0], "loading": {"memory": low << 20}}
    contestant = [sys.executable, Path(__file__).with_name("contestant.py"), "powerinfer2"]
    runs = (cap.run(contestant, json.dumps(job | {"seed": seed}), None) for seed in range(rounds))
    rate = median(json.loads(run)["hit_rate"] for run in runs)
    return f"moe, with {share:.1%} of its experts cached ({low} MiB): {rate:.1%} hits"


def start_up(path: Path, rounds: int) -> str:
    def seconds() -> float:
        cap.evict(path)
        start = time.perf_counter()
        run = command("run", path, "Why is the sky blue?", "--max-tokens", 1)
        subprocess.run(run, check=True, capture_output=True)
        return time.perf_counter() - start

    seconds()  # The first makes the plan.
    took = median(seconds() for _ in range(rounds))
    return f"small, from the start of the process to its end, for one token: {took:.2f} s"


def main() -> None:
    names = [*TRIALS, "hit-rate", "start-up"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--tokens", type=int, default=128, help="the length of an answer")
    parser.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 files")
    arguments = parser.parse_args()
    files: dict[str, Path] = {}

    def file(name: str) -> Path:
        return files.setdefault(
            name, SUBJECTS[name].converted(reuse=arguments.reuse or name in files)
        )

    rows: list[publish.Row] = []
    for name in (name for name in arguments.trials if name in TRIALS):
        rows.append(compare(name, file, arguments.rounds, arguments.tokens))
        publish.print_last(rows)
    if "hit-rate" in arguments.trials:
        print(hit_rate(file("moe"), arguments.rounds, arguments.tokens))
    if "start-up" in arguments.trials:
        print(start_up(file("small"), arguments.rounds))


if __name__ == "__main__":
    main()
