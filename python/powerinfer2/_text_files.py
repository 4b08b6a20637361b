"""Reads text from a file or a pipe, as editors save it, and writes small files."""

import os
import sys
import threading
from pathlib import Path

from . import _core
from .errors import ArgumentError, StorageError

_MAX_BYTES = 64 << 20


def read_text(name: str) -> str:
    """UTF-8, or UTF-16 with a BOM, from stdin if `name` is `-`. Line ends become `\\n`."""
    label = "the input" if name == "-" else name
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise StorageError(f"cannot read {label}: {error.strerror}; check the path") from error
    if len(data) > _MAX_BYTES:
        raise ArgumentError(f"{label} is over {_MAX_BYTES >> 20} MiB; give a part of it")
    if (text := _core.decode_text(data)) is None:
        raise ArgumentError(f"{label} is not text; save it as UTF-8")
    return text.replace("\r\n", "\n")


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
