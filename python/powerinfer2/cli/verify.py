"""Check all of a converted model against its checksums."""

import argparse

from .. import ArgumentError, _sources
from .._model_file import marking_damage
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)


def main(arguments: argparse.Namespace) -> None:
    file = _sources.find(arguments.model, arguments.weights, arguments.revision)
    if not file.path.exists():
        file = _sources.q4_in_place_of(file) or file
    if not file.path.exists():
        how = (
            "with the default `weights`"
            if arguments.weights in ("auto", None)
            else f"to {arguments.weights}"
        )
        raise ArgumentError(f"{arguments.model} has not been converted {how}")
    with marking_damage([file]):
        file.verify()
    print(f"{file.path} is intact")
