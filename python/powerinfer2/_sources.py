"""From what the user names to a `.pi2` file, converting it once if need be."""

import os
import re
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, TypeVar

from . import _arguments, _cache, _core
from ._hub import Repository
from ._progress import ProgressBar
from ._text_files import read_text
from .errors import (
    ArgumentError,
    CheckpointError,
    ModelFileError,
    StorageError,
    UnsupportedModelError,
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


def convert(
    source: Source,
    output: Source | None = None,
    *,
    weights: Weights = "q4",
    sparsity: float | None = None,
    calibration: Source | None = None,
    revision: str | None = None,
) -> Path:
    """Converts a hub id or a checkpoint folder to one self-contained `.pi2` file.

    Args:
        output: By default the cache folder, where `load` will find it unless it is lossy.
        sparsity: For a SwiGLU model, the share of gates to treat as closed. This is lossy.
        calibration: A text file, or the text itself, to profile the model with.
    """
    recipe = _Recipe(
        weights=_arguments.choice("weights", weights, WEIGHTS),
        sparsity=None if sparsity is None else _arguments.real("sparsity", sparsity) or None,
        calibration=None if calibration is None else _calibration(calibration),
    )
    origin = _locate(source, revision)
    if isinstance(origin, Path) and not origin.is_dir():
        raise ArgumentError(f"{origin} is a file; `convert` takes a checkpoint folder or a hub id")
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
    if isinstance(origin, Path) and not origin.is_dir():
        return opener(origin)
    target = _cached_path(origin, recipe)
    if isinstance(origin, Path) or not os.path.lexists(target):
        _convert(origin, target, recipe, reuse=True)
    try:
        return opener(target)
    except ModelFileError:
        _convert(origin, target, recipe, reuse=False)
        return opener(target)


def unconverted(source: Source, weights: str, revision: str | None) -> Repository | None:
    """The hub model that `source` names, if loading it would start a download."""
    recipe = _Recipe(_arguments.choice("weights", weights, WEIGHTS))
    origin = _locate(source, revision)
    if isinstance(origin, Path) or os.path.lexists(_cached_path(origin, recipe)):
        return None
    return origin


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
    if suffix == ".gguf" and not (exists and path.is_dir()):
        raise UnsupportedModelError(f"{source} is a GGUF file; name the original checkpoint")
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
        folder = origin.resolve()
        name = f"{folder.name[:48]}-{zlib.crc32(os.fsencode(folder)):08x}"
    else:
        name = origin.id.replace("/", "--")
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
    if isinstance(origin, Path):
        folder, name = origin, os.fsencode(origin.resolve().name).decode(errors="replace")
    else:
        folder, name = origin.download(recipe.memory), origin.id
    with ProgressBar(f"Converting to {recipe.weights}") as progress:
        _core.convert_folder(folder, target, name, asdict(recipe) | {"reuse": reuse}, progress)
