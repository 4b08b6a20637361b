"""Gathers a prompt from files, a pipe or the keyboard, holding no more than a context can take."""

import itertools
import struct
import sys
from collections.abc import Iterable, Iterator

from .. import ArgumentError, Model
from .._context_advice import offering_q8
from .._text_files import read_pieces
from ..errors import context_overflow
from .screen import notify

_COUNTED_CHARACTERS = 8192
# Cutting a text can add a few tokens to its count.
_TOKENS_PER_CUT = 16
# Some tokenizers drop characters, or fuse any run of unknown ones into one token.
_MOST_CHARACTERS_PER_TOKEN = 256


def open_parts(files: list[str], typed_text: str | None) -> Iterator[str]:
    """The files and then `typed_text`, in pieces, with a blank line between the parts."""
    parts: list[Iterable[str]] = []
    empty = []
    for name in files:
        pieces = read_pieces(name)
        if first := next(pieces, ""):
            parts.append(itertools.chain([first], pieces))
        else:
            empty.append("the piped input" if name == "-" else name)
    if typed_text is not None:
        parts.append([typed_text])
    if not parts:
        raise ArgumentError("give a prompt after the model, or pipe one in")
    for label in empty:  # A model that is asked about a missing text invents one.
        notify(f"{label} is empty, so it adds nothing to the prompt")
    return _joined(parts)


def _joined(parts: list[Iterable[str]]) -> Iterator[str]:
    last = None
    for part in parts:
        if last is not None:
            yield "\n" if last.endswith("\n") else "\n\n"
        for last in part:
            yield last


def take_within_context(model: Model, pieces: Iterable[str]) -> str:
    """Joins `pieces`, but stops reading them as soon as they are sure not to fit the context."""
    taken, least_tokens, context = [], 0, model.runtime.context
    for piece in pieces:
        for start in range(0, len(piece), _COUNTED_CHARACTERS):
            counted = piece[start : start + _COUNTED_CHARACTERS]
            tokens = len(model.tokenize(counted)) - _TOKENS_PER_CUT
            least_tokens += max(tokens, len(counted) // _MOST_CHARACTERS_PER_TOKEN)
            if least_tokens > context:
                with offering_q8(model.runtime):
                    raise context_overflow(f"at least {least_tokens} tokens", least_tokens, context)
        taken.append(piece)
    return "".join(taken)


def is_input_waiting() -> bool:
    """Whether stdin is a pipe or a file with bytes to read. It neither reads nor waits."""
    import fcntl
    import termios

    try:
        count = fcntl.ioctl(sys.stdin, termios.FIONREAD, struct.pack("i", 0))
    except (OSError, ValueError):
        return False
    return any(count) and not sys.stdin.isatty()
