"""The SHA-256 of a file that is never here whole, kept from one run of a conversion to the next."""

import os
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .. import _core
from .download import SHA256_DIGITS
from .remote import RemoteShard

# At most this share of a file is downloaded only so that its hash can be checked.
_REFETCH_SHARE = 1 / 64


@dataclass(frozen=True)
class _Mark:
    """The hash's state after the file's first `position` bytes."""

    position: int
    state: bytes


class RunningHash:
    """Covers a shard as far as its bytes have come in the order of the file.

    A record in `folder` has a mark after the header, and one after each range. A later run goes on
    from the last mark before the first range that it converts, and not from the newest: the ranges
    from there on may be downloaded again, and the hash has to cover the bytes that get converted.
    """

    def __init__(self, shard: RemoteShard, folder: Path) -> None:
        self.record = folder / f"{shard.file.etag}.hashes"
        self._shard, self._position, self._hash = shard, 0, _core.Sha256()
        self._spare_bytes = int(shard.size * _REFETCH_SHARE)
        self._header = shard.take_header()
        # An earlier run's marks, until this run has found where it goes on from.
        self._earlier = _read_marks(self.record)
        self._header_has_changed = False
        self._saved_position = 0

    def has_reached(self, offset: int) -> bool:
        return offset <= self._position

    def feed(self, offset: int, piece: bytes) -> None:
        if offset <= self._position < offset + len(piece):
            self._hash.update(piece[self._position - offset :])
            self._position = offset + len(piece)

    def catch_up(self, offset: int) -> None:
        """Gets to `offset`, if only a few bytes are lacking: padding, or a tensor out of turn."""
        if self._header:
            self._feed_header(offset)
        if passed := [mark for mark in self._earlier if self._position < mark.position <= offset]:
            self._restore(passed[-1])
        self.save()
        if 0 < offset - self._position <= self._spare_bytes:
            for piece in self._shard.pieces(self._position, offset):
                self._spare_bytes -= len(piece)
                self.feed(self._position, piece)
        if self.has_reached(offset):
            self._earlier = []

    def save(self) -> None:
        """Adds a mark to the record, where it replaces any at the same or a later position."""
        if self._position == self._saved_position or self._shard.is_abandoned:
            return
        fields = f"{self._position} {self._hash.state().hex()}".encode()
        self.record.parent.mkdir(parents=True, exist_ok=True)
        with self.record.open("ab") as file:
            # The line break comes first, to end a line that a kill has cut short.
            file.write(b"\n%s %08x" % (fields, zlib.crc32(fields)))
            file.flush()
            os.fsync(file.fileno())
        self._saved_position = self._position

    def is_wrong(self) -> bool:
        """False too if the hash cannot be completed, or the hub gives none."""
        size, expected = self._shard.size, self._shard.file.etag
        if len(expected) != SHA256_DIGITS:
            return False
        self.catch_up(size)
        return self.has_reached(size) and self._hash.digest().hex() != expected

    def _feed_header(self, offset: int) -> None:
        """Every run downloads the header, so it is compared with the one that the marks cover."""
        first = self._earlier[0] if self._earlier else None
        self.feed(0, self._header[: min(offset, first.position) if first else offset])
        self._header = b""
        if first and first.position == self._position:
            self._header_has_changed = self._hash.digest() != _core.Sha256(first.state).digest()
            self._saved_position = 0 if self._header_has_changed else self._position

    def _restore(self, mark: _Mark) -> None:
        self._hash = _core.Sha256(mark.state)
        self._position = self._saved_position = mark.position
        if self._header_has_changed:
            # One of the two headers is wrong, so this run's marks must not lead to the right hash.
            self._hash.update(b"\0")


def _read_marks(record: Path) -> list[_Mark]:
    """The record's sound marks that no later one replaces, in the order of the file."""
    marks: list[_Mark] = []
    with suppress(FileNotFoundError):
        for line in record.read_bytes().split(b"\n"):
            fields, _, crc = line.rpartition(b" ")
            with suppress(ValueError):
                position, state = fields.decode().split(" ")
                if int(crc, 16) == zlib.crc32(fields):
                    new = _Mark(int(position), _core.Sha256(bytes.fromhex(state)).state())
                    marks = [*(mark for mark in marks if mark.position < new.position), new]
    return marks
