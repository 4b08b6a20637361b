"""Writes a job's reply to its client, no faster than the client reads."""

import asyncio
import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .connection import PIECE_BYTES
from .errors import ApiError
from .job import Accepted, Job
from .log import LogEntry
from .reply import Reply, StreamableReply
from .worker import Worker

KEEP_ALIVE_SECONDS = 15
"""A long prompt, or a long call, can keep a stream silent for minutes."""


def json_response(body: object, status: int = 200) -> Response:
    # Escapes keep a lone surrogate, which a message may quote, from failing to encode.
    headers = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(status)
    return Response(json.dumps(body), status, headers, "application/json")


def failure(error: Exception, scope: Scope) -> Response:
    """The error in the shape of the API that the request's path belongs to."""
    known = ApiError.of(error)
    LogEntry.of(scope).note_error(known)
    is_anthropic = scope["path"].startswith("/v1/messages")
    return json_response(known.anthropic_body() if is_anthropic else known.body(), known.status)


def _pieces(texts: Iterable[str]) -> Iterator[bytes]:
    """Joins short texts. Only the last piece is shorter than `PIECE_BYTES`."""
    piece = bytearray()
    for text in texts:
        piece += text.encode(errors="backslashreplace")  # JSON's spelling of a lone surrogate.
        if len(piece) >= PIECE_BYTES:
            full, piece = bytes(piece), bytearray()
            yield full
    if piece:
        yield bytes(piece)


class Delivery(Response):
    """Holds a submitted job's place in the queue for as long as its client stays."""

    def __init__(self, worker: Worker, job: Job, reply_to: Callable[[Accepted], Reply]) -> None:
        super().__init__()
        self._worker, self._job, self._reply_to = worker, job, reply_to
        self._has_left = False
        self._written_at = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job, watcher = self._job, asyncio.create_task(self._watch(receive))
        try:
            await job.changed()
            reply = self._reply_to(job.accepted) if job.accepted else None
            if job.accepted and job.accepted.form.stream and isinstance(reply, StreamableReply):
                await self._stream(reply, send)
            elif job.error:
                await failure(job.error, scope)(scope, receive, send)
            elif reply:
                await self._send_whole(reply, send)
        finally:
            watcher.cancel()
            LogEntry.of(scope).note_job(job, has_client_left=self._has_left)
            self._worker.drop(job)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._has_left = True
        self._worker.drop(self._job)

    async def _send_whole(self, reply: Reply, send: Send) -> None:
        """A reply of one piece states its length, and a longer one is chunked."""
        pieces = _pieces(reply.whole())
        first, headers = next(pieces), [(b"content-type", b"application/json")]
        if len(first) < PIECE_BYTES:
            headers.append((b"content-length", b"%d" % len(first)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(itertools.chain([first], pieces), send)
        await send({"type": "http.response.body"})

    async def _stream(self, reply: StreamableReply, send: Send) -> None:
        job = self._job
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(_pieces(reply.opening()), send)
        while not job.is_over:
            await self._write(_pieces(reply.news()), send)
            if time.monotonic() - self._written_at >= KEEP_ALIVE_SECONDS:
                await self._write(_pieces(reply.keep_alive()), send)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    await job.changed()
        closing = reply.failing(job.error) if job.error else reply.closing()
        await self._write(_pieces(itertools.chain(reply.news(), closing)), send)
        await send({"type": "http.response.body"})

    async def _write(self, pieces: Iterable[bytes], send: Send) -> None:
        for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            self._written_at = time.monotonic()
            await asyncio.sleep(0)  # `send` does not yield while the client keeps up.
            if self._has_left:
                return
