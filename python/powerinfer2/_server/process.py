"""The server's life: listening, serving with uvicorn, and ending promptly on a signal."""

import asyncio
import os
import socket
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import uvicorn

from .. import ArgumentError, PowerInferWarning
from . import heap
from .app import Application
from .connection import MAX_HEAD_BYTES, SOCKET_BUFFER_BYTES, Connection

_LISTEN_BACKLOG = 1024
# Accepting few at a time gets a new client's request read before a flood can push it out.
_ACCEPTED_AT_ONCE = 8
_TICKS_PER_SECOND = 10
_GRACE_SECONDS = 1
_INTERRUPTED_STATUS = 130


def listen(host: str, port: int) -> socket.socket:
    """Call it before the model loads, so that a port which is taken costs no wait."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, ValueError, TypeError) as error:
        raise ArgumentError(f"cannot listen on {host}:{port}: {error}; choose another") from None
    # Connections inherit these. Left to itself, Linux lets each buffer grow to several MiB.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER_BYTES)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    application: Application,
    listener: socket.socket,
    on_ready: Callable[[], None],
    on_stop: Callable[[], None],
) -> None:
    """Serves until a signal comes. uvicorn then raises that again, so SIGTERM ends the process
    at once. So `on_stop` is called before that, unless a pass is still running."""
    # A warning about a request quotes it, and Python would remember each new text for ever.
    warnings.simplefilter("ignore", PowerInferWarning)
    try:
        _Server(application, on_ready, on_stop).run([listener])
    finally:
        if not application.worker.wait_until_idle(_GRACE_SECONDS):
            # Closing the model would wait for that thread, and so would Python's own exit.
            os._exit(_INTERRUPTED_STATUS)


class _Server(uvicorn.Server):
    def __init__(
        self, application: Application, on_ready: Callable[[], None], on_stop: Callable[[], None]
    ) -> None:
        config = uvicorn.Config(
            application,
            http=cast(Any, partial(Connection, application.clients)),
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_level="error",  # Its warnings are about clients, who could fill the log with them.
            backlog=_ACCEPTED_AT_ONCE,
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        )
        super().__init__(config)
        self._application, self._on_ready, self._on_stop = application, on_ready, on_stop

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:
            listener.listen(_LISTEN_BACKLOG)  # asyncio has set it to the number accepted at once.
        heap.prepare()
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            self._application.clients.drop_overdue()
            self._application.shrinkage.check()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would wait for every answer in the queue, and for every slow client."""
        clients = self._application.clients
        self._application.worker.close()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, clients.drop_all)
        await super().shutdown(sockets)
        # A second Ctrl-C cuts that short, and uvicorn would log each task that is then cancelled.
        clients.drop_all()
        if tasks := self.server_state.tasks:
            await asyncio.wait(tasks, timeout=_GRACE_SECONDS)
        if self._application.worker.wait_until_idle(0):
            self._on_stop()
