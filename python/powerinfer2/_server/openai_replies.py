"""The replies of OpenAI's chat and completions APIs."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator

from .. import Logprob, Model
from . import heap
from .errors import ApiError
from .fields import Json
from .reply import StreamableReply
from .requests import ReplyForm
from .transcript import NO_TOKEN, Call, Choice, Part, Step, Transcript
from .wire import Items, Text, data_event, encode

_DONE = "data: [DONE]\n\n"


class _ChoicesReply(StreamableReply):
    """A reply that has a list of `choices`."""

    _ID_PREFIX: str
    _WHOLE_OBJECT: str
    _EVENT_OBJECT: str

    def __init__(self, form: ReplyForm, transcript: Transcript, model: Model, name: str) -> None:
        super().__init__(form, transcript, model, name)
        self._sent_by_choice = [0] * len(transcript.choices)
        # The characters of a completion, or the calls of a chat, that each choice has sent.
        self._offsets = [0] * len(transcript.choices)

    @abstractmethod
    def _whole_fields(self, choice: Choice) -> Json:
        """The text and the logprobs of a finished choice."""

    @abstractmethod
    def _streamed_fields(self, index: int, step: Step) -> Json:
        """The text and the logprobs of a step of the choice at `index`."""

    def whole(self) -> Iterator[str]:
        choices = Items(
            {"index": index, **self._whole_fields(choice), "finish_reason": choice.finish_reason}
            for index, choice in enumerate(self._transcript.choices)
        )
        totals = {"usage": self._usage(), "timings": self._timings()}
        return encode(self._head(self._WHOLE_OBJECT) | {"choices": choices} | totals)

    def opening(self) -> Iterable[str]:
        return ()

    def news(self) -> Iterator[str]:
        while self._sent_steps < len(self._transcript.order):
            index = self._transcript.order[self._sent_steps]
            choice = self._transcript.choices[index]
            step = choice.step(self._sent_by_choice[index])
            self._sent_steps += 1
            self._sent_by_choice[index] += 1
            fields = {"index": index, **self._streamed_fields(index, step)}
            fields["finish_reason"] = choice.finish_reason if step.is_last else None
            yield data_event(self._event([fields], is_last=step.is_last))

    def closing(self) -> Iterator[str]:
        if self._form.include_usage:
            yield data_event(self._event([], is_last=True) | {"usage": self._usage()})
        yield _DONE

    def failing(self, error: ApiError) -> Iterable[str]:
        return data_event(error.body()), _DONE

    def _head(self, kind: str) -> Json:
        reply_id = f"{self._ID_PREFIX}-{self._id}"
        return {"id": reply_id, "object": kind, "created": self._created, "model": self._name}

    def _event(self, choices: list[Json], *, is_last: bool = False) -> Json:
        event = self._head(self._EVENT_OBJECT) | {"choices": choices}
        if self._form.include_usage:
            event["usage"] = None
        if is_last or self._form.timings_per_token:
            event["timings"] = self._timings()
        return event

    def _usage(self) -> Json:
        transcript = self._transcript
        reasoning_tokens = sum(choice.reasoning_tokens for choice in transcript.choices)
        return {
            "prompt_tokens": transcript.prompt_tokens,
            "completion_tokens": transcript.generated_tokens,
            "total_tokens": transcript.prompt_tokens + transcript.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": transcript.reused_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }

    def _timings(self) -> Json:
        """The first five fields are llama.cpp's, which some clients show."""
        transcript, stats, runtime = self._transcript, self._transcript.stats, self._model.runtime
        return {
            "prompt_n": transcript.prompt_tokens - transcript.reused_tokens,
            "cache_n": transcript.reused_tokens,
            "predicted_n": transcript.generated_tokens,
            "prompt_per_second": stats.prefill_tokens_per_second if stats else 0,
            "predicted_per_second": stats.decode_tokens_per_second if stats else 0,
            "flash_bytes": transcript.flash_bytes,
            "cache_hit_rate": stats.cache_hit_rate if stats else 0,
            "memory_bytes": heap.resident_bytes(),
            "memory_ceiling_bytes": runtime.memory + runtime.reserved,
        }

    def _spelled(self, token: int) -> str:
        if token == NO_TOKEN:
            return ""
        return self._model.token_bytes(token).decode(errors="backslashreplace")


