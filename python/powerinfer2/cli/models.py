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
            {
                "path": str(stored.path),
                "model": stored.model,
                "weights": stored.weights,
                "bytes": stored.size(),
            }
            for stored in models
        ]
        print(json.dumps(rows, indent=2))
        return
    for stored in models:
        print(f"{spell_size(stored.size()):>9}  {stored.weights:<10}  {stored.path.stem}")
    total = spell_size(sum(stored.size() for stored in models))
    print(f"{total} in {_cache.folder()}", file=sys.stderr)
