"""How far a file's SHA-256 had come after each range, on the disk for a later run."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from .. import _core
from .download import BUFFER_BYTES, progress_bar


@dataclass(frozen=True)
class Copy:
    """What one transfer brought of the file's bytes from `start` up to `end`."""

    start: int
    end: int
    crc: int
    is_hashed: bool = False
    """Whether the SHA-256 covers this transfer. Otherwise the converter was given it."""


@dataclass(frozen=True)
class Mark:
    """The hash once the range that begins at `range_start` had come."""

    range_start: int
    position: int
    """How many of the file's bytes `state` covers."""
    state: str
    copies: list[Copy]
    """The copies that no earlier mark has."""


class HashRecord:
    """One line for each range of a file, in the order in which the converter asked for them."""

    def __init__(self, folder: Path, etag: str) -> None:
        self.path = folder / f"{etag}.hashes"
        self.marks: list[Mark] = []
        with suppress(FileNotFoundError):
            for mark in filter(None, map(_parse, self.path.read_bytes().split(b"\n"))):
                self.rewind(mark.range_start)
                self.marks.append(mark)

    def rewind(self, range_start: int) -> None:
        """Forgets a range that is asked for again, and all that came after it.

        A conversion always takes its ranges in one order, so it has kept no work on any of them.
        """
        starts = [mark.range_start for mark in self.marks]
        if range_start in starts:
            del self.marks[starts.index(range_start) :]

    def add(self, mark: Mark) -> None:
        fields = json.dumps(asdict(mark)).encode()
        with self.path.open("ab") as file:
            # The line break comes first, to end a line that a kill has cut short.
            file.write(b"\n%s %08x" % (fields, zlib.crc32(fields)))
            file.flush()
            os.fsync(file.fileno())
        self.marks.append(mark)

    def copies(self) -> set[Copy]:
        return {copy for mark in self.marks for copy in mark.copies}

    def agrees_with(self, whole: IO[bytes]) -> bool:
        """Whether the bytes that had come are those of the `whole` file. There must be a mark."""
        for copy in self.copies():
            crc = 0
            for piece in _pieces(whole, copy.start, copy.end):
                crc = zlib.crc32(piece, crc)
            if crc != copy.crc:
                return False
        last, running = self.marks[-1], _core.Sha256()
        with progress_bar("Checking the earlier download", is_brief=False) as progress:
            for piece in _pieces(whole, 0, last.position):
                running.update(piece)
                progress(whole.tell(), last.position)
        return running.digest() == _core.Sha256(bytes.fromhex(last.state)).digest()


def _pieces(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    while piece := file.read(min(BUFFER_BYTES, end - file.tell())):
        yield piece


def _parse(line: bytes) -> Mark | None:
    """`None` for a damaged line."""
    text, _, crc = line.rpartition(b" ")
    with suppress(ValueError, TypeError, KeyError):
        if int(crc, 16) == zlib.crc32(text):
            fields = json.loads(text)
            mark = Mark(**fields | {"copies": [Copy(**copy) for copy in fields["copies"]]})
            _core.Sha256(bytes.fromhex(mark.state))
            return mark
    return None
