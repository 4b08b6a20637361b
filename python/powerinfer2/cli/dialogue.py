"""Has a model take its turns in a conversation, within its context."""

import io
from collections.abc import Iterable

from .. import (
    ArgumentError,
    Chunk,
    ContextError,
    Generation,
    Message,
    Model,
    Options,
    Stats,
    ToolCall,
)
from .._context_advice import offering_q8
from .conversation import Conversation, turn_starts
from .replies import ReplyPrinter
from .screen import say


class Dialogue:
    """A message joins the conversation only once its answer has begun, so an error changes nothing.

    Every answer is saved as far as it got, even if Ctrl-C ends it.
    """

    def __init__(self, model: Model, conversation: Conversation, options: Options) -> None:
        self._model, self._conversation, self._options = model, conversation, options

    def check(self) -> None:
        """Raises if an option, or the system message, would spoil every turn."""
        self._model.stream(self._prompt([{"role": "user", "content": "?"}]), **self._options)

    def send(self, text: str, printer: ReplyPrinter) -> None:
        """While a tool call has no result, `text` is that result. The model waits for them all."""
        conversation, options = self._conversation, self._options.copy()
        message: Message = {"role": "user", "content": text}
        if calls := conversation.unanswered_calls():
            call_id, name = calls[0]["id"], calls[0]["function"]["name"]
            message = {"role": "tool", "tool_call_id": call_id, "name": name, "content": text}
            if options.get("tool_choice") != "none":
                options.pop("tool_choice", None)  # Forcing a call again would never end.
        if len(calls) > 1:
            conversation.messages.append(message)
            conversation.save()
        else:
            self._answer([*conversation.messages, message], options, printer)

    def continue_answer(self, printer: ReplyPrinter) -> None:
        """An answer that stopped in its reasoning has no text to go on from, and starts again."""
        messages, options = self._conversation.messages, self._options.copy()
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
            raise ArgumentError("the conversation does not end with an answer to continue")
        if not messages[-1]["content"]:
            return self._answer(messages[:-1], options, printer)
        if options.keys() & {"json_schema", "regex"}:
            raise ArgumentError("an answer to a schema or a regex cannot be continued; ask again")
        return self._answer(messages, options | {"continue_final_message": True}, printer)

    def _answer(self, messages: list[Message], options: Options, printer: ReplyPrinter) -> None:
        dropped = self._make_room(messages, options)
        answer = _PartialAnswer()
        try:
            for chunk in self._model.stream(self._prompt(messages[dropped:]), **options):
                answer.add(chunk)
                printer.write(chunk)
        finally:
            if reply := answer.message():
                if options.get("continue_final_message"):
                    *messages, start = messages
                    reply = {**start, **reply, "content": start["content"] + reply["content"]}
                self._conversation.messages = [*messages, reply]
                self._conversation.dropped_messages = dropped
                self._conversation.save()

    def _prompt(self, messages: Iterable[Message]) -> list[Message]:
        if (system := self._conversation.system) is None:
            return list(messages)
        return [{"role": "system", "content": system}, *messages]

    def _make_room(self, messages: list[Message], options: Options) -> int:
        """Gives how many of the first `messages` to leave out.

        Dropping turns means computing the rest again, so it frees half the context at once.
        """
        context, dropped = self._model.runtime.context, self._conversation.dropped_messages
        starts = [dropped, *(start for start in turn_starts(messages) if start > dropped)]

        if len(starts) == 1:
            return dropped

        def length(start: int) -> int:
            return self._count_tokens(self._prompt(messages[start:]), options)

        if (alone := length(starts[-1])) >= context:
            message = f"that takes {alone} tokens, but the context holds {context}; "
            message += "shorten it, or load the model with a larger `context`"
            with offering_q8(self._model.runtime):
                raise ContextError(message, alone, context)
        room = min(options.get("max_tokens") or context, context // 4)
        if length(dropped) + room <= context:
            return dropped
        counts = range(1, len(starts) - 1)
        count = next((n for n in counts if length(starts[n]) <= context // 2), len(starts) - 1)
        say(f"The context is full: dropped the oldest {f'{count} turns' if count > 1 else 'turn'}.")
        return starts[count]

    def _count_tokens(self, prompt: list[Message], options: Options) -> int:
        try:
            encoded = self._model.encode_prompt(
                prompt,
                tools=None if options.get("tool_choice") == "none" else options.get("tools"),
                think=options.get("think"),
                continue_final_message=bool(options.get("continue_final_message")),
            )
        except ContextError as error:
            return error.tokens
        return len(encoded.ids)


class _PartialAnswer:
    """What an answer has said so far. Keeping its chunks would take ten times the memory."""

    def __init__(self) -> None:
        self._reasoning, self._content = io.StringIO(), io.StringIO()
        self._calls: list[ToolCall] = []
        self._stats: Stats | None = None

    def add(self, chunk: Chunk) -> None:
        self._reasoning.write(chunk.reasoning)
        self._content.write(chunk.content)
        self._calls += chunk.tool_calls
        self._stats = chunk.stats

    def message(self) -> Message | None:
        """The assistant's message, with its reasoning apart. `None` before the first chunk."""
        if self._stats is None:
            return None
        return Generation(
            text="",
            tokens=[],
            finish_reason="cancelled",
            stats=self._stats,
            logprobs=[],
            reasoning=self._reasoning.getvalue(),
            content=self._content.getvalue(),
            tool_calls=self._calls,
        ).message
