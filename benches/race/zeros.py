"""Races a synthetic Nemotron-H with and without skipping the down columns of dead neurons."""

import argparse
import sys
from pathlib import Path

import models
import publish
from models import HOME, Subject
from nemotron_weights import TOP_K, Nemotron
from regression import Side, Work, compare

import powerinfer2

# The share of zeros is counted over this many tokens of the prompt.
COUNTED_TOKENS = 64


def converted(checkpoint: Path, *, skip_zeros: bool, reuse: bool) -> Path:
    path = HOME / f"{checkpoint.name}-{'skipping' if skip_zeros else 'dense'}-q4.pi2"
    if not (reuse and path.exists()):
        powerinfer2.convert(checkpoint, path, weights="q4", skip_zeros=skip_zeros)
    return path


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=Nemotron.layers, help="blocks of any kind")
    parser.add_argument("--experts", type=int, default=Nemotron.experts)
    parser.add_argument("--cap", type=int, default=300, help="MiB, for the capped row")
    parser.add_argument("--only", choices=("ram", "capped"), help="do one part only")
    parser.add_argument("--rounds", type=int, default=3, help="each starts both processes anew")
    parser.add_argument("--bursts", type=int, default=6, help="for each side in a round")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 files")
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' rows")
    arguments = parser.parse_args(command_line)
    if arguments.layers < 2 or arguments.experts < TOP_K:
        parser.error(f"a mixture needs at least 2 --layers and {TOP_K} --experts")

    weights = Nemotron(layers=arguments.layers, experts=arguments.experts)
    subject = Subject(f"synthetic-nemotron-{weights.layers}x{weights.experts}", weights, None)
    checkpoint = subject.checkpoint()
    files = [converted(checkpoint, skip_zeros=on, reuse=arguments.reuse) for on in (True, False)]
    _, ids = models.prompt(files[0], COUNTED_TOKENS)
    shares = weights.zero_shares(checkpoint, ids)
    common = {
        "zeros": f"{sum(shares) / len(shares):.1%}",
        "machine": publish.machine(arguments.threads),
    }

    print("Pairs are with the skipping / without it.\n")
    rows: list[publish.Row] = []
    sides = [Side(Path(sys.executable), file) for file in files]
    for part, mib in {"ram": None, "capped": arguments.cap}.items():
        if arguments.only in (None, part):
            work = Work(subject.name, mib, arguments.bursts)
            rows.append(compare(work, sides, arguments.rounds, arguments.threads) | common)
            publish.print_last(rows)
    if arguments.publish:
        publish.merge("zeros", rows, key=("model", "cap"))


if __name__ == "__main__":
    main()
