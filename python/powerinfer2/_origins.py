"""Checkpoints as the converter takes them: folders and GGUF files."""

import os
import shutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from . import _gguf
from ._arguments import spell_size
from ._headroom import require_tokenizer_memory
from ._hub.repository import folder_name
from .errors import CheckpointError, PowerInferWarning, StorageError

_TOOL_TEMPLATE = "tokenizer.chat_template.tool_use"


class RangedFile(Protocol):
    """A shard of which any part can be read without downloading the rest."""

    size: int

    def read_at(self, offset: int, count: int) -> bytes: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class ShardRange:
    """The bytes of a shard from `start` up to `end`."""

    shard: str
    start: int
    end: int


class Origin:
    """A local folder. `Host` and `Origin` in the converter explain the methods and the fields."""

    gguf_parts: Sequence[str] = ()
    version: str | None = None
    drops_shards = False

    def __init__(self, path: Path, output: Path) -> None:
        self.path, self.output, self.name = path, output, _as_text(folder_name(path))

    def has_weights(self) -> bool:
        """False for a download that can find them neither on the hub nor in the hub's cache."""
        return True

    def reserve(self, file_bytes: int) -> None:
        require_room({self.output: file_bytes}, "free some space, or choose another `output`")

    def reserve_memory(self, size: int) -> None:
        require_tokenizer_memory(self.name, size)

    def notify(self, notice: str) -> None:
        warnings.warn(notice, PowerInferWarning, stacklevel=2)

    def fetch(self, shard: str) -> Path:
        return self.path / shard

    def stream(self, shard: str) -> RangedFile | None:
        """Local shards are read where they lie."""

    def staged_size(self, shard: str) -> int | None:
        """Local shards are never staged, so only a download has `stage` and `finish_staging`."""

    def close(self) -> None:
        """Ends any work in the background."""

    def release(self, shard: str) -> None:
        """The user's own files are never deleted."""

    def codebook(self, name: str) -> list[int]:
        self._reserve_gguf_package()
        return _gguf.codebook(name)

    def encoding(self, gguf_type: int, tensor: str) -> _gguf.HostEncoding:
        self._reserve_gguf_package()
        return _gguf.encoding(gguf_type, tensor)

    def _reserve_gguf_package(self) -> None:
        if "gguf" not in sys.modules:
            self.reserve_memory(_gguf.IMPORT_BYTES)

    def dequantize(self, gguf_type: int, blocks: bytes) -> bytes:
        return _gguf.dequantize(gguf_type, blocks)


class GgufFile(Origin):
    """A local GGUF file, named by any of its parts."""

    def __init__(self, path: Path, output: Path) -> None:
        super().__init__(path, output)
        self._paths = {_as_text(part): path.with_name(part) for part in _gguf.parts(path.name)}
        self.name, self.gguf_parts = _as_text(path.stem), list(self._paths)
        stamps: list[object] = []
        for part in self._paths.values():
            with open_file(part) as (file, size):
                stamps.append((size, os.fstat(file.fileno()).st_ctime_ns))
        # Version 0.1.0 dropped this template, so what it made of such a file must not be reused.
        with open_file(self.fetch(self.gguf_parts[0])) as (file, _):
            if _gguf.has_key(file, _TOOL_TEMPLATE):
                stamps.append(_TOOL_TEMPLATE)
        self.version = repr(stamps)

    def fetch(self, shard: str) -> Path:
        return self._paths[shard]


def _as_text(name: str) -> str:
    """A file's name, with any bytes that are not UTF-8 replaced."""
    return os.fsencode(name).decode(errors="replace")


@contextmanager
def open_file(path: Path) -> Iterator[tuple[IO[bytes], int]]:
    if not os.path.isfile(path):  # noqa: PTH113 - `Path`'s raises on a name that is too long.
        raise CheckpointError(f"{path} is missing, or is not a regular file; download it")
    try:
        with path.open("rb") as file:
            yield file, os.fstat(file.fileno()).st_size
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error


def require_room(needs: dict[Path, int], advice: str) -> None:
    """Checks each disk for all that is to be written at these places on it."""
    disks: dict[int, tuple[Path, int]] = {}
    for place, size in needs.items():
        folder = next(filter(os.path.isdir, (place.absolute(), *place.absolute().parents)))
        first, total = disks.get(disk := folder.stat().st_dev, (folder, 0))
        disks[disk] = first, total + size
    for folder, size in disks.values():
        if (free := shutil.disk_usage(folder).free) < size:
            raise StorageError(
                f"converting this model needs about {spell_size(size, up=True)} on the disk of "
                f"{folder}, which has {spell_size(free)} free; {advice}"
            )
