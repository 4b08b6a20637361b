"""What the model has written for one request, packed until its client reads it.

A token with 20 alternatives takes about 200 bytes here, 2 KB as JSON, and 8 KB as Python objects.
A job's thread appends while the event loop reads, which needs no lock: a step is complete
before `Transcript.order` lists it.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .. import Chunk, Logprob
from .tools import CallFinder, Toolbox

# A character takes up to four bytes, in UTF-8 or in the string that a `CallFinder` holds back.
_CHARACTER_BYTES = 4
_EXPECTED_TOKEN_CHARACTERS = 8


def _step_bytes(characters: int, scores: int) -> int:
    """Two offsets and the choice's index, an id and a float for each score, and spare capacity."""
    return (9 + 8 * scores) * 9 // 8 + _CHARACTER_BYTES * characters


def expected_bytes(tokens: int, top_logprobs: int | None) -> int:
    """The size of a transcript of so many tokens in all, unless they are unusually long."""
    scores = 0 if top_logprobs is None else 1 + top_logprobs
    return tokens * _step_bytes(_EXPECTED_TOKEN_CHARACTERS, scores)


@dataclass(frozen=True, slots=True)
class Step:
    """What one token added to a choice."""

    text: str
    offset: int
    """The number of characters before `text`."""
    score: Logprob | None
    is_last: bool


class Choice:
    def __init__(self) -> None:
        self.calls: list[dict[str, Any]] = []
        self.finish_reason: str | None = None
        self.tokens = 0
        self._text = bytearray()
        # For each step with a score: the chosen token, and then its alternatives.
        self._ids, self._logprobs = array("I"), array("f")
        # Where each step ends in `_text`, and in `_ids`.
        self._text_ends, self._score_ends = array("I"), array("I")
        self._last_step: int | None = None

    def append(self, text: str, scores: list[Logprob]) -> None:
        self._text += text.encode()
        for score in scores:
            for token, logprob in ((score.token, score.logprob), *score.top):
                self._ids.append(token)
                self._logprobs.append(logprob)
        if self.finish_reason:
            self._last_step = len(self._text_ends)
        self._score_ends.append(len(self._ids))
        self._text_ends.append(len(self._text))

    def has_text(self) -> bool:
        return bool(self._text)

    def steps(self) -> Iterator[Step]:
        """Also yields the steps that are appended while it is being read."""
        text_start = score_start = offset = 0
        for index, text_end in enumerate(self._text_ends):
            text, score = self._text[text_start:text_end].decode(), None
            if (score_end := self._score_ends[index]) > score_start:
                span = slice(score_start, score_end)
                chosen, *top = zip(self._ids[span], self._logprobs[span], strict=True)
                score = Logprob(*chosen, top)
            yield Step(text, offset, score, index == self._last_step)
            text_start, score_start, offset = text_end, score_end, offset + len(text)


class Transcript:
    def __init__(self, choices: int) -> None:
        self.choices = [Choice() for _ in range(choices)]
        self.order = array("B")
        """The choice of each step, in the order that the model wrote them."""
        self.prompt_tokens = self.reused_tokens = 0
        self.size = 0
        """An upper bound on the transcript's bytes."""


class Recorder:
    """Writes the model's chunks to a transcript, and takes the tool calls out of their text."""

    def __init__(
        self, transcript: Transcript, toolbox: Toolbox | None, call_tags: dict[int, str]
    ) -> None:
        """`call_tags` spells the control tokens that mark a call, as they add no text."""
        self._transcript, self._call_tags = transcript, call_tags
        self._finders = [CallFinder(toolbox) if toolbox else None for _ in transcript.choices]

    def take(self, chunk: Chunk) -> None:
        transcript, stats, text = self._transcript, chunk.stats, chunk.text
        choice = transcript.choices[chunk.index]
        transcript.prompt_tokens = stats.prompt_tokens
        transcript.reused_tokens = stats.reused_tokens
        scores = sum(1 + len(score.top) for score in chunk.logprobs)
        transcript.size += _step_bytes(len(text), scores)
        choice.tokens, choice.finish_reason = stats.generated_tokens, chunk.finish_reason
        if finder := self._finders[chunk.index]:
            text = finder.feed(text + "".join(self._call_tags.get(t, "") for t in chunk.tokens))
            if chunk.finish_reason:
                rest, choice.calls = finder.finish()
                text += rest
            if choice.calls and chunk.finish_reason == "stop":
                choice.finish_reason = "tool_calls"
        choice.append(text, chunk.logprobs)
        transcript.order.append(chunk.index)
