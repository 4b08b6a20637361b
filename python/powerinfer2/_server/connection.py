"""One client's connection: uvicorn's HTTP/1.1, with bounded buffers and a clock on every wait."""

import asyncio
import contextlib
import enum
import json
import socket
import struct
import time
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import h11
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from .errors import ApiError

if TYPE_CHECKING:
    from .clients import Clients

_KIB = 1 << 10

MAX_HEAD_BYTES = 32 * _KIB
MAX_HEADERS = 100
PIECE_BYTES = 16 * _KIB
"""Requests are read, and replies written, about so much at a time."""
SOCKET_BUFFER_BYTES = 64 * _KIB
"""For each direction. Linux doubles it, and cgroups v2 count what a socket holds."""

# The Python objects of a connection, of a request on it, and of each of its headers.
_CONNECTION_BYTES = 6 * _KIB
_REQUEST_BYTES = 20 * _KIB
_HEADER_BYTES = 200

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
# Each read is parsed before the next begins, so all connections can share one buffer.
_READ_BUFFER = memoryview(bytearray(PIECE_BYTES))


class Wait(enum.Enum):
    """What the server needs from the client before it can go on."""

    HEAD = "the request's headers"
    BODY = "the body"
    READING = "the client to read"


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """The application finds it in `scope["connection"]`."""

    def __init__(self, clients: "Clients", **arguments: Any) -> None:
        super().__init__(**arguments)
        self._clients, self._app = clients, self.app
        self._awaited: Wait | None = Wait.HEAD
        self._awaited_since = self._progress_at = time.monotonic()
        self._received_since_progress = self._head_bytes = 0
        self._is_blocked = False
        self.buffer_bytes = _CONNECTION_BYTES
        """An upper estimate of the connection's memory, but for a body or a reply."""
        self.payload_bytes = 0
        """The memory of the body, and later of the finished reply."""
        self.is_admitted = self.holds_reply = self.is_kept_alive = False

    @property
    def wait(self) -> Wait | None:
        """`None` while the client waits for the server."""
        return Wait.READING if self._is_blocked else self._awaited

    def seconds_waited(self) -> float:
        """For the whole of a head or a body, or for one piece of a reply."""
        return time.monotonic() - (self._progress_at if self._is_blocked else self._awaited_since)

    def seconds_stalled(self) -> float:
        """Since the client last sent or read a piece, or since the server began to wait for it."""
        return time.monotonic() - self._progress_at if self.wait else 0.0

    def is_idle(self) -> bool:
        return self.wait is Wait.HEAD and not self._unparsed_bytes()

    def hold_reply(self, size: int) -> None:
        self.payload_bytes, self.holds_reply = size, True

    def drop(self, error: ApiError | None = None) -> None:
        """Closes it at once. The client gets `error`, unless a reply has already begun."""
        may_reply = self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE) and not self._is_blocked
        if error and may_reply and not self.transport.is_closing():
            body = json.dumps(error.body())
            self.transport.write(
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                f"connection: close\r\n\r\n{body}".encode()
            )
        if self._is_blocked:
            # After an orderly close, the kernel would keep the unread bytes for minutes.
            with contextlib.suppress(OSError):
                raw_socket = self.transport.get_extra_info("socket")
                raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.transport.abort()
        self._clients.remove(self)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app = self._exchange
        # Any byte that the socket does not take pauses the reply, and so starts the clock.
        transport.set_write_buffer_limits(0)
        self._clients.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # After a reset, uvicorn's timer would hold on to it.
        self.app = self._app
        self._clients.remove(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        # uvicorn reads once more for each pipelined request, however many are already buffered.
        # Short reads leave the rest in the socket. The extra byte lets h11 see a head overflow.
        return _READ_BUFFER[: max(MAX_HEAD_BYTES - self._unparsed_bytes(), 0) + 1]

    def buffer_updated(self, nbytes: int) -> None:
        self._received_since_progress += nbytes
        if self._received_since_progress >= PIECE_BYTES and not self._is_blocked:
            self._received_since_progress, self._progress_at = 0, time.monotonic()
        self.data_received(bytes(_READ_BUFFER[:nbytes]))

    def handle_events(self) -> None:
        previous = self.headers
        super().handle_events()
        if self.headers is not previous:
            if len(self.headers) > MAX_HEADERS:
                self.headers.clear()
                self.drop(ApiError(f"a request may have {MAX_HEADERS} headers", status=431))
            target = len(self.scope["raw_path"]) + len(self.scope["query_string"])
            headers = sum(_HEADER_BYTES + 2 * len(name + value) for name, value in self.headers)
            self._head_bytes = 3 * target + headers
            self._await(Wait.BODY)
        self._recount()

    def send_400_response(self, msg: str) -> None:
        if self._unparsed_bytes() > MAX_HEAD_BYTES:
            self.drop(ApiError(f"the headers are over {MAX_HEAD_BYTES} bytes", status=431))
        else:
            self.drop(ApiError("the request is not valid HTTP/1.1"))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._is_blocked, self._progress_at = True, time.monotonic()
        self._recount()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._is_blocked = False
        self._await(self._awaited)
        self._recount()

    def on_response_complete(self) -> None:
        self.is_kept_alive = True
        self._await(Wait.HEAD)
        super().on_response_complete()
        self._recount()

    async def _exchange(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the application for one request, and ends its reply once the body has arrived.

        A refusal can come early. If the socket then closed under a client that is still sending,
        that client would see a reset and not the refusal.
        """

        async def watched_receive() -> Message:
            message = await receive()
            if not message.get("more_body"):
                self._await(None)
            return message

        async def open_ended_send(message: Message) -> None:
            await send({**message, "more_body": True})

        await self._app({**scope, "connection": self}, watched_receive, open_ended_send)
        self.payload_bytes, self.holds_reply = 0, False
        while self._awaited is Wait.BODY:
            await watched_receive()
        await self.flow.drain()
        self.is_admitted = False
        await send({"type": "http.response.body"})

    def _await(self, awaited: Wait | None) -> None:
        self._awaited, self._awaited_since = awaited, time.monotonic()
        if not self._is_blocked:
            self._progress_at = self._awaited_since

    def _unparsed_bytes(self) -> int:
        return len(self.conn.trailing_data[0])

    def _recount(self) -> None:
        size = _CONNECTION_BYTES + self._head_bytes + self._unparsed_bytes()
        if self._awaited is not Wait.HEAD:
            size += _REQUEST_BYTES
            if self._unparsed_bytes() and self.flow.read_paused:
                size += 2 * SOCKET_BUFFER_BYTES
        if self._is_blocked:
            unsent = self.transport.get_write_buffer_size()
            size += 2 * SOCKET_BUFFER_BYTES + unsent + 2 * PIECE_BYTES
        grew, self.buffer_bytes = size > self.buffer_bytes, size
        if grew:
            self._clients.thin_lobby()
