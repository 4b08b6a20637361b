"""The replies of OpenAI's Responses API. Each block is an item of the `output`."""

import itertools
import json
from collections.abc import Iterable, Iterator

from .. import Model
from .errors import ApiError
from .fields import Json
from .reply import Block, BlockReply
from .requests import CalledAs, ReplyForm
from .responses_requests import CUSTOM_INPUT
from .transcript import Part, Step, Transcript
from .wire import Items, Raw, encode, named_event

_ID_PREFIXES = {Part.REASONING: "rs", Part.CONTENT: "msg", Part.CALL: "fc"}
_TEXT_TYPES = {Part.REASONING: "reasoning_text", Part.CONTENT: "output_text"}
# For each type of call: the field that holds its input, and the name of that field's events.
_CALL_INPUTS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class ResponsesReply(BlockReply):
    def __init__(self, form: ReplyForm, transcript: Transcript, model: Model, name: str) -> None:
        super().__init__(form, transcript, model, name)
        self._sequence_numbers = itertools.count()

    def whole(self) -> Iterator[str]:
        return encode(self._finished())

    def opening(self) -> Iterator[str]:
        for name in ("response.created", "response.in_progress"):
            yield from self._event(name, {"response": self._response("in_progress")})

    def keep_alive(self) -> Iterable[str]:
        """The API has no ping. Until the first item, the opening's last event is still true."""
        if self._latest:
            return [": keep-alive\n\n"]
        return self._event("response.in_progress", {"response": self._response("in_progress")})

    def closing(self) -> Iterator[str]:
        yield from self._close_latest(len(self._choice))
        response = self._finished()
        yield from self._event(f"response.{response['status']}", {"response": response})

    def failing(self, error: ApiError) -> Iterator[str]:
        """The SDK raises at an event that has an `error`, and Codex at `response.failed`."""
        described = {"code": error.code, "message": str(error), "param": error.param}
        yield from self._event("error", described | error.body())
        cause = {"code": "server_error", "message": str(error)}
        response = self._response("failed") | {"error": cause}
        yield from self._event("response.failed", {"response": response})

    def _open(self, block: Block) -> Iterator[str]:
        item = self._item(block) | {"status": "in_progress"}
        if block.part is Part.CALL:
            key, _ = _CALL_INPUTS[item["type"]]
            item[key] = ""
        else:
            item["content"] = []
        added = {"output_index": block.index, "item": item}
        yield from self._event("response.output_item.added", added)
        if block.part is not Part.CALL:
            yield from self._text_event(block, "content_part.added", part=self._text_part(block))

    def _extend(self, block: Block, step: Step) -> Iterator[str]:
        if block.part is not Part.CALL:
            yield from self._text_event(block, f"{_TEXT_TYPES[block.part]}.delta", delta=step.text)
            return
        item = self._item(block)
        key, name = _CALL_INPUTS[item["type"]]
        place = {"item_id": item["id"], "output_index": block.index}
        yield from self._event(f"response.{name}.delta", place | {"delta": item[key]})
        done = place | {"name": item["name"], key: item[key]}
        yield from self._event(f"response.{name}.done", done)

    def _close(self, block: Block) -> Iterator[str]:
        if block.part is not Part.CALL:
            name = f"{_TEXT_TYPES[block.part]}.done"
            yield from self._text_event(block, name, text=self._text(block))
            yield from self._text_event(block, "content_part.done", part=self._text_part(block))
        done = {"output_index": block.index, "item": self._item(block)}
        yield from self._event("response.output_item.done", done)

    def _event(self, name: str, fields: Json) -> Iterator[str]:
        return named_event(name, {"sequence_number": next(self._sequence_numbers)} | fields)

    def _text_event(self, block: Block, name: str, **fields: object) -> Iterator[str]:
        place = {"item_id": self._item_id(block), "output_index": block.index, "content_index": 0}
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(f"response.{name}", place | fields)

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "store": False,
            **{key: Raw(text) for key, text in self._form.repeated_fields.items()},
            "output": [],
            "usage": None,
        }

    def _finished(self) -> Json:
        transcript, is_cut_off = self._transcript, self._choice.finish_reason == "length"
        cached = {"cached_tokens": transcript.reused_tokens, "cache_write_tokens": 0}
        return self._response("incomplete" if is_cut_off else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": Items(map(self._item, self._blocks())),
            "usage": {
                "input_tokens": transcript.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": transcript.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": self._choice.reasoning_tokens},
                "total_tokens": transcript.prompt_tokens + transcript.generated_tokens,
            },
        }

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.part]}_{self._id}{block.index}"

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": "completed"}
        if block.part is Part.CALL:
            return item | self._call_fields(block)
        if block.stop == len(self._choice) and self._choice.finish_reason == "length":
            item["status"] = "incomplete"
        item["content"] = [self._text_part(block)]
        if block.part is Part.REASONING:
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _text_part(self, block: Block) -> Json:
        part: Json = {"type": _TEXT_TYPES[block.part], "text": self._text(block)}
        return part | {"annotations": []} if block.part is Part.CONTENT else part

    def _call_fields(self, block: Block) -> Json:
        call = self._call(block)
        tool = self._form.called_as.get(call.name, CalledAs(call.name, None, takes_text=False))
        fields = {"call_id": call.id, "name": tool.name}
        if tool.namespace:
            fields["namespace"] = tool.namespace
        if tool.takes_text:
            text = json.loads(call.arguments).get(CUSTOM_INPUT, "")
            return fields | {"type": "custom_tool_call", "input": text}
        return fields | {"type": "function_call", "arguments": call.arguments}
