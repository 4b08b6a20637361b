"""How much memory the server takes beside the model, and how it divides that."""

from dataclasses import dataclass

from .. import Model, spare_memory
from .bodies import MOST_PARSED_BYTES_PER_BYTE
from .requests import MAX_CHOICES, MAX_TOP_LOGPROBS
from .transcript import expected_bytes

_KIB, _MIB = 1 << 10, 1 << 20

LIBRARY_BYTES = 16 * _MIB
"""What importing asyncio, uvicorn and Starlette adds to the process, code included."""
LEAST_BYTES = 2 * _MIB
"""The server can count on this even if it reserved nothing: the model's own budget has slack."""
# A large schema may take up to this much of the memory that the model has no use for.
_SCHEMA_BYTES = 32 * _MIB
# Room for one request's connection, headers and tasks, beside its body.
_QUEUED_REQUEST_BYTES = 64 * _KIB


@dataclass(frozen=True)
class Allowance:
    """Three shares in bytes. No kind of traffic can take another's."""

    lobby: int
    """For connections that have no request in the queue."""
    backlog: int
    """For bodies that arrive or wait, and for finished replies until their clients read them."""
    turn: int
    """For the requests that run: their parsed bodies, and their replies."""

    @classmethod
    def of(cls, total: int, ample: "Allowance") -> "Allowance":
        """An eighth, three eighths and a half. What one share has no use for goes to the next."""
        total = max(total, LEAST_BYTES)
        lobby = min(max(total // 8, 512 * _KIB), ample.lobby)
        turn = min(max(total // 2, total - lobby - ample.backlog), ample.turn)
        return cls(lobby, total - lobby - turn, turn)

    @classmethod
    def ample(cls, max_body: int, most_requests: int, context: int) -> "Allowance":
        """With so much, no request within the stated limits is refused for memory."""
        reply = expected_bytes(MAX_CHOICES * context, MAX_TOP_LOGPROBS)
        turn = max_body * MOST_PARSED_BYTES_PER_BYTE + 2 * reply + LEAST_BYTES
        backlog = (most_requests + 1) * (max_body + _QUEUED_REQUEST_BYTES) + reply + LEAST_BYTES
        return cls(16 * _MIB, backlog, turn)

    @property
    def total(self) -> int:
        return self.lobby + self.backlog + self.turn


def default_reserve(ceiling: int, queued_bytes: int) -> int:
    """What to take from a model that could use all of `ceiling`, for a full queue of that size.

    The result is a power of two, because it is part of the key of a remembered plan, and an
    automatic ceiling is never the same twice.
    """
    # A user who raises --max-body or --max-queue expects such traffic, so the share grows too.
    scale = max(queued_bytes / (17 * _MIB), 1)
    wanted = min(scale * ceiling / 16, scale * 64 * _MIB, ceiling / 4)
    return 1 << (max(int(wanted), LEAST_BYTES).bit_length() - 1)


def unused_bytes(model: Model, ceiling: int) -> int:
    """What is left of `ceiling` beside the reserve and a model that is held whole.

    A model that has shrunk since loading has left nothing: it will want that memory back.
    """
    runtime = model.runtime
    if runtime.memory < model.plan.memory:
        return 0
    left = min(ceiling - runtime.reserved - runtime.most_memory, spare_memory())
    return max(left - _SCHEMA_BYTES, 0)
