"""Writing to a terminal of any width, or to a pipe."""

import os
import re
import sys
import textwrap
import unicodedata
from typing import TextIO

from .._printing import printable, unguarded

# A model must not be able to move the cursor, or to set the title or the clipboard.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_WORD = 30
_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"


def say(text: str) -> None:
    """A line on stderr, broken between words if that is a terminal."""
    if unguarded(sys.stderr).isatty():
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        text = textwrap.fill(printable(text), width, break_on_hyphens=False, break_long_words=False)
    print(text, file=sys.stderr, flush=True)


def notify(message: str) -> None:
    say(f"powerinfer2: {message}")


class Typist:
    """Writes a model's text as it comes. A pipe gets it as it is.

    A terminal gets it without control characters, and with `wraps` its prose breaks between words.
    """

    def __init__(self, stream: TextIO, *, wraps: bool = True, is_dim: bool = False) -> None:
        self._stream, self._wraps = stream, wraps
        has_styles = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._is_dim = is_dim and has_styles
        self._word = self._gap = ""
        self._column, self._in_code = 0, False

    def write(self, text: str) -> None:
        if not self._stream.isatty():
            return self._emit(text)
        if not self._wraps:
            return self._emit(_CONTROLS.sub("", text))
        for letter in _CONTROLS.sub("", text):
            if letter.isspace():
                self._flush()
                self._gap += letter
            else:
                self._word += letter
            # Scripts with wide letters have no spaces to wait for.
            if _width(letter) > 1 or len(self._word) > _LONGEST_WORD:
                self._flush()
        return None

    def end_line(self) -> None:
        self._flush()
        print(file=self._stream, flush=True)
        self._gap, self._column = "", 0

    def _flush(self) -> None:
        if not self._word:
            return
        columns = os.get_terminal_size(self._stream.fileno()).columns or 80
        breaks, newline, gap = self._gap.rpartition("\n")
        self._column *= not newline
        if self._column and not self._in_code and self._column + _width(gap + self._word) > columns:
            newline, gap, self._column = "\n", "", 0
        self._emit(breaks + newline + gap + self._word)
        self._column += _width(gap + self._word)
        self._in_code ^= self._word.count("```") % 2 == 1
        self._word = self._gap = ""

    def _emit(self, text: str) -> None:
        # Each piece ends its own style, so that not even a kill leaves the terminal dim.
        self._stream.write(f"{_DIM}{text}{_NORMAL}" if self._is_dim else text)
        self._stream.flush()


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)
