"""Reads a reply's tool calls, from their opener on."""

import contextlib
import os
import re
from collections.abc import Sequence

from .._results import ToolCall
from . import arguments
from .arguments import Cursor, IncompleteError
from .dialects import Dialect, Notation, Tags
from .patterns import either, literal, regex
from .tools import Tool

# Every dialect ends a call with one of these, so other text cannot complete one.
_LAST_CHARACTERS = re.compile(r"[}\]>,]")
# No ending of a call is longer than this, with its white space.
_MOST_ENDING_CHARACTERS = 400


class CallReader:
    """The text must be well formed, as the grammar makes it. A call with no end is dropped."""

    def __init__(self, dialect: Dialect, tools: Sequence[Tool]) -> None:
        self._dialect, self._tools = dialect, {tool.name: tool for tool in tools}
        self._heads = [
            re.compile(regex(head, name=f"({either(self._tools)})")) for head in dialect.heads
        ]
        self._between = re.compile(regex(*dialect.betweens) if dialect.betweens else "(?!)")
        self._ending = re.compile(regex(*dialect.closings, *dialect.betweens))
        bracket = ")" if dialect.arguments is Notation.PYTHON else "}"
        end_of_arguments = "" if isinstance(dialect.arguments, Tags) else literal(bracket)
        self._possible_end = re.compile(end_of_arguments + self._ending.pattern)
        self._before_head = re.compile(regex(dialect.lead))
        self._unread = ""

    def feed(self, text: str) -> list[ToolCall]:
        """The calls that `text` completes. A call is parsed only where it could have ended."""
        tail = max(len(self._unread) - _MOST_ENDING_CHARACTERS, 0)
        self._unread += text
        calls: list[ToolCall] = []
        if _LAST_CHARACTERS.search(text) and self._possible_end.search(self._unread, tail):
            with contextlib.suppress(IncompleteError):
                while True:
                    calls.append(self._next_call())
        return calls

    def _next_call(self) -> ToolCall:
        cursor = Cursor(self._unread, 0)
        cursor.need(self._before_head)
        if not (head := next(filter(None, map(cursor.take, self._heads)), None)):
            raise IncompleteError
        tool = self._tools[head[1]]
        given = arguments.read(cursor, self._dialect.arguments, tool)
        after_arguments = cursor.position
        cursor.need(self._ending)
        self._unread, self._before_head = self._unread[after_arguments:], self._between
        return ToolCall(f"call_{os.urandom(12).hex()}", tool.name, given)
