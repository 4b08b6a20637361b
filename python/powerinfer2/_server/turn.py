"""Divides the `turn` share of the server's memory among the requests that run together."""

from collections.abc import Hashable
from dataclasses import dataclass

from .connection import PIECE_BYTES, SOCKET_BUFFER_BYTES

_KIB, _MIB = 1 << 10, 1 << 20

# The stack and heap of a request's thread, and the buffers that its reply fills if it is not read.
_RUNNING_BYTES = 128 * _KIB + 2 * SOCKET_BUFFER_BYTES + 3 * PIECE_BYTES
TOKEN_ID_BYTES = 4
"""The engine keeps room for a context of token ids for each choice."""
# The most that the engine lets a grammar take, and what one token can add to it.
_GRAMMAR_BYTES = 37 * _MIB


@dataclass(frozen=True)
class Claim:
    """The memory that one request holds."""

    size: int
    """In bytes: the parsed body, the choices and the reply."""
    grammar: bytes | None = None
    """A digest of its schema, regex and tools. Requests with the same share the compiled form."""
    encoding_bytes: int = 0
    """What rendering and encoding its prompt may take, until that is done."""


class Turn:
    """The model's budget has a workspace for one grammar, or else for encoding one prompt.

    A second distinct grammar, and a prompt that is encoded beside a grammar, are counted here.
    """

    def __init__(self, size: int, context: int) -> None:
        self.size = size
        self._further_request_bytes = _RUNNING_BYTES + TOKEN_ID_BYTES * context
        self._claims: dict[Hashable, Claim] = {}

    def grant(self, holder: Hashable, claim: Claim) -> bool:
        """Replaces what `holder` has with `claim`, if that fits beside the other claims."""
        claims = self._claims | {holder: claim}
        grammars = len({other.grammar for other in claims.values()} - {None})
        needed = sum(other.size for other in claims.values())
        needed += (len(claims) - 1) * self._further_request_bytes
        if grammars:
            needed += (grammars - 1) * _GRAMMAR_BYTES
            needed += sum(other.encoding_bytes for other in claims.values())
        if needed <= self.size:
            self._claims = claims
        return needed <= self.size

    def release(self, holder: Hashable) -> None:
        self._claims.pop(holder, None)
