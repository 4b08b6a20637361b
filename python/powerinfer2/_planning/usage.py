"""The files in the cache folder that remember which of a mixture's experts get chosen.

The engine reads and writes them. A file is named by the model's checksum, so it follows a `.pi2`
that is moved or converted again.
"""

import contextlib
import os
from pathlib import Path

from .. import _cache, _core
from ..errors import PowerInferError
from . import runs


def file_of(facts: _core.ModelFacts) -> Path | None:
    """`None` if there is nothing to learn, or the user wants nothing learned."""
    is_wanted = os.environ.get("POWERINFER2_LEARN_USAGE") != "0"
    return _path(facts) if is_wanted and facts.is_mixture else None


def read_facts(path: Path, draft: Path | None) -> _core.ModelFacts:
    """The facts of a converted model, with what earlier runs have learned about it."""
    facts = _core.ModelFacts.read(path, draft)
    return facts.with_learned_usage(file) if (file := file_of(facts)) else facts


def forget(path: Path) -> None:
    """Removes the usage and the runs of the model at `path`, if that can still be read."""
    with contextlib.suppress(OSError, PowerInferError):
        facts = _core.ModelFacts.read(path, None)
        runs.forget(facts)
        file = _path(facts)
        for own in file.parent.glob(f"{file.stem}.*"):  # With any that a crash left unfinished.
            own.unlink()


def _path(facts: _core.ModelFacts) -> Path:
    # The engine writes later, when the working folder may be another.
    return _cache.folder().absolute() / "usage" / f"{facts.checksum:08x}.counts"
