"""From a transcript to OpenAI's objects, streamed or whole. Their JSON is made piece by piece."""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import Logprob
from .requests import ReplyForm
from .transcript import Choice, Step, Transcript

Json = dict[str, Any]


@dataclass(frozen=True)
class _Text:
    """A JSON string, in parts."""

    parts: Iterable[str]


def _encode(value: object) -> Iterator[str]:
    """As `json.dumps`, but an iterator is a list whose items are made as they are needed."""
    if isinstance(value, _Text):
        yield '"'
        yield from (json.dumps(part)[1:-1] for part in value.parts)
        yield '"'
    elif isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key)}: "
            yield from _encode(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from _encode(item) if isinstance(value, list) else [json.dumps(item)]
        yield "]"
    else:
        yield json.dumps(value)


def server_sent(event: Json) -> str:
    return f"data: {json.dumps(event, default=list)}\n\n"


class Reply:
    def __init__(
        self,
        form: ReplyForm,
        transcript: Transcript,
        model: str,
        token_bytes: Callable[[int], bytes],
    ) -> None:
        self._form, self._transcript, self._token_bytes = form, transcript, token_bytes
        self._head = {
            "id": f"{'chatcmpl' if form.is_chat else 'cmpl'}-{os.urandom(12).hex()}",
            "created": int(time.time()),
            "model": model,
        }
        self._unsent = [choice.steps() for choice in transcript.choices]
        self._sent_steps = 0

    def opening(self) -> Iterator[str]:
        """The events that come before any text."""
        delta = {"role": "assistant", "content": ""}
        fields = {"delta": delta, "logprobs": None, "finish_reason": None}
        for index in range(self._form.choices if self._form.is_chat else 0):
            yield server_sent(self._event([{"index": index, **fields}]))

    def news(self) -> Iterator[str]:
        """The events for the steps that have been recorded since the last call."""
        while self._sent_steps < len(self._transcript.order):
            index = self._transcript.order[self._sent_steps]
            step = next(self._unsent[index])
            self._sent_steps += 1
            if step.text or step.score or step.is_last:
                yield server_sent(self._event([self._streamed_choice(index, step)]))

    def closing(self) -> Iterator[str]:
        if self._form.include_usage:
            yield server_sent(self._event([]) | {"usage": self._usage()})

    def whole(self) -> Iterator[str]:
        choices = [
            self._whole_choice(index, choice)
            for index, choice in enumerate(self._transcript.choices)
        ]
        kind = "chat.completion" if self._form.is_chat else "text_completion"
        return _encode(self._head | {"object": kind, "choices": choices, "usage": self._usage()})

    def _streamed_choice(self, index: int, step: Step) -> Json:
        choice = self._transcript.choices[index]
        fields = {
            "index": index,
            "logprobs": self._logprobs(lambda: [step]),
            "finish_reason": choice.finish_reason if step.is_last else None,
        }
        if not self._form.is_chat:
            return fields | {"text": step.text}
        delta: Json = {"content": step.text} if step.text else {}
        if step.is_last and choice.calls:
            delta["tool_calls"] = [call | {"index": i} for i, call in enumerate(choice.calls)]
        return fields | {"delta": delta}

    def _whole_choice(self, index: int, choice: Choice) -> Json:
        text = _Text(step.text for step in choice.steps())
        fields = {
            "index": index,
            "logprobs": self._logprobs(choice.steps),
            "finish_reason": choice.finish_reason,
        }
        if not self._form.is_chat:
            return fields | {"text": text}
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if choice.calls:
            message |= {"content": text if choice.has_text() else None, "tool_calls": choice.calls}
        return fields | {"message": message}

    def _event(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._form.is_chat else "text_completion"
        usage = {"usage": None} if self._form.include_usage else {}
        return self._head | {"object": kind, "choices": choices, **usage}

    def _usage(self) -> Json:
        transcript = self._transcript
        generated = sum(choice.tokens for choice in transcript.choices)
        return {
            "prompt_tokens": transcript.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": transcript.prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": transcript.reused_tokens},
        }

    def _logprobs(self, steps: Callable[[], Iterable[Step]]) -> Json | None:
        """The result's lists are iterators. Each calls `steps` for a pass of its own."""

        def scores() -> Iterator[Logprob]:
            return (step.score for step in steps() if step.score)

        def spelled(token: int) -> str:
            return self._token_bytes(token).decode(errors="backslashreplace")

        def entry(token: int, logprob: float) -> Json:
            utf_8 = list(self._token_bytes(token))
            return {"token": spelled(token), "logprob": logprob, "bytes": utf_8}

        if self._form.top_logprobs is None:
            return None
        if self._form.is_chat:
            content = (
                entry(score.token, score.logprob)
                | {"top_logprobs": [entry(*top) for top in score.top]}
                for score in scores()
            )
            return {"content": content, "refusal": None}
        return {
            "tokens": (spelled(score.token) for score in scores()),
            "token_logprobs": (score.logprob for score in scores()),
            "top_logprobs": ({spelled(token): p for token, p in score.top} for score in scores()),
            "text_offset": (step.offset for step in steps() if step.score),
        }
