"""What the model has written for one request, packed until its client reads it.

A token with 20 alternatives takes about 200 bytes here, 2 KB as JSON, and 8 KB as Python objects.
A job's thread appends while the event loop reads, which needs no lock: a step is complete
before `Transcript.order` lists it.
"""

import enum
import json
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .. import Chunk, Logprob, Stats, ToolCall

# A character takes up to four bytes, in UTF-8 or in a string that the library's parser holds back.
_CHARACTER_BYTES = 4
_EXPECTED_TOKEN_CHARACTERS = 8

NO_TOKEN = 2**32 - 1
"""The token of a score that stands for the end of an answer."""


def _step_bytes(characters: int, scores: int) -> int:
    """Two offsets, a part, a choice, an id and a float for each score, and spare capacity."""
    return (10 + 8 * scores) * 9 // 8 + _CHARACTER_BYTES * characters


def expected_bytes(tokens: int, top_logprobs: int | None) -> int:
    """The size of a transcript of so many tokens in all, unless they are unusually long."""
    scores = 0 if top_logprobs is None else 1 + top_logprobs
    return tokens * _step_bytes(_EXPECTED_TOKEN_CHARACTERS, scores)


def unscored(token: int) -> Logprob:
    """The entry of a token that has no log-probability, such as the first of a prompt."""
    return Logprob(token, math.nan, [])


class Part(enum.IntEnum):
    """The parts of an answer."""

    REASONING = 0
    CONTENT = 1
    CALL = 2


class Call(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON text."""


@dataclass(frozen=True, slots=True)
class Step:
    """What a token added to one part of a choice. A whole call is one step."""

    part: Part
    text: str
    score: Logprob | None
    is_last: bool

    def call(self) -> Call:
        return Call(*json.loads(self.text))


def _packed(call: ToolCall) -> str:
    return json.dumps(Call(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False)))


class Choice:
    def __init__(self) -> None:
        self.finish_reason: str | None = None
        """The library's, or "tool_calls"."""
        self.stop_string: str | None = None
        self.tokens = self.reasoning_tokens = 0
        self._text, self._parts = bytearray(), bytearray()
        # For each step with a score: the chosen token, and then its alternatives.
        self._ids, self._logprobs = array("I"), array("f")
        # Where each step starts in `_text` and in `_ids`, and where the last one ends.
        self._text_bounds, self._score_bounds = array("I", [0]), array("I", [0])
        self._last_step: int | None = None

    def __len__(self) -> int:
        """The number of steps."""
        return len(self._parts)

    def append(self, step: Step) -> None:
        self._text += step.text.encode()
        if score := step.score:
            for token, logprob in ((score.token, score.logprob), *score.top):
                self._ids.append(token)
                self._logprobs.append(logprob)
        if step.is_last:
            self._last_step = len(self)
        self._score_bounds.append(len(self._ids))
        self._text_bounds.append(len(self._text))
        self._parts.append(step.part)

    def has(self, part: Part) -> bool:
        return part in self._parts and any(self.texts(part))

    def step(self, index: int) -> Step:
        text = self._text[self._text_bounds[index] : self._text_bounds[index + 1]].decode()
        span, score = slice(self._score_bounds[index], self._score_bounds[index + 1]), None
        if span.stop > span.start:
            chosen, *top = zip(self._ids[span], self._logprobs[span], strict=True)
            score = Logprob(*chosen, top)
        return Step(Part(self._parts[index]), text, score, index == self._last_step)

    def steps(self) -> Iterator[Step]:
        return map(self.step, range(len(self)))

    def texts(self, part: Part) -> Iterator[str]:
        return (step.text for step in self.steps() if step.part is part)


class Transcript:
    def __init__(self, choices: int, prompt_tokens: int, size: int) -> None:
        self.choices = [Choice() for _ in range(choices)]
        self.order = array("B")
        """The choice of each step, in the order that the model wrote them."""
        self.prompt_tokens = prompt_tokens
        self.size = size
        """An upper bound on the bytes of the transcript, and of what its reply keeps beside it."""
        self.stats: Stats | None = None
        """The statistics of the latest chunk."""
        self.reused_tokens = self.flash_bytes = 0
        """Summed over the request's prompts."""

    @property
    def generated_tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)

    def add(self, index: int, step: Step, characters: int | None = None) -> None:
        """Counts the memory of `characters`, or else of the step's own text."""
        scores = 1 + len(step.score.top) if step.score else 0
        self.size += _step_bytes(len(step.text) if characters is None else characters, scores)
        self.choices[index].append(step)
        self.order.append(index)


class Recorder:
    """Writes the chunks of one prompt's answers to a transcript."""

    def __init__(
        self, transcript: Transcript, first_choice: int, *, shows_reasoning: bool, marks_end: bool
    ) -> None:
        """With `marks_end`, an answer of no tokens gets a score for `NO_TOKEN`."""
        self._transcript, self._first_choice = transcript, first_choice
        self._shows_reasoning, self._marks_end = shows_reasoning, marks_end
        self._earlier_reused_tokens = transcript.reused_tokens
        self._earlier_flash_bytes = transcript.flash_bytes

    def take(self, chunk: Chunk) -> None:
        transcript, stats, index = self._transcript, chunk.stats, self._first_choice + chunk.index
        transcript.stats = stats
        transcript.reused_tokens = self._earlier_reused_tokens + stats.reused_tokens
        transcript.flash_bytes = self._earlier_flash_bytes + stats.flash_bytes
        choice = transcript.choices[index]
        choice.tokens = stats.generated_tokens
        if chunk.reasoning:
            choice.reasoning_tokens = stats.generated_tokens
        # The parser holds text back until it knows its part, so text counts as it is written.
        transcript.size += _CHARACTER_BYTES * (len(chunk.text) + len(chunk.stop_string or ""))

        pieces = [(Part.REASONING, chunk.reasoning if self._shows_reasoning else "")]
        pieces.append((Part.CONTENT, chunk.content))
        pieces += [(Part.CALL, _packed(call)) for call in chunk.tool_calls]
        *earlier, (part, text) = [piece for piece in pieces if piece[1]] or [(Part.CONTENT, "")]
        for earlier_part, earlier_text in earlier:
            self._add(index, Step(earlier_part, earlier_text, None, is_last=False))

        score = next(iter(chunk.logprobs), None)
        if reason := chunk.finish_reason:
            has_calls = reason == "stop" and (part is Part.CALL or choice.has(Part.CALL))
            choice.finish_reason = "tool_calls" if has_calls else reason
            choice.stop_string = chunk.stop_string
            if self._marks_end and not choice.tokens:
                score = unscored(NO_TOKEN)
        if text or score or reason:
            self._add(index, Step(part, text, score, is_last=bool(reason)))

    def _add(self, index: int, step: Step) -> None:
        """A call counts once more: its id and its JSON are not the text that the model wrote."""
        self._transcript.add(index, step, None if step.part is Part.CALL else 0)
