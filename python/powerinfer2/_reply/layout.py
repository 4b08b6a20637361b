"""The parts that one reply can have, which the grammar and the reader must agree on."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from .dialects import HARMONY_THINKING, HARMONY_TURN, Dialect, ReasoningMarkers
from .tools import Toolbox


class Opening(Enum):
    """Where a prompt leaves its reply."""

    FREE = "free"
    """The model may reason, or answer at once."""
    REASONING = "reasoning"
    """The template has opened the reasoning."""
    ANSWER = "answer"
    """The template has closed the reasoning."""
    CONTINUED = "continued"
    """In the middle of the content, or of a plain prompt."""


def opening_after(prompt_end: str, begun: str, thinking: ReasoningMarkers | None) -> Opening:
    """`prompt_end` is the last of what the template wrote, and the reply has `begun` after it."""
    if thinking is None:
        return Opening.CONTINUED if begun else Opening.FREE
    text = (prompt_end + begun).rstrip()
    if prompt_end.rstrip().endswith(thinking.opener):
        begun = thinking.opener + begun
    if begun.rfind(thinking.opener) > begun.rfind(thinking.closer):
        return Opening.REASONING
    if thinking is HARMONY_THINKING:
        if begun == thinking.empty:
            return Opening.ANSWER
        return Opening.FREE if text.endswith(HARMONY_TURN) else Opening.CONTINUED
    if text.endswith(thinking.closer):
        return Opening.ANSWER
    return Opening.CONTINUED if begun else Opening.FREE


@dataclass(frozen=True)
class AllowedCalls:
    """The calls that a reply may make, and how it writes them."""

    dialect: Dialect
    toolbox: Toolbox


@dataclass(frozen=True)
class Layout:
    opening: Opening = Opening.CONTINUED
    thinking: ReasoningMarkers | None = None
    calls: AllowedCalls | None = None
    has_value: bool = False
    """Whether the content keeps to a schema or a regex."""
    stop: Sequence[str] = ()

    @property
    def is_harmony(self) -> bool:
        return self.thinking is HARMONY_THINKING

    @property
    def has_prose(self) -> bool:
        """Whether the content is free text."""
        return not self.has_value and not (self.calls and self.calls.toolbox.is_forced)

    @property
    def may_open_reasoning(self) -> bool:
        """Some models reason though their template has told them not to, so prose allows for it."""
        is_open = self.opening is Opening.FREE or (
            self.opening is Opening.ANSWER and self.has_prose
        )
        return self.thinking is not None and is_open

    @property
    def may_reason(self) -> bool:
        return self.may_open_reasoning or self.opening is Opening.REASONING

    @property
    def stops_at_marker(self) -> bool:
        """Whether a stop string such as `</think>` is meant to end the reply in its reasoning."""
        markers = (self.thinking.opener, self.thinking.closer) if self.thinking else ()
        return any(marker in stop for stop in self.stop for marker in markers)

    @property
    def markup(self) -> list[str]:
        """Texts that between them spell every control token which the reply may need."""
        texts = []
        if self.thinking and self.may_reason:
            texts += [self.thinking.opener, self.thinking.closer]
        if self.calls:
            texts += self.calls.dialect.markup
        return texts
