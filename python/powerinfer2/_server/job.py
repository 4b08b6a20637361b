"""One request, from its body to its transcript."""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import Callable, Generator
from dataclasses import dataclass

from .. import Cancellation, GpuError, InternalError, Model, Prompt, StateError
from . import bodies, heap
from .connection import Connection
from .errors import MORE_MEMORY, ApiError
from .requests import ReplyForm, Request
from .transcript import Recorder, Transcript, expected_bytes
from .turn import TOKEN_ID_BYTES, Claim

Reader = Callable[[object], Request]
"""Checks the parsed body of one route."""

# What the engine keeps for each choice, beside its token ids.
_CHOICE_BYTES = 16 << 10
# Rendering and encoding take at most this, and the next for each token of context (docs/chat.md).
_MOST_ENCODING_BYTES = 8 << 20
_ENCODING_BYTES_PER_TOKEN = 512
# A short body has few tokens, to which the template adds some.
_TEMPLATE_TOKENS = 512
# A reply claims this much more than it is expected to need, since its tokens may be long.
_SPARE_REPLY_BYTES = 16 << 10
# After a job that took less, returning freed memory to the system is not worth the time.
_HEAVY_JOB_BYTES = 256 << 10


@dataclass(frozen=True)
class Accepted:
    """What a reply is made from, once the model has taken its request."""

    form: ReplyForm
    transcript: Transcript


class Job:
    """A request stays bytes until its turn. The model never waits for its client.

    The worker grants the job's `claim` and calls `advance`, until there is no claim, and then
    calls `close`. `advance` and `close` run off the event loop.
    """

    def __init__(self, model: Model, body: bytes, read: Reader, connection: Connection) -> None:
        self._model, self._body, self._read, self._connection = model, body, read, connection
        self._loop = asyncio.get_running_loop()
        self._cancellation = Cancellation()
        self._changed = asyncio.Event()
        self._stages: Generator[Claim, None, None] | None = None
        self._parsed_bytes = bodies.parsed_bytes(body)
        self.claim: Claim | None = Claim(
            self._parsed_bytes, encoding_bytes=_encoding_bytes(len(body), model.runtime.context)
        )
        """The memory that the next stage needs. `None` once the work has ended or failed."""
        self.accepted: Accepted | None = None
        self.error: ApiError | None = None
        self.is_over = self.lost_model = False

    async def changed(self) -> None:
        """Waits until the job is over, or a streamed one is accepted or has new steps."""
        await self._changed.wait()
        self._changed.clear()

    def advance(self, turn_bytes: int) -> None:
        """Runs the next stage. A request that does not fit `turn_bytes` by itself is refused."""
        self._stages = self._stages or self._work(turn_bytes)
        try:
            self.claim = next(self._stages, None)
        except Exception as error:
            self.lost_model = isinstance(error, GpuError | InternalError | StateError)
            self.claim, self.error = None, self.error or ApiError.of(error)

    def close(self) -> None:
        """Frees all that the job holds but its transcript."""
        if self._stages:
            self._stages.close()
        self._return_freed_memory()

    def end(self) -> None:
        """From now on, the connection holds the reply and no longer the body."""
        if not self.is_over:
            self._body, self.is_over = b"", True
            if self.accepted:
                self._connection.hold_reply(self.accepted.transcript.size)
            self._changed.set()

    def cancel(self) -> None:
        if not self.is_over:
            self.error = ApiError("the request was cancelled", status=503)
            self._cancellation.cancel()
            self.end()

    def _work(self, turn_bytes: int) -> Generator[Claim, None, None]:
        """The stages: parsing and encoding, starting, and recording the answers."""
        model, request = self._model, self._read(bodies.parse(self._body))
        form, prompt, context = request.form, _encode(model, request), model.runtime.context
        # The model's budget covers the first choice.
        choices_bytes = (form.choices - 1) * (_CHOICE_BYTES + TOKEN_ID_BYTES * context)
        request_bytes = self._parsed_bytes + choices_bytes
        reply_bytes = _reply_bytes(request, context - len(prompt.ids), turn_bytes - request_bytes)
        schema = _digest(request.options.get("json_schema"))
        self._return_freed_memory()

        def claim_for(reply_bytes: int) -> Claim:
            return Claim(min(request_bytes + reply_bytes + _SPARE_REPLY_BYTES, turn_bytes), schema)

        yield (claim := claim_for(reply_bytes))

        options = request.options | {"cancellation": self._cancellation}
        with contextlib.closing(model.stream(prompt, n=form.choices, **options)) as chunks:
            del prompt  # No claim covers it, and the next request needs the model's workspace.
            transcript = Transcript(form.choices)
            tags = _call_tags(model) if request.toolbox else {}
            recorder = Recorder(transcript, request.toolbox, tags)
            self.accepted = Accepted(form, transcript)
            self._wake_stream(form)
            yield claim

            for chunk in chunks:
                if chunk.finish_reason == "cancelled":
                    return
                recorder.take(chunk)
                self._wake_stream(form)
                if request_bytes + transcript.size > turn_bytes:
                    raise outgrown()
                if request_bytes + transcript.size > claim.size:
                    yield (claim := claim_for(transcript.size))

    def _return_freed_memory(self) -> None:
        if self._parsed_bytes > _HEAVY_JOB_BYTES:
            heap.release()

    def _wake_stream(self, form: ReplyForm) -> None:
        if form.stream and not (self.is_over or self._changed.is_set()):
            self._loop.call_soon_threadsafe(self._changed.set)


