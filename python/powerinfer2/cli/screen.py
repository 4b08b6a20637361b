"""Writing to a terminal of any width, or to a pipe."""

import os
import re
import sys
import textwrap

# A model must not be able to move the cursor, or to set the title or the clipboard.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str) -> None:
    """A line on stderr, broken between words if that is a terminal."""
    if sys.stderr.isatty():
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        text = textwrap.fill(text, width, break_on_hyphens=False, break_long_words=False)
    print(text, file=sys.stderr, flush=True)


def notify(message: str) -> None:
    say(f"powerinfer2: {message}")


def write(text: str) -> None:
    """A model's text, on stdout."""
    print(_CONTROLS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
