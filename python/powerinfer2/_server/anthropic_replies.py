"""The replies of Anthropic's Messages API."""

from collections.abc import Iterator

from .errors import ApiError
from .fields import Json
from .reply import Block, BlockReply, Reply
from .transcript import Part, Step
from .wire import Items, Raw, encode, named_event

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Clients send a thinking block back only if it has a signature. This server checks none.
_SIGNATURE = "unsigned"
# The fields that are empty at the start of a streamed block, beside its text.
_UNFILLED: dict[Part, Json] = {Part.REASONING: {"signature": ""}, Part.CALL: {"input": {}}}


class MessageReply(BlockReply):
    def whole(self) -> Iterator[str]:
        content = Items(map(self._content_block, self._blocks()))
        return encode(self._message() | {"content": content, **self._ending()})

    def opening(self) -> Iterator[str]:
        return named_event("message_start", {"message": self._message()})

    def keep_alive(self) -> Iterator[str]:
        return named_event("ping", {})

    def closing(self) -> Iterator[str]:
        yield from self._close_latest(len(self._choice))
        yield from named_event("message_delta", {"delta": self._ending(), "usage": self._usage()})
        yield from named_event("message_stop", {})

    def failing(self, error: ApiError) -> Iterator[str]:
        return named_event("error", error.anthropic_body())

    def _open(self, block: Block) -> Iterator[str]:
        started = self._content_block(block) | _UNFILLED.get(block.part, {})
        return named_event("content_block_start", {"index": block.index, "content_block": started})

    def _extend(self, block: Block, step: Step) -> Iterator[str]:
        if block.part is Part.CALL:
            return _delta(block, type="input_json_delta", partial_json=step.call().arguments)
        if block.part is Part.REASONING:
            return _delta(block, type="thinking_delta", thinking=step.text)
        return _delta(block, type="text_delta", text=step.text)

    def _close(self, block: Block) -> Iterator[str]:
        if block.part is Part.REASONING:
            yield from _delta(block, type="signature_delta", signature=_SIGNATURE)
        yield from named_event("content_block_stop", {"index": block.index})

    def _content_block(self, block: Block) -> Json:
        if block.part is Part.CALL:
            call = self._call(block)
            arguments = Raw(call.arguments)
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
        if block.part is Part.REASONING:
            return {"type": "thinking", "thinking": self._text(block), "signature": _SIGNATURE}
        return {"type": "text", "text": self._text(block)}

    def _message(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        reason, stop = self._choice.finish_reason or "stop", self._choice.stop_string
        if reason == "stop" and stop is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """In this API, `input_tokens` leaves out the tokens that were read from the cache."""
        transcript, reused = self._transcript, self._transcript.reused_tokens
        return {
            "input_tokens": transcript.prompt_tokens - reused,
            "cache_read_input_tokens": reused,
            "cache_creation_input_tokens": 0,
            "output_tokens": transcript.generated_tokens,
        }


def _delta(block: Block, **delta: str) -> Iterator[str]:
    return named_event("content_block_delta", {"index": block.index, "delta": delta})


class TokenCountReply(Reply):
    def whole(self) -> Iterator[str]:
        return encode({"input_tokens": self._transcript.prompt_tokens})
