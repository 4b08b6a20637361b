"""Measure the perplexity of a text file, in windows that each start from an empty context."""

import argparse
import itertools
import math
import os
import sys
from collections.abc import Iterator

from .. import ArgumentError, Model, _arguments
from .._progress import ProgressBar
from .._text_files import read_pieces
from . import flags

_WINDOW = 512
_PART_CHARACTERS = 8192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_loading(parser)
    parser.add_argument("file", help="a text file, or - for a pipe")
    parser.add_argument(
        "--max-tokens", type=int, metavar="N", help="use only the first N tokens (default: all)"
    )
    parser.add_argument("--stepwise", action="store_true", help="go through the decode path")
    parser.epilog = f"A window has --context tokens, or {_WINDOW} if that is left out."


class _Text:
    """A file's text, which is read and tokenized as it is scored, to keep within the ceiling."""

    def __init__(self, name: str) -> None:
        # A file is read through once, so that a fault at its end is found before any scoring.
        is_file = name != "-" and os.path.isfile(name)  # noqa: PTH113
        self._characters = sum(map(len, read_pieces(name))) if is_file else 0
        self._pieces = read_pieces(name)
        self._characters_done = self._tokens_done = 0

    def tokens(self, model: Model, skip: int) -> Iterator[int]:
        """The first `skip` tokens of each part are the tokenizer's own BOS."""
        for part in self._parts():
            ids = model.tokenize(part)[skip:]
            self._characters_done += len(part)
            self._tokens_done += len(ids)
            yield from ids

    def expected_tokens(self) -> int:
        """Judged by the parts so far. 0 for a pipe."""
        return self._tokens_done * self._characters // max(self._characters_done, 1)

    def _parts(self) -> Iterator[str]:
        text = ""
        for piece in self._pieces:
            text += piece
            while len(text) > _PART_CHARACTERS:
                line_end = text.rfind("\n", 0, _PART_CHARACTERS)
                end = line_end + 1 if line_end > 0 else _PART_CHARACTERS
                yield text[:end]
                text = text[end:]
        yield text


def main(arguments: argparse.Namespace) -> None:
    text, limit = _Text(arguments.file), arguments.max_tokens
    limit = None if limit is None else _arguments.integer("max_tokens", limit, 2)
    if arguments.context is not None:
        _arguments.integer("context", arguments.context, 2)
    with flags.load_model(arguments) as model, ProgressBar("Scoring") as progress:
        bos = model.tokenize("")
        ids = itertools.islice(text.tokens(model, len(bos)), limit)
        width = max(1, (arguments.context or min(_WINDOW, model.runtime.context)) - len(bos))
        surprisal, scored, done = 0.0, 0, 0
        while fresh := list(itertools.islice(ids, width)):
            window = bos + fresh
            if count := len(window) - 1:
                surprisal += count * math.log(model.perplexity(window, stepwise=arguments.stepwise))
                scored += count
            done += len(fresh)
            progress(done, min(filter(None, (limit, text.expected_tokens())), default=0))
    if not scored:
        raise ArgumentError(f"{arguments.file} gives nothing to score; it needs at least 2 tokens")
    print(f"{scored} tokens scored, in windows of {width + len(bos)}", file=sys.stderr)
    print(f"{math.exp(surprisal / scored):.4f}")
