"""What an unfinished download has on the disk, so that it can be resumed, listed and removed."""

import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .. import _cache
from ..errors import StorageError

_COMMIT = "commit-"
_RECORD_SUFFIX = ".incoming"
PARTIAL_SUFFIX = ".incomplete"


class Partials:
    """The partly downloaded files of one model.

    They lie on the disk where they will end up, which is mostly in the hub's cache. A record in
    the cache folder, `NAME.pi2.incoming`, names each before its first byte is written.
    """

    def __init__(self, cached_model: Path) -> None:
        self.record = cached_model.with_name(f"{cached_model.name}{_RECORD_SUFFIX}")

    def paths(self) -> list[Path]:
        try:
            named = [Path(name) for name in json.loads(_cache.recall(self.record))]
        except (ValueError, TypeError):
            return []
        return [path for path in named if path.suffix == PARTIAL_SUFFIX and path.is_file()]

    def add(self, partial: Path) -> None:
        partial.touch()
        self._store({*self.paths(), partial})

    def disown_shared(self) -> None:
        """Leaves the files that another model's record names too to that model."""
        others = (other for other in self._all() if other.record != self.record)
        shared = {path for other in others for path in other.paths()}
        if shared & (own := set(self.paths())):
            self._store(own - shared)

    def forget_finished(self) -> None:
        """Other models' records too: its conversions to q4 and to q8 share a partial file."""
        for partials in self._all():
            if not partials.paths():
                with suppress(OSError):
                    partials.record.unlink()

    def remove(self, but_etags: Collection[str] = ()) -> None:
        """Deletes them, but for any that another process is writing."""
        for path in self.paths():
            if path.stem not in but_etags:
                with suppress(FileNotFoundError), path.open("rb") as file:
                    if _cache.try_lock(file):
                        path.unlink()
        self.forget_finished()

    def _store(self, paths: Collection[Path]) -> None:
        _cache.store(self.record, json.dumps(sorted(map(str, paths))))

    def _all(self) -> list["Partials"]:
        """One for each record in the cache folder."""
        records = self.record.parent.glob(f"*.pi2{_RECORD_SUFFIX}")
        return [Partials(record.with_suffix("")) for record in records]


def shard_folder(output: Path, commit: str) -> Path:
    """Where a conversion with `drop_shards` keeps the shards that it is working on."""
    return _download_folder(output) / f"{_COMMIT}{commit}"


def shard_folders(output: Path) -> list[Path]:
    """The folders that conversions to `output` have made. Anything beside them is the user's."""
    return [path for path in _download_folder(output).glob(f"{_COMMIT}*") if not path.is_symlink()]


def remove_shard_folders(output: Path, but: Path | None = None) -> None:
    for folder in set(shard_folders(output)) - {but}:
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        _download_folder(output).rmdir()


def spool_folder(output: Path) -> Path:
    """Where a conversion keeps the ranges of a GGUF file that it is working on."""
    return _download_folder(output) / "pi2-ranges"


def remove_spool(output: Path) -> None:
    shutil.rmtree(spool_folder(output), ignore_errors=True)
    with suppress(OSError):
        _download_folder(output).rmdir()


def journal_path(output: Path) -> Path:
    """The converter's file that lets a later run resume the conversion to `output`."""
    return output.with_name(f"{output.name}.journal")


def remove_journal(output: Path) -> None:
    """Keeps any later run from resuming the conversion to `output`, even after a power cut."""
    journal = journal_path(output)
    try:
        journal.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(
            f"cannot remove {journal}, which belongs to a damaged download: {error.strerror}; "
            "remove it, and try again"
        ) from error
    with suppress(OSError):  # Not every file system can sync a folder.
        folder = os.open(journal.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _download_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.download")
