"""Remove converted models and unfinished downloads from the cache folder. Their sources stay."""

import argparse
import contextlib
import sys
from pathlib import Path

from .. import ArgumentError, CheckpointError, _library, _sources
from .._arguments import spell_size
from .._cache_names import WEIGHTS
from .._hub.repository import Repository
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", help="a name from `list`, or what it was made from")
    parser.add_argument("--weights", choices=WEIGHTS, help="only this conversion (default: all)")
    flags.add_revision(parser)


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
    for repository in sorted(filter(None, {entry.repository_id() for entry in chosen})):
        _report_download(repository)


def _report_download(repository_id: str) -> None:
    from .._hub import snapshot

    folder = snapshot.cache_root(Repository(repository_id, None))
    if size := _folder_bytes(folder):
        print(
            f"the download of {repository_id} still takes {spell_size(size)} in {folder}; "
            "other tools may use it, and deleting that folder frees it",
            file=sys.stderr,
        )


def _folder_bytes(folder: Path) -> int:
    """The hub's cache links to each file from every commit that has it, so links do not count."""
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            total += path.stat().st_size if path.is_file() and not path.is_symlink() else 0
    return total


def _paths(source: str, weights: str | None, revision: str | None) -> list[Path]:
    with contextlib.suppress(CheckpointError):
        return _sources.find_begun(source, weights, revision)
    return []
