"""From the model's chunks to OpenAI's objects, streamed or whole."""

import os
import time
from typing import Any

from .. import _core
from .._results import Chunk, Logprob
from .requests import Request
from .tools import CallFinder

Json = dict[str, Any]


class _Choice:
    def __init__(self, request: Request) -> None:
        self.finder = CallFinder(request.toolbox) if request.toolbox else None
        self.texts: list[str] = []
        self.length = 0
        self.calls: list[Json] = []
        self.scores: list[tuple[Logprob, int]] = []
        """Each with where its token starts in the text."""
        self.reason: str | None = None
        self.tokens = 0


class Reply:
    def __init__(self, request: Request, model: str, tokenizer: _core.Tokenizer) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._choices = [_Choice(request) for _ in range(request.choices)]
        prefix = "chatcmpl" if request.is_chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{os.urandom(12).hex()}",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = self._reused_tokens = 0
        # A tag that is a control token adds no text by itself.
        added = tokenizer.added_tokens() if request.toolbox else []
        self._tags = {id_: text for id_, text, control in added if control and "tool_call" in text}

    def opening(self) -> list[Json]:
        """The events that come before any text."""
        delta = {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        indices = range(len(self._choices) * self._request.is_chat)
        return [self._event([{"index": index, **delta}]) for index in indices]

    def take(self, chunk: Chunk) -> Json | None:
        """The event for a chunk, if it has anything to say."""
        choice, text, stats = self._choices[chunk.index], chunk.text, chunk.stats
        self._prompt_tokens, self._reused_tokens = stats.prompt_tokens, stats.reused_tokens
        choice.tokens, choice.reason = stats.generated_tokens, chunk.finish_reason
        if choice.finder:
            text = choice.finder.feed(text + "".join(self._tags.get(t, "") for t in chunk.tokens))
            if chunk.finish_reason:
                rest, choice.calls = choice.finder.finish()
                text += rest
            if choice.calls and chunk.finish_reason == "stop":
                choice.reason = "tool_calls"
        scores = [(score, choice.length) for score in chunk.logprobs]
        choice.scores += scores
        choice.texts.append(text)
        choice.length += len(text)
        if not (self._request.stream and (text or scores or choice.reason)):
            return None
        fields = {
            "index": chunk.index,
            "logprobs": self._logprobs(scores),
            "finish_reason": choice.reason,
        }
        if not self._request.is_chat:
            return self._event([fields | {"text": text}])
        delta: Json = {"content": text} if text else {}
        if choice.calls:
            delta["tool_calls"] = [call | {"index": i} for i, call in enumerate(choice.calls)]
        return self._event([fields | {"delta": delta}])

    def closing(self) -> list[Json]:
        return [self._event([]) | {"usage": self._usage()}] * self._request.include_usage

    def whole(self) -> Json:
        choices = []
        for index, choice in enumerate(self._choices):
            text = "".join(choice.texts)
            message: Json = {"role": "assistant", "content": text, "refusal": None}
            if choice.calls:
                message |= {"content": text or None, "tool_calls": choice.calls}
            fields = {
                "index": index,
                "logprobs": self._logprobs(choice.scores),
                "finish_reason": choice.reason,
            }
            choices.append(
                fields | ({"message": message} if self._request.is_chat else {"text": text})
            )
        kind = "chat.completion" if self._request.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def _event(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._request.is_chat else "text_completion"
        usage = {"usage": None} if self._request.include_usage else {}
        return self._head | {"object": kind, "choices": choices, **usage}

    def _usage(self) -> Json:
        generated = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": self._reused_tokens},
        }

    def _logprobs(self, scores: list[tuple[Logprob, int]]) -> Json | None:
        def spelled(token: int) -> str:
            return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")

        def entry(token: int, logprob: float) -> Json:
            own = list(self._tokenizer.token_bytes(token))
            return {"token": spelled(token), "logprob": logprob, "bytes": own}

        if self._request.options["logprobs"] is None:
            return None
        if self._request.is_chat:
            content = [
                entry(own.token, own.logprob) | {"top_logprobs": [entry(*top) for top in own.top]}
                for own, _ in scores
            ]
            return {"content": content, "refusal": None}
        return {
            "tokens": [spelled(own.token) for own, _ in scores],
            "token_logprobs": [own.logprob for own, _ in scores],
            "top_logprobs": [{spelled(token): p for token, p in own.top} for own, _ in scores],
            "text_offset": [offset for _, offset in scores],
        }
