"""Runs requests on the model one after another, on a thread of their own."""

import asyncio
import concurrent.futures
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from .. import _arguments, _core
from .._model import Model
from ..errors import GpuError, InternalError, StateError
from . import bodies, heap
from .clients import Clients
from .connection import Connection
from .errors import MORE_MEMORY, ApiError
from .requests import ReplyForm, Request
from .transcript import Recorder, Transcript, expected_bytes

Reader = Callable[[object], Request]
"""Checks the parsed body of one route."""

# What the engine keeps for each choice, beside its token ids.
_CHOICE_BYTES = 16 << 10
_TOKEN_ID_BYTES = 4
# After a job that took less, returning freed memory to the system is not worth the time.
_HEAVY_JOB_BYTES = 256 << 10


@dataclass(frozen=True)
class Accepted:
    """What a reply is made from, once the model has taken its request."""

    form: ReplyForm
    transcript: Transcript


class Job:
    """One request, which stays bytes until its turn. The model never waits for its client."""

    def __init__(self, body: bytes, read: Reader, connection: Connection) -> None:
        self._body, self._read, self._connection = body, read, connection
        self._loop = asyncio.get_running_loop()
        self._cancellation = _core.Cancellation()
        self._changed = asyncio.Event()
        self.accepted: Accepted | None = None
        self.error: ApiError | None = None
        self.is_over = self.lost_model = False

    async def changed(self) -> None:
        """Waits until the job is over, or a streamed one is accepted or has new steps."""
        await self._changed.wait()
        self._changed.clear()

    def run(self, model: Model, room: int) -> None:
        """On the worker's thread. The request and its reply may take `room` bytes."""
        parsed_bytes = bodies.parsed_bytes(self._body)
        try:
            self._generate(model, self._read(bodies.parse(self._body)), room - parsed_bytes)
        except Exception as error:
            self.lost_model = isinstance(error, GpuError | InternalError | StateError)
            self.error = self.error or ApiError.of(error)
        if parsed_bytes > _HEAVY_JOB_BYTES:
            heap.release()

    def end(self) -> None:
        """From now on, the connection holds the reply and no longer the body."""
        self._body, self.is_over = b"", True
        if self.accepted:
            self._connection.hold_reply(self.accepted.transcript.size)
        self._changed.set()

    def cancel(self) -> None:
        if not self.is_over:
            self.error = ApiError("the request was cancelled", status=503)
            self._cancellation.cancel()
            self.end()

    def _generate(self, model: Model, request: Request, room: int) -> None:
        form, ids = request.form, _prompt_ids(model, request)
        room -= _engine_bytes(request, model.runtime.context)
        _check_reply_fits(request, model.runtime.context - len(ids), room)
        chunks = model._start(
            ids,
            request.options,
            form.choices,
            is_reply=form.is_chat,
            cancellation=self._cancellation,
        )
        transcript = Transcript(form.choices)
        added = model._open_text()[0].added_tokens() if request.toolbox else []
        tags = {t.id: t.text for t in added if t.is_control and "tool_call" in t.text}
        recorder = Recorder(transcript, request.toolbox, tags)
        self.accepted = Accepted(form, transcript)
        self._wake_stream(form)
        for chunk in chunks:
            recorder.take(chunk)
            self._wake_stream(form)
            if transcript.size > room:
                complaint = "the reply has outgrown its memory; lower `n` or `max_tokens`"
                raise ApiError(f"{complaint}, or {MORE_MEMORY}", "max_tokens", code="too_large")

    def _wake_stream(self, form: ReplyForm) -> None:
        if form.stream and not (self.is_over or self._changed.is_set()):
            self._loop.call_soon_threadsafe(self._changed.set)


def _prompt_ids(model: Model, request: Request) -> list[int]:
    if not (request.form.is_chat or isinstance(request.prompt, str)):
        return _arguments.token_ids(request.prompt, model._vocabulary)
    toolbox = request.toolbox
    opening = toolbox.convention.opening if toolbox and toolbox.forced else ""
    return model._encode(cast(Any, request.prompt), request.options, model.runtime.context, opening)


def _engine_bytes(request: Request, context: int) -> int:
    """What the choices after the first add inside the engine. The model's budget covers one."""
    return (request.form.choices - 1) * (_CHOICE_BYTES + _TOKEN_ID_BYTES * context)


def _check_reply_fits(request: Request, context_left: int, room: int) -> None:
    form, wanted = request.form, request.options["max_tokens"]
    longest = context_left if wanted is None else min(wanted, context_left)
    fitting = max(room, 0) // expected_bytes(form.choices, form.top_logprobs)
    if room <= 0:
        complaint = f"{form.choices} choices of this request do not fit the server's memory"
        raise ApiError(f"{complaint}; lower `n`, or {MORE_MEMORY}", "n", code="too_large")
    if longest > fitting:
        raise ApiError(
            f"the reply could have {longest} tokens in each choice, but the server has memory for "
            f"{fitting}; lower `max_tokens`, `n` or the number of logprobs, or {MORE_MEMORY}",
            "max_tokens",
            code="too_large",
        )


class Worker:
    def __init__(self, model: Model, clients: Clients, most_waiting: int, room: int) -> None:
        self._model, self._clients = model, clients
        self._most_waiting, self._room = most_waiting, room
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "pi2-server")
        self._jobs: deque[Job] = deque()
        """The unfinished ones, of which the first runs."""
        self._task: asyncio.Task[None] | None = None
        self._running: concurrent.futures.Future[None] | None = None
        self._is_closed = self.lost_model = False

    def submit(self, job: Job) -> None:
        """The caller must `drop` the job."""
        if self._is_closed:
            raise ApiError("the server is shutting down", status=503)
        if self.unfinished() > self._most_waiting:
            message = f"the queue of {self._most_waiting} requests is full; try again later"
            raise ApiError(message, status=429, code="queue_full")
        self._jobs.append(job)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())

    def unfinished(self) -> int:
        return len(self._jobs)

    def drop(self, job: Job) -> None:
        job.cancel()
        if job in self._jobs:
            self._jobs.remove(job)

    def close(self) -> None:
        """Cancels every job, and refuses new ones."""
        self._is_closed = True
        while self._jobs:
            self._jobs.pop().cancel()

    def wait_until_idle(self, seconds: float) -> bool:
        """Whether the thread has left the model within that time."""
        return not (self._running and concurrent.futures.wait([self._running], seconds).not_done)

    async def _work(self) -> None:
        while self._jobs:
            await self._clients.settle()
            if self._jobs:  # Their clients may have left meanwhile.
                await self._run(self._jobs[0])

    async def _run(self, job: Job) -> None:
        self._running = self._thread.submit(job.run, self._model, self._room)
        await asyncio.wrap_future(self._running)
        self.lost_model |= job.lost_model
        if not job.is_over:
            job.end()
        self.drop(job)
