"""Convert a checkpoint to a .pi2 file, and print its path."""

import argparse

from .._sources import convert
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="by default, in the cache folder")


def main(arguments: argparse.Namespace) -> None:
    weights, revision = arguments.weights, arguments.revision
    print(convert(arguments.model, arguments.output, weights=weights, revision=revision))
