"""What a conversion is called in the cache folder, and which one serves `weights="auto"`."""

import json
import os
import re
import zlib
from pathlib import Path
from typing import Literal, get_args

from . import _cache, _core
from ._gguf import parts
from ._hub.repository import Repository, folder_name
from .errors import PowerInferError

Weights = Literal["auto", "q3", "q4", "q8"]
WEIGHTS: tuple[str, ...] = get_args(Weights)


def cached_path(origin: Path | Repository, weights: str, variant: str = "") -> Path:
    """A file has `auto` in its name only if it keeps the values of a quantized source."""
    if isinstance(origin, Path):
        first = parts(origin.name)[0] if origin.suffix.lower() == ".gguf" else ""
        place = (origin.with_name(first) if first and origin.is_file() else origin).resolve()
        checksum = f"{zlib.crc32(os.fsencode(place)):08x}"
        path = _in_cache(f"{(first or place.name)[:48]}-{checksum}", weights, variant)
        # Version 0.1.0 named a folder of the hub's cache after its commit. Such a file is kept.
        if first or (model := folder_name(place)) == place.name or _is_begun(path):
            return path
        return _in_cache(f"{model.replace('/', '--')[:96]}-{checksum}", weights, variant)
    name = origin.id.replace("/", "--")
    if origin.file:
        first = parts(origin.file)[0]
        name = f"{name[:96]}--{Path(first).stem[-64:]}-{zlib.crc32(first.encode()):08x}"
    if origin.revision:
        name += f"@{origin.revision[:48]}-{zlib.crc32(origin.revision.encode()):08x}"
    return _in_cache(name, weights, variant)


def _in_cache(name: str, weights: str, variant: str) -> Path:
    safe = re.sub(r"[^\w.@-]", "_", name, flags=re.ASCII)
    return _cache.folder() / f"{safe}-{weights}{variant}.pi2"


def cached_paths(origin: Path | Repository) -> list[Path]:
    """One for each value of `weights`."""
    return [cached_path(origin, weights) for weights in WEIGHTS]


def damage_mark(path: Path) -> Path:
    """The file that says that a read from the cached file at `path` has failed its checksum."""
    return path.with_name(f"{path.name}.damaged")


def likely_weights(origin: Path | Repository, weights: str) -> str:
    """What `weights` will probably come to, without a look into the source."""
    return "q4" if weights == "auto" and not _is_gguf(origin) else weights


def cached_weights(origin: Path | Repository, weights: str) -> str:
    """The `weights` in the name of the cached file that serves a request for `weights`."""
    if weights != "auto" or os.path.lexists(cached_path(origin, "auto")):
        return weights
    q4 = cached_path(origin, "q4")
    if os.path.lexists(q4) and not (_is_gguf(origin) and _was_requantized_on_request(q4)):
        return "q4"
    return likely_weights(origin, weights)


def existing_weights(origin: Path | Repository) -> str:
    """The `weights` that need no conversion: `auto` if it can, or else the most precise."""
    if os.path.lexists(cached_path(origin, cached_weights(origin, "auto"))):
        return "auto"
    existing = (name for name in ("q8", "q4", "q3") if os.path.lexists(cached_path(origin, name)))
    return next(existing, "auto")


def begun_weights(origin: Path | Repository, weights: str) -> str:
    """As `cached_weights`, but a conversion that is unfinished counts too."""
    if weights != "auto" or _is_begun(cached_path(origin, "auto")):
        return weights
    return weights if _was_requantized_on_request(cached_path(origin, "q4")) else "q4"


def _is_begun(path: Path) -> bool:
    return any(path.parent.glob(f"{path.name}*"))


def _is_gguf(origin: Path | Repository) -> bool:
    return not origin.is_dir() if isinstance(origin, Path) else bool(origin.file)


def _was_requantized_on_request(path: Path) -> bool:
    """Version 0.1.0 rounded every source to q4 by default, and recorded no source types."""
    try:
        if os.path.lexists(path):
            return bool(_core.read_header(path).source_types)
        # An unfinished conversion has its header in its journal, in a line after a checksum.
        with path.with_name(f"{path.name}.journal").open("rb") as journal:
            journal.seek(4)
            _key, _length, state = json.loads(journal.readline())
        return bool(state["header"]["source"]["source_types"])
    except (PowerInferError, OSError, ValueError, TypeError, KeyError, RecursionError):
        return False
