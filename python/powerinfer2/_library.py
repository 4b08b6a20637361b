"""The converted models in the cache folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from . import _cache, _core
from ._cache_names import damage_mark
from ._hub.leftovers import (
    Partials,
    remove_shard_folders,
    remove_spool,
    shard_folders,
    spool_folder,
)
from ._hub.repository import Repository
from ._planning import usage
from .errors import CheckpointError, PowerInferError, StorageError

_LEFTOVERS = (".partial", ".journal", ".journal.partial")


@dataclass(frozen=True)
class Stored:
    path: Path
    """The `.pi2` file, which an unfinished conversion does not have yet."""
    model: str
    weights: str
    """Or "unfinished", or "damaged"."""

    def _files(self) -> list[Path]:
        own = [self.path.with_name(self.path.name + suffix) for suffix in ("", *_LEFTOVERS)]
        folders = (*shard_folders(self.path), spool_folder(self.path))
        own += [path for folder in folders if not folder.is_symlink() for path in folder.rglob("*")]
        return [path for path in (*own, damage_mark(self.path)) if path.is_file()]

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._files() + Partials(self.path).paths())

    def repository_id(self) -> str | None:
        """The `owner/name` on the hub that the model came from, if it did."""
        if self.model:
            repository = Repository.parse(self.model, None)
            return repository.id if repository else None
        # Without a header, the file's name tells it: `OWNER--NAME[--FILE][@REVISION]-WEIGHTS`.
        named = re.fullmatch(r"([\w.-]+?)--([\w.-]+?)(?:--.*|@.*)?-\w+", self.path.stem)
        return f"{named[1]}/{named[2]}" if named else None

    def remove(self) -> None:
        partial = self.path.with_name(self.path.name + _LEFTOVERS[0])
        try:
            # Holding a conversion's lock keeps one from starting meanwhile.
            with partial.open("ab") as lock:
                if not _cache.try_lock(lock):
                    raise StorageError(f"{self.path.stem} is being converted; stop that first")
                usage.forget(self.path)
                Partials(self.path).disown_shared()
                Partials(self.path).remove()
                for path in sorted(self._files(), key=partial.__eq__):
                    path.unlink()
            remove_shard_folders(self.path)
            remove_spool(self.path)
        except OSError as error:
            raise StorageError(f"cannot remove {self.path}: {error.strerror}") from error
        if Partials(self.path).paths():
            raise StorageError(f"{self.path.stem} is being downloaded; stop that first")


def stored() -> list[Stored]:
    return [describe(_cache.folder() / f"{name}.pi2") for name in sorted(_names())]


def path_of(name: str) -> Path | None:
    """The file of the model that `list` prints as `name`."""
    if os.sep in name or name not in _names():
        return None
    if not (path := _cache.folder() / f"{name}.pi2").exists():
        raise CheckpointError(
            f"{name} is unfinished; name the hub id, folder or GGUF file that it comes from, "
            "and it will go on"
        )
    return path


def _names() -> set[str]:
    return {path.name.rpartition(".pi2")[0] for path in _cache.folder().glob("*.pi2*")}


def describe(path: Path) -> Stored:
    if not path.exists():
        return Stored(path, "", "unfinished")
    try:
        header = _core.read_header(path)
    except PowerInferError:
        return Stored(path, "", "damaged")
    return Stored(path, header.name, "damaged" if damage_mark(path).exists() else header.weights)
