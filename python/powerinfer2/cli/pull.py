"""Download and convert a model, or bring it up to date, and print its path."""

import argparse
import shlex
import sys

from .. import _library, _sources
from .._arguments import spell_size
from . import flags
from .screen import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    flags.add_drop_shards(parser)


def main(arguments: argparse.Namespace) -> None:
    source = (arguments.model, arguments.weights, arguments.revision)
    stored = _library.describe(_sources.pull(*source, drop_shards=arguments.drop_shards).path)
    print(stored.path, flush=True)
    command = ["powerinfer2", "run", arguments.model]
    for flag, value in (("--weights", arguments.weights), ("--revision", arguments.revision)):
        command += [flag, value] if value else []
    say(f"{stored.model} is ready, and takes {spell_size(stored.size())}. To chat with it:")
    print(shlex.join(command), file=sys.stderr)  # A line that `say` broke could not be pasted.
