"""Measure the perplexity of a text file, in windows that each start from an empty context."""

import argparse
import itertools
import math
import sys
from collections.abc import Iterator

from .. import ArgumentError, Model, _arguments
from .._progress import ProgressBar
from .._text_files import read_text
from . import flags

_WINDOW = 512
_PIECE_CHARACTERS = 8192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_loading(parser)
    parser.add_argument("file", help="a text file, or - for a pipe")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="use only the first N tokens")
    parser.add_argument("--stepwise", action="store_true", help="go through the decode path")
    parser.epilog = f"A window has --context tokens, or {_WINDOW} if that is left out."


def _tokens(model: Model, text: str, skip: int) -> Iterator[int]:
    """Tokenizes in pieces, because a long text at once would break the memory ceiling."""
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        if end < len(text) and (line_end := text.rfind("\n", start, end)) > start:
            end = line_end + 1
        yield from model.tokenize(text[start:end])[skip:]
        start = end


def main(arguments: argparse.Namespace) -> None:
    text, limit = read_text(arguments.file), arguments.max_tokens
    limit = None if limit is None else _arguments.integer("max_tokens", limit, 2)
    if arguments.context is not None:
        _arguments.integer("context", arguments.context, 2)
    with flags.load_model(arguments) as model, ProgressBar("Scoring") as progress:
        bos = model.tokenize("")
        ids = list(itertools.islice(_tokens(model, text, len(bos)), limit))
        width = max(1, (arguments.context or min(_WINDOW, model.runtime.context)) - len(bos))
        surprisal, scored = 0.0, 0
        for start in range(0, len(ids), width):
            window = bos + ids[start : start + width]
            if count := len(window) - 1:
                surprisal += count * math.log(model.perplexity(window, stepwise=arguments.stepwise))
                scored += count
            progress(min(start + width, len(ids)), len(ids))
    if not scored:
        raise ArgumentError(f"{arguments.file} gives nothing to score; it needs at least 2 tokens")
    print(f"{scored} tokens scored, in windows of {width + len(bos)}", file=sys.stderr)
    print(f"{math.exp(surprisal / scored):.4f}")
