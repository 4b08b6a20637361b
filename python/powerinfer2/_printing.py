"""Keeps text that came from a file or a server from acting on the terminal."""

import io
import re
from typing import TextIO

# Control characters but for tab and newline, and those that reorder the text around them.
_ACTIVE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spells them as JSON does, so that JSON keeps its value."""
    return _ACTIVE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


class GuardedStream(io.TextIOBase):
    """Makes all that is written to `stream` printable.

    It never claims to be a terminal, so libraries leave out their colours.
    """

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self.stream.encoding

    @property
    def errors(self) -> str | None:  # type: ignore[override]
        return self.stream.errors

    def write(self, text: str) -> int:
        self.stream.write(printable(text))
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def fileno(self) -> int:
        return self.stream.fileno()

    def close(self) -> None:
        """The stream outlives its guard."""


def unguarded(stream: TextIO | GuardedStream) -> TextIO:
    """For the two things that need control characters: progress bars, and a model's answer."""
    return stream.stream if isinstance(stream, GuardedStream) else stream
