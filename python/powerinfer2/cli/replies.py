"""Prints a reply as it comes: its reasoning, its content and its tool calls."""

import json
import sys
from dataclasses import asdict, dataclass
from typing import Self

from .. import Chunk, ToolCall
from .._printing import printable, unguarded
from .screen import Typist


@dataclass(frozen=True)
class ReplyStyle:
    hides_reasoning: bool = False
    is_structured: bool = False
    """Whether there is a schema, a regex or tools, so that a program is to parse what is piped."""
    wraps_content: bool = False


class ReplyPrinter:
    """Prints one reply. Leaving its `with` block ends the last line.

    A terminal gets the reasoning dimmed, before the content. A pipe gets all that the model wrote,
    unless the style hides the reasoning or is structured: then it gets only content and calls.
    """

    def __init__(self, style: ReplyStyle) -> None:
        stdout, stderr = unguarded(sys.stdout), unguarded(sys.stderr)
        self.last_chunk: Chunk | None = None
        self._is_verbatim = not (stdout.isatty() or style.hides_reasoning or style.is_structured)
        self._content = Typist(stdout, wraps=style.wraps_content)
        terminal = next((stream for stream in (stdout, stderr) if stream.isatty()), None)
        self._reasoning = None
        if terminal and not style.hides_reasoning:
            self._reasoning = Typist(terminal, is_dim=True)
        self._is_reasoning = self._is_line_open = self._has_calls = False

    def write(self, chunk: Chunk) -> None:
        self.last_chunk = chunk
        if self._is_verbatim:
            return self._write_content(chunk.text)
        self._write_reasoning(chunk.reasoning)
        self._write_content(chunk.content)
        for call in chunk.tool_calls:
            self._write_call(call)
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._reasoning and self._is_reasoning:
            self._reasoning.end_line()
        if self._is_line_open or (self.last_chunk and not self._has_calls):
            self._content.end_line()

    def _write_reasoning(self, text: str) -> None:
        if self._reasoning and text:
            if not self._is_reasoning:
                self._end_content()
                self._reasoning.write("Thinking...\n")
            self._is_reasoning = True
            self._reasoning.write(text)

    def _end_reasoning(self) -> None:
        if self._reasoning and self._is_reasoning:
            self._reasoning.end_line()
            self._reasoning.write("...done thinking.")
            self._reasoning.end_line()
            self._reasoning.end_line()
        self._is_reasoning = False

    def _write_content(self, text: str) -> None:
        if text:
            self._end_reasoning()
            self._is_line_open = True
            self._content.write(text)

    def _end_content(self) -> None:
        if self._is_line_open:
            self._content.end_line()
        self._is_line_open = False

    def _write_call(self, call: ToolCall) -> None:
        self._end_reasoning()
        self._end_content()
        self._has_calls = True
        print(printable(json.dumps(asdict(call), ensure_ascii=False)), flush=True)
