"""Compares our logits with llama.cpp's, from Q4_K_M files of each family's synthetic weights.

Both engines round activations to 8 bits, each in its own way, so their logits cannot be equal. The
yardstick is llama.cpp's own rounding error, against a reference: llama.cpp in F32 on the same
file's values. Our logits have to be about as near to that reference, and no further from
llama.cpp's than two such errors explain.
"""

import argparse
import contextlib
import math
import shutil
import sys
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
import publish
from family_files import LOGITS, MODEL, FamilyFiles  # It puts the tests on the path.
from family_jobs import ROWS
from models import HOME
from peer import Peer

import powerinfer2

# isort: split
import families
from families.gguf_variants import NO_MTP, VARIANTS, Variant

TOKENS = {"blocks": 512, "wide": 2048}
# Logits are judged in stretches of this many rows, so that an error that grows with position shows.
STRETCH_ROWS = 64
# Our error may be this many times llama.cpp's.
ALLOWED_RATIO = 1.25
# At the real widths, these families add no block to another family's.
REPEATS = ("qwen3_5_moe_text", "gemma4_dense", "gpt_oss_bf16", "phi3")
WIDE_NAMES = [name for name in families.NAMES if name not in REPEATS]


def worst_error(logits: np.ndarray, expected: np.ndarray) -> float:
    """The median relative error of a row, in the stretch of `expected` where that is largest.

    A median ignores the few tokens for which rounding tips a router to another expert.
    """
    errors = families.relative_errors(logits[: len(expected)], expected)
    return float(np.median(errors.reshape(-1, STRETCH_ROWS), axis=1).max())


@dataclass(frozen=True)
class Errors:
    ours: float
    """Against the reference, over the first tokens."""
    peer: float
    """llama.cpp's, against the reference."""
    between: float
    """Ours against llama.cpp's, over all the tokens."""

    @classmethod
    def of(cls, ours: np.ndarray, peer: np.ndarray, reference: np.ndarray) -> "Errors":
        return cls(
            worst_error(ours, reference), worst_error(peer, reference), worst_error(ours, peer)
        )

    @property
    def match(self) -> bool:
        """The absolute bound holds where llama.cpp's own error is too large to be a yardstick."""
        return (
            self.ours <= min(ALLOWED_RATIO * self.peer, families.Q8_TOLERANCE)
            # The two engines' rounding errors are independent, and so add as squares.
            and self.between <= math.hypot(1, ALLOWED_RATIO) * self.peer
        )


def our_logits(path: Path, ids: list[int], threads: int) -> np.ndarray:
    """A warning is an error here: it would mean that the import did not keep the file's values."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, warnings.catch_warnings():
        warnings.simplefilter("error", powerinfer2.PowerInferWarning)
        imported = powerinfer2.convert(path, Path(folder) / "model.pi2", weights="auto")
        with powerinfer2.load(imported, context=len(ids), threads=threads) as model:
            return model.logits(ids)[ROWS]


def compare(name: str, folder: Path, ids: list[int], threads: int) -> publish.Row:
    types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(folder / MODEL).tensors}
    row = {"types": ", ".join(sorted(types - {"F32"}))}
    recorded = np.load(folder / LOGITS)
    try:
        ours = our_logits(folder / MODEL, ids, threads)
    except (powerinfer2.PowerInferError, powerinfer2.PowerInferWarning) as error:
        print(f"{name}: {error}", file=sys.stderr)
        ours = np.full_like(recorded["peer"], np.nan)
    errors = Errors.of(ours, recorded["peer"], recorded["reference"])
    return row | {
        "ours vs llama.cpp": f"{errors.between:.2%}",
        "ours vs F32": f"{errors.ours:.2%}",
        "llama.cpp vs F32": f"{errors.peer:.2%}",
        "match": "yes" if errors.match else "**no**",
    }


def without_mtp(variant: Variant) -> Variant:
    """Neither engine runs an MTP block, and at the real widths it is a third of the file."""
    has_mtp = variant.family.startswith(("qwen3_5", "glm4"))
    return replace(variant, flags=(*variant.flags, NO_MTP)) if has_mtp else variant


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", choices=VARIANTS, metavar="NAME", help="%(choices)s")
    parser.add_argument("--wide", action="store_true", help="real widths, with outlier channels")
    parser.add_argument("--keep", action="store_true", help="keep --wide's files for the next run")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' rows")
    arguments = parser.parse_args(command_line)
    shapes = "wide" if arguments.wide else "blocks"
    peer = Peer(HOME, arguments.threads)
    peer.install()

    ids = np.random.RandomState(1).randint(0, 350, TOKENS[shapes]).tolist()
    rows: list[publish.Row] = []
    with contextlib.closing(FamilyFiles(peer, shapes)) as files:
        for name in arguments.names or (WIDE_NAMES if arguments.wide else VARIANTS):
            variant = without_mtp(VARIANTS[name]) if arguments.wide else VARIANTS[name]
            folder = files.prepare(variant, ids)
            row = {"family": f"`{name}`", "shapes": shapes, "tokens": str(len(ids))}
            rows.append(row | compare(name, folder, ids, arguments.threads))
            publish.print_last(rows)
            if arguments.wide and not arguments.keep:
                shutil.rmtree(folder)
    if arguments.publish:
        publish.merge("families", rows, key=("family", "shapes"))
    if mismatches := [row["family"] for row in rows if row["match"] != "yes"]:
        sys.exit(f"Our logits do not match llama.cpp's for {', '.join(mismatches)}.")


if __name__ == "__main__":
    main()
