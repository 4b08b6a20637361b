"""Reads the user's messages, with line editing and a history where Python has `readline`."""

import contextlib
import io
import sys
from dataclasses import dataclass
from types import ModuleType

from .history import History

_QUOTES = '"""'


@dataclass(frozen=True)
class Typed:
    text: str
    is_quoted: bool = False
    """Whether it stood between triple quotes, and so cannot be a command."""


class Keyboard:
    def __init__(self) -> None:
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        self._readline, self._history = _start_readline(), History()
        self._newest_entry = ""
        for entry in self._history.load():
            self._offer_for_recall(entry)

    def read(self) -> Typed:
        """One message, which may have several lines. Ctrl-D raises `EOFError`."""
        first_line = input("> ")
        entry = _read_quoted(first_line) if _opens_quotes(first_line) else _read_plain(first_line)
        if self._readline and entry.strip() and entry != self._newest_entry:
            self._offer_for_recall(entry)
            self._history.append(entry)
        if not _is_quoted(entry):
            return Typed(entry)
        inside = entry.strip()[len(_QUOTES) : -len(_QUOTES)]
        return Typed(inside.removeprefix("\n").removesuffix("\n"), is_quoted=True)

    def _offer_for_recall(self, entry: str) -> None:
        self._newest_entry = entry
        if self._readline:
            with contextlib.suppress(ValueError):  # It has a NUL, or the locale cannot encode it.
                self._readline.add_history(entry)


def _start_readline() -> ModuleType | None:
    try:
        import readline
    except ImportError:
        return None
    readline.set_auto_history(False)  # It would make an entry of each line of a message.
    if "libedit" not in (readline.__doc__ or ""):
        readline.parse_and_bind("set enable-bracketed-paste on")  # A paste is one message.
    return readline


def _opens_quotes(line: str) -> bool:
    """A paste that starts with a whole docstring opens nothing."""
    return line.lstrip().startswith(_QUOTES) and line.count(_QUOTES) == 1


def _is_quoted(entry: str) -> bool:
    entry = entry.strip()
    return entry.startswith(_QUOTES) and entry[len(_QUOTES) :].endswith(_QUOTES)


def _read_quoted(first_line: str) -> str:
    lines = [first_line, input("  ")]
    while not lines[-1].rstrip().endswith(_QUOTES):
        lines.append(input("  "))
    return "\n".join(lines)


def _read_plain(first_line: str) -> str:
    lines = [first_line]
    while lines[-1].endswith("\\"):
        lines[-1:] = [lines[-1][:-1], input("  ")]
    return "\n".join(lines)
