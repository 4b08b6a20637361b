"""Counts the steps that a rendering takes and the memory that it holds. It reads no clock."""

import gc
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

T = TypeVar("T")

SLOT_BYTES = 40
"""An item of a list: its pointer, and the number that it may point to. Numbers are not tracked."""
VALUE_BYTES = 192
"""A small value that is tracked: its header, and its entries in the meter's two tables."""

MAX_INTEGER_BITS = 1024

_BYTES_COPIED_PER_STEP = 1024
_LEAST_BYTES_BETWEEN_SWEEPS = 256 << 10
_PIECES_PER_CHUNK = 128


class OverLimitError(Exception):
    """A limit was reached. The text completes "the template ...", as in "takes too many steps"."""


@dataclass(frozen=True)
class Limits:
    steps: int
    """A step is about the work of evaluating one node of a template."""
    memory: int
    """The bytes of all values that are alive at once."""
    characters: int
    """The length of the rendered text."""


def character_bytes(*texts: str) -> int:
    """An upper bound on the bytes for each character of a string that is made from `texts`."""
    return 1 if all(map(str.isascii, texts)) else 4


def check_bits(bits: int) -> None:
    """Arithmetic on integers of this size counts as one step."""
    if bits > MAX_INTEGER_BITS:
        raise OverLimitError(f"computes with an integer of more than {MAX_INTEGER_BITS} bits")


class Meter:
    """An operation calls `reserve` before it allocates, and `track` with what it has made.

    The meter holds a reference to each tracked value. A sweep refunds the values that nothing else
    refers to, so a template that appends to one string a thousand times pays for one string.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.steps = 0
        self.held_bytes = 0
        self._values: dict[int, object] = {}
        """The tracked values by `id`, oldest first."""
        self._sizes: dict[int, int] = {}
        self._sweep_at = min(_LEAST_BYTES_BETWEEN_SWEEPS, limits.memory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._sweep()
        may_have_cycles = sum(self._sizes.values()) > _LEAST_BYTES_BETWEEN_SWEEPS
        self._values.clear()
        if may_have_cycles:  # A namespace that holds itself would linger until Python's next pass.
            gc.collect()

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > self.limits.steps:
            raise OverLimitError(f"takes more than {self.limits.steps:,} steps")

    def reserve(self, size: int) -> None:
        """Checks that `size` more bytes fit, and charges the steps of writing them."""
        if self.held_bytes + size > self._sweep_at:
            self._make_room(size)
        if size >= _BYTES_COPIED_PER_STEP:
            self.spend(size // _BYTES_COPIED_PER_STEP)

    def hold(self, size: int) -> None:
        """Counts bytes that are not one value's, until `release`."""
        self.held_bytes += size
        if self.held_bytes > self._sweep_at:
            self._make_room(0)

    def release(self, size: int) -> None:
        self.held_bytes -= size

    def track(self, value: T, extra_bytes: int = 0) -> T:
        """Counts `value`, without the values inside it, for as long as it is alive.

        For a value that is tracked already, it adds only `extra_bytes`.
        """
        key = id(value)
        if key in self._values:
            self._sizes[key] += extra_bytes
            self.hold(extra_bytes)
            return value
        size = VALUE_BYTES + extra_bytes
        if isinstance(value, str):
            size += value.__sizeof__()
        elif isinstance(value, (list, tuple)):
            size += SLOT_BYTES * len(value)
        elif isinstance(value, dict):
            size += 3 * SLOT_BYTES * len(value)
        elif value is None or (isinstance(value, (int, float)) and -(2**60) < value < 2**60):
            return value
        else:
            check_bits(value.bit_length() if isinstance(value, int) else 0)
            size += max(VALUE_BYTES, sys.getsizeof(value))
        self._values[key], self._sizes[key] = value, size
        self.held_bytes += size
        if self.held_bytes > self._sweep_at:
            self._make_room(0)
        return value

    def listed(self, items: Iterable[Any]) -> Sequence[Any]:
        """`list(items)`, counted as it grows. A list or a tuple is returned as it is."""
        if isinstance(items, list | tuple):
            return items
        result: list[Any] = self.track([])
        for item in items:
            self.spend(4)
            self.track(result, SLOT_BYTES).append(self.track(item))
        return result

    def joined(self, pieces: Sequence[str]) -> str:
        self.reserve(sum(map(len, pieces)) * character_bytes(*pieces))
        return self.track("".join(pieces))

    def _make_room(self, size: int) -> None:
        self._sweep()
        if self.held_bytes + size > self.limits.memory:
            raise OverLimitError(f"needs more than {self.limits.memory / (1 << 20):.1f} MiB")
        # A sweep visits every live value, so the more there are, the longer the next one waits.
        wait = max(_LEAST_BYTES_BETWEEN_SWEEPS, VALUE_BYTES * len(self._values))
        self._sweep_at = min(self.held_bytes + size + wait, self.limits.memory)
        self.spend(len(self._values) // 4)

    def _sweep(self) -> None:
        values = self._values
        # Newest first: dropping a list frees the older values in it within the same sweep.
        for key in reversed(list(values)):
            if sys.getrefcount(values[key]) <= 2:  # The table's reference, and the argument's.
                del values[key]
                self.held_bytes -= self._sizes.pop(key)


class TextBuffer:
    """Collects text. Small pieces are joined as they come, since each costs `VALUE_BYTES`."""

    def __init__(self, meter: Meter, most_characters: int = sys.maxsize) -> None:
        self._meter, self._most_characters = meter, most_characters
        self._chunks: list[str] = []
        self._pieces: list[str] = []
        self._characters = 0

    def write(self, piece: str) -> None:
        self._characters += len(piece)
        if self._characters > self._most_characters:
            raise OverLimitError(f"writes more than {self._most_characters:,} characters")
        self._pieces.append(piece)
        if len(self._pieces) == _PIECES_PER_CHUNK:
            if chunk := self._meter.joined(self._pieces):
                self._chunks.append(chunk)
            self._pieces = []

    def text(self) -> str:
        return self._meter.joined(self._chunks + self._pieces)
