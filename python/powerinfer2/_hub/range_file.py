"""One range of a download on the disk, which a later run can check and go on with."""

import os
import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from .download import BUFFER_BYTES, SYNC_BYTES


class RangeFile:
    """A file named `NAME.LENGTH.CRC`: its first LENGTH bytes have that CRC-32.

    Renaming the file records its progress in one step, so a kill at any moment leaves a true
    name. One thread writes the file, and any other may `close` it.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self.length, self._crc, self._recorded_length = 0, 0, 0
        self.path = self._path()
        self.is_complete = False
        self._lock = threading.RLock()
        self._file: IO[bytes] | None = None
        self._is_closed = False

    def owns(self, path: Path) -> bool:
        return self._record(path) is not None

    def open(self) -> None:
        """Takes over what is on the disk, as far as its name vouches for it."""
        length = crc = 0
        found = next(filter(self.owns, self._folder.iterdir()), None)
        if found and (record := self._record(found)):
            for piece in _pieces(found, int(record["length"])):
                length, crc = length + len(piece), zlib.crc32(piece, crc)
            if (length, crc) != (int(record["length"]), int(record["crc"], 16)):
                length = crc = 0
        with self._lock:
            if self._is_closed:
                return
            self.length, self._crc, self._recorded_length = length, crc, length
            self.path = found.replace(self._path()) if found else self._path()
            self._file = self.path.open("ab", buffering=0)
            self._file.truncate(length)

    def contents(self) -> Iterator[bytes]:
        return _pieces(self.path, self.length)

    def append(self, piece: bytes) -> bool:
        """False if the file has been closed."""
        with self._lock:
            if self._file is None:
                return False
            unwritten = memoryview(piece)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            self.length, self._crc = self.length + len(piece), zlib.crc32(piece, self._crc)
            if self.length - self._recorded_length >= SYNC_BYTES:
                os.fsync(self._file.fileno())
                self._rename()
            return True

    def complete(self) -> None:
        """Says that the whole range has come. `path` stays the same from now on."""
        with self._lock:
            if self._file:
                self.pause()
                self.is_complete = True

    def pause(self) -> None:
        """Records how far the file is, until it is opened again."""
        with self._lock:
            if self._file:
                self._file.close()
                self._file = None
                self._rename()

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._is_closed = True
            self.pause()

    def _rename(self) -> None:
        self.path, self._recorded_length = self.path.replace(self._path()), self.length

    def _path(self) -> Path:
        return self._folder / f"{self._name}.{self.length}.{self._crc:08x}"

    def _record(self, path: Path) -> re.Match[str] | None:
        pattern = rf"{re.escape(self._name)}\.(?P<length>[0-9]+)\.(?P<crc>[0-9a-f]{{8}})"
        return re.fullmatch(pattern, path.name)


def _pieces(path: Path, length: int) -> Iterator[bytes]:
    """The first `length` bytes of a file, or all that it has."""
    with path.open("rb") as file:
        while piece := file.read(min(BUFFER_BYTES, length - file.tell())):
            yield piece
