"""Measures how far each engine's quantized model is from the unquantized one, on three texts.

The figure is the mean KL divergence, in nats, from transformers' float32 distribution. Each row
sets one of our files beside one GGUF file in llama.cpp.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import publish
import quality_chart
from evaluation import TEXTS, WINDOW, Evaluation, Score
from models import HOME, REAL, SUBJECTS
from peer import Peer

import powerinfer2

_PUBLISHED_KINDS = [f"{kind}-imatrix" for kind in ("Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K")]
# For each of our weights and each model, the GGUF files to compare with. `Peer.gguf` explains the
# names. With `auto`, our file is the import of that GGUF file.
PEERS = {
    "q4": {"small": ["Q4_K_M-imatrix"], "moe": ["Q4_K_M-tuned"], "dense": ["Q4_K_M-imatrix"]},
    "q3": {"moe": ["Q3_K_M-tuned"]},
    "q8": {name: ["Q8_0"] for name in REAL},
    "auto": {
        "moe": [*_PUBLISHED_KINDS, "IQ3_S-imatrix", "IQ2_M-imatrix"],
        "dense": _PUBLISHED_KINDS,
    },
}
# What the model gets of a 500 MiB cap, beside Python and the margin.
FAST_MEMORY = "460MiB"


def compared(name: str, weights: str, kind: str, ours: Score, theirs: Score) -> publish.Row:
    """The KL ratio is that of the means over the three texts."""
    row = {"model": name, "ours": weights, "llama.cpp": kind}
    row["file MiB"] = f"{ours.file_bytes / 2**20:.0f} / {theirs.file_bytes / 2**20:.0f}"
    row["size ratio"] = f"{ours.file_bytes / theirs.file_bytes:.3f}"
    for text in TEXTS:
        row[text] = f"{ours.divergences[text]:.4f} / {theirs.divergences[text]:.4f}"
    return row | {"KL ratio": f"{ours.mean / theirs.mean:.2f}"}


def imported_rows(evaluation: Evaluation, kinds: list[str]) -> Iterator[publish.Row]:
    subject = evaluation.subject
    for kind in kinds:
        gguf = evaluation.peer.gguf(subject.name, subject.checkpoint, kind)
        with tempfile.TemporaryDirectory(dir=HOME) as folder:
            path = powerinfer2.convert(gguf, Path(folder, "imported.pi2"), weights="auto")
            ours = evaluation.of_ours(path)
        yield compared(subject.name, "auto", kind, ours, evaluation.of_llama_cpp(gguf))


def quantized_rows(
    evaluation: Evaluation, weights: str, path: Path, kinds: list[str], *, fast_mode: bool
) -> Iterator[publish.Row]:
    subject = evaluation.subject
    ours = {weights: evaluation.of_ours(path)}
    if fast_mode:
        ours[f"{weights}, fast mode"] = evaluation.of_ours(path, fast_memory=FAST_MEMORY)
    for kind in kinds:
        gguf = evaluation.peer.gguf(subject.name, subject.checkpoint, kind)
        theirs = evaluation.of_llama_cpp(gguf)
        for label, score in ours.items():
            yield compared(subject.name, label, kind, score, theirs)


def measured_rows(arguments: argparse.Namespace, peer: Peer) -> Iterator[publish.Row]:
    for name in arguments.models:
        subject = SUBJECTS[name]
        for weights in arguments.weights:
            if not (kinds := arguments.peers or PEERS[weights].get(name)):
                continue
            evaluation = Evaluation(subject, peer, arguments.prose, arguments.windows)
            if weights == "auto":
                yield from imported_rows(evaluation, kinds)
                continue
            path = subject.converted(reuse=arguments.reuse, weights=weights)
            fast_mode = arguments.fast_mode and (name, weights) == ("moe", "q4")
            yield from quantized_rows(evaluation, weights, path, kinds, fast_mode=fast_mode)


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="a text file")
    parser.add_argument("--models", nargs="+", choices=REAL, default=REAL)
    parser.add_argument("--weights", nargs="+", choices=PEERS, default=["q4", "q3", "auto"])
    parser.add_argument(
        "--peers", nargs="+", metavar="KIND", help="other GGUF files, such as Q4_0 or Q6_K-imatrix"
    )
    parser.add_argument("--windows", type=int, default=2, help=f"of {WINDOW} tokens each")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--reuse", action="store_true", help="keep the last run's .pi2 files")
    parser.add_argument(
        "--fast-mode",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="add a row for moe's q4 in fast mode",
    )
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' rows and chart")
    arguments = parser.parse_args(command_line)
    peer = Peer(HOME, arguments.threads)
    peer.install()
    rows: list[publish.Row] = []
    for row in measured_rows(arguments, peer):
        rows.append(row)
        publish.print_last(rows)
        if arguments.publish:  # At once, so that a later failure loses no row.
            quality_chart.draw(publish.merge("quality", [row], key=("model", "ours", "llama.cpp")))


if __name__ == "__main__":
    # Fast mode's routing depends on the cache, which must not remember earlier runs.
    os.environ.setdefault("POWERINFER2_LEARN_USAGE", "0")
    main()
