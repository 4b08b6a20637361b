"""The routes, as an ASGI application."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from .. import _core
from .._model import Model
from . import requests
from .errors import ApiError
from .replies import Reply
from .tools import Convention, parse_json
from .worker import Job, Worker

_BODY_SECONDS = 60


@dataclass(frozen=True)
class Settings:
    name: str
    api_key: str | None
    max_body: int
    max_queue: int


def _json(body: object, status: int = 200) -> Response:
    # Escapes keep a lone surrogate, which a message may quote, from failing to encode.
    headers = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(status)
    return Response(json.dumps(body), status, headers, "application/json")


def _failure(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    known = ApiError.of(error)
    return _json(known.body(), known.status)


async def _on_error(_: Request, error: Exception) -> Response:
    return _failure(error)


class _Answer(Response):
    """Holds its place in the queue for as long as its client stays."""

    def __init__(self, worker: Worker, request: requests.Request, reply: Reply) -> None:
        super().__init__()
        self._worker, self._request, self._reply = worker, request, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch(job: Job) -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            job.cancel()

        try:
            job = self._worker.submit(self._request)
        except ApiError as error:
            return await _failure(error)(scope, receive, send)
        watcher = asyncio.create_task(watch(job))
        try:
            if response := await self._respond(job, send):
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._worker.drop(job)

    async def _respond(self, job: Job, send: Send) -> Response | None:
        """Streams the answer, or returns it."""
        try:
            if await job.accepted() and self._request.stream:
                await self._stream(job, send)
                return None
            async for chunk in job.chunks():
                self._reply.take(chunk)
            if job.cancelled:
                raise ApiError("the request was cancelled", status=503)
        except Exception as error:
            return _failure(error)
        return _json(self._reply.whole())

    async def _stream(self, job: Job, send: Send) -> None:
        async def emit(*events: object) -> None:
            body = "".join(f"data: {json.dumps(event)}\n\n" for event in events if event)
            await send({"type": "http.response.body", "body": body.encode(), "more_body": True})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            await emit(*self._reply.opening())
            async for chunk in job.chunks():
                await emit(self._reply.take(chunk))
            if job.cancelled:
                raise ApiError("the request was cancelled", status=503)
            await emit(*self._reply.closing())
        except Exception as error:
            await emit(ApiError.of(error).body())
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


class Server:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings, self._started = model, settings, int(time.time())
        self._convention = Convention.of(model.chat_template)
        self.worker = Worker(model, settings.max_queue)
        routes = [
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._completion, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
        ]
        handlers = dict.fromkeys((HTTPException, ApiError, ValueError, TypeError), _on_error)
        self.app = Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        self.worker.close()

    def _authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if (own := self._settings.api_key) and not hmac.compare_digest(given, own.encode()):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    async def _body(self, request: Request) -> Any:
        self._authorize(request)
        body, most = bytearray(), self._settings.max_body
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for part in request.stream():
                    body += part
                    if len(body) > most:
                        raise ApiError(f"the body is over {most} bytes; see --max-body", status=413)
            parsed = parse_json(_core.decode_text(bytes(body)) or "")
        except (TimeoutError, ClientDisconnect):
            raise ApiError("the body did not arrive", status=408) from None
        if parsed is None:
            raise ApiError("the body is not valid JSON in UTF-8")
        return parsed

    def _answer(self, request: requests.Request) -> Response:
        reply = Reply(request, self._settings.name, self._model._open_text()[0])
        return _Answer(self.worker, request, reply)

    async def _chat(self, request: Request) -> Response:
        return self._answer(requests.chat(await self._body(request), self._convention))

    async def _completion(self, request: Request) -> Response:
        return self._answer(requests.completion(await self._body(request)))

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        own = {"id": self._settings.name, "object": "model", "created": self._started}
        own |= {"owned_by": "powerinfer2", "max_model_len": self._model.runtime.context}
        if (name := request.path_params.get("name")) is None:
            return _json({"object": "list", "data": [own]})
        if name != own["id"]:
            raise ApiError(f"the only model is {own['id']}", "model", 404, "model_not_found")
        return _json(own)

    async def _health(self, _: Request) -> Response:
        if self.worker.lost_model:
            raise ApiError("a bug has closed the model; start the server again", status=503)
        return _json({"status": "ok", "requests": self.worker.unfinished()})
