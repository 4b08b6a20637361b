"""Convert a checkpoint to a .pi2 file, and print its path."""

import argparse

from .._sources import convert
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="by default, in the cache folder")
    parser.add_argument(
        "--sparsity", type=float, metavar="S", help="share of gates to skip (lossy)"
    )
    parser.add_argument(
        "--skip-zeros",
        action=argparse.BooleanOptionalAction,
        help="with a squared ReLU, skip silent neurons in every expert: faster in RAM",
    )
    parser.add_argument("--calibration", metavar="FILE", help="text to profile the model with")
    parser.add_argument(
        "--drop-shards", action="store_true", help="delete each download once it is converted"
    )


def main(arguments: argparse.Namespace) -> None:
    names = ("weights", "sparsity", "skip_zeros", "calibration", "revision", "drop_shards")
    print(convert(arguments.model, arguments.output, **{n: getattr(arguments, n) for n in names}))
