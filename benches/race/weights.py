"""Races kinds of weights: an imported GGUF file against llama.cpp, and q3 against q4."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import cap
import models
import publish
from models import HOME, REAL, SUBJECTS
from peer import Peer
from rivals import PHASES, llama_cpp
from speed import ANSWER_TOKENS, Race

import powerinfer2

PROMPT_TOKENS, CONTEXT = 256, 512


def imported_rows(arguments: argparse.Namespace) -> Iterator[publish.Row]:
    """Both engines have all the memory that they want, and the very same weights."""
    peer = Peer(HOME, arguments.threads)
    peer.install()
    for name in arguments.models:
        for kind in arguments.files:
            gguf = peer.gguf(name, SUBJECTS[name].checkpoint, kind)
            with tempfile.TemporaryDirectory(dir=HOME) as folder:
                ours = powerinfer2.convert(gguf, Path(folder, "imported.pi2"), weights="auto")
                race = Race(name, ours, [None], [llama_cpp(peer, gguf, None)], arguments.threads)
                rounds = [race.round(seed) for seed in range(arguments.rounds)]
            row = {"model": name, "file": kind}
            for phase in PHASES:
                our_speed = median(results["powerinfer2", None][phase] for results in rounds)
                their_speed = median(results["llama.cpp", None][phase] for results in rounds)
                row[f"{phase} tok/s"] = f"{our_speed:.1f} / {their_speed:.1f}"
                row[f"{phase} ratio"] = f"{our_speed / their_speed:.2f}"
            yield row | {"machine": publish.machine(arguments.threads)}


def capped_rows(arguments: argparse.Namespace) -> Iterator[publish.Row]:
    """In each round, every file of moe answers the same prompt under the same cap."""
    subject = SUBJECTS["moe"]
    files = {
        weights: subject.converted(reuse=arguments.reuse, weights=weights)
        for weights in ("q4", "q3")
    }
    prompt, _ = models.prompt(files["q4"], PROMPT_TOKENS)
    job = {"prompt": prompt, "tokens": ANSWER_TOKENS}
    job |= {"context": CONTEXT, "threads": arguments.threads}
    results = {weights: [] for weights in files}
    for seed in range(arguments.rounds):
        for weights, path in files.items():
            run = job | {"path": str(path), "seed": seed}
            results[weights].append(
                cap.contest(sys.executable, "powerinfer2", run, subject.cap_mib)
            )
    for weights, runs in results.items():
        keys = (*PHASES, "hit_rate", "flash_per_token")
        middle = {key: median(run[key] for run in runs) for key in keys}
        row = {"model": subject.name, "cap": f"{subject.cap_mib} MiB", "weights": weights}
        row |= {f"{phase} tok/s": f"{middle[phase]:.1f}" for phase in PHASES}
        row["hit rate"] = f"{middle['hit_rate']:.0%}"
        row["MiB read per token"] = f"{middle['flash_per_token'] / 2**20:.0f}"
        yield row | {"machine": publish.machine(arguments.threads)}


def main(command_line: list[str] | None = None) -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    shared.add_argument("--threads", type=int, default=2)
    shared.add_argument("--publish", action="store_true", help="rewrite the docs' rows")
    parser = argparse.ArgumentParser(description=__doc__)
    tables = parser.add_subparsers(required=True, dest="table")
    imported = tables.add_parser("imported", parents=[shared], help="one GGUF file, in RAM")
    imported.add_argument("--models", nargs="+", choices=REAL, default=["moe", "dense"])
    imported.add_argument("--files", nargs="+", metavar="KIND", default=["Q4_K_M-imatrix"])
    imported.set_defaults(measure=imported_rows, key=("model", "file"))
    capped = tables.add_parser("capped", parents=[shared], help="moe's q4 and q3, under a cap")
    capped.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 files")
    capped.set_defaults(measure=capped_rows, key=("model", "weights"))
    arguments = parser.parse_args(command_line)
    rows: list[publish.Row] = []
    for row in arguments.measure(arguments):
        rows.append(row)
        publish.print_last(rows)
        if arguments.publish:
            publish.merge(arguments.table, [row], key=arguments.key)


if __name__ == "__main__":
    main()
