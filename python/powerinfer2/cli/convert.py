"""Convert a checkpoint to a .pi2 file, and print its path."""

import argparse

from .._sources import convert
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser, default_weights="auto")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="a .pi2 file (default: in the cache folder)"
    )
    parser.add_argument(
        "--sparsity", type=float, metavar="S", help="share of gates to skip; lossy (default: none)"
    )
    parser.add_argument(
        "--skip-zeros",
        action="store_true",
        help="with a squared ReLU, skip the down columns of silent neurons (default: compute them)",
    )
    parser.add_argument(
        "--calibration",
        metavar="FILE",
        help="text to profile the model with (default: a built-in one)",
    )
    flags.add_drop_shards(parser)


def main(arguments: argparse.Namespace) -> None:
    names = ("weights", "sparsity", "skip_zeros", "calibration", "revision", "drop_shards")
    print(convert(arguments.model, arguments.output, **{n: getattr(arguments, n) for n in names}))
