"""The routes, as an ASGI application."""

import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import Model
from . import anthropic_requests, bodies, requests, responses_requests
from .access import Access
from .allowance import Allowance
from .anthropic_replies import MessageReply, TokenCountReply
from .clients import Clients
from .delivery import Delivery, failure, json_response
from .errors import MORE_MEMORY, ApiError
from .job import Accepted, Job, Reader
from .log import LogEntry
from .openai_replies import ChatReply, CompletionReply
from .page import page_response
from .reply import Reply
from .requests import Served
from .responses_replies import ResponsesReply
from .shrinkage import ShrinkageNotice
from .turn import Turn
from .worker import Worker


@dataclass(frozen=True)
class Settings:
    name: str
    access: Access
    max_body: int
    parallel: int
    """The most requests that run together."""
    max_queue: int
    """How many more may wait."""
    client_timeout: float
    """In seconds."""
    logs_requests: bool


@dataclass(frozen=True)
class _Api:
    """How one route reads its requests, and writes its replies."""

    read: Callable[[object, Served], requests.Request]
    reply: type[Reply]


_APIS = {
    "/v1/chat/completions": _Api(requests.chat, ChatReply),
    "/v1/completions": _Api(requests.completion, CompletionReply),
    "/v1/responses": _Api(responses_requests.read, ResponsesReply),
    "/v1/messages": _Api(anthropic_requests.read, MessageReply),
    "/v1/messages/count_tokens": _Api(anthropic_requests.read_for_count, TokenCountReply),
}


def _model_entry(model: Model, name: str) -> dict[str, object]:
    """Made once, since `tool_format` waits for any prompt that is being encoded."""
    started = int(time.time())
    return {
        "id": name,
        "object": "model",
        "created": started,
        "owned_by": "powerinfer2",
        # Clients look for the context under vLLM's name, or under OpenRouter's.
        "max_model_len": model.runtime.context,
        "context_length": model.runtime.context,
        "can_think": model.can_think,
        "tool_format": model.tool_format,
        # Anthropic's clients read these.
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
    }


async def _page(_: Request) -> Response:
    """The page holds no secret, and asks its user for the API key."""
    return page_response()


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    return failure(error, request.scope)


class Application:
    def __init__(
        self, model: Model, served: Served, settings: Settings, allowance: Allowance
    ) -> None:
        self._served = served
        self._model, self._settings, self._allowance = model, settings, allowance
        self._model_entry = _model_entry(model, settings.name)
        self.shrinkage = ShrinkageNotice(model)
        self.clients = Clients(allowance, settings.client_timeout)
        self.worker = Worker(
            self.clients,
            Turn(allowance.turn, model.runtime.context),
            parallel=settings.parallel,
            max_queue=settings.max_queue,
        )
        routes = [
            *(
                Route(path, partial(self._enqueue, api), methods=["POST"])
                for path, api in _APIS.items()
            ),
            Route("/", _page),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
        ]
        handlers = dict.fromkeys((HTTPException, ApiError), _on_error)
        self._routes: ASGIApp = Starlette(routes=routes, exception_handlers=handlers)
        if settings.access.origins:
            self._routes = CORSMiddleware(
                self._routes,
                allow_origins=sorted(settings.access.origins),
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["retry-after"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry, respond = LogEntry.start(scope), self._routes

        async def watched_send(message: Message) -> None:
            entry.status = message.get("status", entry.status)
            await send(message)

        try:
            self._settings.access.check_site(Headers(scope=scope))
        except ApiError as error:
            respond = failure(error, scope)
        try:
            await respond(scope, receive, watched_send)
        finally:
            if self._settings.logs_requests:
                entry.write()

    async def _enqueue(self, api: _Api, request: Request) -> Response:
        def read(body: object) -> requests.Request:
            return api.read(body, self._served)

        connection = request.scope["connection"]
        try:
            self._settings.access.check_key(request.headers)
            body = await self._body(request)
            self._check_early(body, read)
            self.clients.admit(connection)
            self.worker.submit(job := Job(self._model, body, read, connection))
        except Exception as error:
            # Raising it further would keep the body in memory until the refusal is read.
            return failure(error, request.scope)
        return Delivery(self.worker, job, partial(self._reply_to, api))

    async def _body(self, request: Request) -> bytes:
        self._check_length(int(request.headers.get("content-length", 0)))
        body = io.BytesIO()  # It hands over its bytes without a copy.
        try:
            async for part in request.stream():
                self._check_length(size := body.tell() + len(part))
                self.clients.hold_body(request.scope["connection"], size)
                body.write(part)
        except ClientDisconnect:
            raise ApiError("the body did not arrive", status=408) from None
        return body.getvalue()

    def _check_length(self, size: int) -> None:
        if size > (most := self._settings.max_body):
            raise ApiError(f"the body is over {most} bytes; see --max-body", status=413)
        self.clients.check_body_fits(size)

    def _check_early(self, body: bytes, read: Reader) -> None:
        """Spares a faulty request the wait for its turn, if there is memory to parse it now."""
        needed, room = bodies.parsed_bytes(body), self._allowance.turn
        if needed >= room:
            raise ApiError(
                f"parsing this body could take {needed:,} bytes, but a request may take "
                f"{room:,}; send less, or {MORE_MEMORY}",
                status=413,
                code="too_large",
            )
        if needed <= self.clients.free_bytes():
            read(bodies.parse(body))

    def _reply_to(self, api: _Api, accepted: Accepted) -> Reply:
        return api.reply(accepted.form, accepted.transcript, self._model, self._settings.name)

    async def _models(self, request: Request) -> Response:
        self._settings.access.check_key(request.headers)
        entry = self._model_entry
        if (name := request.path_params.get("name")) is None:
            return json_response({"object": "list", "data": [entry], "has_more": False})
        if name != entry["id"]:
            raise ApiError(f"the only model is {entry['id']}", "model", 404, "model_not_found")
        return json_response(entry)

    async def _health(self, _: Request) -> Response:
        if self.worker.lost_model:
            raise ApiError("a bug has closed the model; start the server again", status=503)
        return json_response({"status": "ok", "requests": self.worker.unfinished()})
