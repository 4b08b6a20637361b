"""Measures the hybrid on the best adapter: its agreement, its share of the firings, its speed."""

import argparse
import functools
import json
import subprocess
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import models
import numpy as np
import publish
from models import HOME, SUBJECTS, Subject

import powerinfer2

CONTEXT = 512
AMPLE = 1 << 40
ONLY_FFN: dict[str, Any] = {"attention": (), "predictors": (), "head": False}
# The model, and its `sparsity`.
CANDIDATES: dict[str, tuple[Subject, float | None]] = {
    **{name: (subject, None) for name, subject in SUBJECTS.items()},
    "small-thresholded": (SUBJECTS["small"], 0.5),
}


def converted(name: str, *, reuse: bool) -> Path:
    """The `.pi2` file of one of the `CANDIDATES`, or of anything that `load` takes."""
    if name not in CANDIDATES:
        with powerinfer2.load(name, context=CONTEXT) as model:
            return model.path
    subject, sparsity = CANDIDATES[name]
    if sparsity is None:
        return subject.converted(reuse=reuse)
    path = HOME / f"{name}-q4.pi2"
    if reuse and path.exists():
        return path
    return powerinfer2.convert(subject.checkpoint(), path, sparsity=sparsity)


@functools.cache
def eager_profile(path: Path) -> Path:
    """This device's profile, but with a GPU that costs no time. A real one would get nothing of a
    small model, because waiting for it takes longer than computing."""
    saved = HOME / "eager-gpu.json"
    plan = [sys.executable, "-m", "powerinfer2", "plan", path, "--gpu-memory", str(AMPLE)]
    subprocess.run([*plan, "--save-device", saved], check=True, stdout=subprocess.DEVNULL)
    profile = json.loads(saved.read_text())
    profile["gpu"] |= {"stream": 1e14, "rows": 1e14, "sync_seconds": 1e-9}
    saved.write_text(json.dumps(profile))
    return saved


def placement(path: Path, gpu_memory: int) -> powerinfer2.GpuPlacement:
    device = eager_profile(path)
    gpu = powerinfer2.make_plan(path, context=CONTEXT, gpu_memory=gpu_memory, device=device).gpu
    assert gpu is not None
    return gpu


def load(path: Path, gpu: powerinfer2.GpuPlacement) -> powerinfer2.Model:
    plan = powerinfer2.make_plan(path, context=CONTEXT, gpu_memory=AMPLE)
    memory = 2 * plan.memory + path.stat().st_size
    return powerinfer2.load(path, plan=replace(plan, gpu=gpu, memory=memory), speculate=False)


def a_quarter(path: Path) -> powerinfer2.GpuPlacement:
    """The planner's, for the least memory that takes a quarter of the neurons."""
    low, high = 1, 2 * path.stat().st_size + (64 << 20)
    while high - low > 1 << 14:
        middle = (low + high) // 2
        low, high = (
            (low, middle) if placement(path, middle).neuron_share >= 0.25 else (middle, high)
        )
    return placement(path, high)


def divergence(expected: np.ndarray, logits: np.ndarray) -> float:
    p, q = (rows.astype(np.float64) for rows in (expected, logits))
    p, q = (rows - np.logaddexp.reduce(rows, axis=1, keepdims=True) for rows in (p, q))
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def agreement(path: Path, flags: argparse.Namespace) -> Iterator[publish.Row]:
    ids, everything = models.prompt(path, flags.tokens)[1], placement(path, AMPLE)
    splits = {
        "no neurons, but the other matrices": replace(everything, clusters=()),
        "a quarter of the neurons": replace(a_quarter(path), **ONLY_FFN),
        "everything": everything,
    }
    with powerinfer2.load(path, context=CONTEXT) as cpu:
        expected = [cpu.logits(ids, stepwise=stepwise) for stepwise in (False, True)]
    for name, gpu in splits.items():
        with load(path, gpu) as model:
            prefill = divergence(expected[0], model.logits(ids))
            decode = divergence(expected[1], model.logits(ids, stepwise=True))
        yield {"on the GPU": name, "KL, prefill": f"{prefill:.5f}", "KL, decode": f"{decode:.5f}"}


def shares(path: Path, flags: argparse.Namespace) -> Iterator[publish.Row]:
    text, hottest, everything = models.prompt(path, 256)[0], a_quarter(path), placement(path, AMPLE)
    layers = everything.clusters[: round(len(everything.clusters) / 4)]

    def measured(gpu: powerinfer2.GpuPlacement) -> str:
        with load(path, gpu) as model:
            answer = model.generate(text, max_tokens=flags.tokens, temperature=1, seed=0)
        return f"{answer.stats.gpu_share:.1%}"

    yield {
        "neurons": f"{hottest.neuron_share:.1%}",
        "firings, in the profile": f"{hottest.firing_share:.1%}",
        "measured": measured(hottest),
        "whole layers": f"{len(layers)} of {len(everything.clusters)}",
        "their firings, measured": measured(replace(everything, clusters=layers, **ONLY_FFN)),
    }


def speed(path: Path, flags: argparse.Namespace) -> Iterator[publish.Row]:
    text = models.prompt(path, 256)[0]
    sizes = flags.gpu_memory or [path.stat().st_size // 4, 2 * path.stat().st_size]
    for size in (0, *sizes):
        with powerinfer2.load(path, context=CONTEXT, gpu_memory=size, speculate=False) as model:
            runs = []
            for seed in range(1 + flags.rounds):
                model.reset()
                answer = model.generate(text, max_tokens=flags.tokens, temperature=1, seed=seed)
                runs.append(answer.stats)
            plan, timed = model.plan, runs[1:]
        yield {
            "gpu_memory": size if isinstance(size, str) else f"{size >> 20} MiB",
            "threads": str(plan.decode_threads),
            "gpu_share": f"{median(stats.gpu_share for stats in timed):.0%}",
            "mixers there": str(len(plan.gpu.attention) if plan.gpu else 0),
            "decode tok/s": f"{median(stats.decode_tokens_per_second for stats in timed):.1f}",
            "predicted": f"{plan.tokens_per_second:.1f}",
            "prefill tok/s": f"{median(stats.prefill_tokens_per_second for stats in timed):.0f}",
        }


def main() -> None:
    measures = {measure.__name__: measure for measure in (agreement, shares, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument(
        "--models",
        nargs="+",
        default=["small", "synthetic-small"],
        help=f"model files, or some of {', '.join(CANDIDATES)}",
    )
    parser.add_argument("--tokens", type=int, default=64, help="those compared, or generated")
    parser.add_argument("--gpu-memory", nargs="+", metavar="SIZE", help="the sizes to time")
    parser.add_argument("--rounds", type=int, default=3, help="each speed is their median")
    parser.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 files")
    flags = parser.parse_args()
    warnings.filterwarnings("ignore", ".* is a software adapter")

    HOME.mkdir(parents=True, exist_ok=True)
    rows: list[publish.Row] = []
    for name in flags.models:
        path = converted(name, reuse=flags.reuse)
        rows += [{"model": name, **row} for row in measures[flags.measure](path, flags)]
    gpu = placement(path, AMPLE)
    print(f"{gpu.adapter}, {gpu.kind}\n", *publish.table(rows), sep="\n")


if __name__ == "__main__":
    main()