class ChatReply(_ChoicesReply):
    _ID_PREFIX = "chatcmpl"
    _WHOLE_OBJECT = "chat.completion"
    _EVENT_OBJECT = "chat.completion.chunk"

    def opening(self) -> Iterator[str]:
        delta = {"role": "assistant", "content": ""}
        fields = {"delta": delta, "logprobs": None, "finish_reason": None}
        for index in range(self._form.samples):
            yield data_event(self._event([{"index": index, **fields}]))

    def _whole_fields(self, choice: Choice) -> Json:
        content = Text(choice.texts(Part.CONTENT))
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if choice.has(Part.REASONING):
            message["reasoning_content"] = Text(choice.texts(Part.REASONING))
        if choice.has(Part.CALL):
            calls = (step.call() for step in choice.steps() if step.part is Part.CALL)
            message["tool_calls"] = map(_tool_call, calls)
            message["content"] = content if choice.has(Part.CONTENT) else None
        return {"message": message, "logprobs": self._logprobs(choice.steps())}

    def _streamed_fields(self, index: int, step: Step) -> Json:
        delta: Json = {}
        if step.part is Part.CALL:
            delta["tool_calls"] = [{"index": self._offsets[index], **_tool_call(step.call())}]
            self._offsets[index] += 1
        elif step.text:
            delta["content" if step.part is Part.CONTENT else "reasoning_content"] = step.text
        return {"delta": delta, "logprobs": self._logprobs([step])}

    def _logprobs(self, steps: Iterable[Step]) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            utf_8 = list(self._model.token_bytes(token))
            return {"token": self._spelled(token), "logprob": logprob, "bytes": utf_8}

        if self._form.top_logprobs is None:
            return None
        content = (
            entry(score.token, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top]}
            for score in _scores(steps)
        )
        return {"content": content, "refusal": None}


class CompletionReply(_ChoicesReply):
    _ID_PREFIX = "cmpl"
    _WHOLE_OBJECT = _EVENT_OBJECT = "text_completion"

    def _whole_fields(self, choice: Choice) -> Json:
        text = Text(choice.texts(Part.CONTENT))
        return {"text": text, "logprobs": self._logprobs(choice.steps, 0)}

    def _streamed_fields(self, index: int, step: Step) -> Json:
        offset = self._offsets[index]
        self._offsets[index] += len(step.text)
        return {"text": step.text, "logprobs": self._logprobs(lambda: [step], offset)}

    def _logprobs(self, steps: Callable[[], Iterable[Step]], offset: int) -> Json | None:
        """The result's lists are iterators. Each calls `steps` for a pass of its own."""

        def alternatives(score: Logprob) -> Json | None:
            if math.isnan(score.logprob):
                return None
            spelled: Json = {}
            for token, logprob in score.top:  # Of two tokens that look alike, the likelier stays.
                spelled.setdefault(self._spelled(token), logprob)
            return spelled

        if self._form.top_logprobs is None:
            return None
        logprobs = (score.logprob for score in _scores(steps()))
        return {
            "tokens": (self._spelled(score.token) for score in _scores(steps())),
            "token_logprobs": (None if math.isnan(logprob) else logprob for logprob in logprobs),
            "top_logprobs": map(alternatives, _scores(steps())),
            "text_offset": _text_offsets(steps(), offset),
        }


def _scores(steps: Iterable[Step]) -> Iterator[Logprob]:
    return (step.score for step in steps if step.score)


def _text_offsets(steps: Iterable[Step], offset: int) -> Iterator[int]:
    for step in steps:
        if step.score:
            yield offset
        offset += len(step.text)


def _tool_call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
