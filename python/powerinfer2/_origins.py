"""Checkpoints as the converter takes them: folders and GGUF files, here or on the hub."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING

from . import _core
from ._arguments import spell_size
from ._gguf import parts
from ._hub import Repository
from .errors import CheckpointError, PowerInferWarning, StorageError

if TYPE_CHECKING:
    from ._gguf.listing import Opener

# A layer can lie across two shards, and a third may have the head.
_SHARDS_AT_ONCE = 3
_COMMIT = "commit-"


class Origin:
    """A local folder. `Host` and `Origin` in the converter explain the methods and the fields."""

    version: str | None = None
    streamed = False

    def __init__(self, path: Path, output: Path) -> None:
        self.path, self.output = path, output
        self.name = os.fsencode(path.resolve().name).decode(errors="replace")

    def listing(self) -> str | None:
        return None

    def reserve(self, file_bytes: int, source_bytes: int) -> None:
        require_room({self.output: file_bytes}, "free some space, or choose another `output`")

    def download_bytes(self, projected: int) -> int:
        return projected

    def fetch(self, shard: str) -> Path:
        return self.path / shard

    def release(self, shard: str) -> None:
        """The user's own files are never deleted."""

    def dequantize(self, kind: str, blocks: bytes) -> bytes:
        from ._gguf.header import dequantize

        return dequantize(kind, blocks)


class _Described:
    """The listing of a GGUF file, and the notice that its weights will be rounded twice."""

    def __init__(self, name: str, opener: "Opener") -> None:
        from ._gguf.listing import describe

        listing = describe(name, opener)
        self.json, self.sizes, self._notice = listing.json, listing.sizes, ""
        if listing.bits < 6 and listing.kind != "Q4_0":
            self._notice = (
                f"{name} is already in {listing.kind}, and rounding it to q4 as well costs some "
                "quality; a Q8_0 or F16 file gives a better model"
            )

    def take(self) -> str:
        """Its tokenizer is large, and the converter keeps its own copy."""
        json, self.json = self.json, ""
        return json

    def notify(self, weights: str) -> None:
        if self._notice and weights == "q4":
            warnings.warn(self._notice, PowerInferWarning, stacklevel=2)


class GgufFile(Origin):
    def __init__(self, path: Path, output: Path, weights: str) -> None:
        super().__init__(path, output)
        self.name, self._weights = os.fsencode(path.stem).decode(errors="replace"), weights
        stamps = []
        for part in parts(path.name):
            with self._open(part) as (file, size):
                stamps.append((size, os.fstat(file.fileno()).st_ctime_ns))
        self.version = repr(stamps)

    def _open(self, part: str) -> AbstractContextManager[tuple[IO[bytes], int]]:
        return open_file(self.fetch(part))

    def listing(self) -> str:
        self._described = _Described(self.path.name, self._open)
        return self._described.take()

    def reserve(self, file_bytes: int, source_bytes: int) -> None:
        super().reserve(file_bytes, source_bytes)
        self._described.notify(self._weights)

    def fetch(self, shard: str) -> Path:
        return self.path.with_name(shard)


class Download(Origin):
    """A checkpoint or a GGUF file on the hub. Only its small files have come so far.

    With `drop`, shards go to a folder of this conversion's own. Nothing else is ever deleted, so
    one that the hub's cache already has is read there and stays.
    """

    def __init__(self, repository: Repository, output: Path, weights: str, *, drop: bool) -> None:
        self._weights = weights
        self._described: _Described | None = None
        self.output, self.streamed, self.name = output, drop, repository.name
        # A checkpoint's folder is named after its commit, which keeps the weights to the same one.
        self.path = Path(self.name) if repository.file else repository.download_small_files()
        self.version = repository.commit() if repository.file else self.path.name
        self._repository = replace(repository, revision=self.version)
        self._own = download_folder(output) / f"{_COMMIT}{self.version}" if drop else None
        self._missing: list[str] = []

    def listing(self) -> str | None:
        if self._repository.file:
            self._described = _Described(self._repository.file, self._open)
        return self._described.take() if self._described else None

    def _open(self, part: str) -> AbstractContextManager[tuple[IO[bytes], int]]:
        return open_file(here) if (here := self._find(part)) else self._repository.stream(part)

    def _find(self, shard: str) -> Path | None:
        cached = self._repository.cached(shard) if self._repository.file else self.path / shard
        places = (cached, self._own and self._own / shard)
        return next((place for place in places if place and place.is_file()), None)

    def download_bytes(self, projected: int) -> int:
        return sum(self._sizes(projected).values())

    def _sizes(self, source_bytes: int) -> dict[str, int]:
        """Of each shard. Those of a checkpoint are taken to be alike."""
        if self._described:
            return self._described.sizes
        shards = _core.weight_files(self.path)
        return dict.fromkeys(shards, source_bytes // max(len(shards), 1))

    def reserve(self, file_bytes: int, source_bytes: int) -> None:
        if self._own:
            remove_downloads(self.output, but=self._own)
        missing = {
            name: size for name, size in self._sizes(source_bytes).items() if not self._find(name)
        }
        sizes = sorted(missing.values())[-_SHARDS_AT_ONCE if self._own else 0 :]
        advice = "free some space"
        if not self._own and len(missing) > _SHARDS_AT_ONCE:
            advice += ", or convert it with `drop_shards=True` (--drop-shards)"
        require_room(
            {self.output: file_bytes, self._own or self._repository.cache(): sum(sizes)}, advice
        )
        if self._described:
            self._described.notify(self._weights)
        elif not self._own:
            self._missing = list(missing)

    def fetch(self, shard: str) -> Path:
        self._repository.download_together(self._missing)
        self._missing = []
        return self._find(shard) or self._repository.download(shard, self._own)

    def release(self, shard: str) -> None:
        if self._own:
            (self._own / shard).unlink(missing_ok=True)


def download_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.download")


def downloads(output: Path) -> list[Path]:
    """The folders that conversions to `output` have made. Anything beside them is the user's."""
    return [path for path in download_folder(output).glob(f"{_COMMIT}*") if not path.is_symlink()]


def remove_downloads(output: Path, but: Path | None = None) -> None:
    for folder in set(downloads(output)) - {but}:
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        download_folder(output).rmdir()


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
