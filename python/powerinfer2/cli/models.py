"""List the converted models in the cache folder."""

import argparse
import json
import sys

from .. import _cache, _library
from .._arguments import spell_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> None:
    models = _library.stored()
    if arguments.json:
        rows = [
            {"path": str(own.path), "model": own.model, "weights": own.weights, "bytes": own.size()}
            for own in models
        ]
        print(json.dumps(rows, indent=2))
        return
    for own in models:
        print(f"{spell_size(own.size()):>9}  {own.weights:<10}  {own.path.stem}")
    total = spell_size(sum(own.size() for own in models))
    print(f"{total} in {_cache.folder()}", file=sys.stderr)
