"""Check all of a converted model against its checksums."""

import argparse
import os

from .. import ArgumentError, _cache, _core, _sources
from .._progress import ProgressBar
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)


def main(arguments: argparse.Namespace) -> None:
    path = _cache.folder() / f"{arguments.model}.pi2"
    if os.sep in arguments.model or not os.path.isfile(path):  # noqa: PTH113
        path = _sources.converted_path(arguments.model, arguments.weights, arguments.revision)
    if not path.exists():
        raise ArgumentError(f"{arguments.model} has not been converted to {arguments.weights}")
    with ProgressBar("Verifying") as progress:
        _core.verify(path, progress)
    print(f"{path} is intact")