def outgrown() -> ApiError:
    complaint = "the reply has outgrown its memory; lower `n` or `max_tokens`"
    return ApiError(f"{complaint}, or {MORE_MEMORY}", "max_tokens", code="too_large")


def _encoding_bytes(body_bytes: int, context: int) -> int:
    """A body has at most a token for each byte."""
    most = _MOST_ENCODING_BYTES + _ENCODING_BYTES_PER_TOKEN * context
    return min(_ENCODING_BYTES_PER_TOKEN * (body_bytes + _TEMPLATE_TOKENS), most)


def _encode(model: Model, request: Request) -> Prompt:
    toolbox = request.toolbox
    return model.encode_prompt(
        request.prompt,
        tools=toolbox.tools if toolbox else None,
        chat_template_kwargs=request.template_variables,
        opening=toolbox.convention.opening if toolbox and toolbox.forced else "",
    )


def _call_tags(model: Model) -> dict[int, str]:
    controls = (token for token in model.added_tokens() if token.is_control)
    return {token.id: token.text for token in controls if "tool_call" in token.text}


def _digest(schema: object) -> bytes | None:
    """The text comes in pieces, so a large schema is not copied."""
    if schema is None:
        return None
    digest = hashlib.sha256()
    for piece in json.JSONEncoder().iterencode(schema):
        digest.update(piece.encode())
    return digest.digest()


def _reply_bytes(request: Request, context_left: int, room: int) -> int:
    """The expected size of the longest reply, which is refused if it is over `room` bytes."""
    form, wanted = request.form, request.options.get("max_tokens")
    longest = context_left if wanted is None else min(wanted, context_left)
    bytes_per_token = expected_bytes(form.choices, form.top_logprobs)
    if room <= 0:
        complaint = f"{form.choices} choices of this request do not fit the server's memory"
        raise ApiError(f"{complaint}; lower `n`, or {MORE_MEMORY}", "n", code="too_large")
    if longest > (fitting := room // bytes_per_token):
        raise ApiError(
            f"the reply could have {longest} tokens in each choice, but the server has memory for "
            f"{fitting}; lower `max_tokens`, `n` or the number of logprobs, or {MORE_MEMORY}",
            "max_tokens",
            code="too_large",
        )
    return longest * bytes_per_token
