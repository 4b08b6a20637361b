"""Checkpoints as the converter takes them: folders and GGUF files."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ._arguments import spell_size
from ._gguf import parts
from ._headroom import require_tokenizer_memory
from .errors import CheckpointError, PowerInferWarning, StorageError

if TYPE_CHECKING:
    from ._gguf.listing import Opener
    from ._gguf.tokenizer import TokenList


class Origin:
    """A local folder. `Host` and `Origin` in the converter explain the methods and the fields."""

    version: str | None = None
    streamed = False
    _described: "GgufListing | None" = None
    """Set by `listing`, in the origins that are GGUF files."""

    def __init__(self, path: Path, output: Path) -> None:
        self.path, self.output = path, output
        self.name = os.fsencode(path.resolve().name).decode(errors="replace")

    def listing(self) -> str | None:
        return None

    def reserve(self, file_bytes: int, source_bytes: int) -> None:
        require_room({self.output: file_bytes}, "free some space, or choose another `output`")

    def reserve_memory(self, size: int) -> None:
        require_tokenizer_memory(self.name, size)

    def take_token_list(self) -> "TokenList | None":
        return self._described.take_token_list() if self._described else None

    def notify(self, notice: str) -> None:
        warnings.warn(notice, PowerInferWarning, stacklevel=2)

    def download_bytes(self, projected: int) -> int:
        return projected

    def fetch(self, shard: str) -> Path:
        return self.path / shard

    def release(self, shard: str) -> None:
        """The user's own files are never deleted."""

    def dequantize(self, kind: str, blocks: bytes) -> bytes:
        from ._gguf.header import dequantize

        return dequantize(kind, blocks)


class GgufListing:
    """The listing of a GGUF file, and the notice that its weights will be rounded twice."""

    def __init__(self, name: str, opener: "Opener") -> None:
        from ._gguf.listing import describe

        listing = describe(name, opener)
        self.json, self.sizes, self._notice = listing.json, listing.sizes, ""
        self._token_list: TokenList | None = listing.token_list
        if listing.bits < 6 and listing.kind != "Q4_0":
            self._notice = (
                f"{name} is already in {listing.kind}, and rounding it to q4 as well costs some "
                "quality; a Q8_0 or F16 file gives a better model"
            )

    def take(self) -> str:
        """The listing is large if there are many experts, and the converter keeps its own copy."""
        json, self.json = self.json, ""
        return json

    def take_token_list(self) -> "TokenList | None":
        token_list, self._token_list = self._token_list, None
        return token_list

    def notify(self, weights: str) -> None:
        if self._notice and weights == "q4":
            warnings.warn(self._notice, PowerInferWarning, stacklevel=2)


class GgufFile(Origin):
    def __init__(self, path: Path, output: Path, weights: str) -> None:
        from ._gguf.header import has_key
        from ._gguf.tokenizer import TOOL_TEMPLATE

        super().__init__(path, output)
        self.name, self._weights = os.fsencode(path.stem).decode(errors="replace"), weights
        stamps: list[object] = []
        for part in parts(path.name):
            with self._open(part) as (file, size):
                stamps.append((size, os.fstat(file.fileno()).st_ctime_ns))
        # Version 0.1.0 dropped this template, so what it made of such a file must not be reused.
        with self._open(parts(path.name)[0]) as (file, _):
            if has_key(file, TOOL_TEMPLATE):
                stamps.append(TOOL_TEMPLATE)
        self.version = repr(stamps)

    def _open(self, part: str) -> AbstractContextManager[tuple[IO[bytes], int]]:
        return open_file(self.fetch(part))

    def listing(self) -> str:
        self._described = GgufListing(self.path.name, self._open)
        return self._described.take()

    def reserve(self, file_bytes: int, source_bytes: int) -> None:
        super().reserve(file_bytes, source_bytes)
        if self._described:
            self._described.notify(self._weights)

    def fetch(self, shard: str) -> Path:
        return self.path.with_name(shard)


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
