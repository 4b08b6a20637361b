"""Builds a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import ArgumentError
from .patterns import regex

# The engine gives the bytes 2 and 3 a meaning: the value begins here, and a stop string applies.
HANDOVER, STOP = r"/\x02/", r"\x03"
PROSE = r"[^\x02]*"
PROSE_AFTER_MARKER = rf"[ \t\r\n]*(?:[^ \t\r\n\x02\x03]{PROSE})?"
"""No stop string applies to the marker, or to the white space after it."""
VERBATIM = r"[^\x02\x03]"
"""One character of text that no stop string may cut short."""

_MOST_CHARACTERS = 2 << 20


class Grammar:
    """Named rules, and the JSON schemas that they refer to.

    Equal parts are made only once, since the engine's memory limit counts every byte of the text.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._schemas: dict[str, str] = {}
        self._count = self._characters = 0

    def new_name(self) -> str:
        self._count += 1
        return f"rule{self._count}"

    def define(self, name: str, options: Iterable[str]) -> str:
        line = f"{name}: {' | '.join(options)}"
        self._spend(line)
        self._lines.append(line)
        return name

    def rule(self, *options: str) -> str:
        body = " | ".join(options)
        if body not in self._names:
            self._names[body] = self.define(self.new_name(), options)
        return self._names[body]

    def terminal(self, expression: str) -> str:
        """Names a regex, or other terminals joined. Only an `expression` may use `&` and `~`."""
        key = f"terminal {expression}"
        if key not in self._names:
            self._names[key] = self.define(self.new_name().upper(), [expression])
        return self._names[key]

    def markup(self, *patterns: str, name: str = "") -> str:
        """A terminal for any of the `patterns`. The terminal `name` stands in for `NAME`.

        An empty pattern, by itself, gives an empty text.
        """

        def joined(pattern: str) -> str:
            parts = (part and self.terminal(f"/{regex(part)}/") for part in pattern.split("NAME"))
            return f" {name} ".join(parts)

        expression = " | ".join(map(joined, patterns))
        return self.terminal(expression) if " " in expression else expression

    def lexeme(self, expression: str, *, is_lazy: bool = False) -> str:
        """One unit for the lexer, from the `expression` of a terminal.

        The lexer takes the longest match and never goes back, but a lazy lexeme ends at once where
        it first matches, and wins over all others.
        """
        terminal = self.terminal(expression)
        key = f"lazy {terminal}"
        if is_lazy and key not in self._names:
            self._names[key] = self.new_name()
            self.define(f"{self._names[key]}[lazy]", [terminal])
        return self._names[key] if is_lazy else terminal

    def json(self, schema: Mapping[str, Any]) -> str:
        """A JSON value that keeps to `schema`."""
        text = json.dumps(schema, separators=(",", ":"))
        if text not in self._schemas:
            self._spend(text)
            self._schemas[text] = f"@schema{len(self._schemas)}"
        return self._schemas[text]

    @property
    def schemas(self) -> list[str]:
        return list(self._schemas)

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def _spend(self, text: str) -> None:
        self._characters += len(text)
        if self._characters > _MOST_CHARACTERS:
            raise ArgumentError(
                "`tools` cannot be enforced: their grammar is too large; give fewer"
            )
