"""Remove converted models and unfinished downloads from the cache folder. Their sources stay."""

import argparse
import contextlib
import sys
from pathlib import Path

from .. import ArgumentError, CheckpointError, _library, _sources
from .._arguments import spell_size
from .._cache_names import WEIGHTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", help="a name from `list`, or what it was made from")
    parser.add_argument("--weights", choices=WEIGHTS, help="by default, all")
    parser.add_argument("--revision", help="branch, tag or commit on the hub")


def main(arguments: argparse.Namespace) -> None:
    stored, chosen = _library.stored(), set()
    for name in arguments.models:
        paths = {path.absolute() for path in _paths(name, arguments.weights, arguments.revision)}
        found = {
            entry for entry in stored if entry.path.absolute() in paths or entry.path.stem == name
        }
        if not found:
            raise ArgumentError(f"the cache has no model {name}; `powerinfer2 list` names them")
        chosen |= found
    for entry in (entry for entry in stored if entry in chosen):
        size = spell_size(entry.size())
        entry.remove()
        print(f"removed {entry.path.stem} ({size})", file=sys.stderr)


def _paths(source: str, weights: str | None, revision: str | None) -> list[Path]:
    with contextlib.suppress(CheckpointError):
        return _sources.find_begun(source, weights, revision)
    return []
