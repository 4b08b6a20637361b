"""A checkpoint or a GGUF file on the hub, as the converter takes it."""

import shutil
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

from . import _core
from ._hub import Repository
from ._origins import GgufListing, Origin, open_file, require_room

# A layer can lie across two shards, and a third may have the head.
_SHARDS_AT_ONCE = 3
_COMMIT = "commit-"


class Download(Origin):
    """A checkpoint or a GGUF file on the hub. Only its small files have come so far.

    With `drop`, shards go to a folder of this conversion's own. Nothing else is ever deleted, so
    one that the hub's cache already has is read there and stays.
    """

    def __init__(self, repository: Repository, output: Path, weights: str, *, drop: bool) -> None:
        self._weights = weights
        self._described: GgufListing | None = None
        self.output, self.streamed, self.name = output, drop, repository.name
        # A checkpoint's folder is named after its commit, which keeps the weights to the same one.
        self.path = Path(self.name) if repository.file else repository.download_small_files()
        self.version = repository.commit() if repository.file else self.path.name
        self._repository = replace(repository, revision=self.version)
        self._own = download_folder(output) / f"{_COMMIT}{self.version}" if drop else None
        self._missing: list[str] = []

    def listing(self) -> str | None:
        if self._repository.file:
            self._described = GgufListing(self._repository.file, self._open)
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
