"""From what the user names to a `.pi2` file, converting it once if need be."""

import contextlib
import os
import re
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, TypeVar

from . import _arguments, _cache, _core, _hub
from ._gguf import parts
from ._hub import Repository
from ._hub_origin import Download, downloads, remove_downloads
from ._origins import GgufFile, Origin, open_file
from ._progress import ProgressBar
from ._text_files import read_text
from .errors import (
    ArgumentError,
    CheckpointError,
    ModelFileError,
    StorageError,
)

Source = _arguments.PathLike
Weights = Literal["q4", "q8"]
WEIGHTS = ("q4", "q8")
_Opened = TypeVar("_Opened")


@dataclass(frozen=True)
class _Recipe:
    weights: str
    sparsity: float | None = None
    calibration: str | None = None
    memory: int | None = None
    drop_shards: bool = False


def convert(
    source: Source,
    output: Source | None = None,
    *,
    weights: Weights = "q4",
    sparsity: float | None = None,
    calibration: Source | None = None,
    revision: str | None = None,
    drop_shards: bool = False,
) -> Path:
    """Converts a hub id, a checkpoint folder or a GGUF file to one self-contained `.pi2` file.

    A conversion that was stopped goes on from where it was.

    Args:
        output: By default the cache folder, where `load` will find it unless it is lossy.
        sparsity: For a SwiGLU model, the share of gates to treat as closed. This is lossy.
        calibration: A text file, or the text itself, to profile the model with.
        drop_shards: Download each shard only when it is needed, and delete it once it is converted.
    """
    recipe = _Recipe(
        weights=_arguments.choice("weights", weights, WEIGHTS),
        sparsity=None if sparsity is None else _arguments.real("sparsity", sparsity) or None,
        calibration=None if calibration is None else _calibration(calibration),
        drop_shards=bool(drop_shards),
    )
    origin = _locate(source, revision)
    if _is_converted(origin):
        raise ArgumentError(
            f"{origin} is a file; `convert` takes a folder, a GGUF file or a hub id"
        )
    target = _cached_path(origin, recipe) if output is None else _arguments.path("output", output)
    if target.suffix.lower() != ".pi2":
        raise ArgumentError(f"`output` is {output}, but must name a file that ends in .pi2")
    _convert(origin, target, recipe, reuse=False)
    return target


def open_model(
    source: Source,
    weights: str,
    revision: str | None,
    memory: int | None,
    opener: Callable[[Path], _Opened],
) -> _Opened:
    """Opens the `.pi2` file for `source`. A hub model that is converted needs no network."""
    recipe = _Recipe(_arguments.choice("weights", weights, WEIGHTS), memory=memory)
    origin = _locate(source, revision)
    if isinstance(origin, Path) and _is_converted(origin):
        return opener(origin)
    target = _cached_path(origin, recipe)
    if isinstance(origin, Path) or not os.path.lexists(target):
        _convert(origin, target, recipe, reuse=True)
    try:
        return opener(target)
    except ModelFileError:
        _convert(origin, target, recipe, reuse=False)
        return opener(target)


def converted_path(source: Source, weights: str, revision: str | None) -> Path:
    """Where `load` would look for it. Nothing is converted."""
    origin = _locate(source, revision)
    if isinstance(origin, Path) and _is_converted(origin):
        return origin
    return _cached_path(origin, _Recipe(_arguments.choice("weights", weights, WEIGHTS)))


def unconverted(source: Source, weights: str, revision: str | None) -> Origin | None:
    """The hub model that `source` names, without its weights, if loading would download those."""
    origin, target = _locate(source, revision), converted_path(source, weights, revision)
    if isinstance(origin, Path) or os.path.lexists(target):
        return None
    if origin.file:
        return Download(origin, target, weights, drop=False)
    config = Origin(origin.download_config(), target)
    config.name = origin.name
    return config


def _is_converted(origin: Path | Repository) -> bool:
    """A GGUF file is known by its start too, as some tools store them without a suffix."""
    if not isinstance(origin, Path) or origin.is_dir() or origin.suffix.lower() == ".gguf":
        return False
    with contextlib.suppress(CheckpointError), open_file(origin) as (file, _):
        return file.read(4) not in (b"GGUF", b"PWRI")
    return True


def _calibration(value: Source) -> str:
    """No path has a line break or so many characters, and no useful text has so few."""
    if isinstance(value, str) and ("\n" in value or len(value) > 255) and not os.path.isfile(value):  # noqa: PTH113
        return _arguments.text("calibration", value)
    return read_text(str(_arguments.path("calibration", value)))


def _locate(source: Source, revision: str | None) -> Path | Repository:
    path = _arguments.path("source", source)
    if revision is not None:
        _arguments.text("revision", revision)
    suffix = path.suffix.lower()
    exists = os.path.exists(path)  # noqa: PTH110 - `Path`'s raises on a name that is too long.
    if suffix in (".safetensors", ".json") and exists and path.is_file():
        raise CheckpointError(f"{source} is only part of a checkpoint; name its folder")
    if exists:
        if revision is not None:
            raise ArgumentError(f"`revision` is for hub ids, but {source} is a path; leave it out")
        return path
    if (
        isinstance(source, str)
        and suffix != ".pi2"
        and (found := Repository.parse(source, revision))
    ):
        return found
    raise CheckpointError(f"{source} does not exist; give a path, or a hub id such as owner/name")


def _cached_path(origin: Path | Repository, recipe: _Recipe) -> Path:
    if isinstance(origin, Path):
        first = parts(origin.name)[0] if origin.suffix.lower() == ".gguf" else ""
        place = (origin.with_name(first) if first and origin.is_file() else origin).resolve()
        name = f"{(first or place.name)[:48]}-{zlib.crc32(os.fsencode(place)):08x}"
    else:
        name = origin.id.replace("/", "--")
        if origin.file:
            first = parts(origin.file)[0]
            name = f"{name[:96]}--{Path(first).stem[-64:]}-{zlib.crc32(first.encode()):08x}"
        if origin.revision:
            name += f"@{origin.revision[:48]}-{zlib.crc32(origin.revision.encode()):08x}"
    safe = re.sub(r"[^\w.@-]", "_", name, flags=re.ASCII)
    lossy = f"-sparsity-{recipe.sparsity}" if recipe.sparsity else ""
    return _cache.folder() / f"{safe}-{recipe.weights}{lossy}.pi2"


def _convert(origin: Path | Repository, target: Path, recipe: _Recipe, *, reuse: bool) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(
            f"cannot create {target.parent}: {error.strerror}; choose another `output`, "
            "or set POWERINFER2_CACHE"
        ) from error
    if isinstance(origin, Repository):
        _hub.spare_memory(recipe.memory)
        # A conversion that was dropping its shards goes on doing so, even if `load` resumes it.
        drop = recipe.drop_shards or bool(downloads(target))
        source: Origin = Download(origin, target, recipe.weights, drop=drop)
    else:
        source = (
            Origin(origin, target) if origin.is_dir() else GgufFile(origin, target, recipe.weights)
        )
    job = asdict(recipe) | {"name": source.name, "output": target, "reuse": reuse}
    if reuse and _core.is_converted(source, job):
        return
    with ProgressBar(f"Converting to {recipe.weights}") as progress:
        _core.run_conversion(source, job, progress)
    if source.streamed:
        remove_downloads(target)
