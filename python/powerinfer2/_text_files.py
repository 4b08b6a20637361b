"""Reads text from a file or a pipe, as editors save it, and writes small files."""

import itertools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from . import _core
from .errors import ArgumentError, StorageError

_MAX_BYTES = 64 << 20
_BLOCK_BYTES = 64 << 10
# The most that a character or a BOM takes, in UTF-8 or UTF-16.
_CHARACTER_BYTES = 4


def read_text(name: str) -> str:
    """UTF-8, or UTF-16 with a BOM, from stdin if `name` is `-`. Line ends become `\\n`."""
    return "".join(read_pieces(name))


def read_pieces(name: str) -> Iterator[str]:
    """A file's text in pieces that are not empty, so that a long one is never held whole.

    The first block is read at once, so that a wrong file is refused before the text is needed.
    """
    pieces = _pieces(name)
    return itertools.chain(list(itertools.islice(pieces, 1)), pieces)


def _pieces(name: str) -> Iterator[str]:
    label = "the input" if name == "-" else name
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            held = ""  # A carriage return waits for the line feed that may follow it.
            for decoded in _decode(file, label):
                text = (held + decoded).replace("\r\n", "\n")
                held = "\r" * text.endswith("\r")
                yield from filter(None, [text.removesuffix("\r")])
            yield from held
    except OSError as error:
        raise StorageError(f"cannot read {label}: {error.strerror}; check the path") from error


def _decode(file: IO[bytes], label: str) -> Iterator[str]:
    """Decodes each block behind the file's first characters, which bring any BOM with them."""
    opening, opening_text, undecoded = b"", "", b""
    for start in itertools.count(0, _BLOCK_BYTES):
        block = file.read(_BLOCK_BYTES)
        if start + len(block) > _MAX_BYTES:
            raise ArgumentError(f"{label} is over {_MAX_BYTES >> 20} MiB; give a part of it")
        data = opening + undecoded + block
        whole, text = _whole_characters(data, label)
        undecoded, is_last = data[len(whole) :], len(block) < _BLOCK_BYTES
        if is_last and undecoded:
            raise _not_text(label)
        yield text[len(opening_text) :]
        if is_last:
            return
        if start == 0:
            opening, opening_text = _whole_characters(block[: 2 * _CHARACTER_BYTES], label)


def _whole_characters(data: bytes, label: str) -> tuple[bytes, str]:
    """`data` without a last character that has been cut, and its text."""
    for cut in range(_CHARACTER_BYTES):
        whole = data[: len(data) - cut]
        if (text := _core.decode_text(whole)) is not None:
            return whole, text
    raise _not_text(label)


def _not_text(label: str) -> ArgumentError:
    return ArgumentError(f"{label} is not text; save it as UTF-8")


def write_text(path: Path, text: str) -> None:
    """A regular file is replaced whole or not at all. A pipe or a link is written through."""
    partial = path.parent / f".{os.getpid()}-{threading.get_ident()}.partial"
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_text(text, encoding="utf-8")
            return
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}; check the path") from error
