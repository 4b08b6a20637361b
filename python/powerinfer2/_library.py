"""The converted models in the cache folder."""

import json
from dataclasses import dataclass
from pathlib import Path

from . import _cache, _core
from ._hub_origin import downloads, remove_downloads
from .errors import PowerInferError, StorageError

_LEFTOVERS = (".partial", ".journal", ".journal.partial")


@dataclass(frozen=True)
class Stored:
    path: Path
    """The `.pi2` file, which an unfinished conversion does not have yet."""
    model: str
    weights: str
    """Or "unfinished", or "damaged"."""

    def files(self) -> list[Path]:
        own = [self.path.with_name(self.path.name + suffix) for suffix in ("", *_LEFTOVERS)]
        own += [path for folder in downloads(self.path) for path in folder.rglob("*")]
        return [path for path in own if path.is_file()]

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files())

    def remove(self) -> None:
        import fcntl

        partial = self.path.with_name(self.path.name + _LEFTOVERS[0])
        try:
            # Holding a conversion's lock keeps one from starting meanwhile.
            with partial.open("a") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise StorageError(
                        f"{self.path.stem} is being converted; stop that first"
                    ) from None
                except OSError:
                    pass  # Android's shared storage has no locks.
                for path in sorted(self.files(), key=partial.__eq__):
                    path.unlink()
            remove_downloads(self.path)
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(f"cannot remove {self.path}: {error.strerror}") from error


def stored() -> list[Stored]:
    names = {path.name.rpartition(".pi2")[0] for path in _cache.folder().glob("*.pi2*")}
    return [_describe(_cache.folder() / f"{name}.pi2") for name in sorted(names)]


def _describe(path: Path) -> Stored:
    if not path.exists():
        return Stored(path, "", "unfinished")
    try:
        source = json.loads(_core.read_header(path))["source"]
    except PowerInferError:
        return Stored(path, "", "damaged")
    return Stored(path, source["name"], source["weights"])
