"""Writing to a terminal of any width, or to a pipe."""

import os
import re
import sys
import textwrap
import unicodedata

from .._printing import printable, unguarded

# A model must not be able to move the cursor, or to set the title or the clipboard.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_WORD = 30


def say(text: str) -> None:
    """A line on stderr, broken between words if that is a terminal."""
    if unguarded(sys.stderr).isatty():
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        text = textwrap.fill(printable(text), width, break_on_hyphens=False, break_long_words=False)
    print(text, file=sys.stderr, flush=True)


def notify(message: str) -> None:
    say(f"powerinfer2: {message}")


def write(text: str) -> None:
    """A model's text, on stdout. A pipe gets it as it is."""
    stdout = unguarded(sys.stdout)
    print(_CONTROLS.sub("", text) if stdout.isatty() else text, end="", file=stdout, flush=True)


class Typist:
    """Writes a model's text as it comes. On a terminal, prose breaks between words."""

    def __init__(self) -> None:
        self._word = self._gap = ""
        self._column, self._in_code = 0, False

    def write(self, text: str) -> None:
        if not unguarded(sys.stdout).isatty():
            return write(text)
        for letter in _CONTROLS.sub("", text):
            if letter.isspace():
                self.flush()
                self._gap += letter
            else:
                self._word += letter
            # Scripts with wide letters have no spaces to wait for.
            if _width(letter) > 1 or len(self._word) > _LONGEST_WORD:
                self.flush()
        return None

    def flush(self) -> None:
        if not self._word:
            return
        columns = os.get_terminal_size(sys.stdout.fileno()).columns or 80
        breaks, newline, gap = self._gap.rpartition("\n")
        self._column *= not newline
        if self._column and not self._in_code and self._column + _width(gap + self._word) > columns:
            newline, gap, self._column = "\n", "", 0
        write(breaks + newline + gap + self._word)
        self._column += _width(gap + self._word)
        self._in_code ^= self._word.count("```") % 2 == 1
        self._word = self._gap = ""


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)
