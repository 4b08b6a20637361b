"""A `.pi2` file that is about to be used, and what becomes of it if it turns out damaged."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from . import _cache, _core
from ._cache_names import damage_mark
from ._conversion import Conversion
from ._progress import ProgressBar, announce
from .errors import ModelFileError

_Result = TypeVar("_Result")


@dataclass
class ModelFile:
    path: Path
    """A repair may change it: `weights="auto"` replaces a q4 of version 0.1.0 with an import."""
    is_cached: bool = False
    """False for a file that the user named by its path. Such a file is never touched."""
    conversion: Conversion | None = None
    """What makes it again, if its source is known."""

    def is_blamed_by(self, error: ModelFileError) -> bool:
        """The engine's message starts with the path of the damaged file."""
        return str(error).startswith(f"{os.fsencode(self.path).decode(errors='replace')} is ")

    def verify(self) -> None:
        with ProgressBar("Verifying") as progress:
            _core.verify(self.path, progress)
        self.unmark()

    def verify_if_marked(self) -> None:
        """A read can fail once though the file is sound, and converting may take hours."""
        if self.is_cached and damage_mark(self.path).exists():
            self.verify()

    def convert_again(self) -> None:
        assert self.conversion is not None
        announce(f"{self.path.stem} is damaged, so it is converted again")
        self.path = self.conversion.repair(self.path).output
        self.unmark()

    def unmark(self) -> None:
        if self.is_cached:
            with contextlib.suppress(OSError):
                damage_mark(self.path).unlink()


def open_repairing(files: Sequence[ModelFile], opener: Callable[[], _Result]) -> _Result:
    """Calls `opener`, which reads `files`. Each that is found damaged is converted again, once.

    `opener` must take their paths afresh at each call.
    """
    repairable = [file for file in files if file.conversion]
    with marking_damage(files):
        while True:
            try:
                for file in files:
                    file.verify_if_marked()
                return opener()
            except ModelFileError as error:
                damaged = next((file for file in repairable if file.is_blamed_by(error)), None)
                if damaged is None:
                    raise
            repairable.remove(damaged)
            damaged.convert_again()


@contextlib.contextmanager
def marking_damage(files: Sequence[ModelFile]) -> Iterator[None]:
    """Marks a cached file that an error blames, so that the next load converts it again."""
    try:
        yield
    except ModelFileError as error:
        damaged = next((f for f in files if f.is_cached and f.is_blamed_by(error)), None)
        if damaged is None:
            raise
        _cache.store(damage_mark(damaged.path), str(error))
        if not damage_mark(damaged.path).exists():
            raise
        cause = str(error).rpartition("; ")[0]
        how = "the model again" if damaged.conversion else "it by the source that it came from"
        raise ModelFileError(f"{cause}; load {how}, and it will be converted again") from None
