"""Divides a reply into reasoning, content and calls as it streams.

The parts do not depend on where the text is split: text that could be the start of a marker, and
white space that could turn out to stand before one, wait for what follows.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .._results import ToolCall
from .calls import CallReader
from .dialects import HARMONY_BODY, HARMONY_END, HARMONY_TURN
from .layout import Layout, Opening
from .patterns import GAP, either, regex, spelled

_WHITE = " \t\r\n"
_WITHOUT_WHITE = str.maketrans("", "", _WHITE)
_LEADING_GAP = re.compile(GAP)
# A Harmony reply that has gone on for longer without a header's end has no header.
_MOST_HEADER_CHARACTERS = 512


@dataclass
class Parts:
    """What some text has added to a reply."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyReader:
    """A state machine. Each state is a method, which returns whether it has moved on to another."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._held, self._parts = layout, "", Parts()
        self._is_last = self._is_cut_off = False
        self._drops_white = layout.opening is Opening.REASONING
        """Whether the text so far in this part, if any, was white space that follows a marker."""
        self._calls: CallReader | None = None
        self._state: Callable[[], bool]
        if layout.opening is Opening.REASONING:
            self._state = self._in_reasoning
        elif layout.opening is Opening.CONTINUED:
            self._state = self._in_content if layout.has_prose else self._before_content
        elif layout.is_harmony:
            self._state = self._in_header
        else:
            self._state = self._at_start if layout.may_open_reasoning else self._before_content

    @property
    def is_in_content(self) -> bool:
        """Whether the reply is outside its reasoning, its headers and its calls."""
        return self._state in (self._at_start, self._before_content, self._in_content)

    def feed(self, text: str, finish_reason: str | None = None) -> Parts:
        """The reply's last `text` comes with its `finish_reason`."""
        self._held, self._parts = self._held + text, Parts()
        self._is_last, self._is_cut_off = finish_reason is not None, finish_reason != "stop"
        while self._state():
            pass
        return self._parts

    def _at_start(self) -> bool:
        opener = self._layout.thinking.opener if self._layout.thinking else ""
        text = self._after_gap()
        if text.startswith(opener):
            return self._enter(self._in_reasoning, text[len(opener) :])
        # Gemma's opener is a token and then a word, and a token limit can fall between them.
        if opener.startswith(text) and (not self._is_last or ">" in text):
            return False
        self._state = self._before_content
        return True

    def _in_reasoning(self) -> bool:
        closer = self._layout.thinking.closer if self._layout.thinking else ""
        text, rest = self._take_until([closer])
        self._parts.reasoning += text.rstrip(_WHITE)
        if rest is None:
            return False
        return self._enter(
            self._in_header if self._layout.is_harmony else self._before_content, rest
        )

    def _before_content(self) -> bool:
        """Looks for the calls that only the start of the content can have."""
        layout, text = self._layout, self._after_gap()
        if calls := layout.calls:
            dialect = calls.dialect
            starts = [*dialect.openers]
            if opener := next(filter(text.startswith, starts), None):
                return self._enter(self._in_calls, text[len(opener) :])
            if dialect.may_omit_opener and layout.opening is not Opening.CONTINUED:
                names = [tool.name for tool in calls.toolbox.tools]
                heads = [dialect.lead + head for head in dialect.heads]
                if re.match(regex(*heads, name=either(names)), self._held):
                    return self._enter(self._in_calls, text)
                starts += [spelled(head, name) for head in heads for name in names]
            squeezed = text.translate(_WITHOUT_WHITE)
            if any(start.translate(_WITHOUT_WHITE).startswith(squeezed) for start in starts):
                if not self._is_last:
                    return False
                if calls.toolbox.is_forced or (self._is_cut_off and '"name":"' in squeezed):
                    self._held = ""
        self._state = self._in_content
        return True

    def _in_content(self) -> bool:
        layout = self._layout
        if layout.is_harmony:
            markers, following = [HARMONY_END] * layout.has_prose, self._in_header
        else:
            markers = [*layout.calls.dialect.openers] if layout.calls and layout.has_prose else []
            following = self._in_calls
        text, rest = self._take_until(markers)
        self._parts.content += text
        return rest is not None and self._enter(following, rest)

    def _in_header(self) -> bool:
        """Harmony starts each message with a header, which names its channel and its recipient."""
        header, ended, rest = self._held.partition(HARMONY_BODY)
        header = header.removeprefix(HARMONY_TURN)
        if not ended:
            is_markup = (
                header.lstrip(_WHITE)[:3] in ("", "<", "t", "to", "to=") or "<|" in header[:2]
            )
            if is_markup and len(header) < _MOST_HEADER_CHARACTERS:
                return False
            self._state = self._in_content
            return True
        if self._layout.calls and "to=functions." in header:
            return self._enter(self._in_calls, header + ended + rest)
        is_aside = "analysis" in header or "to=" in header
        return self._enter(self._in_reasoning if is_aside else self._in_content, rest)

    def _in_calls(self) -> bool:
        if calls := self._layout.calls:
            self._calls = self._calls or CallReader(calls.dialect, calls.toolbox.tools)
            self._parts.tool_calls += self._calls.feed(self._held)
        self._held = ""
        return False

    def _enter(self, state: Callable[[], bool], rest: str) -> bool:
        self._state, self._held, self._drops_white = state, rest, True
        return True

    def _after_gap(self) -> str:
        gap = _LEADING_GAP.match(self._held)
        return self._held[gap.end() if gap else 0 :]

    def _take_until(self, markers: Sequence[str]) -> tuple[str, str | None]:
        """The text that is certain to precede any marker, and what follows one that has come."""
        held = self._held.lstrip(_WHITE) if self._drops_white else self._held
        if found := markers and re.search(either(markers), held):
            return held[: found.start()].rstrip(_WHITE), held[found.end() :]
        end = len(held)
        if markers and not self._is_last:
            starts = range(max(end - max(map(len, markers)), 0), end + 1)
            end = next(at for at in starts if any(own.startswith(held[at:]) for own in markers))
            end = len(held[:end].rstrip(_WHITE))
        self._held, self._drops_white = held[end:], self._drops_white and not end
        return held[:end], None
