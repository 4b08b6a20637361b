"""Builds a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import ArgumentError

# The engine gives the bytes 2 and 3 a meaning: the value begins here, and a stop string applies.
HANDOVER = r"/\x02/"
PROSE = r"[^\x02]*"
VERBATIM = r"[^\x02\x03]"
"""One character of text that no stop string may cut short."""

_MOST_CHARACTERS = 2 << 20


class Grammar:
    """Named rules, and the JSON schemas that they refer to. Equal parts are made only once."""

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

    def lexeme(self, expression: str, *, is_lazy: bool = False) -> str:
        """One unit for the lexer. Only such an `expression` may use `&` and `~`.

        The lexer takes the longest match and never goes back, but a lazy lexeme ends at once where
        it first matches, and wins over all others.
        """
        key = f"{is_lazy} {expression}"
        if key not in self._names:
            name = self.new_name()
            terminal = self.define(name.upper(), [expression])
            self.define(name + "[lazy]" * is_lazy, [terminal])
            self._names[key] = name
        return self._names[key]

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
