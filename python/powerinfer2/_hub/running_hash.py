"""The SHA-256 of a file that is never here whole, kept from one run of a conversion to the next."""

import zlib
from dataclasses import dataclass
from pathlib import Path

from .. import _core
from .download import SHA256_DIGITS
from .hash_record import Copy, HashRecord, Mark
from .remote import RemoteShard

# At most this share of a file is downloaded only so that its hash can be completed.
_REFETCH_SHARE = 1 / 64


@dataclass
class _RunningCrc:
    """The CRC-32 of the bytes from `start` up to `end`, taken from pieces that come in order."""

    start: int
    end: int
    crc: int = 0

    def feed(self, offset: int, piece: bytes) -> None:
        within = slice(max(self.start - offset, 0), max(self.end - offset, 0))
        self.crc = zlib.crc32(piece[within], self.crc)


class RunningHash:
    """Checks that the bytes that the converter was given are those of the hub's SHA-256.

    A SHA-256 takes bytes only in the order of the file. So whatever the converter gets out of turn
    is hashed from another transfer, and the CRCs of the two copies must agree. The header and the
    tensors that are read with it count as out of turn, because every run downloads them.
    """

    def __init__(self, shard: RemoteShard, folder: Path) -> None:
        self.record = HashRecord(folder, shard.file.etag)
        self._shard, self._spare_bytes = shard, int(shard.size * _REFETCH_SHARE)
        self._header = shard.take_header()
        reads = [(0, self._header), *shard.reads_past_header]
        self._read_copies = {Copy(at, at + len(read), zlib.crc32(read)) for at, read in reads}
        self._position, self._hash = 0, _core.Sha256()
        self._copies: set[Copy] = set()
        # The CRCs of what the hash takes, at the places of the copies that it has yet to pass.
        self._ahead: list[_RunningCrc] = []
        # The first bytes of the current range, or all of them, that the hash cannot take.
        self._out_of_turn = _RunningCrc(0, 0)

    def begin_range(self, start: int, end: int) -> None:
        """All of the range's bytes must then go to `feed`, in order."""
        self.record.rewind(start)
        self._catch_up(start)
        turn_starts = min(self._position, end) if start <= self._position else end
        self._out_of_turn = _RunningCrc(start, turn_starts)

    def feed(self, offset: int, piece: bytes) -> None:
        self._out_of_turn.feed(offset, piece)
        self._hash_in_turn(offset, piece)

    def end_range(self) -> None:
        """Records the range. The converter must not be given it before."""
        if self._shard.is_abandoned:
            return
        skipped = self._out_of_turn
        if skipped.start < skipped.end:
            self._copies.add(Copy(skipped.start, skipped.end, skipped.crc))
        new_copies = list(self._copies - self.record.copies())
        self.record.add(Mark(skipped.start, self._position, self._hash.state().hex(), new_copies))
        self._header = b""

    def is_wrong(self) -> bool:
        """False too if the hash cannot be completed, or the hub gives none."""
        size, expected = self._shard.size, self._shard.file.etag
        if len(expected) != SHA256_DIGITS:
            return False
        self._catch_up(size)
        crcs = {(copy.start, copy.end): copy.crc for copy in self._copies}
        if any(copy.crc != crcs[copy.start, copy.end] for copy in self._copies):
            return True
        if self._position < size:
            return False
        if self._hash.digest().hex() != expected:
            return True
        # The hash had passed the other copies before they came, so a new transfer stands in for it.
        hashed = {(copy.start, copy.end) for copy in self._copies if copy.is_hashed}
        return any(self._fetch_crc(*span) != crcs[span] for span in sorted(crcs.keys() - hashed))

    def _catch_up(self, offset: int) -> None:
        """Goes from the last mark to `offset`, if only a few bytes lie between."""
        self._position, self._hash = 0, _core.Sha256()
        if self.record.marks:
            last = self.record.marks[-1]
            self._position, self._hash = last.position, _core.Sha256(bytes.fromhex(last.state))
        self._copies = self.record.copies() | self._read_copies
        spans = {(copy.start, copy.end) for copy in self._copies if copy.start >= self._position}
        self._ahead = [_RunningCrc(*span) for span in spans]
        self._hash_in_turn(0, self._header[:offset])
        if 0 < offset - self._position <= self._spare_bytes:
            for piece in self._shard.pieces(self._position, offset):
                self._hash_in_turn(self._position, piece)
                self._spare_bytes -= len(piece)

    def _hash_in_turn(self, offset: int, piece: bytes) -> None:
        if not offset <= self._position < offset + len(piece):
            return
        offset, piece = self._position, piece[self._position - offset :]
        self._hash.update(piece)
        self._position += len(piece)
        for span in self._ahead:
            span.feed(offset, piece)
            if span.end <= self._position:
                self._copies.add(Copy(span.start, span.end, span.crc, is_hashed=True))
        self._ahead = [span for span in self._ahead if span.end > self._position]

    def _fetch_crc(self, start: int, end: int) -> int:
        crc = 0
        for piece in self._shard.pieces(start, end):
            crc = zlib.crc32(piece, crc)
        return crc
