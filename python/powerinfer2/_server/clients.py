"""All open connections: the memory that they hold together, and which of them has to go."""

import asyncio
import resource
import time
from collections.abc import Iterable

from . import heap
from .allowance import Allowance
from .connection import Connection, Wait
from .errors import MORE_MEMORY, ApiError

MAX_LOBBY_CONNECTIONS = 256
HEAD_SECONDS = 10
STALL_SECONDS = 2
"""A client that has neither sent nor read a piece for so long gives way when memory is short."""

# Bodies over this size leave part of the backlog free, so they cannot lock out ordinary requests.
_SMALL_BODY_BYTES = 64 << 10
_KEPT_FOR_SMALL_BODIES = 256 << 10
_FILES_FOR_THE_MODEL = 64


class Clients:
    """A connection counts against the lobby until its request is admitted to the backlog."""

    def __init__(self, allowance: Allowance, timeout: float) -> None:
        self._allowance, self._timeout = allowance, timeout
        self._open: set[Connection] = set()
        self._any_closed = False
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_open = None if files == resource.RLIM_INFINITY else files - _FILES_FOR_THE_MODEL

    def add(self, connection: Connection) -> None:
        self._open.add(connection)
        self.thin_lobby()

    def remove(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._any_closed = True

    def drop_all(self) -> None:
        for connection in list(self._open):
            connection.drop()

    def drop_overdue(self) -> None:
        """Call it about once a second."""
        if self._any_closed:
            self._any_closed = False
            heap.release()
        for connection in list(self._open):
            wait = connection.wait
            limit = min(HEAD_SECONDS, self._timeout) if wait is Wait.HEAD else self._timeout
            if wait and connection.seconds_waited() > limit:
                error = ApiError(f"the server waited {limit:g} s for {wait.value}", status=408)
                connection.drop(None if connection.is_idle() else error)

    def thin_lobby(self) -> None:
        """While the lobby is too full, drops the connection that has stalled for longest.

        It picks among the new connections or the kept-alive ones, whichever are more, so that a
        flood of one kind leaves the other alone.
        """
        lobby = [connection for connection in self._open if not connection.is_admitted]
        while lobby and (
            len(lobby) > MAX_LOBBY_CONNECTIONS
            or (self._most_open and len(self._open) > self._most_open)
            or sum(connection.buffer_bytes for connection in lobby) > self._allowance.lobby
        ):
            new = [connection for connection in lobby if not connection.is_kept_alive]
            kept_alive = [connection for connection in lobby if connection.is_kept_alive]
            crowd = new if len(new) >= len(kept_alive) else kept_alive
            lobby.remove(slowest := max(crowd, key=Connection.seconds_stalled))
            message = "the server has too many connections; try again later"
            slowest.drop(ApiError(message, status=429, code="server_busy"))

    def free_bytes(self) -> int:
        """The room in the backlog. It is negative while a large finished reply is read."""
        held = (
            connection.payload_bytes + connection.is_admitted * connection.buffer_bytes
            for connection in self._open
        )
        return self._allowance.backlog - sum(held)

    def check_body_fits(self, size: int) -> None:
        """Raises a 413 if the backlog could not take a body of this size even when empty."""
        if size > (
            most := self._allowance.backlog - 2 * _KEPT_FOR_SMALL_BODIES + _SMALL_BODY_BYTES
        ):
            complaint = f"the server has memory for a body of {most:,} bytes"
            raise ApiError(f"{complaint}; send less, or {MORE_MEMORY}", None, 413, "too_large")

    def hold_body(self, connection: Connection, size: int) -> None:
        """Counts the `size` bytes that have arrived so far, or raises a 429."""
        margin = _KEPT_FOR_SMALL_BODIES if size > _SMALL_BODY_BYTES else 0
        self._make_room(connection, size - connection.payload_bytes + margin)
        connection.payload_bytes = size

    def admit(self, connection: Connection) -> None:
        """Moves a connection whose body is complete out of the lobby, or raises a 429."""
        self._make_room(connection, connection.buffer_bytes)
        connection.is_admitted = True

    async def settle(self) -> None:
        """Waits until finished replies fit the backlog, and so have left the `turn` share."""
        deadline = time.monotonic() + self._timeout
        while self.free_bytes() < 0 and (readers := [c for c in self._open if c.holds_reply]):
            patience = STALL_SECONDS if time.monotonic() < deadline else 0
            if not self._free(0, readers, patience):
                await asyncio.sleep(0.02)

    def _make_room(self, connection: Connection, size: int) -> None:
        others = (other for other in self._open if other is not connection)
        if not self._free(size, others, STALL_SECONDS):
            message = "other requests fill the server's memory; try again later"
            raise ApiError(message, status=429, code="server_busy")

    def _free(self, size: int, candidates: Iterable[Connection], patience: float) -> bool:
        """Drops stalled candidates until `size` bytes of the backlog are free, if they can be."""
        if self.free_bytes() >= size:
            return True
        holders = [other for other in candidates if other.payload_bytes or other.is_admitted]
        for connection in sorted(holders, key=Connection.seconds_stalled, reverse=True):
            if connection.seconds_stalled() < patience:
                break
            message = "the body stalled while other requests needed its memory"
            connection.drop(ApiError(message, status=408))
            if self.free_bytes() >= size:
                return True
        return False
