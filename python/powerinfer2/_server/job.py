"""One request, from its body to its transcript."""

import asyncio
import contextlib
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace

from .. import (
    Cancellation,
    Chunk,
    ContextError,
    GpuError,
    InternalError,
    Model,
    Prompt,
    StateError,
)
from . import bodies, claims, echo, heap
from .connection import Connection
from .errors import MORE_MEMORY, ApiError
from .requests import ReplyForm, Request
from .transcript import Recorder, Transcript
from .turn import TOKEN_ID_BYTES, Claim

Reader = Callable[[object], Request]
"""Checks the parsed body of one route."""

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
        self._encoding_bytes = claims.encoding_bytes(len(body), model.runtime.context)
        self.claim: Claim | None = Claim(self._parsed_bytes, encoding_bytes=self._encoding_bytes)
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
        form, context = request.form, model.runtime.context
        if form.counts_only:
            self.accepted = Accepted(form, Transcript(0, _count_tokens(model, request), 0))
            return
        prompts = yield from self._encode(request, turn_bytes)
        lengths = [len(prompt.ids) for prompt in prompts]
        request_bytes = self._parsed_bytes + claims.answering_bytes(form, lengths, context)
        reply_bytes = claims.reply_bytes(request, lengths, context, turn_bytes - request_bytes)
        grammar = claims.grammar_digest(request, prompts[0])
        self._return_freed_memory()

        def claim_for(reply_bytes: int) -> Claim:
            return Claim(min(request_bytes + reply_bytes + _SPARE_REPLY_BYTES, turn_bytes), grammar)

        yield (claim := claim_for(reply_bytes))

        options = request.options | {"cancellation": self._cancellation}
        transcript = Transcript(len(prompts) * form.samples, sum(lengths), claims.form_bytes(form))
        for index, prompt in enumerate(prompts):
            with contextlib.closing(model.stream(prompt, n=form.samples, **options)) as chunks:
                if not self.accepted:  # The model has now checked the options.
                    self.accepted = Accepted(form, transcript)
                    self._wake_stream(form)
                    yield claim
                for _ in self._record(request, index, prompt, chunks, transcript):
                    self._wake_stream(form)
                    if request_bytes + transcript.size > turn_bytes:
                        raise outgrown()
                    if request_bytes + transcript.size > claim.size:
                        yield (claim := claim_for(transcript.size))
            if self.error:  # It has been cancelled.
                return

    def _encode(self, request: Request, turn_bytes: int) -> Generator[Claim, None, list[Prompt]]:
        """Encodes the prompts one by one, and claims the memory of those that it has."""
        prompts: list[Prompt] = []
        held_bytes = self._parsed_bytes
        for given in request.prompts:
            if held_bytes > turn_bytes:
                raise claims.too_many_prompts()
            if prompts:
                yield Claim(held_bytes, encoding_bytes=self._encoding_bytes)
            prompt = self._model.encode_prompt(given, **request.encoding)
            if not prompt.ids:
                raise ApiError("a prompt is empty; give each at least one token", "prompt")
            prompts.append(prompt := replace(prompt, ids=array("I", prompt.ids)))
            held_bytes += TOKEN_ID_BYTES * len(prompt.ids)
        return prompts

    def _record(
        self,
        request: Request,
        index: int,
        prompt: Prompt,
        chunks: Iterable[Chunk],
        transcript: Transcript,
    ) -> Iterator[None]:
        """Records the answers to the prompt at `index`, and pauses after each token."""
        form, given = request.form, request.prompts[index]
        first_choice = index * form.samples
        if form.echo:
            text, top = given if isinstance(given, str) else None, form.top_logprobs
            for step in echo.steps(self._model, text, prompt.ids, top, self._cancellation):
                for sample in range(form.samples):
                    transcript.add(first_choice + sample, step)
                yield
        # lm-evaluation-harness asks for one token, and drops the last score as that token's. If
        # the answer ended at once and had no score, it would drop the prompt's last one instead.
        is_scored = form.echo and form.top_logprobs is not None
        marks_end = is_scored and request.options.get("max_tokens") != 0
        recorder = Recorder(
            transcript, first_choice, shows_reasoning=form.shows_reasoning, marks_end=marks_end
        )
        for chunk in chunks:
            if chunk.finish_reason == "cancelled":
                return
            recorder.take(chunk)
            yield

    def _return_freed_memory(self) -> None:
        if self._parsed_bytes > _HEAVY_JOB_BYTES:
            heap.release()

    def _wake_stream(self, form: ReplyForm) -> None:
        if form.stream and not (self.is_over or self._changed.is_set()):
            self._loop.call_soon_threadsafe(self._changed.set)


def outgrown() -> ApiError:
    complaint = "the reply has outgrown its memory; lower `n` or `max_tokens`"
    return ApiError(f"{complaint}, or {MORE_MEMORY}", "max_tokens", code="too_large")


def _count_tokens(model: Model, request: Request) -> int:
    """A client counts in order to learn whether a prompt fits, so one that does not is counted."""
    try:
        return len(model.encode_prompt(request.prompts[0], **request.encoding).ids)
    except ContextError as overflow:
        return overflow.tokens
